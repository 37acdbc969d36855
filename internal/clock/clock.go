// Package clock is the monotonic time that a limiter runs on, in microseconds.
package clock

import "time"

// A Fake replaces real time in tests.
type Fake interface {
	Now() time.Duration
	AfterFunc(d time.Duration, f func()) (stop func() bool)
}

// A Clock counts from its creation. It never reads the wall clock.
type Clock struct {
	start time.Time
	fake  Fake
}

// New returns a clock that follows fake, or real time if fake is nil.
func New(fake Fake) *Clock { return &Clock{start: time.Now(), fake: fake} }

// Now returns the time in microseconds.
func (c *Clock) Now() int64 {
	if c.fake != nil {
		return c.fake.Now().Microseconds()
	}
	return time.Since(c.start).Microseconds()
}

// AfterFunc is time.AfterFunc on this clock.
func (c *Clock) AfterFunc(d time.Duration, f func()) (stop func() bool) {
	if c.fake != nil {
		return c.fake.AfterFunc(d, f)
	}
	return time.AfterFunc(d, f).Stop
}
