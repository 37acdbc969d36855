package hot

import (
	"sync"
	"sync/atomic"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

const (
	floodCalls  = 32
	floodWindow = 5000   // floodCalls denials within this many microseconds are a flood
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
	key    string
	denial bucket.Outcome
	until  moment
}

// deny answers an ask if the view shows that Redis would deny it. Otherwise it returns nil.
func (s *shield) deny(a *bucket.Ask, now moment, into bucket.Decision) bucket.Decision {
	v := s.view.Load()
	if v == nil || !now.before(v.until) || v.key != a.Key || !v.denial.State.Rule.Same(a.Rule) {
		return nil
	}
	into = append(into, v.denial)
	o := &into[0]
	o.State.Refill(a.Now)
	if o.Wait = o.WaitFor(0, a.N); o.Wait == 0 {
		return nil
	}
	return into
}

// denied counts Redis's denial of a call that began at start, in the given epoch, and has just landed.
func (s *shield) denied(hash, epoch uint64, key string, state bucket.State, start moment, landed int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.hash != hash || start.clock-s.since > floodWindow {
		s.hash, s.since, s.denials = hash, start.clock, 0
	}
	if s.denials++; s.denials >= floodCalls && s.epoch.Load() == epoch {
		if !state.Rule.Own {
			state.Stamp, state.Epoch = landed, state.Stamp-landed // on this process's clock, and never early
		}
		s.view.Store(&view{key: key, denial: bucket.Outcome{State: state, InRedis: true, Shielded: true}, until: start.add(maxViewAge)})
	}
}

func (s *shield) clear() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.epoch.Add(1)
	s.view.Store(nil)
	s.denials = 0
}
