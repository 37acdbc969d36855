package remote

import (
	"context"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// FleetKey is the key, after the prefix, of the sorted set of instances. No bucket can have it.
const FleetKey = ""

// membership is how long an instance counts after it last said so.
const membership = 5 * time.Second

// Join counts this instance in the fleet for the next few seconds.
func (s *Store) Join(ctx context.Context) error { return s.enrol(ctx, membership) }

// Leave takes this instance out of the fleet.
func (s *Store) Leave(ctx context.Context) error { return s.enrol(ctx, 0) }

func (s *Store) enrol(ctx context.Context, d time.Duration) error {
	return s.Shard(FleetKey).Do(ctx, &bucket.Op{Kind: enrol}, []bucket.Item{{Key: FleetKey, N: d.Microseconds()}})
}
