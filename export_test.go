package tokenbucket

import "github.com/tokenbucket/tokenbucket/internal/clock"

// FakeTime puts refills, waits and leases on a clock that a test moves.
func FakeTime(fake clock.Clock) Option {
	return func(c *config) error {
		c.clocks.Buckets = fake
		return nil
	}
}
