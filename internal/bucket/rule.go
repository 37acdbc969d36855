package bucket

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/big"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/calendar"
)

// A Rule is a limit in integers, on one timeline. It never changes.
type Rule struct {
	Own      bool               // on the caller's timeline, not the shared one
	Cap      Amount             // the capacity
	Gain     int64              // parts earned each microsecond; 0 for a quota
	Unit     int64              // parts in a token
	Calendar *calendar.Calendar // nil unless it is a quota
	Name     string             // the fields above as bytes, as docs/redis.md has them

	Origin fmt.Stringer // what it was compiled from, for whoever compiled it to recognise
}

// Unlimited is no rule of a bucket's. Its calls are granted without one.
var Unlimited = &Rule{Name: "unlimited"}

// Compile converts a valid limit.
func Compile(capacity, rate float64, per time.Duration, own bool) Rule {
	// Whole numbers need no big ones. That matters to a new instance that meets many limits.
	if n := int64(rate); float64(n) == rate && n <= MaxCapacity && capacity == math.Trunc(capacity) && per <= maxTerm {
		gain, unit := n*int64(time.Microsecond), int64(per)
		common := gcd(gain, unit)
		return Rule{Cap: Amount{Whole: int64(capacity)}, Gain: gain / common, Unit: unit / common}.onTimeline(own)
	}
	return compileRatios(capacity, rate, per).onTimeline(own)
}

func gcd(a, b int64) int64 {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

func compileRatios(capacity, rate float64, per time.Duration) Rule {
	perMicro := ratio(rate)
	perMicro = shorten(perMicro.Mul(perMicro, big.NewRat(int64(time.Microsecond), int64(per))))
	gain, unit := perMicro.Num().Int64(), perMicro.Denom().Int64()

	// Parts are made finer until they measure the capacity too. Where that would overflow, the
	// capacity is rounded down to a part, which changes no decision: costs and refills are whole parts.
	exact := ratio(capacity)
	finer := maxTerm / max(gain, unit)
	if d := new(big.Rat).Mul(exact, big.NewRat(unit, 1)).Denom(); d.Cmp(big.NewInt(finer)) < 0 {
		finer = d.Int64()
	}
	r := Rule{Gain: gain * finer, Unit: unit * finer}
	whole, part := new(big.Int).DivMod(floor(exact.Mul(exact, big.NewRat(r.Unit, 1))), big.NewInt(r.Unit), new(big.Int))
	r.Cap = Amount{whole.Int64(), part.Int64()}
	return r
}

// onTimeline puts a rule on the caller's timeline or on the shared one, and names it.
func (r Rule) onTimeline(own bool) Rule {
	name := append(make([]byte, 0, 40), 's')
	if own {
		name[0] = 'c'
	}
	for _, v := range [...]int64{r.Cap.Whole, r.Cap.Part, r.Gain, r.Unit} {
		name = binary.AppendUvarint(name, uint64(v))
	}
	r.Own, r.Name = own, string(name)
	return r
}

// ParseRule returns the rule with a name, which the script has checked. The error is a quota's unknown zone.
func ParseRule(name string) (*Rule, error) {
	if name[0] == 'S' || name[0] == 'C' {
		return parseQuota(name)
	}
	r, rest := &Rule{Name: name, Own: name[0] == 'c'}, []byte(name[1:])
	for _, field := range [...]*int64{&r.Cap.Whole, &r.Cap.Part, &r.Gain, &r.Unit} {
		v, n := binary.Uvarint(rest)
		*field, rest = int64(v), rest[max(n, 0):]
	}
	return r, nil
}

// Same reports whether two rules decide alike.
func (r *Rule) Same(o *Rule) bool { return r == o || r.Name == o.Name }

// Slower reports whether r refills more slowly than o.
func (r *Rule) Slower(o *Rule) bool { return r.PerToken() > o.PerToken() }

// PerToken returns the time in which the rule earns a token, on average.
func (r *Rule) PerToken() float64 {
	if r.Calendar != nil {
		return float64(r.Calendar.Length) / float64(r.Cap.Whole)
	}
	return float64(r.Unit) / float64(r.Gain)
}
