package tokenbucket_test

// A Redis that works decides every call, however slow this process is to reach it.

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	tb "github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/servers"
)

var defaultTimeout = tb.WithTimeout(250 * ms)

// allByRedis makes calls at once on ten keys, and requires Redis to decide and charge each of them.
func allByRedis(e *env, l *tb.Limiter, calls int) {
	e.Helper()
	lim, name := limit(1e6, 1, year), fmt.Sprint(prefixes.Add(1), ":")
	together(calls, func(i int) { must(l.Allow(ctx, fmt.Sprint(name, i%10), lim)) })
	s := l.Stats()
	equal(e, "fallback decisions", s.Allowed[tb.SourceFallback]+s.Denied[tb.SourceFallback], 0)
	for i := range 10 {
		equal(e, "tokens left", must(l.Peek(ctx, fmt.Sprint(name, i), lim)).Remaining, int64(1e6-calls/10))
	}
}

func TestColdStartsFarFromRedis(t *testing.T) {
	inBubble(t, func(b bubble) {
		b.distance = 100 * ms
		var n int
		for range 10 {
			l := b.plain(defaultTimeout)
			r := must(l.Allow(ctx, "k", tb.PerHour(3)))
			equal(b, "Source", r.Source, tb.SourceRedis)
			noError(b, l.Close())
			n += int(r.Taken)
		}
		equal(b, "admitted", n, 3)
	})
}

func TestLongRunningInstanceFarFromRedis(t *testing.T) {
	inBubble(t, func(b bubble) {
		b.distance = 150 * ms
		client := b.client()
		l := b.on(client, defaultTimeout)
		var wg sync.WaitGroup
		for i := range 300 {
			wg.Go(func() { must(l.Allow(ctx, fmt.Sprint(i%7), tb.PerSecond(5))) })
			time.Sleep(20 * ms)
		}
		wg.Wait()
		allByRedis(b.env, l, 100)
		equal(b, "connections that are still open", client.PoolStats().TotalConns, client.PoolStats().Misses)
		other := b.plain(defaultTimeout)
		time.Sleep(3 * sec)
		equal(b, "FleetSize", other.Stats().FleetSize, 2)
	})
}

func startSecure(t *testing.T, config ...string) *servers.Secure {
	return started(t, func() (*servers.Secure, error) { return servers.StartSecure(t.TempDir(), config...) })
}

func TestServerClosesIdleTLSConnections(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux is asked whether a connection is closed")
	}
	server := startSecure(t)
	e := openOn(t, func() redis.UniversalClient {
		return redis.NewClient(&redis.Options{Addr: server.TLSAddr, TLSConfig: server.Trust})
	})
	client := e.client()
	fillPool := func() {
		together(12, func(int) { client.BLPop(ctx, sec, "wake") }) // each holds a connection
	}
	wakeAll := func() {
		eventually(t, "all are blocked", func() bool { return server.Admin.InfoMap(ctx, "clients").Item("Clients", "blocked_clients") == "12" })
		server.Admin.LPush(ctx, "wake", make([]string, 12))
	}
	go wakeAll()
	fillPool() // before the limiter exists
	must(client.Pipelined(ctx, func(pipe redis.Pipeliner) error { return pipe.Ping(ctx).Err() }))
	// With no heartbeat, no call is in flight when the server closes.
	l := e.on(client, defaultTimeout, tb.WithFallback(tb.FailClosed))
	for round := range 3 {
		if round == 2 {
			go wakeAll()
			fillPool()
		}
		noError(t, server.Admin.ClientKillByFilter(ctx, "type", "normal").Err())
		allByRedis(e, l, 1000)
	}
	noError(t, server.Admin.ClientKillByFilter(ctx, "type", "normal").Err())
	noError(t, client.Ping(ctx).Err()) // the application's own commands still retry
}

func TestCappedPool(t *testing.T) {
	for name, options := range map[string]redis.Options{
		"MaxActiveConns": {MaxActiveConns: 4},
		"PoolSize":       {PoolSize: 4, PoolTimeout: 10 * ms},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(b bubble) {
				b.distance = 20 * ms
				client := b.newClientWith(options)
				b.Cleanup(func() { _ = client.Close() })
				for range 4 { // the application has them all at first
					held := client.Conn()
					noError(b, held.Ping(ctx).Err())
					time.AfterFunc(1500*ms, func() { _ = held.Close() })
				}
				l := b.on(client, defaultTimeout)
				together(40, func(i int) {
					time.Sleep(time.Duration(i) * 7 * ms)
					for range 100 {
						must(l.Allow(ctx, "busy", tb.PerSecond(1)))
					}
				})
				allByRedis(b.env, l, 1000)
			})
		})
	}
}

func TestBusyProcess(t *testing.T) {
	e := open(t, onRedis)
	l := e.plain(defaultTimeout)
	allByRedis(e, l, 100_000)

	var done atomic.Bool
	var spinners sync.WaitGroup
	for range 16 * runtime.GOMAXPROCS(0) {
		spinners.Go(func() {
			for !done.Load() { //nolint:revive // it only uses the CPU
			}
		})
	}
	defer spinners.Wait()
	defer done.Store(true)
	together(20, func(i int) {
		for range 5 {
			if r := must(l.Allow(ctx, fmt.Sprint(i), tb.PerSecond(5))); r.Source != tb.SourceRedis {
				t.Errorf("decided by %v", r.Source)
			}
		}
	})
}

func TestHangAfterAQuietSpellIsNoticedWithinTheTimeout(t *testing.T) {
	inBubble(t, func(b bubble) {
		l := b.fleet(1, tb.WithTimeout(50*ms))[0]
		b.hung.Store(true)
		time.Sleep(time.Minute) // heartbeats use up the open connections
		start := time.Now()
		equal(b, "Source", must(l.Allow(ctx, "k", tb.PerSecond(1))).Source, tb.SourceFallback)
		equal(b, "wait", time.Since(start), 50*ms)
	})
}

// As when a container is throttled, or a function is frozen between requests.
func TestFrozenProcess(t *testing.T) {
	servers.Require(t, "sh")
	l := open(t, onRedis).plain(tb.WithTimeout(100 * ms))
	var done atomic.Bool
	go func() {
		defer done.Store(true)
		freeze := fmt.Sprintf("for i in 1 2 3 4 5 6 7 8; do sleep 0.02; kill -STOP %d; sleep 0.15; kill -CONT %[1]d; done", os.Getpid())
		if err := exec.Command("sh", "-c", freeze).Run(); err != nil {
			t.Error(err)
		}
	}()
	together(200, func(i int) {
		for !done.Load() {
			must(l.Allow(ctx, fmt.Sprint(i), tb.PerSecond(1e6)))
		}
	})
	equal(t, "RedisErrors", l.Stats().RedisErrors, 0)
}
