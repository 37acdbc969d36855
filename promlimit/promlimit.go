// Package promlimit exports a limiter's [tokenbucket.Stats], and the counts of the rules that use it,
// to Prometheus. Keys are never labels.
package promlimit

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/metrics"
)

type collector struct {
	limiter *tokenbucket.Limiter
	descs   map[*metrics.Metric]*prometheus.Desc
}

// NewCollector returns a collector that reads the limiter's counters when it is scraped. To
// register several, give each a label with [prometheus.WrapRegistererWith].
func NewCollector(l *tokenbucket.Limiter) prometheus.Collector {
	c := collector{l, map[*metrics.Metric]*prometheus.Desc{}}
	for _, m := range metrics.All {
		name := "tokenbucket_" + m.Name
		if m.Kind == metrics.Counter {
			name += "_total"
		}
		c.descs[m] = prometheus.NewDesc(name, m.Help, m.Labels, nil)
	}
	return c
}

func (c collector) Describe(ch chan<- *prometheus.Desc) {
	for _, d := range c.descs {
		ch <- d
	}
}

func (c collector) Collect(ch chan<- prometheus.Metric) {
	metrics.Read(c.limiter, func(m *metrics.Metric, n uint64, labels ...string) {
		kind := prometheus.CounterValue
		if m.Kind == metrics.Gauge {
			kind = prometheus.GaugeValue
		}
		ch <- prometheus.MustNewConstMetric(c.descs[m], kind, float64(n), labels...)
	}, func(m *metrics.Metric, h tokenbucket.Histogram) {
		ch <- prometheus.MustNewConstHistogram(c.descs[m], h.Count, h.Sum, h.AtMost)
	})
}
