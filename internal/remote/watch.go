package remote

// When a batch has waited too long. The timeout is for Redis's silence: it starts when the batch
// is written, not while that waits in this process or for a new connection.

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// setUpFactor is how many timeouts it may take to get a connection. A new one costs up to seven
	// round trips with TLS, and Sentinel needs two connections.
	setUpFactor = 10
	// lagFactor is how many turns of the scheduler it may take to send a batch and read its reply.
	lagFactor = 8
)

// SetUpTime is how long it may take to get a connection.
func (s *Store) SetUpTime() time.Duration { return setUpFactor * s.Timeout }

// A progress is how far a batch has got. Its worker and the watchdog share it.
type progress struct {
	mu sync.Mutex
	stage
	withheld bool // it has timed out, so nothing more of it may be written
}

type stage struct {
	since   time.Duration // when the present wait began
	asked   bool          // that wait is for a reply, not for a connection
	written bool          // a caller's plan has gone out
	told    int64         // the time in the first that did
}

func (p *progress) load() (st stage, withheld bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stage, p.withheld
}

// connecting starts a wait for a connection, and returns the new stage.
func (p *progress) connecting(now time.Duration) stage {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.since, p.asked = now, false
	return p.stage
}

func (p *progress) goBackTo(st stage) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stage = st
}

// write starts a wait for a reply. It reports whether the plan may go out.
func (p *progress) write(now time.Duration, of *plan) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.since, p.asked = now, true
	if !p.written && !of.internal {
		p.written, p.told = true, of.now
	}
	return !p.withheld
}

// withhold ends a batch, so that unless it has been written it is known not to have run.
func (p *progress) withhold() *Failure {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.withheld = true
	f := &Failure{Cause: errUnsent, MayHaveRun: p.written, SentAt: p.told}
	if p.asked {
		f.Cause = errTimeout
	}
	return f
}

// A silence is how long a server has left this instance without an answer. Times are the store's uptime.
type silence struct {
	heardAt atomic.Int64
	askedAt atomic.Int64 // when it was first asked after that, plus 1; or 0
}

func (q *silence) asked(now time.Duration) { q.askedAt.CompareAndSwap(0, int64(now)+1) }

func (q *silence) heard(now time.Duration) {
	q.heardAt.Store(int64(now))
	q.askedAt.Store(0)
}

// deadline returns when a batch fails if nothing happens meanwhile.
func (s *Shard) deadline(b *batch) time.Duration {
	st, _ := b.progress.load()
	deadline := st.since + s.store.SetUpTime()
	switch {
	case !b.taken: // the queue moves for as long as the server answers
		deadline = max(b.opened, time.Duration(s.heardAt.Load())) + s.store.SetUpTime()
	case st.asked:
		deadline = st.since + s.store.Timeout
	}
	// A server that has stopped answering is given no time to set up a connection.
	if asked := time.Duration(s.askedAt.Load() - 1); asked >= 0 {
		deadline = min(deadline, max(b.opened, asked)+s.store.Timeout)
	}
	return deadline
}

// nextDeadline returns when the watchdog should look again. No deadline set later can come before it.
func (s *Shard) nextDeadline(now time.Duration) time.Duration {
	next := now + s.store.Timeout
	for _, b := range slices.Concat(s.flying, s.queue) {
		next = min(next, s.deadline(b)+lagFactor*s.lag)
	}
	return next
}

// watch fails the batches that are past their deadline. One timer serves them all, and it is
// also what sends spare workers home.
func (s *Shard) watch() {
	// In a process that is short of CPU, or was frozen, the reply may be there with nobody to read
	// it yet. Going to the back of the scheduler's queue shows how long that takes.
	runtime.Gosched()
	s.mu.Lock()
	now := s.store.uptime()
	s.lag = max(now-s.watchAt, s.lag/2)

	var late []*batch
	expire := func(b *batch) bool {
		if s.deadline(b)+lagFactor*s.lag > now {
			return false
		}
		b.failure = b.progress.withhold()
		late, s.items = append(late, b), s.items-b.items
		return true
	}
	s.flying = slices.DeleteFunc(s.flying, expire)
	s.busy, s.stuck = s.busy-len(late), s.stuck+len(late)
	for _, b := range late {
		if st, _ := b.progress.load(); st.since >= time.Duration(s.heardAt.Load()) {
			s.asked(st.since)
		}
	}
	s.queue = slices.DeleteFunc(s.queue, expire)
	for range s.queue {
		s.summon()
	}
	if len(s.flying)+len(s.queue) > 0 {
		s.watchAt = max(s.nextDeadline(now), now)
		s.watchdog.Reset(s.watchAt - now)
	} else {
		s.watchdog, s.lag = nil, 0
		s.dismissLocked(1) // a new worker would slow the next call
	}
	s.mu.Unlock()

	for _, b := range late {
		s.store.Metrics.Errors.Add(1)
		s.failed(b.failure.Cause, b.calls[0].asks[0].Key)
		for _, c := range b.calls {
			s.answer(c, b.failure)
		}
	}
}
