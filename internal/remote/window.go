package remote

import "time"

const (
	maxWindow = 16
	// rttPerBatch is how much distance justifies one more batch in flight.
	rttPerBatch = 80 * time.Microsecond
	// routeMemory is about how long it takes to accept that the server has moved further away.
	routeMemory = 30 * time.Second
)

// A window is how many batches may be in flight to one server.
//
// A long round trip has two causes that call for opposite answers. If the server is far away,
// waiting for a batch to return doubles a call's latency, so more should be in flight. If it is
// busy, more and smaller batches make it busier still. The shortest round trip lately is taken to
// be the distance, and anything well beyond it to be a queue. The window opens only for calls that
// have had to wait: callers who move in step are best left in one batch.
type window struct {
	size     int
	shortest [2]time.Duration // in this period and in the one before
	period   time.Duration    // the number of this one
	usual    time.Duration    // a moving average
}

// observe takes in a batch that was queued for so long, and whose round trip ended at now.
func (w *window) observe(now, queued, rtt time.Duration) {
	if w.usual == 0 {
		w.shortest, w.period, w.usual = [2]time.Duration{rtt, rtt}, now/routeMemory, rtt
	}
	if period := now / routeMemory; period != w.period {
		w.shortest, w.period = [2]time.Duration{rtt, w.shortest[0]}, period
	}
	w.shortest[0] = min(w.shortest[0], rtt)
	distance := min(w.shortest[0], w.shortest[1])

	// One stall, or the handshake of a new connection, must not count for much.
	w.usual = min(w.usual+(min(rtt, 3*distance)-w.usual)/8, 2*distance)
	switch {
	case w.usual > distance*4/3:
		w.size /= 2
	case queued > distance/4:
		w.size++
	}
	w.size = max(min(w.size, int(distance/rttPerBatch), maxWindow), 1)
}
