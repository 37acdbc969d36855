package fallback

// Learning what part of a key's traffic comes to this instance, from replies that it gets anyway.
//
// A write owns the time by which it puts off the moment when the bucket is full. Between two of its
// own writes, an instance can see how much time others have owned. Those times never overlap, so the
// instances' parts add up to about 1.

import (
	"math"

	"github.com/tokenbucket/tokenbucket/internal/remote"
)

const (
	keyMemory    = 64 // about how many of a key's replies its average covers
	fewSamples   = 3  // say something about a key
	ampleSamples = 12 // make it well known
)

// A traffic is what this instance has seen of one key.
type traffic struct {
	fullAt       float64 // in the last reply, or 0
	mine, others float32 // decayed sums of owned time
	samples      uint8   // up to ampleSamples
	throttled    uint8   // counts samples down from the last denial
	interrupted  bool    // another instance has written since this one did
}

// observe takes in a reply, and passes on to the limit's habit what that shows.
func (t *traffic) observe(r *remote.Report, hs *habits) {
	last, mine := t.fullAt, r.After-r.Before
	if t.fullAt = r.After; r.Denied {
		t.throttled = ampleSamples
	}
	if r.Before == 0 { // whoever wrote last, it has left no trace
		t.interrupted = false
		return
	}
	if r.After == last {
		return
	}
	// The average is taken before this reply, which would make it too high whenever this instance writes.
	wrote, interrupted := mine != 0, t.interrupted || r.Before != last
	switch t.interrupted = interrupted && !wrote; {
	case t.samples >= fewSamples:
		hs.observe(r.State.Rule, t.part(), wrote && t.samples == ampleSamples)
	case wrote && interrupted: // until then, count how often the previous write was this instance's
		hs.observe(r.State.Rule, 0, false)
	case wrote:
		hs.observe(r.State.Rule, 1, false)
	}
	if last != 0 {
		const decay = 1 - 1.0/keyMemory
		t.mine, t.others = t.mine*decay+float32(mine), t.others*decay+float32(r.Before-last)
		t.samples, t.throttled = min(t.samples+1, ampleSamples), max(t.throttled, 1)-1
		if t.mine < 0 || t.others < 0 { // a reset, or refunds of what came before the sums began
			t.mine, t.others, t.samples = 0, 0, 0
		}
	}
}

func (t *traffic) part() float32 { return t.mine / max(t.mine+t.others, math.SmallestNonzeroFloat32) }
