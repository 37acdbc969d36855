package remote

import (
	"context"
	"sync/atomic"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// The verbs of a Shard wait as long as watch.go allows. The error is the context's, one about a
// key, ErrSplit or a *Failure. Outcomes on the shared timeline are on Redis's clock.

// Take runs bucket.Take in Redis. The keys must be in one Group.
func (s *Shard) Take(ctx context.Context, asks []bucket.Ask, into bucket.Decision) (bucket.Decision, error) {
	return s.await(ctx, s.start(take, nil, asks...), into)
}

// Peek runs bucket.Peek on the bucket in Redis.
func (s *Shard) Peek(ctx context.Context, ask bucket.Ask) (bucket.Outcome, error) {
	return s.awaitOne(ctx, s.start(peek, nil, ask))
}

// Amend runs bucket.Amend in Redis. It goes ahead even if the caller leaves.
func (s *Shard) Amend(ctx context.Context, t bucket.Target, change bucket.Change) (bucket.Outcome, error) {
	return s.awaitOne(ctx, s.start(amend, change, bucket.Ask{Target: t}))
}

// Reset deletes a bucket.
func (s *Shard) Reset(ctx context.Context, key string) error {
	_, err := s.awaitOne(ctx, s.start(reset, nil, bucket.Ask{Target: bucket.Target{Key: key}}))
	return err
}

type verb uint8

const (
	take verb = iota
	peek
	amend
	reset
	probe   // writes to a key, and leaves it as it was
	nothing // only takes the script to a key's server
)

// A call is a verb on its way to Redis and back. It has its own copy of the arguments, so that a
// caller can leave while a worker is still reading them.
type call struct {
	verb   verb
	asks   []bucket.Ask  // amend and reset use only the target
	change bucket.Change // for amend
	keys   []int32       // for each ask, its index in the plan's keys

	needs   []need // that an earlier sending lacked
	resends int

	decision bucket.Decision
	err      error
	done     chan error
	fate     atomic.Uint32
}

// Whichever of the caller and the worker changes a call's fate first wins.
const (
	pending uint32 = iota
	answered
	abandoned
)

func (s *Shard) start(v verb, change bucket.Change, asks ...bucket.Ask) *call {
	c, _ := s.store.calls.Get().(*call)
	if c == nil {
		c = &call{done: make(chan error, 1)}
	}
	c.verb, c.asks, c.change, c.err = v, append(c.asks[:0], asks...), change, nil
	c.needs, c.resends = nil, 0
	c.fate.Store(pending)
	s.enqueue(c)
	return c
}

func (s *Shard) await(ctx context.Context, c *call, into bucket.Decision) (bucket.Decision, error) {
	var err error
	if stop := ctx.Done(); stop == nil {
		err = <-c.done
	} else {
		select {
		case err = <-c.done:
		case <-stop:
			if c.fate.CompareAndSwap(pending, abandoned) {
				return nil, ctx.Err()
			}
			err = <-c.done
		}
	}
	if s.waking.Add(-1); err != nil {
		return nil, err // the call is not reused: after a timeout a worker may still hold it
	}
	into = append(into, c.decision...)
	s.store.calls.Put(c)
	return into, nil
}

func (s *Shard) awaitOne(ctx context.Context, c *call) (bucket.Outcome, error) {
	var one [1]bucket.Outcome
	_, err := s.await(ctx, c, one[:0])
	return one[0], err
}

// withdrawn reports whether the caller has left a call that is of no use without it.
func (c *call) withdrawn() bool { return c.fate.Load() == abandoned && c.verb != amend }

// answer hands the outcome to the caller. It reports whether the caller was still there.
func (s *Shard) answer(c *call, err error) bool {
	if !c.fate.CompareAndSwap(pending, answered) {
		return false
	}
	s.waking.Add(1)
	c.done <- err
	return true
}

// giveBack undoes a take that was granted after its caller had left.
func (s *Shard) giveBack(c *call) {
	for i := range c.decision {
		if o := &c.decision[i]; c.err == nil && o.Taken > 0 {
			back := &call{verb: amend, asks: c.asks[i : i+1], change: o.Cancel()}
			back.fate.Store(abandoned) // nobody waits for it
			s.enqueue(back)
		}
	}
}
