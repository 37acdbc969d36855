package tokenbucket_test

// Charge, Refund, Resume and Unlimited. The model in model_test.go checks the first three too.

import (
	"context"
	"math"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	tb "github.com/tokenbucket/tokenbucket"
)

func TestAnotherProcessSettles(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		gateway, worker, lim := e.instance(), e.instance(), limit(100, 1, sec)
		ended, end := context.WithCancel(ctx)
		end()
		must(gateway.AllowN(ctx, "k", lim, 60))
		equal(e, "Charge", must(worker.Charge(ended, "k", lim, 70)), tb.Result{Allowed: true, Taken: 70, Tokens: -30, ResetAfter: 130 * sec, Source: e.source()})
		equal(e, "RetryAfter", must(gateway.Allow(ctx, "k", lim)).RetryAfter, 31*sec)
		equal(e, "Refund", must(worker.Refund(ended, "k", lim, 500)), tb.Result{Allowed: true, Remaining: 100, Tokens: 100, Source: e.source()})
		for _, n := range []int64{-1, 1e12 + 1} {
			_, err := worker.Charge(ctx, "k", lim, n)
			isError(e, err, tb.ErrInvalid)
			_, err = worker.Refund(ctx, "k", lim, n)
			isError(e, err, tb.ErrInvalid)
		}
		noError(e, worker.Close())
		_, err := worker.Charge(ctx, "k", lim, 1)
		isError(e, err, tb.ErrClosed)
	})
}

func TestChargeAndRefundSurviveAFailureOnce(t *testing.T) {
	for name, fail := range map[string]func(bubble, *tb.Limiter){
		"an outage":        func(b bubble, l *tb.Limiter) { b.fail(l) },
		"it never arrived": func(b bubble, _ *tb.Limiter) { b.hung.Store(true) },
		"it ran":           func(b bubble, _ *tb.Limiter) { b.loseReply.Store(true) },
	} {
		for _, policy := range []tb.Fallback{tb.FallbackAdaptive, tb.FailOpen, tb.FailClosed} {
			for _, lim := range []tb.Limit{tb.PerDay(100), tb.Quota(100, tb.CalendarMonth, nil)} {
				t.Run(name, func(t *testing.T) {
					inBubble(t, func(b bubble) {
						ls := b.fleet(2, tb.WithFallback(policy))
						fail(b, ls[0])
						equal(b, "Source", must(ls[0].Charge(ctx, "k", lim, 130)).Source, tb.SourceFallback)
						b.restore(ls...)
						between(b, "after the charge", tokens(b.plain(), "k", lim), -30, -29.9)
						fail(b, ls[1])
						must(ls[1].Refund(ctx, "k", lim, 50))
						b.restore(ls...)
						between(b, "after the refund", tokens(b.plain(), "k", lim), 20, 20.1)
					})
				})
			}
		}
	}
}

func TestResume(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		l, lim := e.instance(), limit(10, 1, time.Hour)
		must(l.AllowN(ctx, "k", lim, 3))
		noError(e, l.Pause(ctx, "k", lim, time.Minute))
		equal(e, "PausedFor", must(l.PausedFor(ctx, "k")), time.Minute)
		waiter := block(l, func() error { return l.Wait(ctx, "k", lim) })
		e.clock.Advance(0)
		noError(e, l.Resume(ctx, "k"))
		noError(e, <-waiter)
		equal(e, "PausedFor", must(l.PausedFor(ctx, "k")), 0)
		equal(e, "tokens", tokens(l, "k", lim), 6)
		noError(e, l.Resume(ctx, "missing"))
		equal(e, "limit of a missing key", storedLimit(e, l, "missing"), tb.Limit{})
	})
}

func TestUnlimited(t *testing.T) {
	plenty := tb.Result{Allowed: true, Taken: 1, Remaining: math.MaxInt64, Tokens: math.MaxInt64, Source: tb.SourceLocal}
	on(t, everyBackend, func(e *env) {
		l, lim := e.instance(), limit(1, 1, time.Hour)
		equal(e, "Allow", must(l.Allow(ctx, "k", tb.Unlimited)), plenty)
		equal(e, "AllowN", must(l.AllowN(ctx, "k", tb.Unlimited, math.MaxInt64)).Taken, math.MaxInt64)
		equal(e, "AllowUpTo", must(l.AllowUpTo(ctx, "k", tb.Unlimited, 1)), plenty)
		equal(e, "AllowAt", must(l.AllowAt(ctx, "k", tb.Unlimited, 1, 0)), plenty)
		equal(e, "Charge", must(l.Charge(ctx, "k", tb.Unlimited, 1)), plenty)
		noError(e, l.Pause(ctx, "k", tb.Unlimited, day))
		noError(e, l.WaitN(ctx, "k", tb.Unlimited, 1e15))
		noError(e, must(l.Reserve(ctx, 0, request("k", tb.Unlimited, 5))).Settle(ctx, 9))
		equal(e, "Peek", must(l.Peek(ctx, "k", tb.Unlimited)).Allowed, true)
		equal(e, "round trips and keys", l.Stats().BatchSize.Count+uint64(l.Stats().LocalKeys), 0)

		for _, want := range []int64{1, 0} {
			rs := must(l.AllowAll(ctx, request("k", tb.Unlimited, 1), request("other", lim, 1)))
			equal(e, "taken beside another limit", [2]int64{rs[0].Taken, rs[1].Taken}, [2]int64{want, want})
		}
		equal(e, "denials", l.Stats().Denied[e.source()], 1)
	})
	b := must(tb.NewBucket(tb.Unlimited))
	equal(t, "Bucket", b.Allow() && b.WaitN(ctx, 1e15) == nil && must(b.AllowAt(1, 0)) == plenty, true)

	closed := redis.NewClient(&redis.Options{Addr: "127.0.0.1:0"})
	noError(t, closed.Close())
	equal(t, "without Redis", must(open(t, onLocal).on(closed, tb.WithFallback(tb.FailClosed)).Allow(ctx, "k", tb.Unlimited)), plenty)
}
