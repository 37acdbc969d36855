package tokenbucket_test

// Outages on miniredis, in testing/synctest's fake time.

import (
	"context"
	"log/slog"
	"net"
	"runtime"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	tb "github.com/tokenbucket/tokenbucket"
)

// A bubble is an env with a network that can fail, in fake time.
type bubble struct {
	*env
	*link
}

func inBubble(t *testing.T, test func(b bubble)) {
	synctest.Test(t, func(t *testing.T) {
		mini := miniredis.NewMiniRedis()
		mini.ClockTTL(true)
		t.Cleanup(func() {
			mini.Close()
			time.Sleep(time.Minute) // for go-redis's goroutines to end
		})
		network := &link{dial: func(string) (net.Conn, error) { return mini.Dial() }}
		e := openOn(t, func() redis.UniversalClient {
			return network.newClientWith(redis.Options{})
		})
		e.mini = mini
		test(bubble{e, network})
	})
}

// fleet returns n instances with default options, once they know of each other.
func (b bubble) fleet(n int, opts ...tb.Option) (ls []*tb.Limiter) {
	for range n {
		ls = append(ls, b.plain(append([]tb.Option{tb.WithTimeout(250 * ms)}, opts...)...))
	}
	time.Sleep(1500 * ms)
	return ls
}

// fail cuts the network and lets the instances notice.
func (b bubble) fail(ls ...*tb.Limiter) {
	b.cut()
	together(len(ls), func(i int) {
		for !ls[i].Stats().InFallback {
			_, _ = ls[i].Peek(ctx, "other", tb.PerSecond(1))
		}
	})
}

// restore mends the network and requires every instance to be back within a second.
func (b bubble) restore(ls ...*tb.Limiter) {
	b.mend()
	time.Sleep(sec)
	for _, l := range ls {
		equal(b, "InFallback a second after", l.Stats().InFallback, false)
	}
}

// A history is what a busy fleet was admitted.
type history struct {
	mu      sync.Mutex
	uses    []use
	sources map[tb.Source]int
}

// busy has every instance call at intervals, from several goroutines, until the returned function is called.
func busy(key string, lim tb.Limit, every time.Duration, ls ...*tb.Limiter) (stop func() *history) {
	h, start := &history{sources: map[tb.Source]int{}}, time.Now()
	running, cancel := context.WithCancel(ctx)
	var wg sync.WaitGroup
	for i, l := range ls {
		wg.Go(func() {
			for time.Sleep(every * time.Duration(i) / time.Duration(len(ls))); running.Err() == nil; time.Sleep(every) {
				r := must(l.Allow(ctx, key, lim))
				h.mu.Lock()
				if h.sources[r.Source]++; r.Allowed {
					h.uses = append(h.uses, use{time.Since(start), 1})
				}
				h.mu.Unlock()
			}
		})
	}
	return func() *history {
		cancel()
		wg.Wait()
		return h
	}
}

func TestFleetHoldsItsLimitThroughAnOutage(t *testing.T) {
	for name, begin := range map[string]func(bubble){
		"refused": func(b bubble) { b.cut() },
		"hung":    func(b bubble) { b.hung.Store(true) },
	} {
		for _, policy := range []tb.Fallback{tb.FallbackAdaptive, tb.FallbackShare} {
			t.Run(name, func(t *testing.T) {
				inBubble(t, func(b bubble) {
					ls, lim := b.fleet(3, tb.WithFallback(policy)), tb.PerSecond(10)
					stop := busy("k", lim, 20*ms, ls...)
					time.Sleep(100 * ms)
					begin(b)
					time.Sleep(10 * sec)
					b.restore(ls...)
					time.Sleep(sec)
					h := stop()
					between(b, "admitted in 12 s", len(h.uses), 122, 134)
					between(b, "worst excess", excess(h.uses, lim), -10, 3)
				})
			})
		}
	}
}

func TestFlappingGivesNoBursts(t *testing.T) {
	inBubble(t, func(b bubble) {
		ls, lim := b.fleet(3), limit(30, 5, sec)
		stop := busy("k", lim, 50*ms, ls...)
		for i := range 20 {
			time.Sleep(time.Duration(130+70*i) * ms)
			b.mini.SetError("LOADING Redis is loading the dataset in memory")
			time.Sleep(time.Duration(300+i%3*4000) * ms)
			b.mini.SetError("")
		}
		h := stop()
		between(b, "worst excess", excess(h.uses, lim), -30, 3)
		between(b, "admitted in 98 s", len(h.uses), 470, 523)
	})
}

func TestOutageIsChargedAfterwards(t *testing.T) {
	inBubble(t, func(b bubble) {
		ls, lim := b.fleet(3), tb.PerDay(900)
		equal(b, "before", admitted(200, "k", lim, ls...), 600)
		admitted(10, "skewed", lim, ls...)
		admitted(20, "earned back", limit(30, 1, sec), ls[0])
		b.fail(ls...)
		equal(b, "in the outage", admitted(200, "k", lim, ls...), 300)
		equal(b, "by one instance", admitted(400, "skewed", lim, ls[2]), 290)
		equal(b, "of the quick key, which sticks to one", admitted(20, "earned back", limit(30, 1, sec), ls[0]), 10)
		time.Sleep(30 * sec)
		b.restore(ls...)
		equal(b, "afterwards", admitted(10, "k", lim, ls...), 0)
		equal(b, "left of the skewed key", must(ls[0].Peek(ctx, "skewed", lim)).Remaining, 580)
		equal(b, "left of the quick key", tokens(ls[1], "earned back", limit(30, 1, sec)), 30)
	})
}

func TestDrainedKeyStaysDrainedThoughRedisLosesIt(t *testing.T) {
	inBubble(t, func(b bubble) {
		ls, lim := b.fleet(3), tb.PerDay(30)
		admitted(11, "k", lim, ls...)
		b.fail(ls...)
		equal(b, "in the outage", admitted(5, "k", lim, ls...), 0)
		b.mini.FlushAll()
		b.restore(ls...)
		equal(b, "afterwards", admitted(5, "k", lim, ls...), 0)
	})
}

func TestTinyShareStillAdmits(t *testing.T) {
	inBubble(t, func(b bubble) {
		l, lim := b.fleet(1, tb.WithFleetSize(100))[0], tb.PerSecond(10)
		b.fail(l)
		stop := busy("k", lim, 100*ms, l)
		time.Sleep(time.Minute - 5*sec)
		equal(b, "admitted at a hundredth of the rate", len(stop().uses), 6)
		equal(b, "a cost above the capacity", must(l.AllowN(ctx, "k", lim, 11)).RetryAfter, tb.Never)
	})
}

// libraryGoroutines counts those that the library has started in a bubble, and so not miniredis's.
func libraryGoroutines() (n int) {
	buf := make([]byte, 1<<22)
	for stack := range strings.SplitSeq(string(buf[:runtime.Stack(buf, true)]), "\n\n") {
		if strings.Contains(stack, "synctest bubble") && strings.Contains(stack, "tokenbucket/internal/") {
			n++
		}
	}
	return n
}

func TestHungRedis(t *testing.T) {
	inBubble(t, func(b bubble) {
		l, lim := b.fleet(1, tb.WithTimeout(50*ms))[0], tb.PerSecond(1000)
		b.hung.Store(true)
		took := func(ctx context.Context, want error) time.Duration {
			start := time.Now()
			_, err := l.Allow(ctx, "k", lim)
			isError(b, err, want)
			return time.Since(start)
		}
		hurried, cancel := context.WithTimeout(ctx, 10*ms)
		defer cancel()
		equal(b, "a caller with a deadline", took(hurried, context.DeadlineExceeded), 10*ms)
		equal(b, "the first call", took(ctx, nil), 50*ms)
		equal(b, "the second call", took(ctx, nil), 50*ms)
		equal(b, "later calls", took(ctx, nil), 0)

		for range 60 {
			together(100, func(int) { took(ctx, nil) })
			time.Sleep(sec)
		}
		// Ten probes at most, and the recovery and heartbeat that wait for them.
		between(b, "the limiter's goroutines", libraryGoroutines(), 1, 13)
		b.restore(l)
	})
}

func TestStartingInAnOutage(t *testing.T) {
	inBubble(t, func(b bubble) {
		b.cut()
		l, lim := b.plain(tb.WithTimeout(50*ms), tb.WithFleetSize(4)), tb.PerDay(40)
		equal(b, "first result", must(l.Allow(ctx, "k", lim)), tb.Result{
			Allowed: true, Taken: 1, Remaining: 9, Tokens: 9, ResetAfter: day / 10, Source: tb.SourceFallback,
		})
		equal(b, "admitted", admitted(40, "k", lim, l), 9)
		time.Sleep(time.Minute) // long enough for go-redis to slow its redialling
		b.restore(l)
		equal(b, "left in Redis", must(l.Peek(ctx, "k", lim)).Remaining, 30)
	})
}

func TestPolicies(t *testing.T) {
	for _, tc := range []struct {
		policy         tb.Fallback
		admitted, left int
	}{{tb.FallbackAdaptive, 8, 0}, {tb.FallbackShare, 8, 0}, {tb.FallbackLocal, 16, 0}, {tb.FailOpen, 40, 8}} {
		inBubble(t, func(b bubble) {
			ls, lim := b.fleet(2, tb.WithFallback(tc.policy)), tb.PerDay(10)
			admitted(1, "k", lim, ls...)
			tokens(ls[0], "k", lim)
			b.fail(ls...)
			equal(b, "admitted", admitted(20, "k", lim, ls...), tc.admitted)
			equal(b, "Source", must(ls[0].Peek(ctx, "k", lim)).Source, tb.SourceFallback)
			isError(b, ls[0].Reset(ctx, "k"), tb.ErrUnavailable)
			b.restore(ls...)
			between(b, "tokens afterwards", tokens(ls[0], "k", lim), float64(tc.left)-0.01, float64(tc.left)+0.01)
		})
	}
	inBubble(t, func(b bubble) {
		ls := append(b.fleet(1, tb.WithFallback(tb.FailClosed)), b.fleet(1)...)
		equal(b, "FleetSize", ls[1].Stats().FleetSize, 1)
		r := must(ls[0].Reserve(ctx, 0, tb.Request{Key: "k", Limit: tb.PerDay(10), N: 1}))
		b.fail(ls...)
		noError(b, r.Settle(ctx, 3))
		_, err := ls[0].Allow(ctx, "k", tb.PerDay(10))
		isError(b, err, tb.ErrUnavailable)
		b.restore(ls...)
		equal(b, "admitted afterwards", admitted(20, "k", tb.PerDay(10), ls[0]), 7)
	})
}

func TestRefusalsCauseFallbackAndAreLoggedOnce(t *testing.T) {
	for _, refusal := range []string{
		"READONLY You can't write against a read only replica.", "OOM command not allowed", "LOADING Redis is loading",
		"BUSY Redis is busy running a script", "CLUSTERDOWN The cluster is down", "WRONGPASS invalid username-password pair",
		"ERR unknown command 'evalsha', with args beginning with: 'secret'",
	} {
		inBubble(t, func(b bubble) {
			var log strings.Builder
			// The timeout leaves go-redis time to retry a handshake, so that the refusal is the cause.
			l := b.fleet(1, tb.WithTimeout(time.Minute), tb.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))[0]
			b.mini.SetError(refusal)
			for range 30 {
				equal(b, "Source", must(l.Allow(ctx, "secret", tb.PerSecond(5))).Source, tb.SourceFallback)
				time.Sleep(100 * ms)
			}
			b.mini.SetError("")
			b.restore(l)
			noError(b, l.Close())
			lines := strings.Split(strings.TrimSpace(log.String()), "\n")
			if len(lines) != 2 || !strings.Contains(lines[0], refusal[:12]) || !strings.Contains(lines[1], "leaving") || strings.Contains(lines[0], "secret") {
				b.Errorf("log:\n%s", log.String())
			}
		})
	}
}

func TestFirstFallbackIsLoggedAndALongOutageEveryMinute(t *testing.T) {
	inBubble(t, func(b bubble) {
		var log strings.Builder
		l := b.fleet(1, tb.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))[0]
		b.loseReply.Store(true)
		must(l.Allow(ctx, "k", tb.PerSecond(5)))
		equal(b, "warnings after one call", strings.Count(log.String(), "WARN"), 1)
		b.fail(l)
		time.Sleep(3*time.Minute + sec)
		noError(b, l.Close())
		equal(b, "warnings after three minutes", strings.Count(log.String(), "still in fallback"), 3)
	})
}

func TestEachClientKeepsItsLimitInAnOutage(t *testing.T) {
	inBubble(t, func(b bubble) {
		ls, lim, global := b.fleet(5), tb.PerDay(100), tb.PerDay(500)
		b.fleet(5) // another service on the same prefix
		admitted(40, "sticky", lim, ls[0])
		admitted(80, "spread", global, ls...)
		b.fail(ls...)
		equal(b, "a known client of one instance", admitted(200, "sticky", lim, ls[0]), 60)
		equal(b, "a new one", admitted(200, "new", lim, ls[0]), 100)
		equal(b, "a key that all share", admitted(200, "spread", global, ls...), 100)
		between(b, "a new one of those", admitted(200, "new and spread", global, ls...), 425, 500)
		equal(b, "with no evidence", admitted(200, "other limit", tb.PerDay(300), ls[0]), 30)
	})
}

func TestFleetSizeIsLearned(t *testing.T) {
	inBubble(t, func(b bubble) {
		ls := b.fleet(3)
		equal(b, "at first", ls[0].Stats().FleetSize, 3)
		ls = append(ls, b.plain())
		time.Sleep(sec)
		equal(b, "a second after another starts", ls[0].Stats().FleetSize, 4)
		noError(b, ls[3].Close())
		time.Sleep(5 * sec)
		equal(b, "after it has left", ls[0].Stats().FleetSize, 3)

		b.fail(ls[:3]...)
		time.Sleep(time.Hour)
		b.mend()
		for range 100 {
			time.Sleep(50 * ms)
			equal(b, "after every membership has lapsed", ls[0].Stats().FleetSize, 3)
		}
	})
}

func TestEveryVerbInFallback(t *testing.T) {
	inBubble(t, func(b bubble) {
		ls, lim := b.fleet(2, tb.WithFallback(tb.FallbackShare)), limit(20, 2, time.Hour)
		l, req := ls[0], func(key string, n int64) tb.Request { return tb.Request{Key: key, Limit: lim, N: n} }
		refund, debt := must(l.Reserve(ctx, 0, req("refund", 18))), must(l.Reserve(ctx, 0, req("debt", 5)))
		b.fail(l)

		noError(b, refund.Settle(ctx, 1))
		noError(b, debt.Settle(ctx, 30))
		equal(b, "in debt", admitted(1, "debt", lim, l), 0)
		equal(b, "AllowUpTo", must(l.AllowUpTo(ctx, "up to", lim, 50)).Taken, 10)
		equal(b, "AllowAll", must(l.AllowAll(ctx, req("all", 4), req("up to", 1))).Allowed(), false)
		equal(b, "AllowAll", must(l.AllowAll(ctx, req("all", 4), req("cancel", 1))).Allowed(), true)
		noError(b, must(l.Reserve(ctx, 0, req("cancel", 7))).Cancel(ctx))
		noError(b, l.Pause(ctx, "paused", lim, 3*time.Hour))
		start, quick := time.Now(), limit(4, 2, sec)
		for range 4 {
			noError(b, l.Wait(ctx, "wait", quick))
		}
		equal(b, "two waits at half the rate", time.Since(start), 2*sec)

		b.restore(ls...)
		for key, want := range map[string]float64{"refund": 19, "debt": -10, "up to": 10, "all": 16, "cancel": 19, "paused": 20} {
			between(b, "tokens of "+key, tokens(ls[1], key, lim), want, want+0.01)
		}
		between(b, "the rest of the pause", must(ls[1].Peek(ctx, "paused", lim)).RetryAfter, 3*time.Hour-3*sec, 3*time.Hour-2*sec)
	})
}

func TestWaitersQueuedInAnOutageSpeedUpAfterIt(t *testing.T) {
	inBubble(t, func(b bubble) {
		l, lim := b.fleet(1, tb.WithFleetSize(10))[0], tb.PerSecond(10)
		must(l.AllowN(ctx, "k", lim, 10))
		b.fail(l)
		start := time.Now()
		time.AfterFunc(100*ms, b.mend)
		together(50, func(int) { noError(b, l.Wait(ctx, "k", lim)) })
		between(b, "time for 50, which the share would need 50 s for", time.Since(start), 3*sec, 5*sec)
	})
}

func TestWaitersWhenRedisFailsClosed(t *testing.T) {
	inBubble(t, func(b bubble) {
		l, lim := b.fleet(1, tb.WithFallback(tb.FailClosed))[0], limit(1, 1, 10*sec)
		must(l.Allow(ctx, "k", lim))
		wait := func() error { return l.Wait(ctx, "k", lim) }
		booked, behind, start := block(l, wait), block(l, wait), time.Now()
		synctest.Wait()
		b.fail(l)
		noError(b, <-booked)
		equal(b, "the turn that was paid for", time.Since(start), 10*sec)
		isError(b, <-behind, tb.ErrUnavailable)
	})
}

func TestChangeOfLimitOutlastsAnOutage(t *testing.T) {
	inBubble(t, func(b bubble) {
		ls, old, raised := b.fleet(2), tb.PerDay(100), tb.PerDay(1e4)
		r := must(ls[0].Reserve(ctx, 0, tb.Request{Key: "k", Limit: old, N: 40}))
		must(ls[1].Allow(ctx, "k", raised))
		b.fail(ls[0])
		noError(b, r.Settle(ctx, 30))
		b.restore(ls...)
		equal(b, "limit", storedLimit(b.env, ls[0], "k"), raised)
		equal(b, "left", must(ls[0].Peek(ctx, "k", raised)).Remaining, 9969)
	})
}
