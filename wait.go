package tokenbucket

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/clock"
)

// giveBackPatience is how long a waiter that is leaving stays for its tokens to be given back.
// After that they go back without it.
const giveBackPatience = 25 * time.Millisecond

// Wait is WaitN for one token.
func (l *Limiter) Wait(ctx context.Context, key string, limit Limit) error {
	return l.WaitN(ctx, key, limit, 1)
}

// WaitN takes n tokens and blocks until they are due. Waiters on all instances are served in the
// order in which Redis heard of them, with one round trip each.
//
// A wait that would outlast the context's deadline fails at once with an error that matches
// [context.DeadlineExceeded], and takes nothing. A cost above the capacity gets
// [ErrExceedsCapacity]. A cancelled waiter gives its tokens back unless others wait behind it.
func (l *Limiter) WaitN(ctx context.Context, key string, limit Limit, n int64) error {
	items := make([]bucket.Item, 1)
	if err := l.prepare(&items[0], key, limit, n, l.ownClock()); err != nil {
		return err
	}
	return wait(ctx, l, l.clock, &l.waiters, items)
}

// A backend is a Limiter or a Bucket.
type backend interface {
	doNow(ctx context.Context, op *bucket.Op, items []bucket.Item) error
}

// wait reserves one item and sleeps until it is due. w is nil where nothing can be closed.
func wait(ctx context.Context, b backend, c *clock.Clock, w *waiters, items []bucket.Item) error {
	op := &bucket.Op{MaxWait: bucket.MaxWait}
	if deadline, ok := ctx.Deadline(); ok {
		op.MaxWait = waitLimit(time.Until(deadline))
	}
	switch err := b.doNow(ctx, op, items); {
	case err != nil:
		return err
	case op.Delay == bucket.Never:
		return ErrExceedsCapacity
	case !op.Granted:
		return fmt.Errorf("tokenbucket: a wait of %v is too long: %w", bucket.Duration(op.Delay), context.DeadlineExceeded)
	case op.Delay == 0:
		return nil
	}

	due := make(chan struct{})
	stop := c.AfterFunc(bucket.Duration(op.Delay), func() { close(due) })
	defer stop()
	var released <-chan struct{}
	if w != nil {
		if released = w.released; w.enter() {
			defer w.leave()
		}
	}
	var err error
	select {
	case <-due:
		return nil
	case <-ctx.Done():
		err = ctx.Err()
	case <-released:
		err = ErrClosed
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), giveBackPatience)
	defer cancel()
	_ = b.doNow(ctx, &bucket.Op{Kind: bucket.Cancel, Fade: true}, items) // the caller's error is why it left
	return err
}

func waitLimit(d time.Duration) int64 { return min(max(d.Microseconds(), 0), bucket.MaxWait) }

// waiters are the calls that are blocked in a Limiter.
type waiters struct {
	closed   atomic.Bool
	released chan struct{}

	mu      sync.Mutex // orders enter with release
	blocked sync.WaitGroup
	count   atomic.Int64
}

// enter counts a waiter, unless the limiter is closed.
func (w *waiters) enter() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed.Load() {
		return false
	}
	w.blocked.Add(1)
	w.count.Add(1)
	return true
}

func (w *waiters) leave() {
	w.count.Add(-1)
	w.blocked.Done()
}

// release closes the limiter to calls, and returns when every waiter has left.
func (w *waiters) release() {
	w.mu.Lock()
	w.closed.Store(true)
	w.mu.Unlock()
	close(w.released)
	w.blocked.Wait()
}
