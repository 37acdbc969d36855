package tokenbucket_test

// Calendar quotas. The model in model_test.go checks them too.

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	_ "time/tzdata"

	tb "github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/limitertest"
)

var berlin = must(time.LoadLocation("Europe/Berlin"))

// utc returns a time such as "2028-02-29 12:00" on the caller's timeline.
func utc(text string) time.Duration {
	return must(time.Parse("2006-01-02 15:04", text)).Sub(time.Unix(0, 0))
}

func hourly(n int64) tb.Limit { return tb.Quota(n, tb.CalendarHour, nil) }

func request(key string, lim tb.Limit, n int64) tb.Request {
	return tb.Request{Key: key, Limit: lim, N: n}
}

func TestQuotaFillsAtTheStartOfEachPeriod(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		l := e.plain()
		for text, times := range map[string][2]string{
			"3/month":                          {"2028-02-10 00:00", "2028-03-01 00:00"},
			"3/month in Europe/Berlin":         {"2027-03-01 00:00", "2027-03-31 22:00"},
			"3/calendar week":                  {"1970-01-01 00:00", "1970-01-05 00:00"},
			"3/calendar day in Europe/Berlin":  {"2027-10-30 22:00", "2027-10-31 23:00"},
			"3/calendar hour in Asia/Calcutta": {"2027-01-02 10:00", "2027-01-02 10:30"},
		} {
			lim, from, next := must(tb.ParseLimit(text)), utc(times[0]), utc(times[1])
			play(e.T, []step{
				allow(from).cost(2).leaves(1).full(next - from), deny(from).cost(4).retry(tb.Never),
				deny(next - us).cost(2).leaves(1).retry(us), allow(next).leaves(2), allow(next + 400*day).cost(3).leaves(0),
			}, e.source(), func(n int64, now time.Duration) (tb.Result, error) { return l.AllowAt(ctx, text, lim, n, now) })
			equal(e, "limit", storedLimit(e, l, text), lim)
		}
	})
}

func TestQuotaCarriesDebtAndNothingElse(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		l, lim := e.instance(), hourly(10)
		late, cancelled := must(l.Reserve(ctx, 0, request("k", lim, 4))), must(l.Reserve(ctx, 0, request("k", lim, 4)))
		equal(e, "ResetAfter in debt", must(l.Charge(ctx, "k", lim, 17)).ResetAfter, 3*time.Hour)
		equal(e, "RetryAfter", must(l.Allow(ctx, "k", lim)).RetryAfter, 2*time.Hour)
		e.at(2 * time.Hour)
		noError(e, late.Settle(ctx, 0))
		noError(e, cancelled.Cancel(ctx))
		equal(e, "after two periods, and refunds to the first", tokens(l, "k", lim), 5)

		// The 5 that are left cannot go towards a call in the next period.
		booked := must(l.Reserve(ctx, day, request("k", lim, 7)))
		equal(e, "Delay", booked.Delay(), time.Hour)
		noError(e, booked.Cancel(ctx))
		equal(e, "after cancelling", tokens(l, "k", lim), 5)
		must(l.Reserve(ctx, day, request("k", lim, 7)))
		e.at(3 * time.Hour)
		equal(e, "in the next period", tokens(l, "k", lim), 3)

		must(l.Charge(ctx, "k", lim, 1003))
		equal(e, "a booking 101 periods ahead", must(l.Reserve(ctx, year, request("k", lim, 1))).OK(), false)
		e.at(4 * time.Hour)
		equal(e, "and one 100 ahead", must(l.Reserve(ctx, year, request("k", lim, 1))).OK(), true)
	})
}

func TestQuotaBesideABurstLimit(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		ls, monthly := []*tb.Limiter{e.plain(), e.plain()}, tb.Quota(150, tb.CalendarMonth, berlin)
		var taken atomic.Int64
		together(400, func(i int) {
			taken.Add(must(ls[i%2].AllowAll(ctx, request(fmt.Sprint("{t}", i%20), tb.PerDay(10), 1), request("{t}", monthly, 1)))[1].Taken)
		})
		equal(e, "admitted", taken.Load(), 150)
		equal(e, "left after an upgrade", must(ls[0].Allow(ctx, "{t}", tb.Quota(1000, tb.CalendarMonth, berlin))).Remaining, 849)
		// These bring no word of the calendar that the bucket is on.
		equal(e, "left after a refund", must(ls[1].Refund(ctx, "{t}", tb.PerDay(1), 9)).Remaining, 858)
		r := must(ls[1].Allow(ctx, "{t}", tb.PerDay(200)))
		equal(e, "left under a plain limit", r.Remaining, 57)
		equal(e, "Source", r.Source, e.source())
	})
}

func TestQuotaFollowsRedisClock(t *testing.T) {
	e := open(t, onMiniredis)
	l, lim, end := e.plain(), tb.Quota(5, tb.CalendarMonth, nil), time.Date(2040, 3, 1, 0, 0, 0, 0, time.UTC)
	for _, c := range []struct {
		at   time.Duration
		want int
	}{{-sec, 5}, {-us, 0}, {0, 5}, {-time.Minute, 0}, {sec, 0}, {31 * day, 5}} {
		e.mini.SetTime(end.Add(c.at))
		equal(t, fmt.Sprint("admitted at ", c.at), admitted(7, "k", lim, l), c.want)
	}
	between(t, "the key's life", e.mini.TTL(e.prefix+"k"), 30*day, 40*day)
	equal(t, "RedisErrors", l.Stats().RedisErrors, 0)
}

func TestLocalQuotaFollowsTheWallClock(t *testing.T) {
	e := open(t, onLocal)
	l, lim := e.plain(tb.FakeTime(e.clock)), tb.Quota(5, tb.CalendarDay, nil)
	for _, c := range []struct {
		wall string
		want int
	}{{"2027-01-02 10:00", 5}, {"2027-01-02 23:00", 0}, {"2027-01-03 00:00", 5}, {"2027-01-02 23:00", 0}, {"2027-01-03 01:00", 0}, {"2027-01-04 01:00", 5}} {
		e.clock.Origin.Store(utc(c.wall).Microseconds())
		equal(t, "admitted at "+c.wall, admitted(7, "k", lim, l), c.want)
	}
	synctest.Test(t, func(t *testing.T) { // whose clock starts at midnight
		b := must(tb.NewBucket(hourly(2)))
		time.Sleep(40 * time.Minute)
		equal(t, "Allow", [3]bool{b.Allow(), b.Allow(), b.Allow()}, [3]bool{true, true, false})
		noError(t, b.Wait(ctx))
		equal(t, "minute after Wait", time.Now().Minute(), 0)
		equal(t, "Allow", [2]bool{b.Allow(), b.Allow()}, [2]bool{true, false})
	})
}

func TestWaitersOnAQuota(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		ls, lim := []*tb.Limiter{e.instance(), e.instance()}, hourly(10)
		must(ls[0].AllowN(ctx, "k", lim, 7))
		leaving, leave := context.WithCancel(ctx)
		defer leave()
		for i := range 6 {
			block(ls[i%2], func() error { return ls[i%2].WaitN(leaving, "k", lim, 4) })
			e.clock.Advance(0)
		}
		waiting := func() int {
			if ls[0] == ls[1] {
				return ls[0].Stats().Waiters
			}
			return ls[0].Stats().Waiters + ls[1].Stats().Waiters
		}
		for hour := range 3 { // two calls of 4 fit in each
			e.at(time.Duration(hour+1)*time.Hour - us)
			equal(e, "waiters before the hour", waiting(), 6-2*hour)
			e.clock.Advance(us)
			equal(e, "waiters on the hour", waiting(), 4-2*hour)
		}
	})
}

func TestQuotaThroughAnOutage(t *testing.T) {
	for policy, want := range map[tb.Fallback][3]int{
		tb.FallbackAdaptive: {60, 100, 100}, tb.FallbackShare: {30, 50, 50}, tb.FallbackLocal: {60, 100, 100}, tb.FailOpen: {150, 150, 0},
	} {
		env := limitertest.New(t, tb.WithFallback(policy))
		other, lim := env.AddInstance(), hourly(100)
		env.Advance(59 * time.Minute)
		admitted(39, "k", lim, env.Limiter)
		lapsing := must(env.Reserve(ctx, 0, request("k", lim, 1)))
		env.StopRedis()
		equal(t, "the rest of the hour", admitted(150, "k", lim, env.Limiter), want[0])
		env.Advance(time.Minute)
		equal(t, "the next", admitted(150, "k", lim, env.Limiter), want[1])
		noError(t, lapsing.Settle(ctx, 0))
		env.RestoreRedis()
		equal(t, "charged afterwards", 100-tokens(other, "k", lim), float64(want[2]))
	}
}

func TestRefundInAnOutageLapsesWithItsPeriod(t *testing.T) {
	env, lim := limitertest.New(t, tb.WithFallback(tb.FailClosed)), hourly(100)
	r := must(env.Reserve(ctx, 0, request("k", lim, 50)))
	must(env.Charge(ctx, "k", lim, 90))
	env.StopRedis()
	noError(t, r.Settle(ctx, 10))
	env.Advance(time.Hour)
	env.RestoreRedis()
	equal(t, "tokens", tokens(env.Limiter, "k", lim), 60)
}

func TestLeaseEndsWithItsPeriod(t *testing.T) {
	env, lim := limitertest.New(t, tb.WithLease(time.Minute)), hourly(100)
	env.Advance(time.Hour - sec)
	eventually(t, "a lease answers", func() bool {
		must(env.Refund(ctx, "k", lim, 1))
		return must(env.Allow(ctx, "k", lim)).Source == tb.SourceLease
	})
	env.Advance(sec)
	equal(t, "admitted in the next hour", int(must(env.AllowUpTo(ctx, "k", lim, 200)).Taken)+admitted(10, "k", lim, env.Limiter), 100)
}

func TestBadQuotas(t *testing.T) {
	for cause, lim := range map[string]tb.Limit{
		"whole number": hourly(0), "1e12": hourly(1e12 + 1), "calendar hour": tb.Quota(1, 9, nil),
		`"Local"`: tb.Quota(1, tb.CalendarDay, time.Local), "Europe/Berlin": tb.Quota(1, tb.CalendarDay, time.FixedZone("plus one", 3600)),
		"second limit": hourly(5).WithCapacity(2), "Unlimited": tb.Unlimited.WithCapacity(2),
	} {
		if _, err := open(t, onLocal).plain().Allow(ctx, "k", lim); !strings.Contains(fmt.Sprint(err), cause) {
			t.Errorf("error = %v, want it to mention %s", err, cause)
		} else {
			isError(t, err, tb.ErrInvalid)
		}
	}
}
