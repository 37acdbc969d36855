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
	maxYields     = 256 // by a worker, between two batches
	maxStuck      = 64  // workers still waiting on a batch that has timed out
	// A batch of about largeBatch items has shared out the cost of a round trip already. Up to
	// overlap of those may be in flight whatever the window, so that Redis works on one while Go
	// prepares another. That does not pay if they have foldFactor calls for each key.
	largeBatch, overlap, foldFactor = 32, 3, 8
)

// A Shard queues the calls for one server, so that a server that hangs holds up no other.
// A call goes out at once if fewer than a window of batches are in flight. Otherwise it
// travels with the calls that arrive before a batch returns.
type Shard struct {
	store  *Store
	server server       // the server's own client, if it is known
	wake   chan bool    // to an idle worker: true to work, false to exit
	offset atomic.Int64 // Redis's clock less ours, never an overestimate
	waking atomic.Int32 // callers that have an answer and have not run yet
	health
	silence

	tested   atomic.Uint32 // a layout
	retestAt atomic.Int64
	checked  atomic.Bool // its connections are, before each use

	mu       sync.Mutex
	queue    []*batch // not yet taken by a worker; only the last can grow
	flying   []*batch
	spare    []*batch
	items    int // in the queue and in flight
	crowd    int // the most of those lately
	busy     int // workers that count against the window
	idle     int
	stuck    int
	starved  int // round trips that are waiting for the pool to have a connection
	window   window
	folded   bool        // the last large batch had many calls for each key
	watchdog *time.Timer // runs while there are batches or spare workers
	watchAt  time.Duration
	lag      time.Duration // how late the watchdog has lately been
}

type batch struct {
	calls    []*call
	items    int
	opened   time.Duration
	taken    bool // by a worker
	progress progress
	failure  *Failure // if it has timed out
}

func newShard(store *Store, own server) *Shard {
	return &Shard{store: store, server: own, wake: make(chan bool, maxWindow), window: window{size: overlap}}
}

func (s *Shard) enqueue(c *call) {
	if s.store.closed.Load() {
		s.answer(c, bucket.ErrClosed)
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.items += len(c.asks)
	if len(s.queue) == 0 || s.queue[len(s.queue)-1].items > s.batchSize() {
		s.openBatch()
	}
	b := s.queue[len(s.queue)-1]
	b.calls, b.items = append(b.calls, c), b.items+len(c.asks)
	s.summon()
}

// batchSize divides the callers evenly among the batches that may be in flight, which keeps Redis evenly busy.
func (s *Shard) batchSize() int {
	batches := s.window.size
	if !s.folded {
		batches = max(batches, overlap)
	}
	return min(max(max(s.items, s.crowd)/batches, largeBatch), maxBatchItems-1)
}

func (s *Shard) openBatch() {
	var b *batch
	if n := len(s.spare); n > 0 {
		b, s.spare = s.spare[n-1], s.spare[:n-1]
	} else {
		b = new(batch)
	}
	b.opened = s.store.uptime()
	s.queue = append(s.queue, b)
	if s.watchdog == nil {
		s.watchdog, s.watchAt = time.AfterFunc(s.store.Timeout, s.watch), b.opened+s.store.Timeout
	}
}

// room returns how many batches may be in flight, counting the first in the queue. One that has
// waited for a sixteenth of the timeout may be behind a dead connection, so it gets another.
func (s *Shard) room() int {
	if s.starved > 0 {
		return 0
	}
	if b := s.queue[0]; b.items >= largeBatch*3/4 && !s.folded || s.store.uptime()-b.opened > s.store.Timeout/16 {
		return max(s.window.size, overlap)
	}
	return s.window.size
}

// waitForPool gives a connection time to come free. No batch starts meanwhile, or it would take that one.
func (s *Shard) waitForPool() {
	s.mu.Lock()
	s.starved++
	s.mu.Unlock()
	time.Sleep(time.Millisecond)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.starved--
	s.summon()
}

// summon sets a worker going, if a batch has none on its way and there is room.
func (s *Shard) summon() {
	if onTheirWay := s.busy - len(s.flying); len(s.queue) <= onTheirWay || s.busy >= s.room() || s.stuck >= maxStuck {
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
		if !s.land(b, start, rtt, keys) {
			return
		}
		t.deliver(s, rtt)
		calls := len(b.calls)
		othersQueued := s.recycle(b)
		// A crowd on a few keys takes longer to wake than Redis takes to answer it.
		if crowd := calls > largeBatch && calls >= foldFactor*keys; !crowd && (calls > 1 || othersQueued) {
			s.letCallersRun()
		}
	}
}

// letCallersRun gives the callers who have just been answered the chance to join the next batch,
// as those in a loop will. One who just misses it waits a whole round trip, or starts another batch.
func (s *Shard) letCallersRun() {
	for i := 0; i < maxYields && s.waking.Load() > 0; i++ {
		runtime.Gosched()
	}
	runtime.Gosched() // for the last one to call again
}

// take returns the next batch, waiting for one, or nil if the worker is no longer wanted.
func (s *Shard) take() *batch {
	for {
		s.mu.Lock()
		if len(s.queue) > 0 && s.busy <= s.room() {
			b := s.queue[0]
			b.taken = true
			b.progress.connecting(s.store.uptime())
			s.queue, s.flying = slices.Delete(s.queue, 0, 1), append(s.flying, b)
			s.mu.Unlock()
			return b
		}
		s.busy--
		wanted := (s.watchdog != nil || s.idle == 0) && !s.store.closed.Load()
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
func (s *Shard) land(b *batch, start, rtt time.Duration, keys int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if b.failure != nil {
		s.stuck--
		s.summon()
		return false
	}
	s.flying = slices.DeleteFunc(s.flying, func(f *batch) bool { return f == b })
	s.crowd, s.items = max(s.items, s.crowd-s.crowd/8), s.items-b.items
	if len(b.calls) >= largeBatch {
		s.folded = len(b.calls) >= foldFactor*keys
	}
	s.window.observe(start+rtt, start-b.opened, rtt)
	return true
}

// recycle keeps a batch's memory, and reports whether calls are queued.
func (s *Shard) recycle(b *batch) bool {
	clear(b.calls)
	*b = batch{calls: b.calls[:0]}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.spare) < maxWindow {
		s.spare = append(s.spare, b)
	}
	return len(s.queue) > 0
}

func (s *Shard) dismiss() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.dismissLocked(0)
}

func (s *Shard) dismissLocked(keep int) {
	for ; s.idle > keep; s.idle-- {
		s.wake <- false
	}
}
