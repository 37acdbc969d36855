package tokenbucket_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"go.uber.org/goleak"

	tb "github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/clock"
	"github.com/tokenbucket/tokenbucket/internal/servers"
)

const (
	us  = time.Microsecond
	ms  = time.Millisecond
	sec = time.Second
	day = 24 * time.Hour
)

var ctx = context.Background()

// limit is a capacity and a rate in so much time.
func limit(capacity, rate float64, per time.Duration) tb.Limit {
	return tb.Limit{Capacity: capacity, Rate: rate, Per: per}
}

// The suite shares its real servers, and each test has a prefix of its own.
var (
	stopServers []func()
	prefixes    atomic.Int64

	sharedRedis   = shared(func() (*servers.Redis, error) { return servers.Start() })
	sharedRedis2  = shared(func() (*servers.Redis, error) { return servers.Start() })
	sharedCluster = shared(func() (*servers.Cluster, error) { return servers.StartCluster() })
)

func shared[S interface{ Close() }](start func() (S, error)) func(*testing.T) S {
	once := sync.OnceValues(func() (S, error) {
		s, err := start()
		if err == nil {
			stopServers = append(stopServers, s.Close)
		}
		return s, err
	})
	return func(t *testing.T) S {
		servers.Require(t, servers.Binary())
		s, err := once()
		noError(t, err)
		return s
	}
}

func TestMain(m *testing.M) {
	logging.Disable()
	slog.SetDefault(slog.New(slog.DiscardHandler))
	code := m.Run()
	for _, stop := range stopServers {
		stop()
	}
	// go-redis's own goroutines can outlive its Close by a second or so.
	err := goleak.Find(
		goleak.IgnoreAnyFunction("github.com/redis/go-redis/v9/internal/pool.(*ConnPool).tryDial"),
		goleak.IgnoreAnyFunction("github.com/redis/go-redis/v9/internal/pool.(*ConnPool).dialConn"),
		goleak.IgnoreAnyFunction("github.com/redis/go-redis/v9.(*clusterStateHolder).LazyReload.func1"))
	if code == 0 && err != nil {
		fmt.Println(err)
		code = 1
	}
	os.Exit(code)
}

// A backend is somewhere for buckets to live.
type backend struct {
	name string
	// connect starts it, and returns how each instance gets a client. It is nil for NewLocal.
	connect func(*env) func() redis.UniversalClient
	slow    bool // long runs are cut short
	sharded bool
}

var (
	onLocal     = backend{name: "local"}
	onMiniredis = backend{name: "miniredis", slow: true, connect: func(e *env) func() redis.UniversalClient {
		e.mini = miniredis.RunT(e)
		e.mini.ClockTTL(true)
		return clientsOf(e.mini.Addr())
	}}
	onRedis = backend{name: "redis", connect: func(e *env) func() redis.UniversalClient {
		return clientsOf(sharedRedis(e.T).Addr)
	}}
	onCluster = backend{name: "cluster", sharded: true, connect: func(e *env) func() redis.UniversalClient {
		return clientsOf(sharedCluster(e.T).Addrs()...)
	}}
	onRing = backend{name: "ring", sharded: true, connect: func(e *env) func() redis.UniversalClient {
		return ringOf(sharedRedis(e.T), sharedRedis2(e.T))
	}}

	everyRedis   = []backend{onMiniredis, onRedis, onCluster, onRing}
	everyBackend = append([]backend{onLocal}, everyRedis...)
)

// clientsOf connects to one server, or to a Cluster if given several.
func clientsOf(addrs ...string) func() redis.UniversalClient {
	return func() redis.UniversalClient {
		return redis.NewUniversalClient(&redis.UniversalOptions{Addrs: slices.Clone(addrs)}) // go-redis appends to it
	}
}

func ringOf(a, b *servers.Redis) func() redis.UniversalClient {
	return func() redis.UniversalClient {
		return redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": a.Addr, "b": b.Addr}})
	}
}

// An env is one test's use of a backend.
type env struct {
	*testing.T
	backend
	clock     *clock.Manual
	prefix    string
	mini      *miniredis.Miniredis
	newClient func() redis.UniversalClient
	admin     redis.UniversalClient
	local     *tb.Limiter
}

func open(t *testing.T, b backend) *env {
	e := &env{T: t, backend: b, clock: clock.NewManual(nil), prefix: fmt.Sprintf("t%d:", prefixes.Add(1))}
	if b.connect != nil {
		e.newClient = b.connect(e)
		e.admin = e.client()
	}
	return e
}

// openOn is open for servers of the test's own.
func openOn(t *testing.T, newClient func() redis.UniversalClient) *env {
	return open(t, backend{connect: func(*env) func() redis.UniversalClient { return newClient }})
}

func on(t *testing.T, backends []backend, test func(e *env)) {
	for _, b := range backends {
		t.Run(b.name, func(t *testing.T) { test(open(t, b)) })
	}
}

func (e *env) client() redis.UniversalClient {
	c := e.newClient()
	e.Cleanup(func() { _ = c.Close() })
	return c
}

// instance returns another limiter on the env's buckets, with calls and waits on the env's clock.
func (e *env) instance(opts ...tb.Option) *tb.Limiter {
	return e.plain(append([]tb.Option{tb.WithClock(e.clock.Elapsed), tb.FakeTime(e.clock)}, opts...)...)
}

// plain is instance on the shared timeline. A local backend has only one limiter.
func (e *env) plain(opts ...tb.Option) *tb.Limiter {
	if e.connect != nil {
		return e.on(e.client(), opts...)
	}
	if e.local == nil {
		e.local = must(tb.NewLocal(opts...))
		e.Cleanup(func() { noError(e, e.local.Close()) })
	}
	return e.local
}

// on returns a limiter that does not mistake a busy machine for an outage, unless opts say so.
func (e *env) on(client redis.UniversalClient, opts ...tb.Option) *tb.Limiter {
	l := must(tb.New(client, append([]tb.Option{tb.WithPrefix(e.prefix), tb.WithTimeout(time.Minute)}, opts...)...))
	e.Cleanup(func() { noError(e, l.Close()) })
	return l
}

// at moves the clock forward to a time.
func (e *env) at(now time.Duration) { e.clock.Advance(now - e.clock.Elapsed()) }

func (e *env) source() tb.Source {
	if e.connect == nil {
		return tb.SourceLocal
	}
	return tb.SourceRedis
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// A reporter is a *testing.T or a *rapid.T.
type reporter interface {
	Helper()
	Fatalf(format string, args ...any)
}

func noError(t reporter, err error) {
	t.Helper()
	isError(t, err, nil)
}

func isError(t reporter, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("error = %v, want %v", err, want)
	}
}

func equal[T comparable](t reporter, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s = %+v, want %+v", what, got, want)
	}
}

func between[T int | int64 | float64 | time.Duration](t reporter, what string, got, lo, hi T) {
	t.Helper()
	if got < lo || got > hi {
		t.Fatalf("%s = %v, want %v to %v", what, got, lo, hi)
	}
}

// eventually waits for another goroutine or process.
func eventually(t reporter, what string, done func() bool) {
	t.Helper()
	noError(t, servers.Await(func() error {
		if done() {
			return nil
		}
		return errors.New("gave up waiting until " + what)
	}))
}

// admitted makes n calls on each limiter, in turn, and counts those allowed.
func admitted(n int, key string, lim tb.Limit, ls ...*tb.Limiter) (count int) {
	for range n {
		for _, l := range ls {
			if must(l.Allow(ctx, key, lim)).Allowed {
				count++
			}
		}
	}
	return count
}

func tokens(l *tb.Limiter, key string, lim tb.Limit) float64 {
	return must(l.Peek(ctx, key, lim)).Tokens
}

// together runs n goroutines and waits for them.
func together(n int, f func(i int)) {
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { f(i) })
	}
	wg.Wait()
}

// A hook intercepts the script calls of a client. next makes the call.
type hook func(cmds []redis.Cmder, next func() error) error

func (hook) DialHook(next redis.DialHook) redis.DialHook { return next }

func (h hook) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		return h.run([]redis.Cmder{cmd}, func() error { return next(ctx, cmd) })
	}
}

func (h hook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		return h.run(cmds, func() error { return next(ctx, cmds) })
	}
}

func (h hook) run(cmds []redis.Cmder, next func() error) error {
	if cmds[0].Name() != "evalsha" {
		return next()
	}
	return h(cmds, next)
}

// hooked returns a client whose script calls go through h.
func (e *env) hooked(h hook) redis.UniversalClient {
	c := e.client()
	c.AddHook(h)
	return c
}
