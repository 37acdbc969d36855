package queue

import (
	"slices"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// giveBackPatience is how long a waiter that is leaving stays for its tokens to be given back.
// After that they go back without it.
const giveBackPatience = 25 * time.Millisecond

// A queue is the waiters for one key. One that is gone stays in its list until a step drops it.
type queue struct {
	*Set
	target   bucket.Target
	newLimit bool // the latest waiter brought the target's rule, and the bucket is not under it yet

	booked  []*waiter // charged to the bucket, in the order of their turns
	waiting []*waiter // behind those
	live    int       // waiters in either list that are not gone
	backlog int64     // tokens that those waiting need

	seen     bucket.Outcome // the bucket's latest answer
	seenAt   int64
	reviewAt int64 // when to check every deadline again

	stopTimer func() bool // nil while none is set
	timerAt   int64
	stepping  bool
	again     bool          // another step is due when this one ends
	rested    chan struct{} // if anybody asks: closed when the steps have ended
}

type waiter struct {
	queue    *queue
	n        int64
	deadline time.Time
	arrived  int64

	isBooked bool
	booking  bucket.Outcome
	turn     int64         // on the clock
	cancel   bucket.Cancel // undoes its booking
	slowed   bool          // it has lost a turn to a lower limit

	gone    bool // it has its answer, and done is closed
	done    chan struct{}
	outcome bucket.Outcome
	err     error
}

func isGone(w *waiter) bool { return w.gone }

func (w *waiter) book(o *bucket.Outcome, turn int64) {
	w.isBooked, w.booking, w.cancel, w.turn = true, *o, o.Cancel(), turn
}

// addBooked adds a waiter that has booked for itself.
func (q *queue) addBooked(w *waiter, o *bucket.Outcome) {
	w.book(o, w.arrived+o.Wait)
	if q.insertBooked(0, w); q.booked[len(q.booked)-1] == w {
		q.seen, q.seenAt = *o, w.arrived
	}
}

// insertBooked puts the waiters of one take in their place, at an index or after it. Takes that
// were in flight together may come back in any order.
func (q *queue) insertBooked(from int, ws ...*waiter) {
	i := len(q.booked)
	for i > from && q.booked[i-1].cancel.Due > ws[0].cancel.Due {
		i--
	}
	q.booked = slices.Insert(q.booked, i, ws...)
}

func (q *queue) addWaiting(w *waiter, rule *bucket.Rule) {
	q.target.Rule, q.newLimit = rule, q.newLimit || !rule.Same(q.seen.State.Rule)
	wait := q.estimate(q.backlog, w.n)
	if q.backlog += w.n; !q.newLimit { // or else the next step judges it, under the new limit
		q.refuseIfLate(w, wait)
	}
	if len(q.waiting) > 2*q.live && !q.stepping {
		q.waiting = slices.DeleteFunc(q.waiting, isGone)
	}
	q.waiting = append(q.waiting, w)
}

// estimate returns the wait for n tokens after so many more have been booked. Other instances can make it longer.
func (q *queue) estimate(ahead, n int64) int64 {
	wait := q.seen.WaitFor(ahead, n)
	if wait == bucket.Never {
		return wait
	}
	return max(wait-(q.clock.Now()-q.seenAt), 0)
}

// refuseIfLate refuses a waiter if a wait would outlast its deadline.
func (q *queue) refuseIfLate(w *waiter, wait int64) {
	if wait > patience(w.deadline) {
		q.refuse(w, wait)
	}
}

func (q *queue) refuse(w *waiter, wait int64) {
	o := q.seen
	o.Allowed, o.Taken, o.Wait = false, 0, wait
	q.answer(w, o, nil)
}

func (q *queue) fail(w *waiter, err error) { q.answer(w, bucket.Outcome{}, err) }

// answer ends a waiter's wait, unless it has ended.
func (q *queue) answer(w *waiter, o bucket.Outcome, err error) {
	if w.gone {
		return
	}
	if !w.isBooked {
		q.backlog -= w.n
	}
	w.gone, w.outcome, w.err = true, o, err
	q.live--
	q.waiters.Add(-1)
	close(w.done)
}

// leave is for a waiter whose context has ended.
func (q *queue) leave(w *waiter, err error) {
	q.mu.Lock()
	if w.gone {
		q.mu.Unlock()
		return
	}
	q.fail(w, err)
	q.schedule(q.nextStep())
	givesBack := w.isBooked && q.tailIsGone()
	if givesBack && q.rested == nil {
		q.rested = make(chan struct{})
	}
	rested := q.rested
	q.mu.Unlock()
	if givesBack {
		select {
		case <-rested:
		case <-time.After(giveBackPatience):
		}
	}
}

// tailIsGone reports whether the last booking can be given back.
func (q *queue) tailIsGone() bool { return len(q.booked) > 0 && q.booked[len(q.booked)-1].gone }
