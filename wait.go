package tokenbucket

import (
	"context"
	"fmt"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// Wait is WaitN for one token.
func (l *Limiter) Wait(ctx context.Context, key string, limit Limit) error {
	return l.WaitN(ctx, key, limit, 1)
}

// WaitN blocks until it has taken n tokens. An instance's waiters are served in the order in which
// they came, and instances take turns. Waiters obey a pause or a change of limit that comes later.
//
// Once it is clear that the wait would outlast the context's deadline, which is usually at once,
// it fails with an error that matches [context.DeadlineExceeded]. A cost above the capacity gets
// [ErrExceedsCapacity]. Only the first waiter and those whose turn is within a second have been
// charged, so waiters that leave cost the others little.
func (l *Limiter) WaitN(ctx context.Context, key string, limit Limit, n int64) error {
	var a bucket.Ask
	err := l.ask(&a, key, limit, n, l.config.ownClock != nil)
	if err == nil {
		err = l.switches.check(key, limit, l.config.clocks.Buckets)
	}
	if err != nil {
		return err
	}
	var o bucket.Outcome
	switch err = l.ready(ctx); {
	case err != nil:
	case limit == Unlimited:
		o = unlimited(a.N)
	default:
		o, err = l.queues.Wait(ctx, a.Target, a.N)
	}
	l.counts.add(bucket.Decision{o}, err)
	var r Result
	if err == nil && l.config.observe != nil {
		r.set(&a, &o)
	}
	l.observe(ctx, key, limit, &r, err)
	return waitError(&o, err)
}

func waitError(o *bucket.Outcome, err error) error {
	switch {
	case err != nil || o.Allowed:
		return err
	case o.Wait == bucket.Never:
		return ErrExceedsCapacity
	}
	return fmt.Errorf("tokenbucket: a wait of %v is too long: %w", bucket.Duration(o.Wait), context.DeadlineExceeded)
}

func only(d bucket.Decision, err error) (bucket.Outcome, error) {
	if err != nil {
		return bucket.Outcome{}, err
	}
	return d[0], nil
}

// forWaiters is a Limiter as its queues see it.
type forWaiters struct{ l *Limiter }

func (w forWaiters) Take(ctx context.Context, a bucket.Ask) (o bucket.Outcome, err error) {
	if err = w.l.stamp(&a.Target); err != nil {
		return o, err
	}
	return only(w.l.take(ctx, []bucket.Ask{a}, make(bucket.Decision, 0, 1)))
}

func (w forWaiters) Peek(ctx context.Context, a bucket.Ask) (o bucket.Outcome, err error) {
	if err = w.l.stamp(&a.Target); err != nil {
		return o, err
	}
	return w.l.peek(ctx, &a)
}

func (w forWaiters) Amend(ctx context.Context, t bucket.Target, change bucket.Change) (bucket.Outcome, error) {
	return w.l.amend(ctx, t, change)
}
