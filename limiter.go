package tokenbucket

import (
	"context"
	_ "embed" // for the script
	"reflect"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/clock"
	"github.com/tokenbucket/tokenbucket/internal/fallback"
	"github.com/tokenbucket/tokenbucket/internal/hot"
	"github.com/tokenbucket/tokenbucket/internal/memory"
	"github.com/tokenbucket/tokenbucket/internal/settings"
)

//go:embed script.lua
var script string

// A Limiter holds any number of buckets, each named by a key of 1 to 4,096 bytes of any content.
// It is safe for concurrent use, and one serves a whole process.
//
// When a call brings a key another limit, the time already passed is credited at the old rate and
// the balance is capped at the new capacity.
type Limiter struct {
	// Exactly one of these is set.
	local *memory.Table[struct{}]
	redis *hot.Front

	settings settings.Settings
	clock    *clock.Clock
	waiters  waiters
	closing  sync.Once
	rules    bucket.Rules
	counts   counts
}

// New returns a Limiter whose buckets are in Redis. It borrows the client, which may be a single
// server's, Sentinel's, a Cluster's or a Ring's, and works even if Redis is down at the time.
func New(client redis.UniversalClient, opts ...Option) (*Limiter, error) {
	if v := reflect.ValueOf(client); client == nil || v.Kind() == reflect.Pointer && v.IsNil() {
		return nil, bucket.Invalid("client must not be nil")
	}
	l, err := newLimiter(opts)
	if err != nil {
		return nil, err
	}
	l.redis = hot.New(fallback.New(client, script, l.settings, l.clock), l.clock, l.settings.Lease)
	return l, nil
}

func newLimiter(opts []Option) (*Limiter, error) {
	s, err := configure(opts)
	if err != nil {
		return nil, err
	}
	l := &Limiter{settings: s, clock: clock.New(s.Fake)}
	l.waiters.released = make(chan struct{})
	return l, nil
}

// Allow takes one token if the bucket has one.
func (l *Limiter) Allow(ctx context.Context, key string, limit Limit) (r Result, err error) {
	if l.local != nil && l.takeKnown(ctx, key, limit, 1, &r) {
		return r, nil
	}
	return l.one(ctx, bucket.Take, key, limit, 1)
}

// AllowN takes n tokens if the bucket has that many. A cost of 0 is always allowed.
func (l *Limiter) AllowN(ctx context.Context, key string, limit Limit, n int64) (r Result, err error) {
	if l.local != nil && l.takeKnown(ctx, key, limit, n, &r) {
		return r, nil
	}
	return l.one(ctx, bucket.Take, key, limit, n)
}

// AllowUpTo takes as many tokens as there are, at most n. [Result.Taken] says how many.
// With none to take the call is denied, and RetryAfter is the time until there is one.
func (l *Limiter) AllowUpTo(ctx context.Context, key string, limit Limit, n int64) (Result, error) {
	return l.one(ctx, bucket.UpTo, key, limit, n)
}

// Peek reports whether one token would be granted. It changes nothing.
func (l *Limiter) Peek(ctx context.Context, key string, limit Limit) (Result, error) {
	return l.one(ctx, bucket.Peek, key, limit, 1)
}

// AllowAt is AllowN at a time on the caller's timeline, from 0 to 200 years. A time before the
// latest that the bucket has seen, denied calls included, gets [ErrTimeRegression].
func (l *Limiter) AllowAt(ctx context.Context, key string, limit Limit, n int64, now time.Duration) (r Result, err error) {
	op := bucket.Op{Strict: true}
	var items [1]bucket.Item
	if err = l.prepare(&items[0], key, limit, n, true); err != nil {
		return r, err
	}
	if op.Now, err = bucket.Time(now); err != nil {
		return r, err
	}
	if err = l.do(ctx, &op, items[:]); err == nil {
		r.set(&op, &items[0])
	}
	return r, err
}

// Pause leaves the bucket without a token for the next d, as when a provider says to back off.
// Pauses do not add up: the one that ends last stands. Calls that are already waiting keep their turns.
func (l *Limiter) Pause(ctx context.Context, key string, limit Limit, d time.Duration) error {
	var items [1]bucket.Item
	it := &items[0]
	if err := l.prepare(it, key, limit, 0, l.ownClock()); err != nil {
		return err
	}
	if d < 0 {
		return bucket.Invalid("pause d must not be negative")
	}
	it.Change = it.Rule.Pause(min(d.Microseconds(), bucket.MaxWait))
	return l.doNow(ctx, &bucket.Op{Kind: bucket.Adjust}, items[:])
}

// Inspect is Peek for a caller that does not know the limit. It also returns the one that the
// bucket is under, perhaps in another form: 60/min for 1/s capacity 60. For a key that has no
// bucket both are zero. A bucket on the caller's timeline is shown as of its last call.
func (l *Limiter) Inspect(ctx context.Context, key string) (limit Limit, r Result, err error) {
	op := bucket.Op{Kind: bucket.Peek, AsIs: true, Now: l.clock.Now()}
	it, err := l.withoutLimit(ctx, &op, key)
	if err == nil && it.State.Rule != nil {
		limit = Limit(it.State.Rule.Nominal())
		r.set(&op, it)
	}
	return limit, r, err
}

// Reset makes the bucket full and forgets its limit and timeline. It needs Redis: in an outage
// it returns [ErrUnavailable]. A key that holds something other than a bucket is left alone.
func (l *Limiter) Reset(ctx context.Context, key string) error {
	_, err := l.withoutLimit(ctx, &bucket.Op{Kind: bucket.Reset}, key)
	return err
}

// withoutLimit runs an op for which any limit will do.
func (l *Limiter) withoutLimit(ctx context.Context, op *bucket.Op, key string) (*bucket.Item, error) {
	items := make([]bucket.Item, 1)
	if err := l.prepare(&items[0], key, PerSecond(1), 1, false); err != nil {
		return nil, err
	}
	return &items[0], l.do(ctx, op, items)
}

// Close releases waiters with [ErrClosed], returns leases, tries to charge Redis for any outage
// and stops all background work. It leaves the client open. Later calls get ErrClosed.
func (l *Limiter) Close() error {
	l.closing.Do(func() {
		l.waiters.release()
		if l.local != nil {
			l.local.Close()
		} else {
			l.redis.Close()
		}
	})
	return nil
}

func (l *Limiter) one(ctx context.Context, kind bucket.Kind, key string, limit Limit, n int64) (r Result, err error) {
	op := bucket.Op{Kind: kind}
	var items [1]bucket.Item
	if err = l.prepare(&items[0], key, limit, n, l.ownClock()); err != nil {
		return r, err
	}
	if err = l.doNow(ctx, &op, items[:]); err == nil {
		r.set(&op, &items[0])
	}
	return r, err
}

func (l *Limiter) ownClock() bool { return l.settings.Clock != nil }

// prepare validates a request and writes it to an item.
func (l *Limiter) prepare(it *bucket.Item, key string, limit Limit, n int64, own bool) (err error) {
	if err = bucket.ValidateKey(key); err != nil {
		return err
	}
	if it.Rule, err = l.rules.Get(bucket.Limit(limit), own); err != nil {
		return err
	}
	it.Key = key
	it.N, err = bucket.Cost(n)
	return err
}

// doNow runs an op at the present time.
func (l *Limiter) doNow(ctx context.Context, op *bucket.Op, items []bucket.Item) (err error) {
	if !l.ownClock() {
		op.Now = l.clock.Now()
	} else if op.Now, err = bucket.Time(l.settings.Clock()); err != nil {
		return err
	}
	return l.do(ctx, op, items)
}

// do is the one way to the buckets.
func (l *Limiter) do(ctx context.Context, op *bucket.Op, items []bucket.Item) (err error) {
	var shielded bool
	switch err = ctx.Err(); {
	case l.waiters.closed.Load() && op.Kind != bucket.Cancel: // waiters give back as Close releases them
		err = ErrClosed
	case err != nil:
	case l.local != nil:
		err = l.local.Do(op, items)
	default:
		shielded, err = l.redis.Do(ctx, op, items)
	}
	if op.Kind <= bucket.UpTo {
		l.counts.add(op, items, shielded, err)
		if observe := l.settings.Observe; observe != nil {
			for i := range items {
				observe(ctx, *op, items[i], err)
			}
		}
	}
	return err
}
