package tokenbucket_test

// What is particular to Redis: expiry, the shared clock and batching.

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	tb "github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/clock"
)

func TestKeysOutliveTheirRefill(t *testing.T) {
	on(t, everyRedis, func(e *env) {
		l := e.plain()
		lives := func(key string, least, most time.Duration) {
			e.Helper()
			between(e, "life of "+key, must(e.admin.PTTL(ctx, e.prefix+key).Result()), least, most)
		}
		must(l.Allow(ctx, "fast", limit(1, 3, sec)))
		lives("fast", 334*ms, 4*sec)
		must(l.Allow(ctx, "slow", limit(1, 0.1, sec)))
		lives("slow", 10*sec, 16*sec)
		admitted(50, "bit by bit", limit(100, 1, time.Hour), l)
		lives("bit by bit", 50*time.Hour, 63*time.Hour)
		must(l.AllowN(ctx, "slowed", limit(10, 1, sec), 10))
		must(l.Allow(ctx, "slowed", limit(10, 1, time.Hour)))
		lives("slowed", 9*time.Hour, 13*time.Hour)
		noError(e, must(l.Reserve(ctx, 0, tb.Request{Key: "debt", Limit: limit(1, 1, sec), N: 1})).Settle(ctx, 1000))
		lives("debt", 999*sec, 1260*sec)
		must(l.AllowN(ctx, "for ever", limit(1e12, 1, year), 1e12))
		lives("for ever", 190*year, 200*year)
		must(l.AllowAt(ctx, "own time", limit(1, 3, sec), 1, 0))
		lives("own time", day, day+4*sec)
		noError(e, l.Pause(ctx, "paused", limit(1, 3, sec), time.Hour))
		lives("paused", time.Hour, 2*time.Hour)
		eventually(e, "the fleet's key has an expiry", func() bool { return e.admin.TTL(ctx, e.prefix).Val() > 0 })
		lives("", sec, time.Minute)
	})
}

// holdRedisClock stops miniredis's clock, and returns what moves it.
func (e *env) holdRedisClock() func(d time.Duration) {
	now := time.Now().Truncate(sec)
	e.mini.SetTime(now)
	return func(d time.Duration) {
		now = now.Add(d)
		e.mini.SetTime(now)
	}
}

func TestTimelinesOnTheSharedClock(t *testing.T) {
	for _, tc := range timelines[2:] { // the first two are about AllowAt's strictness
		t.Run(tc.name, func(t *testing.T) {
			on(t, []backend{onLocal, onMiniredis}, func(e *env) {
				l, move := e.plain(tb.FakeTime(e.clock)), func(time.Duration) {}
				if e.mini != nil {
					move = e.holdRedisClock()
				}
				play(e.T, tc.steps, e.source(), func(n int64, now time.Duration) (tb.Result, error) {
					move(now - e.clock.Elapsed())
					e.at(now)
					return l.AllowN(ctx, "k", tc.limit, n)
				})
			})
		})
	}
}

func TestStoppedClockGivesNoNewBurst(t *testing.T) {
	e := open(t, onMiniredis)
	l, lim := e.instance(), limit(10, 1, sec)
	admitted(10, "k", lim, l)
	e.mini.FastForward(23 * time.Hour)
	equal(t, "admitted", admitted(10, "k", lim, l), 0)
}

func TestInstancesClocksDoNotMatter(t *testing.T) {
	on(t, everyRedis, func(e *env) {
		var ls []*tb.Limiter
		for _, skew := range []time.Duration{0, time.Hour, -time.Hour} {
			c := clock.NewManual(nil)
			ls = append(ls, e.plain(tb.FakeTime(c)))
			must(ls[len(ls)-1].Peek(ctx, "k", tb.PerDay(10)))
			c.Advance(skew) // worse than a wall clock that is off: the one that it has synchronised
		}
		equal(e, "admitted", admitted(10, "k", tb.PerDay(10), ls...), 10)
	})
}

func TestRedisClockSteps(t *testing.T) {
	e := open(t, onMiniredis)
	l, lim, move := e.plain(tb.FakeTime(e.clock)), limit(10, 1, sec), e.holdRedisClock()
	equal(t, "at first", admitted(15, "k", lim, l), 10)
	move(-time.Hour)
	equal(t, "after a step back", admitted(15, "k", lim, l), 0)
	move(2 * sec)
	e.clock.Advance(2 * sec)
	equal(t, "two seconds later", admitted(15, "k", lim, l), 2)
	move(time.Hour)
	equal(t, "after a step forward", admitted(15, "k", lim, l), 10)
}

// A real server's clock cannot be set, but a stamp from an hour ahead is the same to the script.
func TestStampFromTheFuture(t *testing.T) {
	on(t, everyRedis, func(e *env) {
		l, lim := e.plain(), limit(10, 1, 10*time.Minute)
		admitted(10, "k", lim, l)
		stamp := func(by time.Duration) (was int64) {
			for field, value := range must(e.admin.HGetAll(ctx, e.prefix+"k").Result()) {
				b := []byte(value)
				for i := range 7 {
					was |= int64(b[13+i]) << (8 * i)
				}
				for i := range 7 {
					b[13+i] = byte((was + by.Microseconds()) >> (8 * i))
				}
				noError(e, e.admin.HSet(ctx, e.prefix+"k", field, b).Err())
			}
			return was
		}
		before := stamp(time.Hour)
		equal(e, "admitted", admitted(1, "k", lim, l), 0)
		between(e, "the stamp's lead", time.Duration(stamp(0)-before)*us, 0, 10*time.Minute)
	})
}

func TestScriptCacheIsInvisible(t *testing.T) {
	on(t, everyRedis, func(e *env) {
		l, lim := e.instance(), limit(10, 1, sec)
		for round := range 3 {
			together(20, func(i int) {
				r := must(l.Allow(ctx, fmt.Sprint(i), lim))
				if r.Remaining != int64(9-round) || r.Source != tb.SourceRedis {
					e.Errorf("round %d: %+v", round, r)
				}
			})
			flush := func(ctx context.Context, c *redis.Client) error { return c.ScriptFlush(ctx).Err() }
			if ring, ok := e.admin.(*redis.Ring); ok {
				noError(e, ring.ForEachShard(ctx, flush))
			} else {
				noError(e, e.admin.ScriptFlush(ctx).Err())
			}
		}
	})
}

func TestLostReplyIsChargedOnce(t *testing.T) {
	on(t, everyRedis, func(e *env) {
		network := overTCP()
		var client redis.UniversalClient
		switch c := e.admin.(type) {
		case *redis.Client:
			client = redis.NewClient(&redis.Options{Addr: c.Options().Addr, Dialer: network.Dial})
		case *redis.ClusterClient:
			client = redis.NewClusterClient(&redis.ClusterOptions{Addrs: sharedCluster(e.T).Addrs(), Dialer: network.Dial})
		case *redis.Ring:
			client = redis.NewRing(&redis.RingOptions{Addrs: c.Options().Addrs, Dialer: network.Dial})
		}
		e.Cleanup(func() { _ = client.Close() })
		l, lim := e.on(client, tb.WithClock(e.clock.Elapsed), tb.WithFleetSize(1)), limit(10, 1, sec)
		must(l.Peek(ctx, "k", lim))

		network.loseReply.Store(true)
		equal(e, "Source", must(l.AllowN(ctx, "k", lim, 3)).Source, tb.SourceFallback)
		noError(e, l.Close()) // which settles up
		equal(e, "tokens in Redis", tokens(e.instance(), "k", lim), 7)
	})
}

// gated returns a limiter whose script calls block until open is called, and counts them.
func (e *env) gated() (l *tb.Limiter, calls *atomic.Int64, open func()) {
	gate, calls := make(chan struct{}), new(atomic.Int64)
	client := e.hooked(func(_ []redis.Cmder, next func() error) error {
		calls.Add(1)
		<-gate
		return next()
	})
	return e.on(client, tb.WithClock(e.clock.Elapsed), tb.WithFallback(tb.FailClosed)), calls, func() { close(gate) }
}

func TestBadKeyFailsOnlyItsCallers(t *testing.T) {
	lim, field := tb.PerMinute(100), unhex("01 63 64 00 01 c0cf24")
	bad := map[string]func(redis.Cmdable, string) error{
		"a string":        func(c redis.Cmdable, k string) error { return c.Set(ctx, k, "text", 0).Err() },
		"a list":          func(c redis.Cmdable, k string) error { return c.LPush(ctx, k, "text").Err() },
		"a foreign hash":  func(c redis.Cmdable, k string) error { return c.HSet(ctx, k, "name", "text").Err() },
		"a larger hash":   func(c redis.Cmdable, k string) error { return c.HSet(ctx, k, "a", "1", "b", "2").Err() },
		"a short value":   func(c redis.Cmdable, k string) error { return c.HSet(ctx, k, field, "12").Err() },
		"a garbled value": func(c redis.Cmdable, k string) error { return c.HSet(ctx, k, field, strings.Repeat("x", 25)).Err() },
		"a garbled rule": func(c redis.Cmdable, k string) error {
			return c.HSet(ctx, k, field[:6], strings.Repeat("\x01", 25)).Err()
		},
		"version 3": func(c redis.Cmdable, k string) error {
			return c.HSet(ctx, k, "\x03"+field[1:], strings.Repeat("\x01", 25)).Err()
		},
		"a short value in version 2": func(c redis.Cmdable, k string) error {
			return c.HSet(ctx, k, "\x02"+field[1:], strings.Repeat("\x01", 25)).Err()
		},
	}
	on(t, everyRedis, func(e *env) {
		l := e.instance()
		for name, damage := range bad {
			key := "{t}secret " + name
			noError(e, damage(e.admin, e.prefix+key))
			contents := func() string {
				k := e.prefix + key
				return fmt.Sprint(e.admin.Get(ctx, k).Val(), e.admin.LRange(ctx, k, 0, -1).Val(), e.admin.HGetAll(ctx, k).Val(), e.admin.TTL(ctx, k).Val())
			}
			before, good := contents(), "{t}good "+name
			together(24, func(i int) {
				var err error
				switch i % 4 {
				case 0:
					if r, err := l.Allow(ctx, good, lim); err != nil || r.Source != tb.SourceRedis {
						e.Errorf("beside %s: %+v, %v", name, r, err)
					}
					return
				case 1:
					_, err = l.Allow(ctx, key, lim)
				case 2:
					_, err = l.AllowAll(ctx, tb.Request{Key: good, Limit: lim, N: 1}, tb.Request{Key: key, Limit: lim, N: 1})
				case 3:
					err = l.Reset(ctx, key)
				}
				if msg := fmt.Sprint(err); !errors.Is(err, tb.ErrDamaged) || strings.Contains(msg, "secret") || strings.Contains(msg, "version 3") != (name == "version 3") {
					e.Errorf("%s: error = %v", name, err)
				}
			})
			equal(e, name+" afterwards", contents(), before)
			equal(e, "tokens of the good key", tokens(l, good, lim), 94)
		}
		equal(e, "RedisErrors", l.Stats().RedisErrors, 0)
	})
}

func TestDamagedFleetKeyIsHarmless(t *testing.T) {
	on(t, everyRedis, func(e *env) {
		noError(e, e.admin.Set(ctx, e.prefix, "text", 0).Err())
		l := e.instance()
		equal(e, "Source", must(l.Allow(ctx, "k", tb.PerSecond(1))).Source, tb.SourceRedis)
		noError(e, l.Close())
		equal(e, "the key", e.admin.Get(ctx, e.prefix).Val(), "text")
		equal(e, "its expiry", e.admin.TTL(ctx, e.prefix).Val(), -1)
	})
}

func TestCallerLeavesAtOnceAndItsTokensGoBack(t *testing.T) {
	on(t, everyRedis, func(e *env) {
		l, calls, open := e.gated()
		lim := limit(10, 1, sec)
		leaving, leave := context.WithCancel(ctx)
		done := make(chan error)
		go func() { done <- l.WaitN(leaving, "k", lim, 4) }()
		eventually(e, "the call is in flight", func() bool { return calls.Load() == 1 })
		leave()
		isError(e, <-done, context.Canceled)
		open()
		eventually(e, "it runs and is undone", func() bool { return l.Stats().BatchSize.Count == 2 })
		equal(e, "tokens", tokens(l, "k", lim), 10)
	})
}

// A client that hides what it is might be a Ring, which would put every key on the first one's shard.
func TestWrappedClient(t *testing.T) {
	on(t, everyRedis, func(e *env) {
		wrapped := e.on(struct{ redis.UniversalClient }{e.client()}, tb.WithClock(e.clock.Elapsed))
		l, lim := e.instance(), limit(10, 1, sec)
		together(200, func(i int) { must(wrapped.Allow(ctx, fmt.Sprint(i%50), lim)) })
		for i := range 50 {
			equal(e, "tokens", tokens(l, fmt.Sprint(i), lim), 6)
		}
	})
}

// scriptsFor returns how many script calls carry 300 calls on different keys that are made at once.
func scriptsFor(e *env, opts ...tb.Option) int {
	var scripts atomic.Int64
	gate := make(chan struct{})
	l := e.on(e.hooked(func(cmds []redis.Cmder, next func() error) error {
		scripts.Add(int64(len(cmds)))
		<-gate
		return next()
	}), append(opts, tb.WithClock(e.clock.Elapsed))...)
	var begun atomic.Int64
	go func() {
		eventually(e, "all have begun", func() bool { return begun.Load() == 300 })
		close(gate)
	}()
	together(300, func(i int) {
		begun.Add(1)
		must(l.AllowN(ctx, fmt.Sprint(i), tb.PerSecond(1000), int64(i)))
	})
	other := e.instance(opts...)
	for i := range 300 { // one at a time, so each goes to its own server
		equal(e, "tokens", tokens(other, fmt.Sprint(i), tb.PerSecond(1000)), float64(1000-i))
	}
	return int(scripts.Load())
}

func TestRingKeysShareScriptCalls(t *testing.T) {
	between(t, "script calls", scriptsFor(open(t, onRing)), 2, 60)
}

func TestHashTags(t *testing.T) {
	e := open(t, onCluster)
	between(t, "script calls", scriptsFor(e, tb.WithHashTags(6)), 6, 100)
	for _, master := range sharedCluster(t).Nodes {
		between(t, "keys on a master", len(must(master.Admin.Keys(ctx, e.prefix+"*").Result())), 70, 130)
	}

	// A key that looks like another's name in Redis is still a key of its own.
	l, lim := e.instance(tb.WithHashTags(6)), tb.PerSecond(1000)
	for _, name := range must(sharedCluster(t).Nodes[0].Admin.Keys(ctx, e.prefix+"{*").Result()) {
		for _, key := range []string{name[len(e.prefix):], "=" + name[len(e.prefix):]} {
			equal(t, "left of "+key, must(l.Allow(ctx, key, lim)).Remaining, 999)
		}
	}
	before := l.Stats().BatchSize.Count
	must(l.AllowAll(ctx, tb.Request{Key: "{t}a", Limit: lim, N: 1}, tb.Request{Key: "b{t}", Limit: lim, N: 2000}))
	equal(t, "round trips to deny keys with a tag of their own", l.Stats().BatchSize.Count-before, 1)
}
