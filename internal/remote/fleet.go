package remote

import (
	"context"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// FleetKey is the key, after the prefix, of the sorted set of instances. No bucket can have it.
const FleetKey = ""

// membership is how long an instance counts after it last said so.
const membership = 5 * time.Second

// FleetSize reads the size of a fleet without being a member.
func FleetSize(ctx context.Context, client redis.Cmdable, prefix string) (int64, error) {
	now, err := client.Time(ctx).Result()
	if err != nil {
		return 0, err
	}
	return client.ZCount(ctx, prefix+FleetKey, "("+strconv.FormatInt(now.UnixMicro(), 10), "+inf").Result()
}

// Join counts this instance in the fleet for the next few seconds.
func (s *Store) Join() error { return s.enrol(membership) }

// Leave takes this instance out of the fleet.
func (s *Store) Leave() error { return s.enrol(0) }

// enrol cannot be abandoned, since a Join that was could land after Leave.
func (s *Store) enrol(d time.Duration) error {
	return s.Shard(FleetKey).Do(context.Background(), &bucket.Op{Kind: enrol}, []bucket.Item{{Key: FleetKey, N: d.Microseconds()}})
}
