// Package settings holds what a limiter's options set. It is a package of its own so that
// limitertest can reach the settings that only tests need.
package settings

import (
	"context"
	"log/slog"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/clock"
)

// Policy says who decides while Redis cannot. The root package documents the values.
type Policy uint8

// The policies.
const (
	Share Policy = iota
	Local
	Open
	Closed
)

// Settings are the validated options of one limiter.
type Settings struct {
	Prefix    string
	Timeout   time.Duration
	MaxKeys   int
	Policy    Policy
	FleetSize int // 0 to learn it
	Lease     time.Duration
	Logger    *slog.Logger
	Clock     func() time.Duration // the caller's timeline; nil for the shared one
	Observe   func(ctx context.Context, op bucket.Op, it bucket.Item, err error)

	// Fake replaces real time for refills, waits and leases.
	Fake clock.Fake
	// OnStart receives a function that ends an outage and recounts the fleet without waiting for timers.
	OnStart func(catchUp func())
}

// Default returns the settings of a limiter without options.
func Default() Settings {
	return Settings{Prefix: "tb:", Timeout: 250 * time.Millisecond, MaxKeys: 1_000_000, Logger: slog.Default()}
}
