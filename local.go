package tokenbucket

import (
	"cmp"
	"context"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/clock"
	"github.com/tokenbucket/tokenbucket/internal/memory"
	"github.com/tokenbucket/tokenbucket/internal/queue"
)

// NewLocal returns a Limiter whose buckets are in this process. It decides exactly as one from
// [New] does, drops buckets once they are full, and holds at most [WithMaxKeys] of them.
func NewLocal(opts ...Option) (*Limiter, error) {
	c, err := configure(opts)
	if err != nil {
		return nil, err
	}
	l := newLimiter(c)
	l.local = memory.New[struct{}](c.maxKeys, c.clocks.Buckets, nil)
	return l, nil
}

// allowPlain is a short cut for a local bucket that is already under the call's limit, which is therefore
// valid. It reports false, having done nothing, for any other call.
func (l *Limiter) allowPlain(ctx context.Context, r *Result, key string, limit Limit, least, most int64) bool {
	if l.config.ownClock != nil || l.config.observe != nil || l.switches.watching(key) || l.ready(ctx) != nil {
		return false
	}
	now := l.config.clocks.Buckets.Now()
	e := l.local.TryLock(key)
	if e == nil {
		return false
	}
	rule := e.PlainRule()
	if rule == nil || *rule.Origin.(*Limit) != limit || least <= 0 || least > rule.Cap.Whole {
		e.Unlock()
		return false
	}
	var periodLeft int64
	if rule.Calendar != nil {
		if periodLeft = e.LeftInPeriod(now, l.config.clocks.Buckets.Epoch(now)); periodLeft == 0 {
			e.Unlock()
			return false
		}
	}
	taken, left := e.TakePlain(now, least, most)
	e.Unlock()

	until := func(goal bucket.Amount) int64 {
		if periodLeft > 0 {
			return periodLeft
		}
		return rule.Until(left, goal)
	}
	r.Allowed, r.Taken, r.Source = taken > 0, taken, SourceLocal
	if c := l.counts.mine(); r.Allowed {
		c.allowed[SourceLocal].Add(1)
	} else {
		c.denied[SourceLocal].Add(1)
		r.RetryAfter = bucket.Duration(until(bucket.Amount{Whole: least}))
	}
	r.setBalance(rule, left, until(rule.Cap))
	return true
}

// A Bucket is one bucket in this process. It is safe for concurrent use.
//
// Its first call chooses its timeline: AllowAt the caller's, any other the monotonic clock.
type Bucket struct {
	clock       *clock.Real
	shared, own *bucket.Rule
	queues      *queue.Set
	_           [32]byte

	entry memory.Entry[struct{}] // has a cache line to itself, the only one that cores pass around
}

// NewBucket returns a full bucket.
func NewBucket(limit Limit) (*Bucket, error) {
	if err := limit.Validate(); err != nil {
		return nil, err
	}
	b := &Bucket{clock: clock.New(), shared: bucket.Unlimited, own: bucket.Unlimited}
	if limit != Unlimited {
		b.shared, b.own = new(limit.compile(false)), new(limit.compile(true))
	}
	b.queues = queue.New(bucketForWaiters{b}, b.clock)
	return b, nil
}

// Allow takes one token if there is one. It reports false on a bucket that AllowAt has used.
func (b *Bucket) Allow() bool {
	now := b.clock.Now()
	b.entry.Lock()
	if rule := b.entry.PlainRule(); rule != nil && (rule.Calendar == nil || b.entry.LeftInPeriod(now, b.clock.Epoch(now)) > 0) {
		taken, _ := b.entry.TakePlain(now, 1, 1)
		b.entry.Unlock()
		return taken > 0
	}
	b.entry.Unlock()
	r, _ := b.AllowN(1)
	return r.Allowed
}

// AllowN takes n tokens if there are that many.
func (b *Bucket) AllowN(n int64) (Result, error) {
	return b.allow(bucket.Ask{Target: bucket.Target{Rule: b.shared, Now: b.clock.Now()}}, n)
}

// AllowAt is AllowN on the caller's timeline, as in [Limiter.AllowAt].
func (b *Bucket) AllowAt(n int64, now time.Duration) (Result, error) {
	at, err := bucket.Time(now)
	if err != nil {
		return Result{}, err
	}
	return b.allow(bucket.Ask{Target: bucket.Target{Rule: b.own, Now: at}, Strict: true}, n)
}

// Wait is WaitN for one token.
func (b *Bucket) Wait(ctx context.Context) error { return b.WaitN(ctx, 1) }

// WaitN blocks until it has taken n tokens, as in [Limiter.WaitN].
func (b *Bucket) WaitN(ctx context.Context, n int64) error {
	n, err := bucket.Cost(n)
	if err = cmp.Or(err, ctx.Err()); err != nil {
		return err
	}
	o, err := b.queues.Wait(ctx, bucket.Target{Rule: b.shared}, n)
	return waitError(&o, err)
}

func (b *Bucket) allow(a bucket.Ask, n int64) (r Result, err error) {
	if a.N, err = bucket.Cost(n); err != nil {
		return r, err
	} else if a.Rule == bucket.Unlimited {
		a.N = n
	}
	d, err := b.take(a, make(bucket.Decision, 0, 1))
	if err == nil {
		r.set(&a, &d[0])
	}
	return r, err
}

func (b *Bucket) take(a bucket.Ask, into bucket.Decision) (bucket.Decision, error) {
	if a.Rule == bucket.Unlimited {
		return append(into, unlimited(a.N)), nil
	}
	setEpoch(&a.Target, b.clock)
	b.entry.Lock()
	defer b.entry.Unlock()
	return memory.Take([]*memory.Entry[struct{}]{&b.entry}, []bucket.Ask{a}, into)
}

// bucketForWaiters is a Bucket as its queue sees it.
type bucketForWaiters struct{ *Bucket }

func (b bucketForWaiters) Take(_ context.Context, a bucket.Ask) (bucket.Outcome, error) {
	a.Now = b.clock.Now()
	return only(b.take(a, make(bucket.Decision, 0, 1)))
}

func (b bucketForWaiters) Peek(_ context.Context, a bucket.Ask) (bucket.Outcome, error) {
	a.Now = b.clock.Now()
	setEpoch(&a.Target, b.clock)
	b.entry.Lock()
	defer b.entry.Unlock()
	return bucket.Peek(b.entry.Load(), &a)
}

func (b bucketForWaiters) Amend(_ context.Context, t bucket.Target, change bucket.Change) (bucket.Outcome, error) {
	t.Now = b.clock.Now()
	setEpoch(&t, b.clock)
	b.entry.Lock()
	defer b.entry.Unlock()
	return b.entry.Amend(t, change)
}
