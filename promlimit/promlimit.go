// Package promlimit exports a limiter's [tokenbucket.Stats] to Prometheus. Keys are never labels.
package promlimit

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/tokenbucket/tokenbucket"
)

func desc(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("tokenbucket_"+name, help, labels, nil)
}

var (
	decisions   = desc("decisions_total", "Decisions, by outcome and by who decided.", "outcome", "source")
	shielded    = desc("shielded_total", "Denials that the flood shield gave without a round trip.")
	redisErrors = desc("redis_errors_total", "Round trips to Redis that failed or timed out.")
	latency     = desc("redis_latency_seconds", "Duration of round trips to Redis.")
	batchSize   = desc("batch_size", "Calls in each round trip to Redis.")
	fallback    = desc("fallback", "1 while the fallback decides for any shard.")
	fleetSize   = desc("fleet_size", "Instances that share the limits.")
	localKeys   = desc("local_keys", "Buckets held in memory.")
	waiters     = desc("waiters", "Calls blocked in Wait.")
)

type collector struct{ limiter *tokenbucket.Limiter }

// NewCollector returns a collector that reads the limiter's counters when it is scraped. To
// register several, give each a label with [prometheus.WrapRegistererWith].
func NewCollector(l *tokenbucket.Limiter) prometheus.Collector { return collector{l} }

func (c collector) Describe(ch chan<- *prometheus.Desc) { prometheus.DescribeByCollect(c, ch) }

func (c collector) Collect(ch chan<- prometheus.Metric) {
	count := func(d *prometheus.Desc, n uint64, labels ...string) {
		ch <- prometheus.MustNewConstMetric(d, prometheus.CounterValue, float64(n), labels...)
	}
	gauge := func(d *prometheus.Desc, n int) {
		ch <- prometheus.MustNewConstMetric(d, prometheus.GaugeValue, float64(n))
	}
	histogram := func(d *prometheus.Desc, h tokenbucket.Histogram) {
		ch <- prometheus.MustNewConstHistogram(d, h.Count, h.Sum, h.AtMost)
	}
	s := c.limiter.Stats()
	for source := range s.Allowed {
		count(decisions, s.Allowed[source], "allowed", source.String())
		count(decisions, s.Denied[source], "denied", source.String())
	}
	count(decisions, s.Errors, "error", "none")
	count(shielded, s.Shielded)
	count(redisErrors, s.RedisErrors)
	histogram(latency, s.RedisLatency)
	histogram(batchSize, s.BatchSize)
	gauge(fallback, map[bool]int{true: 1}[s.InFallback])
	gauge(fleetSize, s.FleetSize)
	gauge(localKeys, s.LocalKeys)
	gauge(waiters, s.Waiters)
}
