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
// busy, more and smaller batches make it busier still. The shortest round trip is taken to be the
// distance, and anything well beyond it to be a queue. The window opens only for calls that
// have had to wait: callers who move in step are best left in one batch.
type window struct {
	size     int
	distance time.Duration
	usual    time.Duration // a moving average of round trips

	// These are for the present period of routeMemory.
	period   time.Duration // its number
	shortest time.Duration
	opened   bool
}

// observe takes in a batch that was queued for so long, and whose round trip ended at now.
func (w *window) observe(now, queued, rtt time.Duration) {
	if w.distance == 0 {
		w.distance, w.usual, w.shortest, w.period = rtt, rtt, rtt, now/routeMemory
	}
	if period := now / routeMemory; period != w.period {
		// An open window lengthens round trips itself, and must not pass that off as distance.
		if !w.opened {
			w.distance = w.shortest
		}
		w.period, w.shortest, w.opened = period, rtt, false
	}
	w.distance, w.shortest = min(w.distance, rtt), min(w.shortest, rtt)

	// One stall, or the handshake of a new connection, must not count for much.
	w.usual = min(w.usual+(min(rtt, 3*w.distance)-w.usual)/8, 3*w.distance)
	switch {
	case w.usual > w.distance*5/3:
		w.size /= 2
	case queued > w.distance/4:
		w.size++
	}
	w.size = max(min(w.size, int(w.distance/rttPerBatch), maxWindow), 1)
	w.opened = w.opened || w.size > 1
}
