package tokenbucket

import (
	"context"
	"fmt"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// Charge takes n tokens, from 0 to 1e12, even into debt, which later calls wait out. With [Limiter.Refund]
// it lets a worker settle what another process estimated.
//
// As with [Reservation.Settle], it works after ctx has ended, it is never applied twice, and if Redis
// is away it reaches it later. The limit is used only if the key has no bucket yet.
func (l *Limiter) Charge(ctx context.Context, key string, limit Limit, n int64) (Result, error) {
	r, err := l.charge(ctx, key, limit, n, n)
	if err == nil {
		r.Taken = n
	}
	return r, err
}

// Refund is [Limiter.Charge] in reverse: it gives back n tokens, up to the capacity. On a [Quota]
// they go to the present period, whenever they were taken.
func (l *Limiter) Refund(ctx context.Context, key string, limit Limit, n int64) (Result, error) {
	defer l.queues.Wake(key)
	return l.charge(ctx, key, limit, n, -n)
}

func (l *Limiter) charge(ctx context.Context, key string, limit Limit, n, tokens int64) (r Result, err error) {
	var a bucket.Ask
	switch err = l.askNow(&a, key, limit, n); {
	case err != nil:
		return r, err
	case n > bucket.MaxCapacity:
		return r, bucket.Invalid(fmt.Sprintf("cost n must be at most 1e12, got %d", n))
	case l.closed.Load():
		return r, ErrClosed
	}
	o, err := l.amend(context.WithoutCancel(ctx), a.Target, bucket.Charge{Tokens: tokens})
	if a.N = 1; err == nil { // so that the bucket is described under the limit that it has
		r.set(&a, &o)
	}
	return r, err
}
