// Package fleet counts the instances that share a prefix. Each one keeps an entry in a sorted
// set, scored by the time when it lapses. The set's key is the bare prefix, which no bucket can have.
package fleet

import (
	"context"
	"crypto/rand"
	"errors"
	mathrand "math/rand/v2"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket/tokenbucket/internal/remote"
	"github.com/tokenbucket/tokenbucket/internal/tasks"
)

const (
	beatInterval = time.Second
	membership   = 5 * time.Second // how long an instance counts after a heartbeat
	setLife      = time.Minute
)

// A Member is this instance's place in the fleet.
type Member struct {
	store  *remote.Store
	tasks  *tasks.Group
	caller tasks.Caller
	name   string

	size   atomic.Int64
	counts [4]int64 // from the latest heartbeats

	accepted atomic.Bool  // the last renewal worked, so the key is a sorted set and the ACL allows its commands
	renewing atomic.Int64 // renewals that are under way
	lapses   atomic.Int64
}

// New returns a Member that has not joined.
func New(store *remote.Store, background *tasks.Group) *Member {
	return &Member{store: store, tasks: background, name: rand.Text()[:16]}
}

// Join starts the heartbeats, which go on until the tasks are closed.
func (m *Member) Join() {
	m.tasks.After(0, func() { m.beat(beatInterval / 8) }) // fast at first, since instances tend to start together
}

// Size returns the highest count of the last few heartbeats, or 0 before the first. The latest
// alone would mislead after an outage, when every entry has lapsed and the first one back seems alone.
func (m *Member) Size() int64 { return m.size.Load() }

// Lapses returns how often a renewal has not found this instance's entry. It rises if Redis loses its data.
func (m *Member) Lapses() int64 { return m.lapses.Load() }

func (m *Member) beat(interval time.Duration) {
	// Close waits a little for a heartbeat that is under way, so that it does not land after Leave.
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	defer context.AfterFunc(m.tasks.Context, func() { time.AfterFunc(m.store.Timeout, cancel) })()
	var count int64
	if m.call(ctx, m.store.SetUpTime(), func(ctx context.Context) (err error) { count, err = m.renew(ctx); return err }) {
		copy(m.counts[1:], m.counts[:])
		m.counts[0] = count
		m.size.Store(slices.Max(m.counts[:]))
	}
	// A little early at random, so that a fleet's heartbeats do not all land on Redis together.
	m.tasks.After(interval-mathrand.N(interval/4), func() { m.beat(min(2*interval, beatInterval)) }) //nolint:gosec // it need not be secret
}

// Renew extends this instance's entry now. It reports whether Lapses is then up to date.
func (m *Member) Renew(ctx context.Context) bool {
	return m.accepted.Load() && m.call(ctx, 2*m.store.Timeout, func(ctx context.Context) error { _, err := m.renew(ctx); return err }) &&
		m.renewing.Load() == 0
}

// call runs commands on the set unless its shard is known to be down, and reports whether they succeeded.
func (m *Member) call(ctx context.Context, patience time.Duration, commands func(context.Context) error) bool {
	return m.store.Shard("").Phase() != remote.Down && m.caller.Call(ctx, patience, commands) == nil
}

// renew extends this instance's entry, drops those that have lapsed, and counts the rest.
func (m *Member) renew(ctx context.Context) (int64, error) {
	client, key := m.store.Client, m.store.Prefix
	now, err := m.store.Time(ctx, "")
	if err == nil && !m.accepted.Load() {
		err = m.checkKey(ctx)
	}
	if err != nil {
		return 0, err
	}
	m.renewing.Add(1)
	defer m.renewing.Add(-1)
	pipe := client.Pipeline()
	added := pipe.ZAdd(ctx, key, redis.Z{Score: float64(now.Add(membership).UnixMicro()), Member: m.name})
	expiry := pipe.Expire(ctx, key, setLife)
	pipe.ZRemRangeByScore(ctx, key, "0", score(now))
	count := pipe.ZCard(ctx, key)
	_, err = pipe.Exec(ctx)
	m.accepted.Store(err == nil)
	m.lapses.Add(added.Val())
	if added.Val() == 1 && expiry.Err() != nil { // the entry may have made a set that would stay for ever
		err = errors.Join(err, m.withdraw(ctx))
	}
	return count.Val(), err
}

// checkKey makes sure that a key of another type is not given an expiry, and that a set is not left without one.
func (m *Member) checkKey(ctx context.Context) error {
	if err := m.store.Client.ZCard(ctx, m.store.Prefix).Err(); err != nil {
		return err
	}
	if err := m.store.Client.Expire(ctx, m.store.Prefix, setLife).Err(); err != nil {
		return err
	}
	return m.tasks.Context.Err() // a process that is ending need not join
}

// Leave removes this instance's entry. If that fails it lapses by itself.
func (m *Member) Leave() {
	if m.accepted.Load() {
		m.call(context.Background(), m.store.Timeout, m.withdraw)
	}
}

func (m *Member) withdraw(ctx context.Context) error {
	pipe := m.store.Client.Pipeline() // the documented ACL has no ZREM
	pipe.ZAddXX(ctx, m.store.Prefix, redis.Z{Member: m.name})
	pipe.ZRemRangeByScore(ctx, m.store.Prefix, "0", "0")
	_, err := pipe.Exec(ctx)
	return err
}

// Count reads the size of a fleet without being a member.
func Count(ctx context.Context, client redis.Cmdable, prefix string) (int64, error) {
	now, err := client.Time(ctx).Result()
	if err != nil {
		return 0, err
	}
	return client.ZCount(ctx, prefix, "("+score(now), "+inf").Result()
}

func score(t time.Time) string { return strconv.FormatInt(t.UnixMicro(), 10) }
