package tokenbucket_test

// The flood shield and leases.

import (
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	tb "github.com/tokenbucket/tokenbucket"
)

func TestShield(t *testing.T) {
	on(t, everyRedis, func(e *env) {
		l, other, lim := e.instance(), e.instance(), limit(5, 1, sec)
		flood := func() {
			e.Helper()
			before := l.Stats().Shielded
			admitted(100, "k", lim, l)
			between(e, "shielded", int(l.Stats().Shielded-before), 60, 100)
		}
		r := must(l.Reserve(ctx, 0, tb.Request{Key: "k", Limit: lim, N: 5}))
		flood()
		e.at(9 * ms)
		equal(e, "a shielded denial", must(l.Allow(ctx, "k", lim)), must(other.Allow(ctx, "k", lim)))

		noError(e, r.Settle(ctx, 4))
		equal(e, "after its own refund", admitted(1, "k", lim, l), 1)
		flood()
		noError(e, l.Reset(ctx, "k"))
		equal(e, "after its own reset", admitted(5, "k", lim, l), 5)
		flood()
		equal(e, "under another limit", must(l.Allow(ctx, "k", limit(5, 1000, sec))).RetryAfter, ms)
		flood()
		noError(e, other.Reset(ctx, "k"))
		e.at(19 * ms)
		equal(e, "10 ms after another's reset", admitted(5, "k", lim, l), 5)
	})
}

func TestShieldNeverAdmits(t *testing.T) {
	on(t, everyRedis, func(e *env) {
		l, other, lim := e.instance(), e.instance(), limit(1, 1000, sec)
		for range 5 {
			equal(e, "admitted", admitted(60, "k", lim, other, l), 1)
			e.clock.Advance(ms)
		}
		equal(e, "a token that falls due in a flood", admitted(60, "k", lim, l), 1)
	})
}

func TestShieldLeavesOrdinaryTrafficAlone(t *testing.T) {
	on(t, everyRedis, func(e *env) {
		l := e.instance()
		for range 100 {
			admitted(1, "k", tb.PerDay(1), l)
			e.clock.Advance(ms)
		}
		equal(e, "shielded", l.Stats().Shielded, 0)
	})
}

const term = 100 * ms

// leased makes calls until one is admitted from a lease, and returns how many were admitted.
func leased(e *env, l *tb.Limiter, lim tb.Limit) (n int) {
	eventually(e, "a lease is in use", func() bool {
		r := must(l.Allow(ctx, "k", lim))
		n += int(r.Taken)
		return r.Source == tb.SourceLease
	})
	return n
}

func TestLeaseIsReturned(t *testing.T) {
	lim := limit(10_000, 1, 100*year)
	for name, end := range map[string]func(*env, *tb.Limiter){
		"when its term ends": func(e *env, _ *tb.Limiter) { e.clock.Advance(term * 3 / 4) },
		"on Close":           func(e *env, l *tb.Limiter) { noError(e, l.Close()) },
	} {
		t.Run(name, func(t *testing.T) {
			on(t, everyRedis, func(e *env) {
				l, other := e.instance(tb.WithLease(term)), e.instance()
				n := leased(e, l, lim)
				between(e, "paid for in advance", 10_000-n-int(tokens(other, "k", lim)), 1, 2*n)
				end(e, l)
				equal(e, "tokens", int(tokens(other, "k", lim)), 10_000-n)
			})
		})
	}
}

func TestLeaseEndsWithWhatItWasBoughtUnder(t *testing.T) {
	on(t, everyRedis, func(e *env) {
		l, lim := e.instance(tb.WithLease(term)), limit(10_000, 1, sec)
		leased(e, l, lim)
		equal(e, "under a lower limit", admitted(10, "k", limit(3, 1, sec), l), 0)
		noError(e, l.Reset(ctx, "k"))
		n := leased(e, l, lim)
		noError(e, l.Pause(ctx, "k", lim, sec))
		equal(e, "in a pause", admitted(10, "k", lim, l), 0)
		equal(e, "tokens kept", tokens(l, "k", lim), float64(10_000-n))
	})
}

func TestLeasesStarveNoInstanceUnderOverload(t *testing.T) {
	on(t, []backend{onRedis}, func(e *env) {
		lim := limit(400, 1000, sec)
		var ls []*tb.Limiter
		for range 4 {
			ls = append(ls, e.instance(tb.WithLease(term), tb.WithFleetSize(4)))
		}
		var uses []use
		var got [4]int
		for range 4000 { // each asks for twice the whole rate
			for _, i := range rand.New(rand.NewPCG(uint64(len(uses)), 1)).Perm(4) {
				n := admitted(1, "k", lim, ls[i])
				got[i], uses = got[i]+n, append(uses, use{e.clock.Elapsed(), float64(n)})
			}
			e.clock.Advance(500 * us)
		}
		for i, l := range ls {
			between(e, "admitted by one of four, of 2,400", got[i], 480, 720)
			between(e, "of those, from leases", int(l.Stats().Allowed[tb.SourceLease]), 1, got[i])
		}
		between(e, "worst excess", excess(uses, lim), -lim.Capacity, lim.Rate*term.Seconds())
	})
}

func TestLeasesUnderSkewedLoad(t *testing.T) {
	on(t, everyRedis, func(e *env) {
		var killed atomic.Bool
		doomed := e.hooked(func(_ []redis.Cmder, next func() error) error {
			if killed.Load() {
				return redis.ErrClosed
			}
			return next()
		})
		lease, lim := tb.WithLease(term), limit(1200, 2000, sec)
		heavy, light := e.instance(lease), e.instance(lease)
		victim := e.on(doomed, lease, tb.WithClock(e.clock.Elapsed), tb.FakeTime(e.clock))
		var uses []use
		call := func(l *tb.Limiter, n int) int {
			got := admitted(n, "k", lim, l)
			uses = append(uses, use{e.clock.Elapsed(), float64(got)})
			return got
		}
		uses = append(uses, use{0, float64(leased(e, victim, lim) + leased(e, heavy, lim))})
		killed.Store(true) // with its lease unspent

		// Together they ask for 1,900 a second, which the limit permits.
		for tick := range 50 {
			call(heavy, 37)
			equal(e, "admitted by the light instance", call(light, 1), 1)
			if tick%5 == 0 { // once a term
				cold := must(heavy.Allow(ctx, "cold", tb.PerDay(100)))
				equal(e, "a cold key", [2]int64{int64(cold.Source), cold.Remaining}, [2]int64{int64(tb.SourceRedis), int64(99 - tick/5)})
			}
			e.clock.Advance(20 * ms)
		}
		between(e, "admitted from leases", int(heavy.Stats().Allowed[tb.SourceLease]), 500, 1900)
		for _, rest := range []time.Duration{0, 70 * ms, 70 * ms, sec} { // then for far more
			e.clock.Advance(rest)
			call(heavy, 1400)
			call(light, 100)
		}
		between(e, "worst excess", excess(uses, lim), -lim.Capacity, lim.Rate*term.Seconds())
	})
}
