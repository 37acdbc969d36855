package fallback

// The size of an adaptive share.

import (
	"math"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// roomy is how many calls a share must hold for a client at half its limit to be denied about one in a hundred.
const roomy = 3.25

// part returns how much of a key's traffic this instance should expect.
func (g *Guard) part(t *traffic, rule *bucket.Rule, equal float64) float64 {
	usual, seen := g.habits.part(rule, equal), float64(t.part())
	switch {
	case t.samples < fewSamples:
		return usual
	case math.Abs(seen-equal)*float64(t.samples) <= equal: // as near as so few samples can tell
		return equal
	case t.throttled > 0:
		return seen
	}
	// More of a client's calls may come here by chance. One that is over its limit gets no such
	// allowance: it would take that on top of what other instances give it.
	return max(seen, min(usual, equal))
}

// adaptiveShare returns the share of a key that is first decided locally by a call that costs n, and
// the most that its overdraft may grow to.
//
// Calls bunch up by chance, which a share that holds only a call or two cannot absorb. So it starts
// with an overdraft of one standard deviation, as far as the bucket is full and calls do come here.
func (g *Guard) adaptiveShare(t *traffic, state bucket.State, n int64) (share bucket.Share, room float32) {
	equal := 1 / float64(g.FleetSize())
	part := max(g.part(t, state.Rule, equal), equal/64)
	price := min(math.Round(64/part)/64, bucket.MaxScale) // rounded, so that a third is exactly that
	if price <= 1 {
		return share, 0
	}
	cost := price * float64(max(n, 1))
	calls := state.Rule.Float(state.Rule.Cap) / cost
	lacking := max(roomy-calls, 0)
	fullness := float64(max(state.Balance.Whole, 0)) / float64(max(state.Rule.Cap.Whole, 1))
	start := min(math.Sqrt(calls*(1-part)), lacking) * fullness * min(part/equal, 1)
	return bucket.Share{Price: float32(price), Overdraft: float32(start * cost)}, float32(lacking * cost)
}

// bank adds to a small share's overdraft the refill that has overflowed it. That admits no more
// than the rate would have, and soon gives room to a share of a limit such as 10/s.
func (l *ledger) bank(e *entry, now int64) {
	if l.share.Overdraft < l.room && e.Rule() != nil {
		s := e.Load()
		overflow := max(float64(now)-s.FullAt(), 0) * float64(s.Rule.Gain) / float64(s.Rule.Unit)
		l.share.Overdraft = min(l.share.Overdraft+float32(overflow), l.room)
	}
}
