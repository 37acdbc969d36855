// Package limitertest gives a test real limiters on an in-memory Redis, in time that the test moves.
package limitertest

import (
	"context"
	"io"
	"log/slog"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/clock"
)

// patience bounds, in real time, what should take no time at all.
const patience = time.Minute

// catchUpTime is long enough for an outage to end, and for the size of the fleet to rise or fall.
const catchUpTime = 5 * time.Second

// longestWrite is more than any pipeline that a limiter sends, with the longest prefix.
const longestWrite = 256 << 10

var epoch = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

// An Env is one Redis and the instances on it. It embeds the first instance. Its methods are safe
// for concurrent use, but those that can fail the test belong on the test's goroutine.
type Env struct {
	*tokenbucket.Limiter

	t     testing.TB
	opts  []tokenbucket.Option
	redis *miniredis.Miniredis

	clock      *clock.Manual // the time that the test moves
	background *clock.Manual // moves whenever heartbeats and recovery should catch up

	mu        sync.Mutex
	stopped   bool
	instances []*tokenbucket.Limiter
}

// New returns an Env with one instance, and has the test clean it up. Time stands still until
// [Env.Advance], at the start of 2030 in UTC. The options apply to every instance, and logs go to the test's output.
func New(t testing.TB, opts ...tokenbucket.Option) *Env {
	t.Helper()
	e := &Env{t: t, opts: opts, redis: miniredis.NewMiniRedis(), background: clock.NewManual(nil)}
	e.clock = clock.NewManual(func(now time.Duration) { e.redis.SetTime(epoch.Add(now)) })
	e.clock.Origin.Store(epoch.UnixMicro())
	e.redis.SetTime(epoch)
	e.redis.ClockTTL(true)
	t.Cleanup(e.redis.Close)
	e.Limiter = e.AddInstance()
	return e
}

// AddInstance returns another limiter on the same Redis, with further options. Unless Redis is
// stopped, every instance knows the new size of the fleet when it returns.
func (e *Env) AddInstance(opts ...tokenbucket.Option) *tokenbucket.Limiter {
	e.t.Helper()
	e.mu.Lock()
	defer e.mu.Unlock()
	client := redis.NewClient(&redis.Options{
		Addr:       "127.0.0.1:0", // never dialled
		MaxRetries: -1,            // a stopped Redis fails the handshake, which go-redis would retry after real sleeps
		Dialer:     e.dial,

		WriteBufferSize: longestWrite,
	})
	e.t.Cleanup(func() { _ = client.Close() })
	defaults := []tokenbucket.Option{tokenbucket.WithTimeout(patience), tokenbucket.WithLogger(slog.New(slog.NewTextHandler(e.t.Output(), nil)))}
	l, err := tokenbucket.New(clockedClient{client, e}, slices.Concat(defaults, e.opts, opts)...)
	if err != nil {
		e.t.Fatal(err)
	}
	e.t.Cleanup(func() { _ = l.Close() })
	e.instances = append(e.instances, l)
	e.catchUp(catchUpTime)
	return l
}

// dial connects to miniredis. Its pipes have no buffer, so a client that is still writing a long
// pipeline would never read the first reply. A relay takes each write whole.
func (e *Env) dial(context.Context, string, string) (net.Conn, error) {
	server, err := e.redis.Dial()
	if err != nil {
		return nil, err
	}
	client, relay := net.Pipe()
	go func() {
		_, _ = io.CopyBuffer(server, relay, make([]byte, longestWrite))
		_ = server.Close()
	}()
	go func() {
		_, _ = io.Copy(relay, server)
		_ = relay.Close()
	}()
	return client, nil
}

// A clockedClient makes a limiter run on the Env's clocks.
type clockedClient struct {
	*redis.Client
	env *Env
}

func (c clockedClient) Clocks() clock.Pair {
	return clock.Pair{Buckets: c.env.clock, Background: c.env.background}
}

// catchUp has the instances do now the background work of the next d.
func (e *Env) catchUp(d time.Duration) {
	if !e.stopped {
		e.background.Advance(d)
	}
}

// Advance moves time forward: buckets refill, keys expire, and waiters that fall due are released.
func (e *Env) Advance(d time.Duration) {
	e.t.Helper()
	if d < 0 {
		e.t.Fatalf("limitertest: cannot advance by %v", d)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.clock.Advance(d)
	e.catchUp(min(d, catchUpTime))
}

// AwaitWaiters returns when exactly n calls are blocked in Wait, over all instances. Call it
// between starting a waiter and advancing time.
func (e *Env) AwaitWaiters(n int) {
	e.t.Helper()
	for start := time.Now(); e.waiters() != n; time.Sleep(100 * time.Microsecond) {
		if time.Since(start) > patience {
			e.t.Fatalf("limitertest: %d calls are waiting, want %d", e.waiters(), n)
		}
	}
}

func (e *Env) waiters() (n int) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, l := range e.instances {
		n += l.Stats().Waiters
	}
	return n
}

// StopRedis makes every command fail at once. Redis keeps its data.
func (e *Env) StopRedis() { e.setError("LOADING limitertest has stopped Redis") }

// RestoreRedis undoes StopRedis. When it returns every instance has settled up and left fallback.
func (e *Env) RestoreRedis() { e.setError("") }

func (e *Env) setError(text string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.redis.SetError(text)
	e.stopped = text != ""
	e.catchUp(catchUpTime)
}
