package tokenbucket

import (
	"context"
	"sync"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/clock"
	"github.com/tokenbucket/tokenbucket/internal/memory"
)

// NewLocal returns a Limiter whose buckets are in this process. It decides exactly as one from
// [New] does, drops buckets once they are full, and holds at most [WithMaxKeys] of them.
func NewLocal(opts ...Option) (*Limiter, error) {
	l, err := newLimiter(opts)
	if err != nil {
		return nil, err
	}
	l.local = memory.New[struct{}](l.settings.MaxKeys, l.clock)
	return l, nil
}

// takeKnown is a short cut for the commonest call on a local limiter: a key that is already under
// the same limit, which is therefore valid. It reports false, having done nothing, for any other.
func (l *Limiter) takeKnown(ctx context.Context, key string, limit Limit, n int64, r *Result) bool {
	if n < 0 || l.ownClock() || l.settings.Observe != nil || l.waiters.closed.Load() || ctx.Err() != nil {
		return false
	}
	now := l.clock.Now()
	e := l.local.TryLock(key)
	if e == nil {
		return false
	}
	s := &e.State
	known := s.Rule.Limit == bucket.Limit(limit) && !s.Rule.Own
	if known {
		s.Advance(s.Rule, now)
		r.Allowed, r.Source = s.Take(n), SourceLocal
		r.setBalance(s)
		if c := l.counts.mine(); r.Allowed {
			r.Taken = n
			c.allowed[SourceLocal].Add(1)
		} else {
			r.RetryAfter = bucket.Duration(s.Wait(n, 1))
			c.denied[SourceLocal].Add(1)
			e.Used(true)
		}
	}
	l.local.Unlock(e)
	return known
}

// A Bucket is one bucket in this process. It is safe for concurrent use.
//
// Its first call chooses its timeline: AllowAt the caller's, any other the monotonic clock.
type Bucket struct {
	clock       *clock.Clock
	shared, own *bucket.Rule
	_           [40]byte

	// These have a cache line to themselves, the only one that cores pass around.
	mu    sync.Mutex
	state bucket.State
	_     [16]byte
}

// NewBucket returns a full bucket.
func NewBucket(limit Limit) (*Bucket, error) {
	shared, err := bucket.Compile(bucket.Limit(limit), false)
	if err != nil {
		return nil, err
	}
	return &Bucket{clock: clock.New(nil), shared: shared, own: shared.OnOwnTimeline()}, nil
}

// Allow takes one token if there is one. It reports false on a bucket that AllowAt has used.
func (b *Bucket) Allow() bool {
	now := b.clock.Now()
	b.mu.Lock()
	ok := b.state.Rule != b.own
	if ok {
		b.state.Advance(b.shared, now)
		ok = b.state.Take(1)
	}
	b.mu.Unlock()
	return ok
}

// AllowN takes n tokens if there are that many.
func (b *Bucket) AllowN(n int64) (Result, error) {
	return b.allow(&bucket.Op{Now: b.clock.Now()}, b.shared, n)
}

// AllowAt is AllowN on the caller's timeline, as in [Limiter.AllowAt].
func (b *Bucket) AllowAt(n int64, now time.Duration) (Result, error) {
	at, err := bucket.Time(now)
	if err != nil {
		return Result{}, err
	}
	return b.allow(&bucket.Op{Now: at, Strict: true}, b.own, n)
}

// Wait is WaitN for one token.
func (b *Bucket) Wait(ctx context.Context) error { return b.WaitN(ctx, 1) }

// WaitN takes n tokens and blocks until they are due, as in [Limiter.WaitN].
func (b *Bucket) WaitN(ctx context.Context, n int64) error {
	n, err := bucket.Cost(n)
	if err != nil {
		return err
	}
	return wait(ctx, b, b.clock, nil, []bucket.Item{{Rule: b.shared, N: n}})
}

func (b *Bucket) allow(op *bucket.Op, rule *bucket.Rule, n int64) (r Result, err error) {
	items := [1]bucket.Item{{Rule: rule}}
	if items[0].N, err = bucket.Cost(n); err != nil {
		return r, err
	}
	if err = b.do(op, items[:]); err == nil {
		r.set(op, &items[0])
	}
	return r, err
}

func (b *Bucket) doNow(ctx context.Context, op *bucket.Op, items []bucket.Item) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	op.Now = b.clock.Now()
	return b.do(op, items)
}

func (b *Bucket) do(op *bucket.Op, items []bucket.Item) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	it := &items[0]
	it.State, it.Source = b.state, bucket.FromLocal
	err := op.Apply(items)
	b.state = it.State
	return err
}
