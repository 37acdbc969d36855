package bucket

// A Share is the part of a bucket that one instance enforces in an outage. It is the same bucket
// with dearer tokens, so the state last seen in Redis serves as it is. The zero Share is the whole.
type Share struct {
	Price     float32 // what a token costs, from 1 to MaxScale
	Overdraft float32 // how far below zero a call may leave the balance
}

// Cost returns what n tokens cost.
func (sh Share) Cost(r *Rule, n int64) Amount {
	if sh.Price <= 1 {
		return Amount{Whole: n}
	}
	return sh.times(r, n)
}

// times multiplies by the price. A count beyond any capacity is cut short of overflowing.
func (sh Share) times(r *Rule, n int64) Amount {
	const most = 1 << 62 / MaxScale
	n = min(max(n, -most), most)
	whole := int64(sh.Price)
	cost := Amount{Whole: n * whole}
	if rest := sh.Price - float32(whole); rest > 0 {
		cost = r.Add(cost, r.Amount(float64(n)*float64(rest)))
	}
	return cost
}

// need returns the balance at which a call that costs n can proceed, if calls that cost ahead go first.
func (sh Share) need(r *Rule, ahead, n int64) Amount {
	if sh.Price <= 1 {
		return Amount{Whole: ahead + n}
	}
	return sh.needOnCredit(r, ahead, n)
}

// needOnCredit allows for a share that is too small to hold the cost, and so would never admit it.
// While a share is half full it admits whatever the whole bucket would. A dearer call never needs less than a cheaper one.
func (sh Share) needOnCredit(r *Rule, ahead, n int64) Amount {
	paid := r.Sub(sh.times(r, n), r.Amount(float64(sh.Overdraft)))
	return r.Add(sh.times(r, ahead), lesser(paid, Amount{Whole: max(n, (r.Cap.Whole+1)/2)}))
}

// Tokens returns what a balance is worth to the share.
func (sh Share) Tokens(balance float64) float64 {
	return (balance + float64(sh.Overdraft)) / float64(max(sh.Price, 1))
}

// holds returns how many whole tokens a balance pays for, which is negative in debt.
func (sh Share) holds(r *Rule, balance Amount) int64 {
	if sh.Price <= 1 {
		return balance.Whole
	}
	return int64(sh.Tokens(r.Float(balance)))
}
