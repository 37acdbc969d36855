package tokenbucket_test

// What is particular to buckets in this process.

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	tb "github.com/tokenbucket/tokenbucket"
)

func TestLocalCallsDoNotAllocate(t *testing.T) {
	lim, quota := tb.PerSecond(50), hourly(50)
	b, e := must(tb.NewBucket(lim)), open(t, onLocal)
	l := e.plain()
	for name, call := range map[string]func(){
		"Bucket.Allow":  func() { b.Allow() },
		"Bucket.AllowN": func() { must(b.AllowN(2)) },
		"Allow":         func() { must(l.Allow(ctx, "k", lim)) },
		"a quota":       func() { must(l.Allow(ctx, "quota", quota)) },
		"Unlimited":     func() { must(l.Allow(ctx, "k", tb.Unlimited)) },
		"AllowUpTo":     func() { must(l.AllowUpTo(ctx, "k", lim, 2)) },
		"AllowAt":       func() { must(l.AllowAt(ctx, "own", lim, 1, 0)) },
	} {
		equal(t, name+" allocations", testing.AllocsPerRun(100, call), 0)
	}
}

func TestEveryKeyCanHaveItsOwnLimit(t *testing.T) {
	l := open(t, onLocal).instance()
	for round := range int64(2) {
		for i := range int64(140_000) { // more than are kept compiled
			if r := must(l.Allow(ctx, fmt.Sprint(i), limit(float64(i+2), 1, sec))); r.Remaining != i+1-round {
				t.Fatalf("key %d: %+v", i, r)
			}
		}
	}
}

func TestFullBucketsAreDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := open(t, onLocal).plain(tb.WithMaxKeys(6000))
		for i := range 5000 {
			must(l.Allow(ctx, fmt.Sprint(i), limit(1, 1, time.Duration(1+i%2*9)*sec)))
		}
		must(l.AllowAt(ctx, "own time", tb.PerSecond(1), 1, 0))
		for _, step := range []struct {
			sleep time.Duration
			keys  int
		}{{0, 5001}, {3 * sec, 2501}, {10 * sec, 1}, {day - time.Minute, 1}, {time.Hour, 0}} {
			time.Sleep(step.sleep)
			equal(t, "LocalKeys", l.Stats().LocalKeys, step.keys)
		}
	})
}

func TestFloodOfKeysGivesNoNewBurst(t *testing.T) {
	for _, maxKeys := range []int{3, 100, 3000} {
		for _, lim := range []tb.Limit{tb.PerHour(1), tb.PerHour(5)} {
			e := open(t, onLocal)
			l, throttled := e.instance(tb.WithMaxKeys(maxKeys)), maxKeys*2/3
			for i := range throttled {
				admitted(6, fmt.Sprint("throttled ", i), lim, l)
			}
			together(4, func(flood int) {
				for i := range 5000 {
					e.clock.Advance(us)
					must(l.Allow(ctx, fmt.Sprint(flood, i), lim))
				}
			})
			equal(t, "LocalKeys", l.Stats().LocalKeys, maxKeys)
			for i := range throttled {
				equal(t, "admitted after the flood", admitted(1, fmt.Sprint("throttled ", i), lim, l), 0)
			}
		}
	}
}

func TestLongKeysHaveABudget(t *testing.T) {
	l, lim := open(t, onLocal).instance(tb.WithMaxKeys(100_000)), tb.PerHour(2)
	long := func(i int) string { return fmt.Sprintf("%4096d", i) }
	for i := range 1000 {
		must(l.Allow(ctx, fmt.Sprint(i), lim))
	}
	admitted(3, long(-1), lim, l)
	for i := range 20_000 {
		must(l.Allow(ctx, long(i), lim))
	}
	between(t, "long keys in 6.4 MB", l.Stats().LocalKeys-1000, 1500, 1900)
	equal(t, "tokens of a throttled long key", tokens(l, long(-1), lim), 0)
	for i := range 1000 {
		equal(t, "tokens of a short key", tokens(l, fmt.Sprint(i), lim), 1)
	}
}

func TestFullestBucketIsDroppedFirst(t *testing.T) {
	l, lim := open(t, onLocal).instance(tb.WithMaxKeys(3)), tb.PerHour(10)
	for i, n := range []int64{5, 1, 9, 3} {
		must(l.AllowN(ctx, fmt.Sprint(i), lim, n))
	}
	for i, want := range []float64{5, 10, 1, 7} {
		equal(t, "tokens", tokens(l, fmt.Sprint(i), lim), want)
	}
}

func TestBucketWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, start := must(tb.NewBucket(limit(2, 5, sec))), time.Now()
		noError(t, b.WaitN(ctx, 2))
		noError(t, b.Wait(ctx))
		equal(t, "waited", time.Since(start), 200*ms)

		hurried, cancel := context.WithTimeout(ctx, 100*ms)
		defer cancel()
		isError(t, b.Wait(hurried), context.DeadlineExceeded)
		isError(t, b.WaitN(ctx, 3), tb.ErrExceedsCapacity)
		isError(t, b.WaitN(ctx, -1), tb.ErrInvalid)
		equal(t, "waited", time.Since(start), 200*ms)

		leaving, leave := context.WithCancel(ctx)
		time.AfterFunc(100*ms, leave)
		isError(t, b.Wait(leaving), context.Canceled)
		equal(t, "tokens", must(b.AllowN(0)).Tokens, 0.5)
	})
}
