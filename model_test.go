package tokenbucket_test

// A token bucket in math/big.Rat, written from the documentation and sharing no code with the library.

import (
	"maps"
	"math"
	"math/big"
	"time"

	tb "github.com/tokenbucket/tokenbucket"
)

// A num is an immutable rational.
type num struct{ r *big.Rat }

func whole(n int64) num   { return frac(n, 1) }
func frac(a, b int64) num { return num{big.NewRat(a, b)} }

func (a num) plus(b num) num  { return num{new(big.Rat).Add(a.r, b.r)} }
func (a num) minus(b num) num { return num{new(big.Rat).Sub(a.r, b.r)} }
func (a num) times(b num) num { return num{new(big.Rat).Mul(a.r, b.r)} }
func (a num) over(b num) num  { return num{new(big.Rat).Quo(a.r, b.r)} }
func (a num) less(b num) bool { return a.r.Cmp(b.r) < 0 }
func (a num) is(b num) bool   { return a.r.Cmp(b.r) == 0 }
func (a num) floor() num      { return num{new(big.Rat).SetInt(new(big.Int).Div(a.r.Num(), a.r.Denom()))} }
func (a num) int() int64      { return a.floor().r.Num().Int64() }
func (a num) String() string  { return a.r.RatString() }

func (a num) float() float64 {
	f, _ := a.r.Float64()
	return f
}

func (a num) atMost(b num) num {
	if b.less(a) {
		return b
	}
	return a
}

// An exactLimit is a Limit and the fractions that its floats stand for.
type exactLimit struct {
	tb.Limit
	capacity, rate num // rate is per microsecond
}

func exactly(capacity, count num, per time.Duration) *exactLimit {
	return &exactLimit{limit(capacity.float(), count.float(), per), capacity, count.times(frac(1000, int64(per)))}
}

func (l *exactLimit) earns(d time.Duration) num { return l.rate.times(whole(d.Microseconds())) }

// takes returns the time to earn some tokens, rounded up to a microsecond.
func (l *exactLimit) takes(tokens num) time.Duration {
	if !whole(0).less(tokens) {
		return 0
	}
	micros := whole(0).minus(whole(0).minus(tokens.over(l.rate)).floor())
	return time.Duration(micros.atMost(whole(math.MaxInt64/1000)).int()) * us
}

// grain returns the number of parts in a token: the least that measures both refill and capacity.
func (l *exactLimit) grain() num {
	refill := num{new(big.Rat).SetInt(l.rate.r.Denom())}
	return refill.times(num{new(big.Rat).SetInt(l.capacity.times(refill).r.Denom())})
}

type modelBucket struct {
	limit      *exactLimit
	tokens     num
	stamp, due time.Duration
}

// A model maps keys to buckets. Its methods return a new one.
type model map[string]modelBucket

type ask struct {
	key   string
	limit *exactLimit
	n     int64
}

// A booking is a granted ask.
type booking struct {
	ask
	due, prev time.Duration
	held      num
}

// at returns an ask's bucket, refilled and under its limit.
func (m model) at(a ask, now time.Duration) modelBucket {
	b, ok := m[a.key]
	if !ok {
		return modelBucket{limit: a.limit, tokens: a.limit.capacity, stamp: now}
	}
	if now > b.stamp {
		b.tokens, b.stamp = b.tokens.plus(b.limit.earns(now-b.stamp)).atMost(b.limit.capacity), now
	}
	if b.limit != a.limit {
		grain := a.limit.grain()
		b.tokens, b.limit = b.tokens.times(grain).floor().over(grain).atMost(a.limit.capacity), a.limit
	}
	return b
}

func (m model) with(key string, b modelBucket) model {
	m = maps.Clone(m)
	m[key] = b
	return m
}

func (m model) without(key string) model {
	m = maps.Clone(m)
	delete(m, key)
	return m
}

func (b modelBucket) wait(n int64) time.Duration {
	switch {
	case n == 0:
		return 0
	case b.limit.capacity.less(whole(n)):
		return tb.Never
	}
	return b.limit.takes(whole(n).minus(b.tokens))
}

func (b modelBucket) result(wait, maxWait time.Duration, taken int64) tb.Result {
	r := tb.Result{
		Allowed: wait <= maxWait, Taken: taken, Remaining: max(b.tokens.int(), 0),
		Tokens: b.tokens.float(), ResetAfter: b.limit.takes(b.limit.capacity.minus(b.tokens)),
	}
	if !r.Allowed {
		r.RetryAfter = wait
	}
	return r
}

// An outcome is what a call returns.
type outcome struct {
	results  tb.Results
	delay    time.Duration
	bookings []booking
}

func (m model) reserve(now, maxWait time.Duration, asks ...ask) (model, outcome) {
	var out outcome
	for _, a := range asks {
		out.delay = max(out.delay, m.at(a, now).wait(a.n))
	}
	for _, a := range asks {
		b := m.at(a, now)
		wait, taken := b.wait(a.n), int64(0)
		if out.delay <= maxWait && a.n > 0 {
			bk := booking{ask: a, due: max(b.due, b.stamp+out.delay), prev: b.due, held: whole(0)}
			if wait < out.delay {
				bk.held = b.tokens.minus(b.tokens.atMost(b.fullAt(b.stamp + out.delay)))
			}
			if bk.held.is(whole(0)) && (wait < out.delay || wait == 0) {
				bk.prev = bk.due
			}
			b.tokens, b.due, taken = b.tokens.minus(bk.held).minus(whole(a.n)), bk.due, a.n
			out.bookings = append(out.bookings, bk)
		}
		m, out.results = m.with(a.key, b), append(out.results, b.result(wait, maxWait, taken))
	}
	return m, out
}

func (b modelBucket) fullAt(t time.Duration) num {
	return b.limit.capacity.minus(b.limit.earns(t - b.stamp))
}

func (m model) upTo(now time.Duration, a ask) (model, outcome) {
	a.n = min(a.n, max(m.at(a, now).tokens.int(), 1))
	return m.reserve(now, 0, a)
}

func (m model) peek(now time.Duration, a ask) outcome {
	b := m.at(a, now)
	return outcome{results: tb.Results{b.result(b.wait(1), 0, 0)}}
}

func (m model) pause(now time.Duration, a ask, d time.Duration) model {
	b := m.at(a, now)
	b.tokens = b.tokens.atMost(whole(1).minus(a.limit.earns(d)))
	return m.with(a.key, b)
}

func (m model) settle(now time.Duration, a ask, used int64) model {
	if used == a.n {
		return m
	}
	b := m.at(a, now)
	b.tokens = b.tokens.plus(whole(a.n - used)).atMost(a.limit.capacity)
	return m.with(a.key, b)
}

func (m model) cancel(now time.Duration, bk booking) model {
	b, back := m.at(bk.ask, now), whole(bk.n)
	switch {
	case b.due == bk.due:
		if bk.held.is(whole(0)) || bk.due > b.stamp && b.tokens.plus(back).is(b.fullAt(bk.due)) {
			back, b.due = back.plus(bk.held), bk.prev
		}
	case max(b.due, bk.due) > b.stamp:
		back = whole(0)
	default:
		back = back.minus(bk.limit.earns(b.stamp - bk.due).atMost(back))
	}
	b.tokens = b.tokens.plus(back).atMost(bk.limit.capacity)
	return m.with(bk.key, b)
}

// matches compares results exactly, but for the last bits of Tokens and for Source.
func (o outcome) matches(got tb.Results) bool {
	for i, want := range o.results {
		r := got[i]
		near := math.Abs(r.Tokens-want.Tokens) <= 1e-15*max(math.Abs(want.Tokens), 1)
		if r.Tokens, r.Source = want.Tokens, 0; r != want || !near {
			return false
		}
	}
	return true
}
