// Package clock is the monotonic time that a limiter runs on, in microseconds.
package clock

import (
	"sync/atomic"
	"time"
)

// A Clock tells the time and runs timers.
type Clock interface {
	Now() int64
	// Epoch returns the Unix time at time 0, by the wall clock as it is set at about now. Only quotas use it.
	Epoch(now int64) int64
	// At runs f on a goroutine of its own when the time has come, unless stop is called first.
	At(when int64, f func()) (stop func() bool)
}

// Real counts from its creation.
type Real struct {
	start             time.Time
	epoch, epochUntil atomic.Int64
}

// New returns a clock at time 0.
func New() *Real { return &Real{start: time.Now()} }

// Now implements Clock.
func (c *Real) Now() int64 { return time.Since(c.start).Microseconds() }

// Epoch implements Clock. It reads the wall clock ten times a second at most, and changes only if that has moved by a millisecond.
func (c *Real) Epoch(now int64) int64 {
	if now >= c.epochUntil.Load() {
		wall := time.Now()
		if epoch, old := wall.UnixMicro()-wall.Sub(c.start).Microseconds(), c.epoch.Load(); max(epoch-old, old-epoch) > 1000 {
			c.epoch.Store(epoch)
		}
		c.epochUntil.Store(now + 100_000)
	}
	return c.epoch.Load()
}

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
