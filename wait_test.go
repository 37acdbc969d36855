package tokenbucket_test

// Calls that wait.

import (
	"context"
	"runtime"
	"testing"
	"time"

	tb "github.com/tokenbucket/tokenbucket"
)

// A waiter is a call to Wait on another goroutine.
type waiter <-chan error

// block calls wait, and returns once that has ended or is blocked in l.
func block(l *tb.Limiter, wait func() error) waiter {
	done, before := make(chan error, 1), l.Stats().Waiters
	go func() { done <- wait() }()
	for len(done) == 0 && l.Stats().Waiters <= before {
		runtime.Gosched()
	}
	return done
}

func waitFor(ctx context.Context, e *env, l *tb.Limiter, lim tb.Limit) waiter {
	done := block(l, func() error { return l.Wait(ctx, "k", lim) })
	e.clock.Advance(0) // which returns once the queue has nothing more to do
	return done
}

// crowd starts n waiters at once, and returns when all are blocked. Their errors come in any order.
func crowd(ctx context.Context, e *env, l *tb.Limiter, lim tb.Limit, n int) waiter {
	done, goal := make(chan error, n), l.Stats().Waiters+n
	for range n {
		go func() { done <- l.Wait(ctx, "k", lim) }()
	}
	eventually(e, "the waiters block", func() bool { return l.Stats().Waiters == goal })
	e.clock.Advance(0)
	return done
}

// drained returns instances whose key "k" is empty.
func (e *env) drained(lim tb.Limit) (a, b *tb.Limiter) {
	a, b = e.instance(), e.instance()
	must(a.AllowN(ctx, "k", lim, int64(lim.Capacity)))
	return a, b
}

// blocked counts the waiters of some instances, which on a local backend are all one.
func (e *env) blocked(ls ...*tb.Limiter) (n int) {
	if e.connect == nil {
		ls = ls[:1]
	}
	for _, l := range ls {
		n += l.Stats().Waiters
	}
	return n
}

// proceedsAt requires one of the instances' waiters to be let go at a time, and none sooner.
func (e *env) proceedsAt(turn time.Duration, ls ...*tb.Limiter) {
	e.Helper()
	before := e.blocked(ls...)
	e.at(turn - us)
	equal(e, "waiters just before "+turn.String(), e.blocked(ls...), before)
	e.at(turn)
	equal(e, "waiters at "+turn.String(), e.blocked(ls...), before-1)
}

func TestWaitersProceedInTurn(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		lim := limit(1, 5, sec)
		a, b := e.drained(lim)
		ls, waiters := []*tb.Limiter{a, b, e.instance()}, map[*tb.Limiter][]waiter{}
		for k := range 100 {
			waiters[ls[k%3]] = append(waiters[ls[k%3]], waitFor(ctx, e, ls[k%3], lim))
		}
		for k := range 100 {
			e.proceedsAt(time.Duration(k+1)*200*ms, ls...)
			for l, own := range waiters {
				if l.Stats().Waiters < len(own) { // it must be the one that came first
					noError(e, <-own[0])
					waiters[l] = own[1:]
				}
			}
		}
	})
}

func TestSmallCostsDoNotOvertake(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		lim := limit(10, 1, sec)
		l, _ := e.drained(lim)
		var waiters []waiter
		for _, n := range []int64{10, 1, 10, 2} {
			waiters = append(waiters, block(l, func() error { return l.WaitN(ctx, "k", lim, n) }))
		}
		for i, turn := range []time.Duration{10 * sec, 11 * sec, 21 * sec, 23 * sec} {
			e.proceedsAt(turn, l)
			noError(e, <-waiters[i])
		}
	})
}

func TestNoInstanceIsStarved(t *testing.T) {
	on(t, everyRedis, func(e *env) {
		lim := tb.PerSecond(10)
		busy, late := e.drained(lim)
		crowd(ctx, e, busy, lim, 300)
		crowd(ctx, e, late, lim, 100)
		e.at(1200 * ms)
		// Of these 12 turns, the first crowd has booked between 7 and 10.
		between(e, "served of the latecomer after about a second", 100-late.Stats().Waiters, 1, 5)
		e.at(10 * sec)
		equal(e, "served in all", 400-e.blocked(busy, late), 100)
		between(e, "served of the latecomer", 100-late.Stats().Waiters, 30, 60)
	})
}

func TestHopelessWaitFailsAtOnce(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		lim := limit(1, 1, time.Hour)
		l, _ := e.drained(lim)
		within := func(d time.Duration) context.Context {
			hurried, cancel := context.WithTimeout(ctx, d)
			e.Cleanup(cancel)
			return hurried
		}
		isError(e, l.Wait(within(6*time.Minute), "k", lim), context.DeadlineExceeded)
		isError(e, l.WaitN(ctx, "k", lim, 2), tb.ErrExceedsCapacity)
		equal(e, "tokens", tokens(l, "k", lim), 0)

		crowd(ctx, e, l, lim, 3) // of which only the first is booked
		isError(e, l.Wait(within(239*time.Minute), "k", lim), context.DeadlineExceeded)
		isError(e, l.WaitN(ctx, "k", lim, 2), tb.ErrExceedsCapacity)
		noError(e, l.WaitN(ctx, "k", lim, 0))
		fourth := waitFor(within(241*time.Minute), e, l, lim)
		equal(e, "waiters", l.Stats().Waiters, 4)
		noError(e, l.Pause(ctx, "k", lim, 5*time.Hour))
		isError(e, <-fourth, context.DeadlineExceeded)
	})
}

func TestCancelledWaiterLetsNoTwoProceedTogether(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		lim := limit(1, 1, sec)
		l, other := e.drained(lim)
		forA, cancelA := context.WithCancel(ctx)
		a, b := waitFor(forA, e, l, lim), waitFor(ctx, e, other, lim)
		cancelA()
		isError(e, <-a, context.Canceled)
		d := waitFor(ctx, e, l, lim)

		turn := 2 * sec // on another instance, B was booked behind A
		if e.connect == nil {
			turn = sec
		}
		e.proceedsAt(turn, l, other)
		noError(e, <-b)
		e.proceedsAt(turn+sec, l, other)
		noError(e, <-d)
	})
}

func TestWaitersThatLeaveCostLittle(t *testing.T) {
	for name, leave := range map[string]func(*tb.Limiter, context.CancelFunc){
		"cancelled": func(_ *tb.Limiter, cancel context.CancelFunc) { cancel() },
		"closed":    func(l *tb.Limiter, _ context.CancelFunc) { l.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			on(t, everyRedis, func(e *env) {
				lim := tb.PerSecond(10)
				other, _ := e.drained(lim)
				for range 3 { // a restart loop
					l := e.instance()
					leaving, cancel := context.WithCancel(ctx)
					must(l.AllowUpTo(ctx, "k", lim, 10))
					done := crowd(leaving, e, l, lim, 1000)
					e.clock.Advance(500 * ms)
					between(e, "the wait if it were killed now", must(other.Peek(ctx, "k", lim)).RetryAfter, 100*ms, 1100*ms)
					leave(l, cancel)
					served := 0
					for range 1000 {
						if <-done == nil {
							served++
						}
					}
					equal(e, "served in half a second", served, 5)
					e.clock.Advance(0)
					equal(e, "the wait once they have left", must(other.Peek(ctx, "k", lim)).RetryAfter, 100*ms)
					cancel()
				}
			})
		})
	}
}

func TestCancelledCrowdLeavesASlowLimitAsItWas(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		lim := tb.PerHour(1)
		l, _ := e.drained(lim)
		leaving, cancel := context.WithCancel(ctx)
		done := crowd(leaving, e, l, lim, 700)
		cancel()
		for range 700 {
			isError(e, <-done, context.Canceled)
		}
		e.clock.Advance(0)
		equal(e, "tokens", tokens(l, "k", lim), 0)
	})
}

func TestWaitersObeyWhatComesLater(t *testing.T) {
	slow, fast := limit(1, 1, time.Minute), limit(1, 5, sec)
	for _, c := range []struct {
		name   string
		limit  tb.Limit
		change func(l *tb.Limiter) error
		first  [2]time.Duration // the earliest and the latest turn of the first waiter
		every  time.Duration
	}{
		{"a pause", fast, func(l *tb.Limiter) error { return l.Pause(ctx, "k", fast, 10*sec) }, [2]time.Duration{10 * sec, 10 * sec}, 200 * ms},
		{"a lower limit", fast, func(l *tb.Limiter) error { _, err := l.Allow(ctx, "k", slow); return err }, [2]time.Duration{time.Minute, time.Minute}, time.Minute},
		{"a higher limit", slow, func(l *tb.Limiter) error { _, err := l.Allow(ctx, "k", fast); return err }, [2]time.Duration{200 * ms, sec}, 200 * ms},
	} {
		t.Run(c.name, func(t *testing.T) {
			on(t, everyBackend, func(e *env) {
				l, other := e.drained(c.limit)
				crowd(ctx, e, l, c.limit, 12)
				noError(e, c.change(other))
				e.at(c.first[0] - us)
				equal(e, "waiters before the first turn", l.Stats().Waiters, 12)
				for e.at(c.first[0]); l.Stats().Waiters == 12; {
					e.clock.Advance(100 * ms)
				}
				between(e, "the first turn", e.clock.Elapsed(), c.first[0], c.first[1])
				for range 11 {
					e.proceedsAt(e.clock.Elapsed()+c.every, l)
				}
			})
		})
	}
}

func TestWaiterBringsItsLimitToTheQueue(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		l, _ := e.drained(tb.PerHour(1))
		crowd(ctx, e, l, tb.PerHour(1), 3)
		hurried, cancel := context.WithTimeout(ctx, time.Minute)
		defer cancel()
		noError(e, l.Wait(hurried, "k", tb.PerHour(100)))
		between(e, "tokens once all are through", tokens(l, "k", tb.PerHour(100)), 94, 95) // the old booking may be forfeit
	})
}

func TestWaitersUnderAlternatingLimitsGetThrough(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		limits := [2]tb.Limit{limit(1, 2, sec), limit(1, 4, sec)}
		l, other := e.drained(limits[0])
		crowd(ctx, e, l, limits[0], 20)
		for i := 0; l.Stats().Waiters > 0 && i < 300; i++ {
			must(other.AllowN(ctx, "k", limits[i%2], 0))
			e.clock.Advance(100 * ms)
		}
		between(e, "time for 20", e.clock.Elapsed(), 5*sec, 10*sec)
	})
}
