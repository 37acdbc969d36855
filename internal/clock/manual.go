package clock

import (
	"cmp"
	"slices"
	"sync"
	"time"
)

// Manual is a Fake that moves only when told to. The zero value is at time 0.
type Manual struct {
	mu     sync.Mutex
	now    time.Duration
	timers []*timer
}

type timer struct {
	at time.Duration
	f  func()
}

// Now implements Fake.
func (m *Manual) Now() time.Duration {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.now
}

// AfterFunc implements Fake. f runs in the first Advance that reaches its time.
func (m *Manual) AfterFunc(d time.Duration, f func()) (stop func() bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	t := &timer{m.now + d, f}
	m.timers = append(m.timers, t)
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

// Advance moves the time, then runs the timers that are due, in order.
func (m *Manual) Advance(d time.Duration) {
	m.mu.Lock()
	m.now += d
	var due []*timer
	m.timers = slices.DeleteFunc(m.timers, func(t *timer) bool {
		if t.at <= m.now {
			due = append(due, t)
		}
		return t.at <= m.now
	})
	m.mu.Unlock()
	slices.SortStableFunc(due, func(a, b *timer) int { return cmp.Compare(a.at, b.at) })
	for _, t := range due {
		t.f()
	}
}
