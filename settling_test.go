package tokenbucket_test

// What Redis is told after a failure, on miniredis in fake time.

import (
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	tb "github.com/tokenbucket/tokenbucket"
)

func TestFailureUndoesNoRefundOrReset(t *testing.T) {
	lim := tb.PerDay(100_000)
	for name, fail := range map[string]func(b bubble, l *tb.Limiter){
		"one call times out": func(b bubble, _ *tb.Limiter) { b.hung.Store(true) },
		"a reply is lost":    func(b bubble, _ *tb.Limiter) { b.loseReply.Store(true) },
		"a short outage":     func(b bubble, l *tb.Limiter) { b.fail(l) },
	} {
		for _, reset := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", reset ", reset), func(t *testing.T) {
				inBubble(t, func(b bubble) {
					ls, want := b.fleet(2), 98_990.0
					r := must(ls[0].Reserve(ctx, 0, tb.Request{Key: "k", Limit: lim, N: 90_000}))
					must(ls[1].AllowN(ctx, "k", lim, 10))
					if noError(b, r.Settle(ctx, 1000)); reset {
						noError(b, ls[0].Reset(ctx, "k"))
						want = 100_000
					}
					fail(b, ls[1])
					equal(b, "Source", must(ls[1].AllowN(ctx, "k", lim, 10)).Source, tb.SourceFallback)
					b.restore(ls...)
					between(b, "tokens", tokens(ls[0], "k", lim), want-10, want+3)
				})
			})
		}
	}
}

func TestUnansweredSettleIsNeitherLostNorDoubled(t *testing.T) {
	for name, lose := range map[string]func(bubble){
		"it never arrived": func(b bubble) { b.hung.Store(true) },
		"it ran":           func(b bubble) { b.loseReply.Store(true) },
	} {
		for _, used := range []int64{15, 1} {
			t.Run(fmt.Sprint(name, ", for ", used), func(t *testing.T) {
				inBubble(t, func(b bubble) {
					ls, lim := b.fleet(2), tb.PerDay(10)
					must(ls[1].AllowN(ctx, "k", lim, 3))
					r := must(ls[0].Reserve(ctx, 0, tb.Request{Key: "k", Limit: lim, N: 2}))
					lose(b)
					noError(b, r.Settle(ctx, used))
					time.Sleep(5 * sec)
					b.restore(ls...)
					between(b, "tokens", tokens(ls[1], "k", lim), float64(7-used), float64(7-used)+0.01)
				})
			})
		}
	}
}

func TestUnansweredSettleIsNotDoubledBehindARefund(t *testing.T) {
	inBubble(t, func(b bubble) {
		ls, lim := b.fleet(2), tb.PerDay(100)
		large := must(ls[0].Reserve(ctx, 0, tb.Request{Key: "k", Limit: lim, N: 50}))
		small := must(ls[1].Reserve(ctx, 0, tb.Request{Key: "k", Limit: lim, N: 5}))
		noError(b, large.Settle(ctx, 10))
		b.loseReply.Store(true)
		noError(b, small.Settle(ctx, 15))
		b.restore(ls...)
		equal(b, "left", must(ls[0].Peek(ctx, "k", lim)).Remaining, 75)
	})
}

func TestOutageLeavesAtMostOneCapacityOfDebt(t *testing.T) {
	for _, policy := range []tb.Fallback{tb.FallbackAdaptive, tb.FallbackShare} {
		inBubble(t, func(b bubble) {
			ls, lim := b.fleet(50, tb.WithFallback(policy)), tb.PerDay(100_000)
			b.fail(ls...)
			for _, l := range ls {
				equal(b, "admitted on credit", must(l.AllowN(ctx, "k", lim, 30_000)).Allowed, true)
			}
			b.restore(ls...)
			between(b, "the wait for another", must(ls[0].AllowN(ctx, "k", lim, 30_000)).RetryAfter, day-time.Minute, day)
		})
	}
}

func TestCloseSettlesTheLargestDebtsInBoundedTime(t *testing.T) {
	inBubble(t, func(b bubble) {
		var slow atomic.Bool
		l, lim := b.on(b.hooked(func(_ []redis.Cmder, next func() error) error {
			if slow.Load() {
				time.Sleep(400 * ms)
			}
			return next()
		})), tb.PerDay(100)
		time.Sleep(sec)
		b.fail(l)
		for i := range 20_000 {
			must(l.AllowN(ctx, fmt.Sprint(i), lim, 1+int64(i%1000/999)*50))
		}
		slow.Store(true)
		b.mend()
		time.Sleep(sec)
		start := time.Now()
		noError(b, l.Close())
		between(b, "time to close", time.Since(start), 2*sec, 3*sec)
		other := b.plain()
		for i := 999; i < 20_000; i += 1000 {
			equal(b, "left of a large debtor", must(other.Peek(ctx, fmt.Sprint(i), lim)).Remaining, 49)
		}
	})
}

func TestPoliciesThatEnforceNothingKeepNoStates(t *testing.T) {
	for _, policy := range []tb.Fallback{tb.FailClosed, tb.FailOpen} {
		inBubble(t, func(b bubble) {
			l, lim := b.fleet(1, tb.WithFallback(policy))[0], tb.PerDay(10)
			r := must(l.Reserve(ctx, 0, tb.Request{Key: "k", Limit: lim, N: 5}))
			equal(b, "LocalKeys", l.Stats().LocalKeys, 0)
			b.fail(l)
			noError(b, r.Settle(ctx, 1))
			b.restore(l)
			equal(b, "left", must(l.Peek(ctx, "k", lim)).Remaining, 9)
			equal(b, "LocalKeys afterwards", l.Stats().LocalKeys, 0)
		})
	}
}
