package tokenbucket

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// A Reservation is tokens that have been charged, and can still be given back or corrected.
// It is safe for concurrent use. Only the first Cancel or Settle counts; later ones do nothing.
// A reservation that gets neither stays charged as it is.
type Reservation struct {
	limiter  *Limiter
	keys     []string // of the requests
	asks     []bucket.Ask
	decision bucket.Decision
	results  Results
	done     atomic.Bool

	// Room for a single request, which spares it three allocations.
	oneKey     [1]string
	oneAsk     [1]bucket.Ask
	oneOutcome [1]bucket.Outcome
}

// Reserve charges the requests as [Limiter.AllowAll] does, if all can be met within maxWait. It
// does not block: the caller waits out [Reservation.Delay] before it proceeds.
//
// Every bucket is charged now. A wait on one limit holds no place on the others, so it delays
// nobody there, and the call may proceed beside a whole burst of theirs.
func (l *Limiter) Reserve(ctx context.Context, maxWait time.Duration, reqs ...Request) (*Reservation, error) {
	if maxWait < 0 {
		return nil, bucket.Invalid(fmt.Sprintf("maxWait must not be negative, got %v", maxWait))
	}
	r := &Reservation{limiter: l}
	var err error
	if r.asks, err = l.merge(reqs, r.oneAsk[:0]); err != nil {
		return nil, err
	}
	for i := range r.asks {
		r.asks[i].MaxWait = bucket.Micros(maxWait)
	}
	r.keys = slices.Grow(r.oneKey[:0], len(reqs))
	for i := range reqs {
		r.keys = append(r.keys, reqs[i].Key)
	}
	r.decision, err = l.decide(ctx, r.asks, r.oneOutcome[:0])
	if r.results = l.results(ctx, reqs, r.asks, r.decision, err); err != nil {
		return nil, err
	}
	return r, nil
}

// OK reports whether the tokens were charged.
func (r *Reservation) OK() bool { return r.decision.Granted() }

// Delay returns how long after Reserve returned the caller may proceed. If the reservation is not
// OK it is the wait that would have been needed, or [Never].
func (r *Reservation) Delay() time.Duration { return bucket.Duration(r.decision.Delay()) }

// Results returns the result of each request.
func (r *Reservation) Results() Results { return r.results }

// Cancel gives back as much as cannot make later calls exceed the limit. That is everything if no
// call has been granted since, nothing while others wait behind it or Redis is away, and otherwise
// what the bucket has not yet earned back. It works after ctx has ended.
//
// It is for work that never began. If some was done, call Settle with what that cost.
func (r *Reservation) Cancel(ctx context.Context) error {
	if !r.OK() {
		return nil
	}
	return r.finish(ctx, func(i int) bucket.Change {
		cancel := r.decision[i].Cancel()
		if cancel.LessEarned = true; cancel.Tokens == 0 {
			return nil
		}
		return cancel
	})
}

// Settle gives the real cost of each request, from 0 to 1e12. What was reserved beyond that is
// refunded, up to the capacity. A higher cost is charged even into debt, which later calls wait
// out. A bucket keeps the limit that it has by then. Settle works after ctx has ended, and if Redis
// is away the difference reaches it later. Once a [Quota]'s period has ended, nothing is refunded to the next.
//
// A reservation that is not OK charged nothing and cannot be settled: that is an [ErrInvalid].
func (r *Reservation) Settle(ctx context.Context, used ...int64) error {
	if !r.OK() {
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
	return r.finish(ctx, func(i int) bucket.Change {
		more := -r.asks[i].N
		for j, key := range r.keys {
			if key == r.asks[i].Key {
				more += used[j]
			}
		}
		if more == 0 {
			return nil
		}
		return bucket.Charge{Tokens: more, TakenFor: r.decision[i].TakenFor()}
	})
}

// finish applies each bucket's change, if it has one and the reservation is not finished yet.
func (r *Reservation) finish(ctx context.Context, changeFor func(i int) bucket.Change) error {
	l := r.limiter
	switch {
	case r.done.Swap(true):
		return nil
	case l.closed.Load():
		return ErrClosed
	}
	if l.redis != nil {
		ctx = context.WithoutCancel(ctx)
		if len(r.asks) > 1 {
			return r.amendTogether(ctx, changeFor)
		}
	}
	var firstErr error
	for i := range r.asks {
		if change := changeFor(i); change != nil {
			_, err := l.amend(ctx, r.asks[i].Target, change)
			firstErr = cmp.Or(firstErr, err)
		}
	}
	return firstErr
}

// amendTogether makes the changes side by side, so that they share a round trip.
func (r *Reservation) amendTogether(ctx context.Context, changeFor func(i int) bucket.Change) error {
	errs := make([]error, len(r.asks))
	var wg sync.WaitGroup
	for i := range r.asks {
		if change := changeFor(i); change != nil {
			wg.Go(func() { _, errs[i] = r.limiter.amend(ctx, r.asks[i].Target, change) })
		}
	}
	wg.Wait()
	return cmp.Or(errs...)
}
