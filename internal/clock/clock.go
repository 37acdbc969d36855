// Package clock is the monotonic time that a limiter runs on, in microseconds.
package clock

import "time"

// A Clock tells the time and runs timers.
type Clock interface {
	Now() int64
	// At runs f on a goroutine of its own when the time has come, unless stop is called first.
	At(when int64, f func()) (stop func() bool)
}

// Real counts from its creation. It never reads the wall clock.
type Real struct{ start time.Time }

// New returns a clock at time 0.
func New() *Real { return &Real{time.Now()} }

// Now implements Clock.
func (c *Real) Now() int64 { return time.Since(c.start).Microseconds() }

// At implements Clock.
func (c *Real) At(when int64, f func()) (stop func() bool) {
	return time.AfterFunc(time.Duration(when-c.Now())*time.Microsecond, f).Stop
}

// A Pair is the two clocks of a limiter. They differ only in limitertest, which ends an outage
// while buckets stand still.
type Pair struct {
	Buckets    Clock // for refills, waits and leases
	Background Clock // for heartbeats and recovery
}

// A Carrier is a Redis client that brings its own clocks.
type Carrier interface{ Clocks() Pair }
