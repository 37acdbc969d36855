package bucket

import (
	"math"
	"math/big"
)

// ratio returns the simplest fraction that rounds to the positive float x: 1/10 for 0.1.
func ratio(x float64) *big.Rat {
	exact := new(big.Rat).SetFloat64(x)
	if exact.IsInt() {
		return exact
	}
	halfway := func(toward float64) *big.Rat {
		r := new(big.Rat).SetFloat64(math.Nextafter(x, toward))
		return r.Mul(r.Add(r, exact), big.NewRat(1, 2))
	}
	return simplest(halfway(0), halfway(math.Inf(1)))
}

// simplest returns the fraction with the smallest terms in [lo, hi], where 0 < lo <= hi.
func simplest(lo, hi *big.Rat) *big.Rat {
	if lo.IsInt() {
		return lo
	}
	whole := new(big.Rat).SetInt(floor(lo))
	if next := new(big.Rat).Add(whole, big.NewRat(1, 1)); next.Cmp(hi) <= 0 {
		return next
	}
	flip := func(x *big.Rat) *big.Rat {
		r := new(big.Rat).Sub(x, whole)
		return r.Inv(r)
	}
	tail := simplest(flip(hi), flip(lo))
	return whole.Add(whole, tail.Inv(tail))
}

// shorten returns x if its terms fit the script's arithmetic. Otherwise it rounds x down to a
// fraction whose terms do, which loses about as much as the last digits of a float64.
func shorten(x *big.Rat) *big.Rat {
	r := x
	for slack := 0x1p-60; !fits(r.Num()) || !fits(r.Denom()); slack *= 2 {
		lo := new(big.Rat).SetFloat64(-slack)
		r = simplest(lo.Add(x, lo.Mul(lo, x)), x)
	}
	return r
}

func fits(term *big.Int) bool { return term.IsInt64() && term.Int64() <= maxTerm }

func floor(x *big.Rat) *big.Int { return new(big.Int).Div(x.Num(), x.Denom()) }
