package tokenbucket

import (
	"context"
	"log/slog"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/clock"
	"github.com/tokenbucket/tokenbucket/internal/fallback"
	"github.com/tokenbucket/tokenbucket/internal/remote"
)

// An Option configures [New] or [NewLocal], which ignores those that concern Redis.
// A bad value makes them return an [ErrInvalid].
type Option func(*config) error

type config struct {
	prefix    string
	hashTags  int
	timeout   time.Duration
	maxKeys   int
	fallback  Fallback
	fleetSize int // 0 to learn it
	lease     time.Duration
	logger    *slog.Logger
	ownClock  func() time.Duration // nil on the shared timeline
	observe   func(context.Context, Event)
	clocks    clock.Pair
}

func option(valid bool, requirement string, set func(*config)) Option {
	return func(c *config) error {
		if !valid {
			return bucket.Invalid(requirement)
		}
		set(c)
		return nil
	}
}

func configure(opts []Option) (config, error) {
	monotonic := clock.New()
	c := config{
		prefix: remote.DefaultPrefix, timeout: 250 * time.Millisecond, maxKeys: 1_000_000, logger: slog.Default(),
		clocks: clock.Pair{Buckets: monotonic, Background: monotonic},
	}
	for _, opt := range opts {
		if opt == nil {
			return c, bucket.Invalid("option must not be nil")
		}
		if err := opt(&c); err != nil {
			return c, err
		}
	}
	return c, nil
}

// WithPrefix sets the text before every key in Redis. The default is "tb:". Instances with the
// same prefix are one fleet, whose members are listed under the bare prefix.
func WithPrefix(prefix string) Option {
	return option(prefix != "" && len(prefix) <= bucket.MaxKeyLen, "prefix must be 1 to 4096 bytes",
		func(c *config) { c.prefix = prefix })
}

// WithHashTags spreads keys that have no hash tag over n of them, so that on Cluster, where a
// script call may use only one slot, unrelated keys can share one. The number of masters is
// fastest, and a multiple of it leaves room to add more. The default, 0, gives keys no tag.
//
// It changes what keys are called in Redis. Every instance must use the same n, and with another n buckets start full.
func WithHashTags(n int) Option {
	return option(n >= 0 && n <= remote.MaxHashTags, "hash tags must number 0 to 1024", func(c *config) { c.hashTags = n })
}

// WithClock puts every call on the caller's timeline, with now as its clock. Readings are from
// 0 to 200 years. They race between goroutines, so a late one is decided at the bucket's latest
// time. Keys live at least a day of real time after their last use, and waits take real time.
func WithClock(now func() time.Duration) Option {
	return option(now != nil, "clock must not be nil", func(c *config) { c.ownClock = now })
}

// WithTimeout sets how long Redis may leave a call unanswered before the fallback decides it. The
// default is 250 ms. It holds even if the client's own timeouts are longer. Getting a connection may
// take ten times as long, and waiting inside this process does not count.
func WithTimeout(d time.Duration) Option {
	return option(d > 0 && d <= day, "timeout must be above 0 and at most a day", func(c *config) { c.timeout = d })
}

// WithMaxKeys bounds the buckets held in memory: all of them for [NewLocal], and the last known
// states that a fallback starts from for [New]. The default is one million. At the bound a new
// key displaces one of the fullest buckets. Keys of more than 128 bytes displace each other sooner,
// once their further bytes add up to 64 × n, or 4 MB if that is more.
func WithMaxKeys(n int) Option {
	return option(n > 0, "max keys must be positive", func(c *config) { c.maxKeys = n })
}

// A Fallback says who decides while Redis cannot.
type Fallback uint8

// The fallback policies.
const (
	// FallbackAdaptive, the default, has each instance enforce the part of a key's traffic that it
	// has been getting: the whole limit for a client that sticks to it, and 1/N for one that is spread
	// over N. It starts from the balance that it last saw. What was spent is charged to Redis afterwards.
	FallbackAdaptive Fallback = iota
	// FallbackShare has each of N instances enforce 1/N of the limit, whatever the traffic. The
	// fleet then keeps to the limit, but a client that sticks to one instance gets only that much.
	FallbackShare
	// FallbackLocal has each instance enforce the whole limit, so N of them admit N times as much.
	FallbackLocal
	// FailOpen admits every call whose cost is within the capacity.
	FailOpen
	// FailClosed fails calls with [ErrUnavailable]. Such an instance does not count in the fleet.
	FailClosed
)

var policies = map[Fallback]fallback.Policy{
	FallbackAdaptive: fallback.Adaptive, FallbackShare: fallback.Equal, FallbackLocal: fallback.Whole,
	FailOpen: fallback.AdmitAll, FailClosed: fallback.RefuseAll,
}

// WithFallback sets the policy for outages.
func WithFallback(f Fallback) Option {
	_, known := policies[f]
	return option(known, "fallback must be FallbackAdaptive, FallbackShare, FallbackLocal, FailOpen or FailClosed",
		func(c *config) { c.fallback = f })
}

// WithFleetSize fixes the N of [FallbackAdaptive] and [FallbackShare]. By default instances learn it
// through Redis, so one that starts during an outage takes itself to be alone.
func WithFleetSize(n int) Option {
	return option(n > 0 && n <= bucket.MaxScale, "fleet size must be 1 to 1000000", func(c *config) { c.fleetSize = n })
}

// WithLogger sets where failures of Redis, and recoveries, are logged. The default is [slog.Default].
func WithLogger(l *slog.Logger) Option {
	return option(l != nil, "logger must not be nil", func(c *config) { c.logger = l })
}

// WithLease lets the instance pay Redis in advance for tokens of a busy key, spend them in process
// for at most d, and return the rest. The fleet then admits at most capacity + rate × (time + d).
// Only Allow and AllowN spend leases. The default, 0, turns them off.
func WithLease(d time.Duration) Option {
	return option(d >= 0 && d <= day, "lease must be from 0 to a day", func(c *config) { c.lease = d })
}

// An Event is one bucket's part in a decision.
type Event struct {
	Key    string
	Limit  Limit
	Result Result // empty if Err is set
	Err    error
}

// WithObserver has observe called after each decision, once for each key, on the caller's
// goroutine. A wait is decided when it ends. Only verbs that can be denied make decisions, and calls
// with bad arguments make none.
func WithObserver(observe func(context.Context, Event)) Option {
	return option(observe != nil, "observer must not be nil", func(c *config) { c.observe = observe })
}
