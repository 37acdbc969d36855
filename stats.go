package tokenbucket

import (
	"sync/atomic"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/remote"
	"github.com/tokenbucket/tokenbucket/internal/stripe"
)

// Stats is what a Limiter has done since it was made, and its present state.
// A call with several requests is one decision.
type Stats struct {
	Allowed  map[Source]uint64
	Denied   map[Source]uint64
	Errors   uint64 // decisions that ended in an error, bad arguments aside
	Shielded uint64 // denials of SourceRedis that the flood shield gave without a round trip

	RedisErrors  uint64    // round trips that failed or timed out
	RedisLatency Histogram // of the other round trips, in seconds
	BatchSize    Histogram // calls in each of those

	InFallback bool // for the keys of at least one shard
	FleetSize  int
	LocalKeys  int // buckets held in memory
	Waiters    int // calls blocked in Wait or WaitN
}

// A Histogram is a distribution in the form that Prometheus uses.
type Histogram struct {
	Count  uint64
	Sum    float64
	AtMost map[float64]uint64 // how many values were at most each bound
}

// Stats returns the limiter's counters. They are read one by one, not at a single instant.
func (l *Limiter) Stats() Stats {
	s := Stats{Allowed: map[Source]uint64{}, Denied: map[Source]uint64{}, FleetSize: 1, Waiters: l.queues.Waiters()}
	for i := range l.counts {
		c := &l.counts[i]
		for _, source := range []Source{SourceRedis, SourceLocal, SourceFallback, SourceLease} {
			s.Allowed[source] += c.allowed[source].Load()
			s.Denied[source] += c.denied[source].Load()
		}
		s.Errors += c.errors.Load()
		s.Shielded += c.shielded.Load()
	}
	s.Denied[SourceRedis] += s.Shielded
	if l.local != nil {
		s.LocalKeys = l.local.Len()
		return s
	}
	g := l.redis.Guard
	m := &g.Store.Metrics
	s.RedisErrors = m.Errors.Load()
	s.RedisLatency = histogram(&m.Latency, remote.LatencyBounds[:], 1e6)
	s.BatchSize = histogram(&m.Size, remote.SizeBounds[:], 1)
	s.InFallback, s.FleetSize, s.LocalKeys = g.InFallback(), int(g.FleetSize()), g.Keys()
	return s
}

func histogram(from *remote.Histogram, bounds []int64, unit float64) Histogram {
	h := Histogram{Sum: float64(from.Sum.Load()) / unit, AtMost: map[float64]uint64{}}
	for i := range from.Counts {
		h.Count += from.Counts[i].Load()
		if i < len(bounds) {
			h.AtMost[float64(bounds[i])/unit] = h.Count
		}
	}
	return h
}

// counts is striped, so that cores seldom write to the same cache line.
type counts [64]tallies

type tallies struct {
	allowed, denied  [len(sourceNames)]atomic.Uint64
	errors, shielded atomic.Uint64
	_                [32]byte
}

func (c *counts) mine() *tallies { return &c[stripe.Mine()] }

func (c *counts) add(d bucket.Decision, err error) {
	switch s := c.mine(); {
	case err != nil:
		s.errors.Add(1)
	case d[0].Shielded:
		s.shielded.Add(1)
	case d.Granted():
		s.allowed[sourceOfAll(d)].Add(1)
	default:
		s.denied[sourceOfAll(d)].Add(1)
	}
}

// sourceOfAll counts a decision that the fallback had any part in as the fallback's.
func sourceOfAll(d bucket.Decision) Source {
	first := &d[0]
	for i := range d {
		if d[i].Fallback {
			return SourceFallback
		}
		if first.State.Rule == bucket.Unlimited {
			first = &d[i]
		}
	}
	return sourceOf(first)
}
