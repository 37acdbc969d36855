package bucket

import (
	"math"
	"math/bits"
	"time"
)

// Never is the wait for a cost above the capacity.
const Never = math.MaxInt64

// huge stands for every product too large to matter. It is the most microseconds in a time.Duration.
const huge = math.MaxInt64 / 1000

// An Amount is Whole + Part/Unit tokens under some rule, with 0 <= Part < Unit.
type Amount struct{ Whole, Part int64 }

// Less reports whether a < b.
func (a Amount) Less(b Amount) bool {
	return a.Whole < b.Whole || a.Whole == b.Whole && a.Part < b.Part
}

func lesser(a, b Amount) Amount {
	if b.Less(a) {
		return b
	}
	return a
}

func greater(a, b Amount) Amount {
	if a.Less(b) {
		return b
	}
	return a
}

// Add returns a + b.
func (r *Rule) Add(a, b Amount) Amount {
	if part := a.Part + b.Part; part < r.Unit {
		return Amount{a.Whole + b.Whole, part}
	}
	return Amount{a.Whole + b.Whole + 1, a.Part + b.Part - r.Unit}
}

// Sub returns a - b.
func (r *Rule) Sub(a, b Amount) Amount {
	if a.Part >= b.Part {
		return Amount{a.Whole - b.Whole, a.Part - b.Part}
	}
	return Amount{a.Whole - b.Whole - 1, a.Part - b.Part + r.Unit}
}

// Earned returns what a rule earns in d >= 0. It and the next two leave out the start of a quota's period.
func (r *Rule) Earned(d int64) Amount {
	whole, part := mulDiv(d, r.Gain, r.Unit)
	return Amount{whole, part}
}

// Refilled returns what a balance has grown to after d >= 0.
func (r *Rule) Refilled(balance Amount, d int64) Amount {
	return lesser(r.Add(balance, r.Earned(d)), r.Cap)
}

// Until returns the time in which a balance grows to goal, rounded up.
func (r *Rule) Until(balance, goal Amount) int64 {
	if !balance.Less(goal) {
		return 0
	}
	gap := r.Sub(goal, balance)
	hi, lo := bits.Mul64(uint64(gap.Whole), uint64(r.Unit))
	lo, carry := bits.Add64(lo, uint64(gap.Part+r.Gain-1), 0)
	d, _ := div(hi+carry, lo, r.Gain)
	return d
}

// convert returns an amount under another rule in this rule's parts, rounded up.
func (r *Rule) convert(a Amount, from *Rule) Amount {
	part, rest := mulDiv(a.Part, r.Unit, from.Unit)
	return r.Add(Amount{a.Whole, part}, Amount{Part: min(rest, 1)})
}

// Float returns a in tokens.
func (r *Rule) Float(a Amount) float64 {
	whole, part, unit := float64(a.Whole), float64(a.Part), float64(r.Unit)
	if parts := whole * unit; math.Abs(parts) < maxTerm {
		return (parts + part) / unit // one rounding, so a debt of 0.3 is -0.3
	}
	return whole + part/unit
}

// Amount returns the amount nearest to a number of tokens.
func (r *Rule) Amount(tokens float64) Amount {
	whole := math.Floor(tokens)
	return r.Add(Amount{Whole: int64(whole)}, Amount{Part: int64(math.Round((tokens - whole) * float64(r.Unit)))})
}

// Duration converts microseconds, keeping Never.
func Duration(d int64) time.Duration {
	if d == Never {
		return Never
	}
	return time.Duration(d) * time.Microsecond
}

// mulDiv returns a*b/c and the remainder, for operands that are not negative. The quotient stops at huge.
func mulDiv(a, b, c int64) (q, rem int64) {
	hi, lo := bits.Mul64(uint64(a), uint64(b))
	return div(hi, lo, c)
}

func div(hi, lo uint64, c int64) (q, rem int64) {
	if hi >= uint64(c) {
		return huge, 0
	}
	uq, urem := bits.Div64(hi, lo, uint64(c))
	return int64(min(uq, huge)), int64(urem)
}
