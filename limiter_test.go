package tokenbucket_test

// The behaviour suite, with change_test.go and wait_test.go. Every test runs on every backend that it applies to.

import (
	"context"
	"errors"
	"math"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	tb "github.com/tokenbucket/tokenbucket"
)

// A step is a call at a time, and what must come of it.
type step struct {
	at      time.Duration
	n       int64
	allowed bool
	err     error
	checks  []func(reporter, tb.Result)
}

func allow(at time.Duration) step { return step{at: at, n: 1, allowed: true} }
func deny(at time.Duration) step  { return step{at: at, n: 1} }

func (s step) cost(n int64) step    { s.n = n; return s }
func (s step) fails(err error) step { s.err = err; return s }

func (s step) check(f func(reporter, tb.Result)) step {
	s.checks = append(s.checks, f)
	return s
}

func (s step) leaves(x float64) step {
	return s.check(func(t reporter, r tb.Result) {
		equal(t, "Tokens", r.Tokens, x)
		equal(t, "Remaining", r.Remaining, int64(x))
	})
}

func (s step) retry(d time.Duration) step {
	return s.check(func(t reporter, r tb.Result) { equal(t, "RetryAfter", r.RetryAfter, d) })
}

func (s step) full(d time.Duration) step {
	return s.check(func(t reporter, r tb.Result) { equal(t, "ResetAfter", r.ResetAfter, d) })
}

// steady is a call every 10 ms for 10 s on a full bucket of 2 at one a second.
func steady() (steps []step) {
	for at := time.Duration(0); at <= 10*sec; at += 10 * ms {
		steps = append(steps, step{at: at, n: 1, allowed: at <= 10*ms || at%sec == 0})
	}
	return steps
}

const year = 365 * day

var timelines = []struct {
	name  string
	limit tb.Limit
	steps []step
}{
	{"half a token is not enough", limit(2, 1, sec), []step{
		allow(0).leaves(1), allow(0).leaves(0), deny(0).leaves(0), deny(500 * ms).leaves(0.5), allow(sec).leaves(0), deny(sec).leaves(0),
		deny(250 * ms).fails(tb.ErrTimeRegression), deny(sec).leaves(0), allow(2 * sec),
	}},
	{"a denied call counts as seen", limit(1, 1, sec), []step{
		deny(5 * sec).cost(2), deny(4 * sec).fails(tb.ErrTimeRegression), allow(5 * sec),
	}},
	{"a capacity below one admits nothing", limit(0.5, 1, sec), []step{deny(sec).retry(tb.Never).leaves(0.5)}},
	{"a denial takes nothing", limit(80, 1, sec), []step{
		allow(0).cost(10), allow(0).cost(10).leaves(60),
		deny(2 * sec).cost(90).leaves(62).retry(tb.Never), deny(2 * sec).cost(90).leaves(62), deny(2 * sec).cost(math.MaxInt64).leaves(62),
	}},
	{"a cost of nothing is allowed", limit(1, 1, sec), []step{allow(0).cost(0).leaves(1), allow(0), allow(0).cost(0).leaves(0)}},
	{"an eager caller gets twelve in ten seconds", limit(2, 1, sec), steady()},
	{"tenths add up to one", limit(1, 0.1, sec), []step{
		allow(0), deny(1 * sec), deny(2 * sec), deny(3 * sec).leaves(0.3), deny(4 * sec), deny(5 * sec),
		deny(6 * sec), deny(7 * sec), deny(8 * sec), deny(9 * sec), allow(10 * sec),
	}},
	{"thirds add up to one", limit(1, 1.0/3, sec), []step{allow(0), deny(sec), deny(3*sec - us), allow(3 * sec)}},
	{"a long rest fills exactly", tb.PerHour(700_000), []step{
		allow(0).cost(700_000), allow(12 * time.Hour).cost(0).leaves(700_000).full(0),
	}},
	{"a denial says when to retry", limit(8, 2, sec), []step{
		allow(0).cost(5), deny(0).cost(6).leaves(3).retry(1500 * ms).full(2500 * ms),
	}},
	{"retry after is exact", limit(1, 3, sec), []step{
		allow(0).retry(0), deny(0).retry(333_334 * us), deny(333_333 * us).retry(us), allow(333_334 * us),
	}},
	{"one a year", limit(1, 1, year), []step{allow(0), deny(year - us).retry(us), allow(year)}},
	{"a billion a second", limit(1e12, 1e9, sec), []step{
		allow(0).cost(1e12).full(1000 * sec), deny(us).cost(1001), allow(us).cost(1000).leaves(0),
	}},
	{"products past 2^53", limit(1e12, 999_999_937, 7*day), []step{
		allow(0).cost(1e12), deny(700*day - us).cost(99_999_993_700).retry(us), allow(700 * day).cost(99_999_993_700).leaves(0),
	}},
	{"a rate that no short ratio stands for", limit(math.E, 0.1+math.Sqrt2, day), []step{
		allow(0).cost(2), deny(4 * time.Hour), allow(5 * time.Hour),
	}},
}

type allowAt func(n int64, now time.Duration) (tb.Result, error)

func play(t *testing.T, steps []step, source tb.Source, call allowAt) {
	for i, s := range steps {
		r, err := call(s.n, s.at)
		if !errors.Is(err, s.err) || r.Allowed != s.allowed {
			t.Fatalf("step %d at %v: %+v, %v; want allowed %v, %v", i, s.at, r, err, s.allowed, s.err)
		}
		if err == nil {
			equal(t, "Source", r.Source, source)
			equal(t, "Taken", r.Taken, map[bool]int64{true: s.n}[s.allowed])
		}
		for _, check := range s.checks {
			check(t, r)
		}
	}
}

func TestTimelines(t *testing.T) {
	for _, tc := range timelines {
		t.Run(tc.name, func(t *testing.T) {
			t.Run("bucket", func(t *testing.T) { play(t, tc.steps, tb.SourceLocal, must(tb.NewBucket(tc.limit)).AllowAt) })
			on(t, everyBackend, func(e *env) {
				l := e.plain()
				play(e.T, tc.steps, e.source(), func(n int64, now time.Duration) (tb.Result, error) {
					return l.AllowAt(ctx, "k", tc.limit, n, now)
				})
			})
		})
	}
}

func TestBadInput(t *testing.T) {
	good, nan, inf := tb.PerSecond(5), math.NaN(), math.Inf(1)
	cases := []struct {
		field, key string
		limit      tb.Limit
		n          int64
		now        time.Duration
	}{
		{"capacity", "k", limit(0, 1, sec), 1, 0}, {"capacity", "k", limit(-1, 1, sec), 1, 0},
		{"capacity", "k", limit(nan, 1, sec), 1, 0}, {"capacity", "k", limit(inf, 1, sec), 1, 0},
		{"capacity", "k", limit(2e12, 1, sec), 1, 0},
		{"rate", "k", limit(1, 0, sec), 1, 0}, {"rate", "k", limit(1, -1, sec), 1, 0},
		{"rate", "k", limit(1, nan, sec), 1, 0}, {"rate", "k", limit(1, inf, sec), 1, 0},
		{"rate", "k", limit(1, 1e-300, sec), 1, 0},
		{"period", "k", limit(1, 1, 0), 1, 0}, {"period", "k", limit(1, 1, -sec), 1, 0},
		{"cost", "k", good, -1, 0},
		{"time", "k", good, 1, -1}, {"time", "k", good, 1, math.MaxInt64},
		{"key", "", good, 1, 0}, {"key", strings.Repeat("secret", 683), good, 1, 0},
	}
	on(t, everyBackend, func(e *env) {
		var calls atomic.Int64
		l := e.plain()
		if e.connect != nil {
			l = e.on(e.hooked(func(_ []redis.Cmder, next func() error) error { calls.Add(1); return next() }), tb.WithFallback(tb.FailClosed))
		}
		for _, c := range cases {
			r, err := l.AllowAt(ctx, c.key, c.limit, c.n, c.now)
			isError(e, err, tb.ErrInvalid)
			equal(e, "result", r, tb.Result{})
			if msg := err.Error(); !strings.Contains(msg, ": "+c.field) || strings.Contains(msg, "secret") {
				e.Errorf("%q must name the %s and not the key", msg, c.field)
			}
			if c.field != "key" {
				b, bucketErr := tb.NewBucket(c.limit)
				if bucketErr == nil {
					_, bucketErr = b.AllowAt(c.n, c.now)
				}
				equal(e, "Bucket's error", bucketErr.Error(), err.Error())
			}
			if c.field != "time" {
				_, allErr := l.AllowAll(ctx, tb.Request{Key: "other", Limit: good, N: 1}, tb.Request{Key: c.key, Limit: c.limit, N: c.n})
				isError(e, allErr, tb.ErrInvalid)
				isError(e, l.WaitN(ctx, c.key, c.limit, c.n), tb.ErrInvalid)
			}
		}
		isError(e, l.Reset(ctx, ""), tb.ErrInvalid)
		isError(e, l.Pause(ctx, "k", good, -1), tb.ErrInvalid)
		_, err := l.Reserve(ctx, -1, tb.Request{Key: "k", Limit: good})
		isError(e, err, tb.ErrInvalid)
		equal(e, "calls to Redis", calls.Load(), 0)
		equal(e, "keys in memory", l.Stats().LocalKeys, 0)
	})
}

func TestBadOptions(t *testing.T) {
	for field, opt := range map[string]tb.Option{
		"option": nil, "prefix": tb.WithPrefix(""), "clock": tb.WithClock(nil), "timeout": tb.WithTimeout(0),
		"max keys": tb.WithMaxKeys(0), "fallback": tb.WithFallback(9), "fleet size": tb.WithFleetSize(0),
		"logger": tb.WithLogger(nil), "lease": tb.WithLease(-1), "observer": tb.WithObserver(nil), "hash tags": tb.WithHashTags(-1),
	} {
		if _, err := tb.NewLocal(opt); !errors.Is(err, tb.ErrInvalid) || !strings.Contains(err.Error(), field) {
			t.Errorf("bad %s: %v", field, err)
		}
	}
	for _, client := range []redis.UniversalClient{nil, (*redis.Client)(nil)} {
		_, err := tb.New(client)
		isError(t, err, tb.ErrInvalid)
	}
}

func TestCrowdGetsExactlyTheCapacity(t *testing.T) {
	lim := limit(1000, 1, sec)
	rush := func(t *testing.T, allow func(i int) bool) {
		var total atomic.Int64
		together(64, func(i int) {
			for range 25 {
				if allow(i) {
					total.Add(1)
				}
			}
		})
		equal(t, "admitted", total.Load(), 1000)
	}
	t.Run("bucket", func(t *testing.T) {
		b := must(tb.NewBucket(limit(1000, 1, day)))
		rush(t, func(int) bool { return b.Allow() })
	})
	on(t, everyBackend, func(e *env) {
		var ls [8]*tb.Limiter
		for i := range ls {
			ls[i] = e.instance()
		}
		rush(e.T, func(i int) bool { return must(ls[i%8].Allow(ctx, "k", lim)).Allowed })
	})
}

func TestLateClockReadingsEarnNothing(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		var calls time.Duration
		l := e.plain(tb.WithClock(func() time.Duration { calls++; return 95*sec + calls%2*5*sec }))
		equal(e, "admitted", admitted(100, "k", limit(10, 1, sec), l), 10)
	})
}

func TestTimelinesDoNotMix(t *testing.T) {
	lim := tb.PerDay(5)
	t.Run("bucket", func(t *testing.T) {
		own, shared := must(tb.NewBucket(lim)), must(tb.NewBucket(lim))
		must(own.AllowAt(1, 0))
		equal(t, "Allow after AllowAt", own.Allow(), false)
		equal(t, "Allow", shared.Allow(), true)
		_, err := shared.AllowAt(1, 0)
		isError(t, err, tb.ErrInvalid)
		equal(t, "Remaining", must(shared.AllowN(2)).Remaining, 2)
	})
	on(t, everyBackend, func(e *env) {
		l := e.plain()
		must(l.AllowAt(ctx, "own", lim, 1, 0))
		must(l.Allow(ctx, "shared", lim))
		_, err := l.AllowAt(ctx, "shared", lim, 1, 0)
		isError(e, err, tb.ErrInvalid)
		_, err = l.AllowAll(ctx, tb.Request{Key: "shared", Limit: lim, N: 1}, tb.Request{Key: "own", Limit: lim, N: 1})
		isError(e, err, tb.ErrInvalid)
		equal(e, "Remaining", must(l.Peek(ctx, "shared", lim)).Remaining, 4)
		noError(e, l.Reset(ctx, "own"))
		equal(e, "Remaining after Reset", must(l.Allow(ctx, "own", lim)).Remaining, 4)
	})
}

func TestPeekChangesNothing(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		l, lim := e.instance(), limit(2, 1, sec)
		equal(e, "a new key", must(l.Peek(ctx, "k", lim)), tb.Result{Allowed: true, Remaining: 2, Tokens: 2, Source: e.source()})
		must(l.AllowN(ctx, "k", lim, 2))
		e.at(250 * ms)
		equal(e, "a drained key", must(l.Peek(ctx, "k", lim)), tb.Result{Tokens: 0.25, RetryAfter: 750 * ms, ResetAfter: 1750 * ms, Source: e.source()})
		must(l.Peek(ctx, "k", limit(0.1, 100, sec)))
		equal(e, "tokens at an earlier time", must(l.AllowAt(ctx, "k", lim, 0, 100*ms)).Tokens, 0.1)
	})
}

func TestInspect(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		l := e.plain()
		for _, text := range []string{"100/min", "1/s", "5/15m", "10/s capacity 20", "1000/day capacity 10", "1/7d", "7/13s capacity 2.5"} {
			lim := must(tb.ParseLimit(text))
			must(l.AllowAt(ctx, text, lim, 1, time.Hour))
			got, r, err := l.Inspect(ctx, text)
			noError(e, err)
			equal(e, "limit", got, lim)
			equal(e, "tokens", r.Tokens, lim.Capacity-1)
		}
		must(l.AllowN(ctx, "shared", tb.PerDay(5), 5))
		got, r, err := l.Inspect(ctx, "shared")
		equal(e, "a drained key", err == nil && got == tb.PerDay(5) && !r.Allowed && r.ResetAfter > 23*time.Hour, true)
		got, r, err = l.Inspect(ctx, "missing")
		equal(e, "a missing key", err == nil && got == tb.Limit{} && r == tb.Result{}, true)
	})
}

func TestEveryKeyHasItsOwnBucket(t *testing.T) {
	keys := []string{"a{b}", "c{b}", "{}", "}{", "a:b", "a", "ключ", "a\x00b", "a\x00", " ", "\xff\r\n", strings.Repeat("k", 4096)}
	on(t, everyBackend, func(e *env) {
		l, lim := e.instance(), tb.PerSecond(100)
		together(len(keys), func(i int) { must(l.AllowN(ctx, keys[i], lim, int64(i+1))) })
		for i, key := range keys {
			equal(e, "tokens", tokens(l, key, lim), float64(99-i))
		}
	})
}

func TestEndedContextTakesNothing(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		l, lim := e.instance(), tb.PerSecond(10)
		ended, cancel := context.WithCancel(ctx)
		cancel()
		for range 1000 {
			r, err := l.Allow(ended, "k", lim)
			isError(e, err, context.Canceled)
			equal(e, "result", r, tb.Result{})
		}
		equal(e, "afterwards", must(l.Peek(ctx, "k", lim)), tb.Result{Allowed: true, Remaining: 10, Tokens: 10, Source: e.source()})
	})
}

func TestAllowUpTo(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		l, lim := e.instance(), limit(10, 1, sec)
		equal(e, "of plenty", must(l.AllowUpTo(ctx, "k", lim, 4)).Taken, 4)
		e.at(500 * ms)
		equal(e, "of too few", must(l.AllowUpTo(ctx, "k", lim, math.MaxInt64)).Taken, 6)
		equal(e, "of none", must(l.AllowUpTo(ctx, "k", lim, 4)), tb.Result{Tokens: 0.5, RetryAfter: 500 * ms, ResetAfter: 9500 * ms, Source: e.source()})
		equal(e, "asking for none", must(l.AllowUpTo(ctx, "k", lim, 0)).Allowed, true)
	})
}

func TestPause(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		l, lim := e.instance(), tb.PerDay(1000)
		r := must(l.Reserve(ctx, 0, tb.Request{Key: "k", Limit: lim, N: 3}))
		for _, d := range []time.Duration{sec, sec, 200 * ms} { // they do not add up
			noError(e, l.Pause(ctx, "k", tb.PerSecond(1), d))
		}
		noError(e, r.Settle(ctx, 1))
		equal(e, "after a refund", must(l.Allow(ctx, "k", lim)), tb.Result{Remaining: 999, Tokens: 999, RetryAfter: sec, ResetAfter: 86400 * ms, Source: e.source()})
		equal(e, "a cost of nothing", must(l.AllowN(ctx, "k", lim, 0)).Allowed, true)
		e.at(sec - us)
		equal(e, "under another limit", must(l.AllowUpTo(ctx, "k", lim.WithCapacity(2000), 5)).RetryAfter, us)
		e.at(sec)
		equal(e, "at the end", must(l.AllowUpTo(ctx, "k", lim, 5000)).Taken, 999)

		noError(e, l.Pause(ctx, "new", lim, time.Hour))
		equal(e, "a new key", must(l.Peek(ctx, "new", lim)).RetryAfter, time.Hour)
		noError(e, l.Reset(ctx, "new"))
		equal(e, "after Reset", admitted(1, "new", lim, l), 1)
	})
}

func TestReservationsInAPauseDoNotPileUp(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		l, req := e.instance(), tb.Request{Key: "k", Limit: limit(2, 1, sec), N: 1}
		noError(e, l.Pause(ctx, "k", req.Limit, time.Minute))
		equal(e, "OK with too little patience", must(l.Reserve(ctx, 59*sec, req)).OK(), false)
		for _, turn := range []time.Duration{60 * sec, 60 * sec, 61 * sec, 62 * sec} {
			e.clock.Advance(10 * sec)
			equal(e, "turn", e.clock.Elapsed()+must(l.Reserve(ctx, time.Hour, req)).Delay(), turn)
		}
	})
}

// tagged runs a test with keys that share a hash tag and with keys that do not.
func tagged(t *testing.T, test func(e *env, a, b tb.Request)) {
	for name, tag := range map[string]string{"one tag": "{t}", "no tag": ""} {
		t.Run(name, func(t *testing.T) {
			on(t, everyBackend, func(e *env) {
				test(e, tb.Request{Key: tag + "user", Limit: limit(2, 1, sec), N: 2}, tb.Request{Key: tag + "tenant", Limit: limit(10, 1, sec), N: 3})
			})
		})
	}
}

func TestAllowAllChargesAllOrNone(t *testing.T) {
	tagged(t, func(e *env, user, tenant tb.Request) {
		l := e.instance()
		rs := must(l.AllowAll(ctx, tenant, user))
		equal(e, "taken", [2]int64{rs[0].Taken, rs[1].Taken}, [2]int64{3, 2})

		rs = must(l.AllowAll(ctx, tenant, user))
		equal(e, "allowed", rs.Allowed(), false)
		equal(e, "RetryAfter", rs.RetryAfter(), 2*sec)
		equal(e, "the limit that passed", rs[0], tb.Result{Allowed: true, Remaining: 7, Tokens: 7, ResetAfter: 3 * sec, Source: e.source()})
		equal(e, "the limit that denied", rs[1], tb.Result{RetryAfter: 2 * sec, ResetAfter: 2 * sec, Source: e.source()})
		equal(e, "tokens", tokens(l, tenant.Key, tenant.Limit), 7)
	})
}

func TestAllowAllUnderContention(t *testing.T) {
	tagged(t, func(e *env, user, tenant tb.Request) {
		user.Limit, tenant.Limit = limit(40, 1, sec), limit(1000, 1, sec)
		ls := [2]*tb.Limiter{e.instance(), e.instance()}
		var total atomic.Int64
		together(16, func(i int) {
			for range 5 {
				if must(ls[i%2].AllowAll(ctx, [][]tb.Request{{user, tenant}, {tenant, user}}[i/8]...)).Allowed() {
					total.Add(1)
				}
			}
		})
		equal(e, "admitted", total.Load(), 20)
		equal(e, "left to the tenant", tokens(ls[0], tenant.Key, tenant.Limit), 940)
	})
}

func TestAllowAllRequests(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		l, req := e.instance(), tb.Request{Key: "k", Limit: tb.PerSecond(10), N: 4}
		rs := must(l.AllowAll(ctx, req, req))
		equal(e, "one key twice", rs[1], tb.Result{Allowed: true, Taken: 4, Remaining: 2, Tokens: 2, ResetAfter: 800 * ms, Source: e.source()})
		req.N = math.MaxInt64
		equal(e, "a sum that overflows", must(l.AllowAll(ctx, req, req)).RetryAfter(), tb.Never)

		_, err := l.AllowAll(ctx, req, tb.Request{Key: "k", Limit: tb.PerMinute(10)})
		if !errors.Is(err, tb.ErrInvalid) || !strings.Contains(err.Error(), "use two keys") {
			e.Errorf("one key with two limits: %v", err)
		}
		var many []tb.Request
		for i := range 65 {
			many = append(many, tb.Request{Key: string(rune('0' + i)), Limit: tb.PerSecond(float64(10 + i)), N: 1})
		}
		equal(e, "the last of 64", must(l.AllowAll(ctx, many[:64]...))[63].Remaining, 72)
		for _, reqs := range [][]tb.Request{nil, many} {
			rs, err := l.AllowAll(ctx, reqs...)
			isError(e, err, tb.ErrInvalid)
			equal(e, "allowed", rs.Allowed(), false)
		}
	})
}

func TestSettle(t *testing.T) {
	tagged(t, func(e *env, user, tenant tb.Request) {
		l := e.instance()
		request, end := context.WithCancel(ctx)
		r := must(l.Reserve(request, 0, user, tenant))
		end()
		isError(e, r.Settle(request, 1), tb.ErrInvalid)
		isError(e, r.Settle(request, 1, -1), tb.ErrInvalid)
		noError(e, r.Settle(request, 7, 1))
		noError(e, r.Settle(request, 7, 1))
		noError(e, r.Cancel(request))
		equal(e, "after a refund", tokens(l, tenant.Key, tenant.Limit), 9)
		equal(e, "in debt", must(l.Allow(ctx, user.Key, user.Limit)), tb.Result{Tokens: -5, RetryAfter: 6 * sec, ResetAfter: 7 * sec, Source: e.source()})

		refused := must(l.Reserve(ctx, 6*sec, user))
		equal(e, "OK", refused.OK(), false)
		equal(e, "Delay", refused.Delay(), 7*sec)
		isError(e, refused.Settle(ctx, 0), tb.ErrInvalid)
		noError(e, refused.Cancel(ctx))

		r = must(l.Reserve(ctx, 0, tenant))
		e.at(3 * sec)
		noError(e, r.Settle(ctx, 0))
		equal(e, "after a late refund", tokens(l, tenant.Key, tenant.Limit), 10)
	})
}

func TestCancel(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		l, lim := e.instance(), limit(10, 1, sec)
		reserve := func(key string, n int64) *tb.Reservation {
			return must(l.Reserve(ctx, time.Hour, tb.Request{Key: key, Limit: lim, N: n}))
		}
		reserve("last", 5)
		last, overtaken := reserve("last", 3), reserve("overtaken", 8)
		reserve("queue", 10)
		first, second := reserve("queue", 4), reserve("queue", 4)
		e.at(2 * sec)
		reserve("overtaken", 4)
		for _, r := range []*tb.Reservation{last, last, overtaken, second, first} {
			noError(e, r.Cancel(ctx))
		}
		equal(e, "with nobody after", tokens(l, "last", lim), 7)
		equal(e, "less what was earned back", tokens(l, "overtaken", lim), 6)
		equal(e, "a queue from its end", tokens(l, "queue", lim), 2)
	})
}

func TestWaitOnOneLimitHoldsNoPlaceOnOthers(t *testing.T) {
	tagged(t, func(e *env, user, shared tb.Request) {
		user.Limit, user.N, shared.Limit, shared.N = tb.PerMinute(2), 1, tb.PerSecond(1000), 1
		l := e.instance()
		admitted(2, user.Key, user.Limit, l)
		r := must(l.Reserve(ctx, time.Minute, user, shared))
		equal(e, "Delay", r.Delay(), 30*sec)
		for _, want := range []int64{999, 1000, 1000} {
			equal(e, "taken by other users", must(l.AllowUpTo(ctx, shared.Key, shared.Limit, 5000)).Taken, want)
			e.clock.Advance(sec)
		}
		noError(e, r.Cancel(ctx))
		equal(e, "the user's tokens after Cancel", tokens(l, user.Key, user.Limit), 0.1)
	})
}

func TestClose(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		l, lim := e.instance(), limit(1, 1, sec)
		r := must(l.Reserve(ctx, 0, tb.Request{Key: "k", Limit: lim, N: 1}))
		waiter := waitFor(ctx, e, l, lim)
		noError(e, l.Close())
		isError(e, <-waiter, tb.ErrClosed)
		_, err := l.Allow(ctx, "k", lim)
		isError(e, err, tb.ErrClosed)
		isError(e, r.Settle(ctx, 0), tb.ErrClosed)
		isError(e, l.Wait(ctx, "k", lim), tb.ErrClosed)
		noError(e, l.Close())
		if e.connect != nil {
			equal(e, "tokens once the waiter has given back", tokens(e.instance(), "k", lim), 0)
		}
	})
}

func TestStatsAndObserver(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		var events []tb.Event
		l, lim := e.instance(tb.WithObserver(func(_ context.Context, ev tb.Event) { events = append(events, ev) })), limit(2, 1, sec)
		e.at(sec)
		admitted(3, "k", lim, l)
		must(l.Peek(ctx, "k", lim))
		_, err := l.AllowAt(ctx, "k", lim, 1, 0)

		s := l.Stats()
		equal(e, "counts", [3]uint64{s.Allowed[e.source()], s.Denied[e.source()], s.Errors}, [3]uint64{2, 1, 1})
		equal(e, "LocalKeys", s.LocalKeys, 1)
		equal(e, "round trips were counted", s.RedisLatency.Count == 5 && s.BatchSize.AtMost[1] == 5, e.connect != nil)
		equal(e, "events", len(events), 4)
		equal(e, "a denial", events[2], tb.Event{Key: "k", Limit: lim, Result: tb.Result{RetryAfter: sec, ResetAfter: 2 * sec, Source: e.source()}})
		equal(e, "an error", events[3], tb.Event{Key: "k", Limit: lim, Err: err})
	})
}
