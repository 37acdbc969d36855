package tokenbucket

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// A Reservation is tokens that have been charged, and can still be given back or corrected.
// It is safe for concurrent use. Only the first Cancel or Settle counts; later ones do nothing.
// A reservation that gets neither stays charged as it is.
type Reservation struct {
	limiter *Limiter
	keys    []string // of the requests
	items   []bucket.Item
	results Results
	ok      bool
	delay   time.Duration
	done    atomic.Bool
}

// Reserve charges the requests as [Limiter.AllowAll] does, if all can be met within maxWait. It
// does not block: the caller waits out [Reservation.Delay] before it proceeds.
//
// Every bucket is charged as of the time when the call proceeds. So while one limit makes a call
// wait, the others hold its place, and callers that come later queue behind it there too.
func (l *Limiter) Reserve(ctx context.Context, maxWait time.Duration, reqs ...Request) (*Reservation, error) {
	if maxWait < 0 {
		return nil, bucket.Invalid(fmt.Sprintf("maxWait must not be negative, got %v", maxWait))
	}
	items, err := l.merge(reqs, nil)
	if err != nil {
		return nil, err
	}
	op := bucket.Op{MaxWait: waitLimit(maxWait)}
	if err := l.doNow(ctx, &op, items); err != nil {
		return nil, err
	}
	keys := make([]string, len(reqs))
	for i := range reqs {
		keys[i] = reqs[i].Key
	}
	return &Reservation{
		limiter: l, keys: keys, items: items,
		results: results(&op, items, reqs), ok: op.Granted, delay: bucket.Duration(op.Delay),
	}, nil
}

// OK reports whether the tokens were charged.
func (r *Reservation) OK() bool { return r.ok }

// Delay returns how long after Reserve returned the caller may proceed. If the reservation is not
// OK it is the wait that would have been needed, or [Never].
func (r *Reservation) Delay() time.Duration { return r.delay }

// Results returns the result of each request.
func (r *Reservation) Results() Results { return r.results }

// Cancel gives back as much as cannot make later calls exceed the limit. That is everything if no
// call has been granted since, nothing while others wait behind it or Redis is away, and otherwise
// what the bucket has not yet earned back. It works after ctx has ended.
func (r *Reservation) Cancel(ctx context.Context) error {
	if !r.ok || r.done.Swap(true) {
		return nil
	}
	if r.limiter.waiters.closed.Load() {
		return ErrClosed
	}
	return r.limiter.doNow(context.WithoutCancel(ctx), &bucket.Op{Kind: bucket.Cancel, Fade: true}, r.items)
}

// Settle gives the real cost of each request, from 0 to 1e12. What was reserved beyond that is
// refunded, up to the capacity. A higher cost is charged even into debt, which later calls wait
// out. It works after ctx has ended, and if Redis is away the difference reaches it later.
//
// A reservation that is not OK charged nothing and cannot be settled: that is an [ErrInvalid].
func (r *Reservation) Settle(ctx context.Context, used ...int64) error {
	if !r.ok {
		return bucket.Invalid("reservation is not OK, so there is nothing to settle")
	}
	if len(used) != len(r.keys) {
		return bucket.Invalid(fmt.Sprintf("used must have one cost for each of the %d requests, got %d", len(r.keys), len(used)))
	}
	for _, n := range used {
		if n < 0 || n > bucket.MaxCapacity {
			return bucket.Invalid(fmt.Sprintf("used cost must be from 0 to 1e12, got %d", n))
		}
	}
	if r.done.Swap(true) {
		return nil
	}
	for i := range r.items {
		r.items[i].Change = bucket.Charge(-r.items[i].N)
	}
	for i, key := range r.keys {
		r.items[indexOf(r.items, key)].Change.Charge.Whole += used[i]
	}
	items := slices.DeleteFunc(r.items, func(it bucket.Item) bool { return it.Change.Charge.Whole == 0 })
	if len(items) == 0 {
		return nil
	}
	return r.limiter.doNow(context.WithoutCancel(ctx), &bucket.Op{Kind: bucket.Adjust}, items)
}
