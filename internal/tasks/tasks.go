// Package tasks runs a limiter's background work, so that Close can end it.
package tasks

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/clock"
)

// A Group is the tasks of one limiter. It is safe for concurrent use.
type Group struct {
	// Context ends when Close begins.
	Context context.Context

	clock   clock.Clock
	end     context.CancelFunc
	mu      sync.Mutex // orders starting a task with Close
	running sync.WaitGroup
}

// New returns a Group whose delays are on c.
func New(c clock.Clock) *Group {
	ctx, end := context.WithCancel(context.Background())
	return &Group{Context: ctx, clock: c, end: end}
}

// Go starts a task. It reports false, and does not, once Close has begun.
func (g *Group) Go(task func()) bool {
	open := g.enter()
	if open {
		go g.run(task)
	}
	return open
}

// After runs a task after d, unless Close has begun by then.
func (g *Group) After(d time.Duration, task func()) {
	g.clock.At(g.clock.Now()+d.Microseconds(), func() {
		if g.enter() {
			g.run(task)
		}
	})
}

func (g *Group) enter() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.Context.Err() != nil {
		return false
	}
	g.running.Add(1)
	return true
}

func (g *Group) run(task func()) {
	defer g.running.Done()
	task()
}

// Close waits for the tasks that have started.
func (g *Group) Close() {
	g.mu.Lock()
	g.end()
	g.mu.Unlock()
	g.running.Wait()
}

const (
	maxHung = 10
	// lifetime is how long a call may go on without its caller, as to finish opening a connection.
	lifetime = 6 * time.Second
)

var errHung = errors.New("no answer in time")

// A Caller makes calls to Redis that it can walk away from, which go-redis alone does not allow.
// Each call that hangs holds one of the client's connections, so only a few may be out at once.
type Caller struct{ out atomic.Int32 }

// Call waits for f, but no longer than patience or than ctx lasts.
func (c *Caller) Call(ctx context.Context, patience time.Duration, f func(context.Context) error) error {
	if c.out.Add(1) > maxHung {
		c.out.Add(-1)
		return errHung
	}
	done := make(chan error, 1)
	go func() {
		defer c.out.Add(-1)
		ctx, cancel := context.WithTimeout(ctx, max(patience, lifetime))
		defer cancel()
		done <- f(ctx)
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(patience):
		return errHung
	}
}
