package tokenbucket

import (
	"math"
	"math/big"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// The cache of rules doubles when it is half full. With the most slots it starts afresh instead.
const fewestSlots, mostSlots = 1 << 8, 1 << 18

// A ruleCache compiles each limit that is in use once. It is safe for concurrent use, and reading
// it takes no lock. The zero value is ready.
type ruleCache struct {
	slots atomic.Pointer[ruleSlots]
	mu    sync.Mutex
	used  int
}

type ruleSlots []atomic.Pointer[compiled]

type compiled struct {
	limit Limit
	rule  bucket.Rule
}

// get validates a limit and returns its rule.
func (c *ruleCache) get(l Limit, own bool) (*bucket.Rule, error) {
	if slots := c.slots.Load(); slots != nil {
		if _, found := slots.find(l, own); found != nil {
			return &found.rule, nil
		}
	}
	if err := l.Validate(); err != nil {
		return nil, err
	}
	if l == Unlimited {
		return bucket.Unlimited, nil
	}
	e := &compiled{l, l.compile(own)}
	e.rule.Origin = &e.limit
	return c.add(e), nil
}

func (c *ruleCache) add(e *compiled) *bucket.Rule {
	c.mu.Lock()
	defer c.mu.Unlock()
	slots := c.slots.Load()
	if slots == nil || 2*c.used >= len(*slots) {
		slots = c.grow(slots)
	}
	slot, found := slots.find(e.limit, e.rule.Own)
	if found != nil {
		return &found.rule
	}
	c.used++
	slot.Store(e)
	return &e.rule
}

func (c *ruleCache) grow(old *ruleSlots) *ruleSlots {
	slots := make(ruleSlots, min(max(4*c.used, fewestSlots), mostSlots))
	if old == nil || len(*old) == mostSlots {
		old, c.used = new(ruleSlots), 0
	}
	for i := range *old {
		if e := (*old)[i].Load(); e != nil {
			slot, _ := slots.find(e.limit, e.rule.Own)
			slot.Store(e)
		}
	}
	c.slots.Store(&slots)
	return &slots
}

// find returns a limit's slot, and what is in it.
func (s ruleSlots) find(l Limit, own bool) (*atomic.Pointer[compiled], *compiled) {
	hi, lo := bits.Mul64(math.Float64bits(l.Capacity)^bits.RotateLeft64(math.Float64bits(l.Rate), 21)^uint64(l.Per), 0x9e3779b97f4a7c15)
	for i := hi ^ lo>>40; ; i++ {
		slot := &s[i&uint64(len(s)-1)]
		if e := slot.Load(); e == nil || e.limit == l && e.rule.Own == own {
			return slot, e
		}
	}
}

// limitOf returns a limit that decides as a rule does, with the period that a person would likely choose.
func limitOf(r *bucket.Rule) Limit {
	if c := r.Calendar; c != nil {
		return quota(float64(r.Cap.Whole), c.Unit, c.Zone.String())
	}
	perSecond := new(big.Rat).Mul(big.NewRat(r.Gain, r.Unit), big.NewRat(1e6, 1))
	seconds := min(perSecond.Denom().Int64(), int64(bucket.Year/time.Second))
	rate, _ := perSecond.Mul(perSecond, big.NewRat(seconds, 1)).Float64()
	l := Limit{Capacity: r.Float(r.Cap), Rate: rate, Per: time.Duration(seconds) * time.Second}
	fill := bucket.Duration(r.Until(bucket.Amount{}, r.Cap))
	periods := []time.Duration{time.Second, time.Minute, time.Hour, day}
	if slices.Contains(periods, fill) {
		periods = []time.Duration{fill}
	} else if fill%time.Minute == 0 && fill > 0 {
		periods = slices.Insert(periods, 2, fill)
	}
	for _, per := range periods {
		if n := r.Earned(per.Microseconds()); n.Part == 0 && n.Whole < 1<<53 {
			l.Rate, l.Per = float64(n.Whole), per
			break
		}
	}
	return l
}
