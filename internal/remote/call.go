package remote

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// enrol is an op on the fleet's key: be a member for N microseconds.
const enrol = bucket.Reset + 1

// A Call is an op on its way to Redis and back. It owns a copy of the op, so that a caller can
// leave while a worker is still reading it.
type Call struct {
	op    bucket.Op
	items []bucket.Item
	keys  []int32 // for each item, its place in the plan's keys
	err   error
	done  chan error
	pool  *sync.Pool
	fate  atomic.Uint32

	firstItem [1]bucket.Item
	firstKey  [1]int32
}

// Whichever of the caller and the worker changes a call's fate first wins.
const (
	pending uint32 = iota
	answered
	abandoned
)

// Start queues an op. The items must be in one Group.
func (s *Shard) Start(op *bucket.Op, items []bucket.Item) *Call {
	c, _ := s.store.calls.Get().(*Call)
	if c == nil {
		c = &Call{pool: &s.store.calls, done: make(chan error, 1)}
		c.items, c.keys = c.firstItem[:0], c.firstKey[:0]
	}
	c.op, c.items, c.err = *op, append(c.items[:0], items...), nil
	c.fate.Store(pending)
	s.enqueue(c)
	return c
}

// Do runs an op and waits for it, as Start and Wait do.
func (s *Shard) Do(ctx context.Context, op *bucket.Op, items []bucket.Item) error {
	return s.Start(op, items).Wait(ctx, op, items)
}

// Wait waits at most the store's timeout, then copies the outcome to op and items. On the shared
// timeline their states are on the store's Clock. The error is the context's, one about a key,
// ErrSplit or a *Failure.
func (c *Call) Wait(ctx context.Context, op *bucket.Op, items []bucket.Item) error {
	var err error
	if stop := ctx.Done(); stop == nil {
		err = <-c.done
	} else {
		select {
		case err = <-c.done:
		case <-stop:
			if c.fate.CompareAndSwap(pending, abandoned) {
				return ctx.Err()
			}
			err = <-c.done
		}
	}
	if err == nil {
		op.Granted, op.Delay = c.op.Granted, c.op.Delay
		copy(items, c.items)
		c.pool.Put(c)
	}
	return err
}

// withdrawn reports whether the caller has left an op that is of no use without it.
func (c *Call) withdrawn() bool {
	return c.fate.Load() == abandoned && c.op.Kind != bucket.Cancel
}

// answer hands the outcome to the caller. It reports whether the caller was still there.
func (c *Call) answer(err error) bool {
	if !c.fate.CompareAndSwap(pending, answered) {
		return false
	}
	c.done <- err
	return true
}

// giveBack undoes a take that was granted after its caller had left.
func (s *Shard) giveBack(c *Call) {
	if c.err == nil && c.op.Granted && c.op.Kind <= bucket.UpTo {
		s.Start(&bucket.Op{Kind: bucket.Cancel, Now: c.op.Now}, c.items)
	}
}
