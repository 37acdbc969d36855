package remote

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

const (
	maxBatchItems = 512 // keeps one script call to about a millisecond of Redis's time
	minSplit      = 32  // items below which a batch is not worth dividing
	maxWindow     = 16
	foldFactor    = 8  // calls for each key at which Redis has little to do
	maxStuck      = 64 // workers still waiting on a batch that has timed out
	// rttPerBatch is how much round trip justifies one more batch in flight. On a short round
	// trip, few large batches are fastest; on a long one, queueing behind a batch costs too much.
	rttPerBatch = 60 * time.Microsecond
)

// A Shard queues the calls for one server, so that a server that hangs holds up no other.
// A call goes out at once if fewer than a window of batches are in flight. Otherwise it
// travels with the calls that arrive before a batch returns.
type Shard struct {
	store  *Store
	server server       // the server's own client, if it is known
	wake   chan bool    // to an idle worker: true to work, false to exit
	offset atomic.Int64 // Redis's clock less ours, never an overestimate
	health

	mu       sync.Mutex
	queue    []*batch // not yet taken by a worker; only the last can grow
	flying   []*batch
	spare    []*batch
	items    int // in the queue and in flight
	crowd    int // the most of those lately
	busy     int // workers that count against the window
	idle     int
	stuck    int
	rtt      time.Duration // close to the shortest seen
	folded   bool          // the last large batch had many calls for each key
	watchdog *time.Timer   // runs while there are batches or idle workers
}

type batch struct {
	calls    []*call
	items    int
	deadline time.Duration
	written  *writeFlag
	expired  bool
}

func newShard(store *Store, own server) *Shard {
	return &Shard{store: store, server: own, wake: make(chan bool, maxWindow)}
}

func (s *Shard) enqueue(c *call) {
	if s.store.closed.Load() {
		c.answer(bucket.ErrClosed)
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	// Batches of one size keep Redis evenly busy.
	s.items += len(c.asks)
	if len(s.queue) == 0 || s.queue[len(s.queue)-1].items >= min(max(max(s.items, s.crowd)/s.window(), minSplit), maxBatchItems) {
		s.openBatch()
	}
	b := s.queue[len(s.queue)-1]
	b.calls, b.items = append(b.calls, c), b.items+len(c.asks)
}

func (s *Shard) openBatch() {
	var b *batch
	if n := len(s.spare); n > 0 {
		b, s.spare = s.spare[n-1], s.spare[:n-1]
	} else {
		b = &batch{written: new(writeFlag)}
	}
	b.deadline = s.store.uptime() + s.store.Timeout
	s.queue = append(s.queue, b)
	if s.watchdog == nil {
		s.watchdog = time.AfterFunc(s.store.Timeout, s.watch)
	}
	s.summon()
}

// window returns how many batches may be in flight. Three keep Redis busy while Go handles the
// others, unless the calls are on so few keys that Redis has little to do.
func (s *Shard) window() int {
	least := 3
	if s.folded {
		least = 1
	}
	return min(max(int(s.rtt/rttPerBatch), least), maxWindow)
}

// summon sets a worker going if the window has room.
func (s *Shard) summon() {
	if s.busy >= s.window() || s.stuck >= maxStuck {
		return
	}
	s.busy++
	if s.idle > 0 {
		s.idle--
		s.wake <- true
	} else {
		go s.work()
	}
}

// work sends batches. It exists because go-redis cannot be made to give up on a socket, so
// callers must not be the ones to wait on it.
func (s *Shard) work() {
	var t trip
	for b := s.take(); b != nil; b = s.take() {
		start := s.store.uptime()
		t.send(s, b)
		rtt, keys := s.store.uptime()-start, t.keys()
		if !s.land(b, rtt, keys) {
			return
		}
		t.deliver(s, rtt)
		yield := len(b.calls) > 1 && len(b.calls) < foldFactor*keys
		s.recycle(b)
		if yield {
			// The callers just woken are likely to call again: let them fill the next batch.
			// The scheduler often returns from one yield before most of them have run.
			runtime.Gosched()
			runtime.Gosched()
		}
	}
}

// take returns the next batch, waiting for one, or nil if the worker is no longer wanted.
func (s *Shard) take() *batch {
	for {
		s.mu.Lock()
		if len(s.queue) > 0 && s.busy <= s.window() {
			b := s.queue[0]
			s.queue, s.flying = slices.Delete(s.queue, 0, 1), append(s.flying, b)
			s.mu.Unlock()
			return b
		}
		s.busy--
		wanted := s.watchdog != nil && !s.store.closed.Load()
		if wanted {
			s.idle++
		}
		s.mu.Unlock()
		if !wanted || !<-s.wake {
			return nil
		}
	}
}

// land reports whether a batch came back in time.
func (s *Shard) land(b *batch, rtt time.Duration, keys int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if b.expired {
		if s.stuck--; len(s.queue) > 0 {
			s.summon()
		}
		return false
	}
	s.flying = slices.DeleteFunc(s.flying, func(f *batch) bool { return f == b })
	s.crowd, s.items = max(s.items, s.crowd-s.crowd/8), s.items-b.items
	if len(b.calls) >= minSplit {
		s.folded = len(b.calls) >= foldFactor*keys
	}
	// Only small batches measure the network. The estimate creeps up in case the route has changed.
	if s.rtt == 0 || rtt < s.rtt {
		s.rtt = rtt
	} else if b.items <= 16 {
		s.rtt = min(rtt, s.rtt+s.rtt/64)
	}
	return true
}

func (s *Shard) recycle(b *batch) {
	clear(b.calls)
	b.calls, b.items = b.calls[:0], 0
	b.written.Store(unwritten)
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.spare) < maxWindow {
		s.spare = append(s.spare, b)
	}
}

// watch fails the batches that are past their deadline. One timer serves them all, and it is
// also what sends idle workers home.
func (s *Shard) watch() {
	s.mu.Lock()
	now := s.store.uptime()
	var late []*batch
	expire := func(b *batch) bool {
		if b.expired = b.deadline <= now; b.expired {
			late, s.items = append(late, b), s.items-b.items
		}
		return b.expired
	}
	s.flying = slices.DeleteFunc(s.flying, expire)
	s.busy, s.stuck = s.busy-len(late), s.stuck+len(late)
	s.queue = slices.DeleteFunc(s.queue, expire)
	for range s.queue {
		s.summon()
	}
	switch {
	case len(s.flying) > 0:
		s.watchdog.Reset(s.flying[0].deadline - now)
	case len(s.queue) > 0:
		s.watchdog.Reset(s.queue[0].deadline - now)
	default:
		s.watchdog = nil
		s.dismissLocked()
	}
	s.mu.Unlock()

	for _, b := range late {
		f := &Failure{Cause: errTimeout, MayHaveRun: true}
		if b.written.CompareAndSwap(unwritten, withheld) {
			f = &Failure{Cause: errUnsent}
		}
		s.store.Metrics.Errors.Add(1)
		s.failed(f.Cause, &b.calls[0].asks[0])
		for _, c := range b.calls {
			c.answer(f)
		}
	}
}

func (s *Shard) dismiss() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.dismissLocked()
}

func (s *Shard) dismissLocked() {
	for ; s.idle > 0; s.idle-- {
		s.wake <- false
	}
}
