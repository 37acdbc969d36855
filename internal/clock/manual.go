package clock

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Manual is a Clock that moves only when told to.
type Manual struct {
	Origin atomic.Int64 // its Epoch
	onMove func(now time.Duration)
	now    atomic.Int64 // a time.Duration

	mu      sync.Mutex
	timers  []*timer // earliest first
	running int      // timers that have fired and not yet returned
	idle    sync.Cond
}

type timer struct {
	when time.Duration
	f    func()
}

// NewManual returns a clock at time 0. onMove, unless it is nil, hears of each new time before any timer does.
func NewManual(onMove func(now time.Duration)) *Manual {
	m := &Manual{onMove: onMove}
	m.idle.L = &m.mu
	return m
}

// Elapsed returns the time as a duration.
func (m *Manual) Elapsed() time.Duration { return time.Duration(m.now.Load()) }

// Now implements Clock.
func (m *Manual) Now() int64 { return m.Elapsed().Microseconds() }

// Epoch implements Clock.
func (m *Manual) Epoch(int64) int64 { return m.Origin.Load() }

// At implements Clock.
func (m *Manual) At(when int64, f func()) (stop func() bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	t := &timer{time.Duration(when) * time.Microsecond, f}
	if t.when <= m.Elapsed() {
		m.fire(t)
	} else {
		i := len(m.timers)
		for i > 0 && m.timers[i-1].when > t.when {
			i--
		}
		m.timers = slices.Insert(m.timers, i, t)
	}
	return func() bool {
		m.mu.Lock()
		defer m.mu.Unlock()
		i := slices.Index(m.timers, t)
		if i >= 0 {
			m.timers = slices.Delete(m.timers, i, i+1)
		}
		return i >= 0
	}
}

func (m *Manual) fire(t *timer) {
	m.running++
	go func() {
		t.f()
		m.mu.Lock()
		defer m.mu.Unlock()
		m.running--
		m.idle.Broadcast()
	}()
}

// Advance moves the time on by d. It stops at each timer on the way, until that has returned.
func (m *Manual) Advance(d time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for {
		for m.running > 0 {
			m.idle.Wait()
		}
		if len(m.timers) == 0 || m.timers[0].when > m.Elapsed()+d {
			m.move(d)
			return
		}
		t := m.timers[0]
		step := max(t.when-m.Elapsed(), 0)
		m.timers, d = m.timers[1:], d-step
		m.move(step)
		m.fire(t)
	}
}

func (m *Manual) move(d time.Duration) {
	if now := m.Elapsed() + d; m.onMove != nil {
		m.onMove(now)
	}
	m.now.Add(int64(d))
}
