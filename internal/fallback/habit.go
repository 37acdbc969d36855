package fallback

// What part of a key's traffic this instance usually gets, for the keys that it does not know.

import (
	"math"
	"sync"
	"sync/atomic"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

const (
	habitMemory = 512 // about how many samples an average covers
	maxHabits   = 4096
)

// habits has a habit for each limit that is in use. One service may route its clients in one way
// and a shared key in another, and other services on the same prefix do not come into it.
type habits struct {
	byRule sync.Map // by its name
	made   atomic.Int64
}

type habit struct {
	mu   sync.Mutex
	all  average // tends to be low, since a key that comes in turn counts as 0 at first
	sure average // tends to be high, since it has only writes to keys that come often enough to be well known
}

// An average is decayed sums of samples from 0 to 1.
type average struct{ count, sum, squares float64 }

func (a *average) add(x float64) {
	const decay = 1 - 1.0/habitMemory
	a.count, a.sum, a.squares = a.count*decay+1, a.sum*decay+x, a.squares*decay+x*x
}

// bounds returns the mean, less and plus its standard error.
func (a *average) bounds() (low, high float64) {
	count := max(a.count, fewSamples)
	doubt := math.Sqrt(max(a.squares-a.sum*a.sum/count, 0))
	return (a.sum - doubt) / count, (a.sum + doubt) / count
}

func (hs *habits) observe(rule *bucket.Rule, part float32, sure bool) {
	found, ok := hs.byRule.Load(rule.Name)
	if !ok {
		if hs.made.Add(1)%maxHabits == 0 { // common limits are soon learned again
			hs.byRule.Clear()
		}
		found, _ = hs.byRule.LoadOrStore(rule.Name, new(habit))
	}
	h := found.(*habit)
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.all.add(float64(part)); sure {
		h.sure.add(float64(part))
	}
}

// part returns the equal share, or the nearest to it that the evidence allows. One instance's
// chance run must not pass for a habit, since chance runs add up over a fleet.
func (hs *habits) part(rule *bucket.Rule, equal float64) float64 {
	found, ok := hs.byRule.Load(rule.Name)
	if !ok {
		return equal
	}
	h := found.(*habit)
	h.mu.Lock()
	defer h.mu.Unlock()
	least, _ := h.all.bounds()
	if _, most := h.sure.bounds(); h.sure.count >= ampleSamples {
		return max(min(equal, most), least)
	}
	return max(equal, least)
}
