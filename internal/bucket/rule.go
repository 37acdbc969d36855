package bucket

import (
	"encoding/binary"
	"math"
	"math/big"
	"slices"
	"sync/atomic"
	"time"
)

// A Rule is a Limit in integers, on one timeline. It never changes.
type Rule struct {
	Limit Limit  // what it was compiled from
	Own   bool   // on the caller's timeline, not the shared one
	Cap   Amount // the capacity
	Gain  int64  // parts earned each microsecond
	Unit  int64  // parts in a token
	Name  string // the same for rules that decide alike; a bucket's field in Redis
}

// FormatVersion is the version of the stored format, and the first byte of every Name.
const FormatVersion = 1

// Compile validates a limit and converts it.
func Compile(l Limit, own bool) (*Rule, error) {
	if err := l.Validate(); err != nil {
		return nil, err
	}
	rate := ratio(l.Rate)
	rate = shorten(rate.Mul(rate, big.NewRat(int64(time.Microsecond), int64(l.Per))))
	gain, unit := rate.Num().Int64(), rate.Denom().Int64()

	// Parts are made finer until they measure the capacity too. Where that would overflow, the
	// capacity is rounded down to a part, which changes no decision: costs and refills are whole parts.
	capacity := ratio(l.Capacity)
	finer := maxTerm / max(gain, unit)
	if d := new(big.Rat).Mul(capacity, big.NewRat(unit, 1)).Denom(); d.Cmp(big.NewInt(finer)) < 0 {
		finer = d.Int64()
	}
	r := &Rule{Limit: l, Own: own, Gain: gain * finer, Unit: unit * finer}
	whole, part := new(big.Int).DivMod(floor(capacity.Mul(capacity, big.NewRat(r.Unit, 1))), big.NewInt(r.Unit), new(big.Int))
	r.Cap = Amount{whole.Int64(), part.Int64()}
	r.Name = r.name()
	return r, nil
}

// OnOwnTimeline returns the same rule on the caller's timeline.
func (r *Rule) OnOwnTimeline() *Rule {
	own := *r
	own.Own = true
	own.Name = own.name()
	return &own
}

// name is the version, the timeline and four varints. Text would take more of Redis's memory.
func (r *Rule) name() string {
	name := []byte{FormatVersion, 's'}
	if r.Own {
		name[1] = 'c'
	}
	for _, v := range [...]int64{r.Cap.Whole, r.Cap.Part, r.Gain, r.Unit} {
		name = binary.AppendUvarint(name, uint64(v))
	}
	return string(name)
}

// ParseRule is the inverse of Rule.Name, for a name that the script has checked. The rule has no Limit.
func ParseRule(name string) *Rule {
	r, rest := &Rule{Name: name, Own: name[1] == 'c'}, []byte(name[2:])
	for _, field := range [...]*int64{&r.Cap.Whole, &r.Cap.Part, &r.Gain, &r.Unit} {
		v, n := binary.Uvarint(rest)
		*field, rest = int64(v), rest[max(n, 0):]
	}
	return r
}

// Nominal returns a limit that decides as the rule does, with the period that a person would likely choose.
func (r *Rule) Nominal() Limit {
	const day = 24 * time.Hour
	perSecond := new(big.Rat).Mul(big.NewRat(r.Gain, r.Unit), big.NewRat(1e6, 1))
	seconds := min(perSecond.Denom().Int64(), int64(year/time.Second))
	rate, _ := perSecond.Mul(perSecond, big.NewRat(seconds, 1)).Float64()
	l := Limit{Capacity: r.Float(r.Cap), Rate: rate, Per: time.Duration(seconds) * time.Second}
	fill := Duration(r.Until(Amount{}, r.Cap))
	periods := []time.Duration{time.Second, time.Minute, time.Hour, day}
	if slices.Contains(periods, fill) {
		periods = []time.Duration{fill}
	} else if fill%time.Minute == 0 && fill > 0 {
		periods = slices.Insert(periods, 2, fill)
	}
	for _, per := range periods {
		if n := r.Earned(per.Microseconds()); n.Part == 0 && n.Whole < huge {
			l.Rate, l.Per = float64(n.Whole), per
			break
		}
	}
	return l
}

// Same reports whether two rules decide alike.
func (r *Rule) Same(o *Rule) bool { return r == o || r.Name == o.Name }

// Rules is a bounded cache of compiled limits, safe for concurrent use. The zero value is ready.
type Rules struct {
	sets [1024][4]atomic.Pointer[Rule]
	turn atomic.Uint32
}

// Get is Compile, without the work when the limit is in use.
func (c *Rules) Get(l Limit, own bool) (*Rule, error) {
	const mix = 0x9e3779b97f4a7c15
	h := (math.Float64bits(l.Capacity) ^ uint64(l.Per)) * mix
	h = (h>>32 ^ h ^ math.Float64bits(l.Rate)) * mix
	set := &c.sets[(h>>32^h)*mix>>54]
	i := 0
	for ; i < len(set); i++ {
		r := set[i].Load()
		if r == nil {
			break
		}
		if r.Limit == l && r.Own == own {
			return r, nil
		}
	}
	r, err := Compile(l, own)
	if err != nil {
		return nil, err
	}
	if i == len(set) {
		i = int(c.turn.Add(1) % uint32(len(set)))
	}
	set[i].Store(r)
	return r, nil
}
