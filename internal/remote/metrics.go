package remote

import (
	"slices"
	"sync/atomic"
)

// The upper bounds of the histograms' buckets, in microseconds and in calls.
var (
	LatencyBounds = [...]int64{100, 250, 500, 1000, 2500, 5000, 10_000, 25_000, 50_000, 250_000}
	SizeBounds    = [...]int64{1, 2, 4, 8, 16, 32, 64, 128, 256, 512}
)

// Metrics counts round trips.
type Metrics struct {
	Errors  atomic.Uint64
	Latency Histogram
	Size    Histogram
}

// A Histogram counts values by bound. The last count is of values above every bound.
type Histogram struct {
	Counts [len(SizeBounds) + 1]atomic.Uint64
	Sum    atomic.Int64
}

func (h *Histogram) observe(bounds []int64, v int64) {
	i, _ := slices.BinarySearch(bounds, v)
	h.Counts[i].Add(1)
	h.Sum.Add(v)
}
