package queue

// What a queue does when its timer fires. Everything here runs with the Set locked.

import (
	"context"
	"slices"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

const (
	second = 1_000_000
	// horizon is the furthest turn that is booked behind another waiter of this process. A booking
	// aims at reach, so that it still fits if another instance gets in first.
	horizon = second
	reach   = horizon * 3 / 4
)

// schedule has a step run at a time, unless one will run sooner.
func (q *queue) schedule(at int64) {
	switch {
	case q.stepping:
		q.again = q.again || at <= q.clock.Now()
	case q.stopTimer == nil || at < q.timerAt && q.stopTimer():
		q.stopTimer, q.timerAt = q.clock.At(at, q.run), at
	}
}

// nextStep returns when there will be something to do.
func (q *queue) nextStep() int64 {
	if len(q.booked) == 0 || q.tailIsGone() || q.newLimit {
		return q.clock.Now()
	}
	// A long wait is looked into now and then, in case another instance has changed the bucket.
	first := q.booked[0]
	at := min(first.turn, q.seenAt+max(second, (q.seenAt-first.arrived)/60))
	if len(q.waiting) > 0 {
		at = min(at, q.seenAt+q.seen.WaitFor(0, min(q.waiting[0].n, q.seen.State.Rule.Cap.Whole))-reach)
	}
	return at
}

func (q *queue) run() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.stopTimer, q.stepping = nil, true
	for q.again = true; q.again; {
		q.again = false
		q.step()
		q.again = q.again || q.tailIsGone()
	}
	if q.stepping = false; q.rested != nil {
		close(q.rested)
		q.rested = nil
	}
	if q.live > 0 {
		q.schedule(q.nextStep())
	} else {
		delete(q.queues, q.target.Key)
		q.active.Done()
	}
}

// step gives back what it can, books whom it can, and lets go those whose turn has come.
func (q *queue) step() {
	last := len(q.booked)
	for last > 0 && q.booked[last-1].gone {
		last--
	}
	if q.giveBack(last); q.live == 0 {
		return
	}
	// If the bucket cannot be seen, those who have paid still go at their turns.
	if q.bookOrLook() {
		if q.outdated() {
			q.startOver()
			return
		}
		q.review()
	}
	for now := q.clock.Now(); len(q.booked) > 0 && q.booked[0].turn <= now; q.booked = q.booked[1:] {
		q.answer(q.booked[0], q.booked[0].booking, nil)
	}
}

// unlocked makes a round trip, and notes what it shows of the bucket.
func (q *queue) unlocked(trip func(context.Context) (bucket.Outcome, error)) (bucket.Outcome, error) {
	q.mu.Unlock()
	o, err := trip(context.Background())
	q.mu.Lock()
	if now := q.clock.Now(); err == nil && o.State.Rule != nil {
		q.seen, q.seenAt = o, now
	} else {
		q.seen.State, q.seenAt = q.seen.State.At(q.seen.State.Stamp+now-q.seenAt), now
	}
	return o, err
}

// giveBack drops the bookings from an index on. The bucket takes back only those that nobody is
// booked behind, which at best is the last unbroken run of them.
func (q *queue) giveBack(from int) {
	dropped, t := q.booked[from:], q.target
	if q.booked = q.booked[:from:from]; len(dropped) == 0 {
		return
	}
	last := dropped[len(dropped)-1]
	run := last.cancel
	t.Rule = last.booking.State.Rule
	for _, w := range slices.Backward(dropped[:len(dropped)-1]) {
		if w.cancel.Due != run.PrevDue || w.cancel.InRedis != run.InRedis {
			break
		}
		run.Tokens, run.Forfeit, run.PrevDue = run.Tokens+w.cancel.Tokens, run.Forfeit+w.cancel.Forfeit, w.cancel.PrevDue
	}
	run.LessEarned = true
	_, _ = q.unlocked(func(ctx context.Context) (bucket.Outcome, error) { return q.buckets.Amend(ctx, t, run) }) // or else they are forfeit
}

// bookOrLook makes one call to the bucket, and reports whether it answered.
func (q *queue) bookOrLook() bool {
	ask := bucket.Ask{Target: q.target, N: 1, MaxWait: horizon, KeepLimit: !q.newLimit}
	group := q.nextGroup()
	if q.newLimit {
		q.newLimit, q.reviewAt = false, 0
	}
	if len(group) == 0 {
		ask.KeepLimit = true
		_, err := q.unlocked(func(ctx context.Context) (bucket.Outcome, error) { return q.buckets.Peek(ctx, ask) })
		return err == nil
	}

	for _, w := range group[:len(group)-1] {
		ask.Ahead += w.n
	}
	ask.N = group[len(group)-1].n
	before := len(q.booked)
	alone := before == 0 && len(group) == 1
	if alone {
		ask.MaxWait = patience(group[0].deadline)
	}
	o, err := q.unlocked(func(ctx context.Context) (bucket.Outcome, error) { return q.buckets.Take(ctx, ask) })
	switch {
	case err != nil:
		for _, w := range group {
			q.fail(w, err)
		}
	case o.Allowed:
		q.book(group, &o, before)
	case alone:
		q.refuse(group[0], o.Wait)
	}
	return err == nil
}

// nextGroup returns those at the front of the waiting list whose turn seems to be within reach.
// The first is among them in any case if nobody is booked, or if the bucket has to hear of a new limit.
func (q *queue) nextGroup() (group []*waiter) {
	for len(q.waiting) > 0 && q.waiting[0].gone {
		q.waiting = q.waiting[1:]
	}
	var ahead int64
	for _, w := range q.waiting {
		wait := q.estimate(ahead, w.n)
		if !q.newLimit {
			q.refuseIfLate(w, wait)
		}
		if w.gone {
			continue
		}
		inAnyCase := len(group) == 0 && (len(q.booked) == 0 || q.newLimit)
		full := ahead > bucket.MaxCapacity || ahead > 0 && q.seen.State.Rule.Calendar != nil // a quota books one at a time
		if !inAnyCase && (q.newLimit || wait > reach || full) {
			break
		}
		group, ahead = append(group, w), ahead+w.n
	}
	return group
}

// book gives each of a group its turn within the take that was granted to them all. They go
// behind the waiters that were booked before it, who number before.
func (q *queue) book(group []*waiter, o *bucket.Outcome, before int) {
	last := group[len(group)-1]
	q.waiting = q.waiting[slices.Index(q.waiting, last)+1:]
	ahead, prevDue, lastWait := -o.Taken, o.PrevDue, o.WaitFor(-last.n, last.n)
	for _, w := range group {
		sooner := max(lastWait-o.WaitFor(ahead, w.n), 0)
		w.book(o, q.seenAt+o.Wait-sooner)
		w.booking.Taken, w.cancel.Tokens = w.n, w.n
		w.cancel.Due, w.cancel.PrevDue = o.State.Due-sooner, prevDue
		if !w.gone {
			q.backlog -= w.n
		}
		ahead, prevDue = ahead+w.n, w.cancel.Due
	}
	q.insertBooked(before, group...)
}

// outdated reports whether the bucket has changed so that the bookings no longer suit it.
func (q *queue) outdated() bool {
	if len(q.booked) == 0 {
		return false
	}
	first, now := q.booked[0], &q.seen.State
	// The times of a share in an outage cannot be compared with Redis's.
	paused := now.Pause > 0 && (now.Stamp+now.Pause > first.cancel.Due || q.seen.InRedis != first.cancel.InRedis)
	soonerAfresh := q.seenAt+q.seen.Wait < first.turn
	if now.Rule.Calendar != nil { // a new call may share the start of a period, and be sooner only by a reply's delay
		soonerAfresh = q.seenAt+q.seen.Wait+horizon < first.turn
	}
	// Only once, since in a rolling deploy two limits take turns.
	slower := !first.slowed && now.Rule.Slower(first.booking.State.Rule)
	return paused || soonerAfresh || slower
}

// startOver cancels every booking, and has the next step book again.
func (q *queue) startOver() {
	again := slices.DeleteFunc(slices.Clone(q.booked), isGone)
	for _, w := range again {
		w.isBooked, w.slowed = false, w.slowed || q.seen.State.Rule.Slower(w.booking.State.Rule)
		q.backlog += w.n
	}
	q.waiting, q.reviewAt, q.again = append(again, q.waiting...), 0, true
	q.giveBack(0)
}

// review refuses the waiters who can no longer meet their deadlines. A long queue is reviewed less often.
func (q *queue) review() {
	if q.seenAt < q.reviewAt || q.newLimit {
		return
	}
	for _, w := range q.booked {
		q.refuseIfLate(w, w.turn-q.seenAt)
	}
	var ahead int64
	for _, w := range q.waiting {
		if q.refuseIfLate(w, q.estimate(ahead, w.n)); !w.gone {
			ahead += w.n
		}
	}
	q.waiting = slices.DeleteFunc(q.waiting, isGone)
	q.reviewAt = q.seenAt + 10*int64(q.live)
}
