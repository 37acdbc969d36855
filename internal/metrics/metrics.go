// Package metrics lists a limiter's metrics, for promlimit and otellimit. Keys are never labels.
package metrics

import (
	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/tally"
)

// A Kind is how a metric behaves.
type Kind uint8

// The kinds.
const (
	Counter Kind = iota
	Gauge
	Histogram
)

// A Metric has a name in Prometheus's style, less any prefix and _total.
type Metric struct {
	Kind       Kind
	Name, Help string
	Labels     []string
}

var (
	decisions   = &Metric{Counter, "decisions", "Decisions, by outcome and by who decided.", []string{"outcome", "source"}}
	byRule      = &Metric{Counter, "rule_decisions", "Requests that each rule allowed, denied, or would have denied.", []string{"rule", "outcome"}}
	reloads     = &Metric{Counter, "rule_reloads", "Changes of rules files that were loaded or refused.", []string{"outcome"}}
	shielded    = &Metric{Counter, "shielded", "Denials that the flood shield gave without a round trip.", nil}
	redisErrors = &Metric{Counter, "redis_errors", "Round trips to Redis that failed or timed out.", nil}
	latency     = &Metric{Histogram, "redis_latency_seconds", "Duration of round trips to Redis.", nil}
	batchSize   = &Metric{Histogram, "batch_size", "Calls in each round trip to Redis.", nil}
	fallback    = &Metric{Gauge, "fallback", "1 while the fallback decides for any shard.", nil}
	fleetSize   = &Metric{Gauge, "fleet_size", "Instances that share the limits.", nil}
	localKeys   = &Metric{Gauge, "local_keys", "Buckets held in memory.", nil}
	waiters     = &Metric{Gauge, "waiters", "Calls blocked in Wait.", nil}
)

// All is every metric.
var All = []*Metric{decisions, byRule, reloads, shielded, redisErrors, latency, batchSize, fallback, fleetSize, localKeys, waiters}

// Read passes on each of a limiter's present values, with its labels' values.
func Read(l *tokenbucket.Limiter, value func(m *Metric, n uint64, labels ...string), histogram func(*Metric, tokenbucket.Histogram)) {
	s, counts := l.Stats(), tally.Of(l)
	for source := range s.Allowed {
		value(decisions, s.Allowed[source], "allowed", source.String())
		value(decisions, s.Denied[source], "denied", source.String())
	}
	value(decisions, s.Errors, "error", "none")
	counts.Decisions(func(rule, outcome string, n uint64) { value(byRule, n, rule, outcome) })
	counts.Reloads(func(outcome string, n uint64) { value(reloads, n, outcome) })
	value(shielded, s.Shielded)
	value(redisErrors, s.RedisErrors)
	histogram(latency, s.RedisLatency)
	histogram(batchSize, s.BatchSize)
	value(fallback, map[bool]uint64{true: 1}[s.InFallback])
	value(fleetSize, uint64(s.FleetSize))
	value(localKeys, uint64(s.LocalKeys))
	value(waiters, uint64(s.Waiters))
}
