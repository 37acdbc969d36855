package tokenbucket

import (
	"context"
	_ "embed" // for the script
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/clock"
	"github.com/tokenbucket/tokenbucket/internal/fallback"
	"github.com/tokenbucket/tokenbucket/internal/hot"
	"github.com/tokenbucket/tokenbucket/internal/memory"
	"github.com/tokenbucket/tokenbucket/internal/queue"
	"github.com/tokenbucket/tokenbucket/internal/remote"
)

//go:embed script.lua
var script string

// A Limiter holds any number of buckets, each named by a key of 1 to 4,096 bytes of any content.
// It is safe for concurrent use, and one serves a whole process.
//
// A key has one limit at a time. When a call that takes tokens brings another, the time already
// passed is credited at the old rate, and what has been used stays used. To hold a client to two
// limits, give each its own key: calls that keep switching a key between two get [ErrInvalid].
type Limiter struct {
	// Exactly one of these is set. Behind an interface they would cost each call an allocation.
	local *memory.Table[struct{}]
	redis *hot.Front

	config   config
	queues   *queue.Set
	closed   atomic.Bool
	closing  sync.Once
	rules    ruleCache
	switches switches
	counts   counts
}

// New returns a Limiter whose buckets are in Redis. It borrows the client, which may be a single
// server's, Sentinel's, a Cluster's or a Ring's, and works even if Redis is down at the time.
//
// If the client uses TLS, it gets a hook that notices when the server has closed an idle connection.
func New(client redis.UniversalClient, opts ...Option) (*Limiter, error) {
	if v := reflect.ValueOf(client); client == nil || v.Kind() == reflect.Pointer && v.IsNil() {
		return nil, bucket.Invalid("client must not be nil")
	}
	c, err := configure(opts)
	if err != nil {
		return nil, err
	}
	if carrier, ok := client.(clock.Carrier); ok { // limitertest's
		c.clocks = carrier.Clocks()
	}
	l := newLimiter(c)
	l.redis = hot.New(fallback.New(fallback.Config{
		Config: remote.Config{Client: client, Script: script, Prefix: c.prefix, HashTags: c.hashTags, Timeout: c.timeout, Clock: c.clocks.Buckets},
		Policy: policies[c.fallback], Background: c.clocks.Background, Logger: c.logger, MaxKeys: c.maxKeys, FleetSize: c.fleetSize,
	}), c.clocks.Buckets, c.lease)
	return l, nil
}

func newLimiter(c config) *Limiter {
	l := &Limiter{config: c}
	l.queues = queue.New(forWaiters{l}, c.clocks.Buckets)
	return l
}

// Allow takes one token if the bucket has one.
func (l *Limiter) Allow(ctx context.Context, key string, limit Limit) (r Result, err error) {
	if l.local == nil || !l.allowPlain(ctx, &r, key, limit, 1, 1) {
		err = l.allowNow(ctx, &r, key, limit, 1, false)
	}
	return r, err
}

// AllowN takes n tokens if the bucket has that many. A cost of 0 is always allowed.
func (l *Limiter) AllowN(ctx context.Context, key string, limit Limit, n int64) (r Result, err error) {
	if l.local == nil || !l.allowPlain(ctx, &r, key, limit, n, n) {
		err = l.allowNow(ctx, &r, key, limit, n, false)
	}
	return r, err
}

// AllowUpTo takes as many tokens as there are, at most n. [Result.Taken] says how many.
// With none to take the call is denied, and RetryAfter is the time until there is one.
func (l *Limiter) AllowUpTo(ctx context.Context, key string, limit Limit, n int64) (r Result, err error) {
	if l.local == nil || !l.allowPlain(ctx, &r, key, limit, min(n, 1), n) {
		err = l.allowNow(ctx, &r, key, limit, n, true)
	}
	return r, err
}

// AllowAt is AllowN at a time on the caller's timeline, from 0 to 200 years. A time before the
// latest that the bucket has seen, denied calls included, gets [ErrTimeRegression].
func (l *Limiter) AllowAt(ctx context.Context, key string, limit Limit, n int64, now time.Duration) (r Result, err error) {
	ask := [1]bucket.Ask{{Strict: true}}
	if err = l.ask(&ask[0], key, limit, n, true); err != nil {
		return r, err
	}
	if ask[0].Now, err = bucket.Time(now); err == nil {
		err = l.allow(ctx, &r, &ask, limit)
	}
	return r, err
}

// Peek reports whether one token would be granted. It changes nothing.
func (l *Limiter) Peek(ctx context.Context, key string, limit Limit) (r Result, err error) {
	var a bucket.Ask
	if err = l.askNow(&a, key, limit, 1); err != nil {
		return r, err
	}
	o, err := l.peek(ctx, &a)
	if err == nil {
		r.set(&a, &o)
	}
	return r, err
}

// Inspect is Peek for a caller that does not know the limit. It also returns the one that the
// bucket is under, perhaps in another form: 60/min for 1/s capacity 60. For a key that has no
// bucket both are zero. A bucket on the caller's timeline is shown as of its last call.
func (l *Limiter) Inspect(ctx context.Context, key string) (limit Limit, r Result, err error) {
	var a bucket.Ask
	o, err := l.inspect(ctx, &a, key)
	if err == nil && o.State.Rule != nil {
		limit = limitOf(o.State.Rule)
		r.set(&a, &o)
	}
	return limit, r, err
}

// Reset makes the bucket full, and forgets its limit, its timeline and any pause. It needs Redis:
// in an outage it returns [ErrUnavailable]. A key that holds something else gets [ErrDamaged].
func (l *Limiter) Reset(ctx context.Context, key string) error {
	if err := l.readyFor(ctx, key); err != nil {
		return err
	}
	defer l.queues.Wake(key)
	if l.local != nil {
		l.local.Reset(key)
		return nil
	}
	return l.redis.Reset(ctx, key)
}

// Close releases waiters with [ErrClosed], returns leases, spends up to two seconds charging
// Redis for any outage, and stops all background work. It leaves the client open. Later calls get ErrClosed.
func (l *Limiter) Close() error {
	l.closing.Do(func() {
		l.closed.Store(true)
		l.queues.Close()
		if l.local != nil {
			l.local.Close()
		} else {
			l.redis.Close()
		}
	})
	return nil
}
