package fallback

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/remote"
)

const beatInterval = time.Second

// fleet is the number of instances. It rises at once but falls only after several heartbeats:
// in an outage every membership lapses, so the first instance back seems to be alone.
type fleet struct {
	size  atomic.Int64
	peak  atomic.Int64 // since the last heartbeat
	peaks [3]int64     // of the heartbeats before
	beats int
}

func (f *fleet) saw(n int64) {
	raise(&f.peak, n)
	raise(&f.size, n)
}

func (f *fleet) beat() {
	f.beats++
	f.peaks[f.beats%len(f.peaks)] = f.peak.Swap(0)
	f.size.Store(slices.Max(f.peaks[:]))
	raise(&f.size, f.peak.Load())
}

func raise(a *atomic.Int64, n int64) {
	for old := a.Load(); old < n && !a.CompareAndSwap(old, n); {
		old = a.Load()
	}
}

// FleetSize returns the number of instances that share the limits.
func (g *Guard) FleetSize() int64 {
	if n := g.settings.FleetSize; n > 0 {
		return int64(n)
	}
	return min(max(g.fleet.size.Load(), 1), bucket.MaxScale)
}

// heartbeat keeps this instance in the fleet. It starts fast, since instances tend to start together.
func (g *Guard) heartbeat() {
	for interval := beatInterval / 8; ; interval = min(2*interval, beatInterval) {
		if g.join() {
			g.fleet.beat()
		}
		select {
		case <-time.After(interval):
		case <-g.life.Done():
			return
		}
	}
}

func (g *Guard) join() bool {
	return g.Store.Shard(remote.FleetKey).Phase() != remote.Down && g.Store.Join() == nil
}
