package tokenbucket_test

// A key whose limit changes.

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	tb "github.com/tokenbucket/tokenbucket"
)

func storedLimit(e *env, l *tb.Limiter, key string) tb.Limit {
	e.Helper()
	lim, _, err := l.Inspect(ctx, key)
	noError(e, err)
	return lim
}

func TestUseSurvivesAChange(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		l := e.instance()
		must(l.Allow(ctx, "k", limit(100, 1, sec)))
		equal(e, "left of a lower capacity", must(l.Allow(ctx, "k", limit(10, 1, sec))).Tokens, 8)
		equal(e, "left of a higher capacity", must(l.Allow(ctx, "k", limit(50, 1, sec))).Tokens, 47)

		must(l.Allow(ctx, "upgraded", tb.PerHour(20)))
		equal(e, "admitted after an upgrade", admitted(100, "upgraded", tb.PerHour(10_000), l), 100)

		must(l.AllowN(ctx, "faster", limit(100, 1, sec), 100))
		e.at(5 * sec)
		equal(e, "earned at the old rate", must(l.AllowN(ctx, "faster", limit(100, 10, sec), 0)).Tokens, 5)
		e.at(6 * sec)
		equal(e, "then at the new", tokens(l, "faster", limit(100, 10, sec)), 15)
	})
}

func TestDowngradeLeavesOneCapacityOfDebt(t *testing.T) {
	// The second would take a month to earn back what is used.
	for _, high := range []tb.Limit{tb.PerHour(10_000), limit(10_000, 10_000, 30*day)} {
		on(t, everyBackend, func(e *env) {
			l, low := e.instance(), tb.PerHour(20)
			admitted(21, "k", low, l)
			equal(e, "raised", tokens(l, "k", high), 9980)
			must(l.AllowN(ctx, "k", high, 8980))

			equal(e, "a cost of nothing shows", must(l.AllowN(ctx, "k", low, 0)).Tokens, -20)
			equal(e, "and leaves the limit", storedLimit(e, l, "k").Capacity, 10_000)
			equal(e, "lowered", must(l.Allow(ctx, "k", low)).RetryAfter, 63*time.Minute)
			equal(e, "under the higher limit still", tokens(l, "k", high), 1000)
			for range 30 {
				noError(e, must(l.Reserve(ctx, day, tb.Request{Key: "k", Limit: low, N: 1})).Cancel(ctx))
			}
			e.at(63*time.Minute - us)
			equal(e, "too soon", admitted(1, "k", low, l), 0)
			e.at(63 * time.Minute)
			equal(e, "on time", admitted(2, "k", low, l), 1)
		})
	}
}

func TestDebtThatWasRunUpSurvivesAnUpgrade(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		l := e.instance()
		noError(e, must(l.Reserve(ctx, 0, tb.Request{Key: "k", Limit: tb.PerDay(10), N: 1})).Settle(ctx, 500))
		equal(e, "tokens", must(l.Allow(ctx, "k", tb.PerDay(20))).Tokens, -480)
	})
}

func TestAlternatingLimitsAdmitNoMoreThanTheLarger(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		before, after := e.instance(), e.instance()
		for _, c := range []struct{ high, cost int64 }{{30, 1}, {10_000, 99}} {
			key, total := fmt.Sprint(c.high), int64(0)
			round := func() {
				total += must(before.Allow(ctx, key, tb.PerHour(20))).Taken
				total += must(after.AllowUpTo(ctx, key, tb.PerHour(float64(c.high)), c.cost)).Taken
			}
			for range 120 {
				round()
			}
			equal(e, "admitted at one instant", total, c.high)
			for range 120 {
				e.clock.Advance(time.Minute)
				round()
			}
			between(e, "admitted in two more hours", total-c.high, 40, 2*c.high)
		}
	})
}

func TestOnlyATakeChangesTheLimit(t *testing.T) {
	ends := map[string]func(*tb.Reservation) error{
		"Settle": func(r *tb.Reservation) error { return r.Settle(ctx, 0) },
		"Cancel": func(r *tb.Reservation) error { return r.Cancel(ctx) },
	}
	on(t, everyBackend, func(e *env) {
		l := e.instance()
		r := must(l.Reserve(ctx, 0, tb.Request{Key: "raised", Limit: tb.PerDay(10_000), N: 4000}))
		must(l.AllowN(ctx, "raised", tb.PerDay(1e6), 0))
		noError(e, r.Settle(ctx, 3000))
		noError(e, l.Pause(ctx, "raised", tb.PerDay(10_000), 0))
		equal(e, "limit", storedLimit(e, l, "raised"), tb.PerDay(1e6))
		equal(e, "tokens", tokens(l, "raised", tb.PerDay(1e6)), 997_000)

		for name, end := range ends {
			for _, n := range []int64{10, 1000} { // the second is more than the new limit counts as debt
				key := fmt.Sprint(name, n)
				r := must(l.Reserve(ctx, 0, tb.Request{Key: key, Limit: tb.PerSecond(1000), N: n}))
				taken := must(l.Allow(ctx, key, tb.PerDay(100))).Taken
				noError(e, end(r))
				equal(e, "limit after "+name, storedLimit(e, l, key), tb.PerDay(100))
				equal(e, "tokens", must(l.AllowUpTo(ctx, key, tb.PerDay(100), 1000)).Taken, 100-taken)
				e.clock.Advance(864 * sec)
				equal(e, "refill", tokens(l, key, tb.PerDay(100)), 1)
			}
		}
	})
}

func TestTwoLimitsOnOneKeyAreRefused(t *testing.T) {
	for _, pair := range [][2]tb.Limit{
		{tb.PerHour(100), tb.PerSecond(10)}, {tb.PerSecond(10), tb.PerHour(1e6)}, {limit(100, 1, sec), limit(10, 10, sec)},
	} {
		on(t, everyBackend, func(e *env) {
			l := e.instance()
			for _, gap := range []time.Duration{0, sec, time.Minute} {
				key := "secret" + gap.String()
				for request := 1; request <= 20; request++ {
					e.clock.Advance(gap)
					before := must(l.Allow(ctx, key, pair[0])).Tokens
					_, err := l.Allow(ctx, key, pair[1])
					if request < 5 {
						noError(e, err)
						continue
					}
					isError(e, err, tb.ErrInvalid)
					equal(e, "tokens after the error", tokens(l, key, pair[0]), before)
					for text, want := range map[string]bool{pair[0].String(): true, pair[1].String(): true, "two keys": true, "secret": false} {
						equal(e, err.Error()+" mentions "+text, strings.Contains(err.Error(), text), want)
					}
				}
				must(l.Allow(ctx, key, pair[1])) // the limit that was refused works once it is alone
			}
		})
	}
}

// Concurrent requests do not take strict turns, so it takes a few seconds to tell.
func TestTwoLimitsAreRefusedAmongConcurrentRequests(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		l := e.instance()
		var err error
		for i := 0; err == nil && i < 100; i++ {
			e.clock.Advance(100 * ms)
			_, err = l.AllowAll(ctx, tb.Request{Key: "k", Limit: []tb.Limit{tb.PerHour(100), tb.PerSecond(10)}[i/3%2], N: 1})
		}
		equal(e, "refused", errors.Is(err, tb.ErrInvalid), true)
		between(e, "after", e.clock.Elapsed(), 5*sec, 6*sec)
	})
}

func TestChangeOfPlanIsNotRefused(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		l, rng := e.instance(), rand.New(rand.NewPCG(1, 1))
		plans := [2]tb.Limit{tb.PerHour(100), tb.PerSecond(10)}
		for change := range 10 {
			for i := range 60 { // requests in flight bring the old plan less and less often
				e.clock.Advance(50 * ms)
				plan := change + 1
				if rng.IntN(30) >= i {
					plan = change
				}
				must(l.Allow(ctx, "k", plans[plan%2]))
			}
		}
		equal(e, "errors", l.Stats().Errors, 0)
	})
}
