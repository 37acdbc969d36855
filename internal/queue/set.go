// Package queue is where calls wait for tokens, first come first served, in their own process.
//
// Booking every waiter in the bucket would be simplest, but then waiters who leave, or die with
// their process, block the key for everyone. So a queue books only its first waiter and those
// whose turn is within a second. Before it lets any go it looks at the bucket again, in case that
// has been paused or given another limit.
package queue

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/clock"
)

// Buckets is where the tokens come from. Its methods set the target's time to the present.
type Buckets interface {
	Take(context.Context, bucket.Ask) (bucket.Outcome, error)
	Peek(context.Context, bucket.Ask) (bucket.Outcome, error)
	Amend(context.Context, bucket.Target, bucket.Change) (bucket.Outcome, error)
}

// A Set has a queue for each key that has waiters. It is safe for concurrent use.
type Set struct {
	buckets Buckets
	clock   clock.Clock
	waiters atomic.Int64 // changed under mu, which calls skip while it is 0

	mu     sync.Mutex // guards the queues too, and is never held across a round trip
	queues map[string]*queue
	closed bool
	active sync.WaitGroup // of the queues
}

// New returns an empty Set.
func New(b Buckets, c clock.Clock) *Set {
	return &Set{buckets: b, clock: c, queues: map[string]*queue{}}
}

// Waiters returns the number of calls that are blocked.
func (s *Set) Waiters() int {
	s.mu.Lock() // so that whoever sees a waiter counted finds its timer set
	defer s.mu.Unlock()
	return int(s.waiters.Load())
}

// Wait takes n tokens and blocks until they are due. As soon as it is clear that they cannot be
// had before the context's deadline, it returns an outcome that is not Allowed.
func (s *Set) Wait(ctx context.Context, t bucket.Target, n int64) (bucket.Outcome, error) {
	deadline, _ := ctx.Deadline()
	var w *waiter
	if n > 0 && s.waiters.Load() > 0 {
		w = s.join(t, n, deadline, nil)
	}
	if w == nil { // with nobody ahead, the call can book for itself
		o, err := s.buckets.Take(ctx, bucket.Ask{Target: t, N: n, MaxWait: min(patience(deadline), horizon)})
		if err != nil || o.Allowed && o.Wait == 0 || !o.Allowed && o.Wait > patience(deadline) {
			return o, err
		}
		if w = s.join(t, n, deadline, &o); w == nil {
			return bucket.Outcome{}, bucket.ErrClosed
		}
	}
	select {
	case <-w.done:
	case <-ctx.Done():
		w.queue.leave(w, ctx.Err())
	}
	return w.outcome, w.err
}

// join puts a waiter in its key's queue. tried is the bucket's answer if the waiter has asked it
// already, and only then is a queue started. It returns nil if there is none, or the Set is closed.
func (s *Set) join(t bucket.Target, n int64, deadline time.Time, tried *bucket.Outcome) *waiter {
	s.mu.Lock()
	defer s.mu.Unlock()
	q := s.queues[t.Key]
	if s.closed || q == nil && tried == nil {
		return nil
	}
	if q == nil {
		q = &queue{Set: s, target: t, seen: *tried, seenAt: s.clock.Now()}
		s.queues[t.Key] = q
		s.active.Add(1)
	}
	w := &waiter{queue: q, n: n, deadline: deadline, arrived: s.clock.Now(), done: make(chan struct{})}
	q.live++
	s.waiters.Add(1)
	if tried != nil && tried.Allowed {
		q.addBooked(w, tried)
	} else {
		q.addWaiting(w, t.Rule)
	}
	q.schedule(q.nextStep())
	return w
}

// patience returns the longest wait that ends by a deadline, which is zero if there is none.
func patience(deadline time.Time) int64 {
	if deadline.IsZero() {
		return bucket.MaxWait
	}
	return bucket.Micros(time.Until(deadline))
}

// Wake has a key's waiters look at their bucket now, since this process has changed it.
func (s *Set) Wake(key string) {
	if s.waiters.Load() == 0 {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if q := s.queues[key]; q != nil {
		q.reviewAt = 0
		q.schedule(s.clock.Now())
	}
}

// Close fails every waiter with ErrClosed, and returns when their tokens have been given back.
func (s *Set) Close() {
	s.mu.Lock()
	s.closed = true
	for _, q := range s.queues {
		for _, w := range slices.Concat(q.booked, q.waiting) {
			q.fail(w, bucket.ErrClosed)
		}
		q.schedule(s.clock.Now())
	}
	s.mu.Unlock()
	s.active.Wait()
}
