package hot

import (
	"sync"
	"sync/atomic"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

const (
	floodWindow = 5000   // hotCalls denials within this many microseconds are a flood
	maxViewAge  = 10_000 // microseconds
)

// A shield denies a flood on one key from the state that Redis last reported. Other instances
// can only have lowered the balance since, unless they refunded or reset it.
type shield struct {
	view  atomic.Pointer[view]
	epoch atomic.Uint64 // counts clears, so that a reply which one overtook is not believed

	mu      sync.Mutex
	hash    uint64 // of the key whose denials are counted
	since   int64
	denials int
}

type view struct {
	key   string
	state bucket.State
	until moment
}

// deny answers the op if the view shows that Redis would deny it.
func (s *shield) deny(op *bucket.Op, it *bucket.Item, now moment) bool {
	v := s.view.Load()
	if v == nil || !now.before(v.until) || v.key != it.Key {
		return false
	}
	if !v.state.Rule.Same(it.Rule) {
		s.clear()
		return false
	}
	state := v.state
	state.Advance(it.Rule, now.op)
	wait := state.Wait(it.N, 1)
	if wait == 0 {
		return false
	}
	it.State, it.Wait, it.Denied, it.Source = state, wait, true, bucket.FromRedis
	op.Granted, op.Delay = false, wait
	return true
}

// denied counts Redis's denial of a call that began at start, in the given epoch.
func (s *shield) denied(hash, epoch uint64, it *bucket.Item, start moment) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.hash != hash || start.clock-s.since > floodWindow {
		s.hash, s.since, s.denials = hash, start.clock, 0
	}
	if s.denials++; s.denials >= hotCalls && s.epoch.Load() == epoch {
		s.view.Store(&view{key: it.Key, state: it.State, until: start.add(maxViewAge)})
	}
}

// outdated reports whether the item changes the limit that the view is under.
func (s *shield) outdated(it *bucket.Item) bool {
	v := s.view.Load()
	return v != nil && v.key == it.Key && !v.state.Rule.Same(it.Rule)
}

func (s *shield) clear() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.epoch.Add(1)
	s.view.Store(nil)
	s.denials = 0
}
