package tokenbucket_test

// What docs/limits.md promises, in math/big.Rat. It counts what has been used, as a customer would,
// where the library keeps a balance. Where the manual leaves a choice, the model has several answers.

import (
	"maps"
	"math"
	"math/big"
	"slices"
	"sort"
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
func (a num) ceil() num       { return whole(0).minus(whole(0).minus(a).floor()) }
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

func (a num) atLeast(b num) num {
	if a.less(b) {
		return b
	}
	return a
}

// An exactLimit is a Limit and the fractions that its floats stand for.
type exactLimit struct {
	tb.Limit
	capacity, rate num            // rate is per microsecond
	zone           *time.Location // of a quota
}

func exactly(capacity, count num, per time.Duration) *exactLimit {
	return &exactLimit{limit(capacity.float(), count.float(), per), capacity, count.times(frac(1000, int64(per))), nil}
}

func exactQuota(n int64, period tb.Period, zone *time.Location) *exactLimit {
	return &exactLimit{tb.Quota(n, period, zone), whole(n), whole(0), zone}
}

// periodStart returns when a quota's period starts, n periods after the one that holds now.
func (l *exactLimit) periodStart(now time.Duration, n int64) time.Duration {
	epoch := time.Unix(0, 0)
	t := epoch.Add(now).In(l.zone)
	y, m, d := t.Date()
	switch period, _ := l.Calendar(); period {
	case tb.CalendarHour:
		return time.Unix(t.Unix()-int64(t.Minute()*60+t.Second())+n*3600, 0).Sub(epoch)
	case tb.CalendarDay:
		d += int(n)
	case tb.CalendarWeek:
		d += 7*int(n) - int(t.Weekday()+6)%7
	default:
		m, d = m+time.Month(n), 1
	}
	return time.Date(y, m, d, 0, 0, 0, 0, l.zone).Sub(epoch)
}

func (l *exactLimit) is(o *exactLimit) bool {
	return l.capacity.is(o.capacity) && l.rate.is(o.rate) && (l.zone == nil || l.Limit == o.Limit)
}

func (l *exactLimit) earns(from, d time.Duration) num {
	if l.zone == nil {
		return l.rate.times(whole(d.Microseconds()))
	}
	starts := sort.Search(int(d/l.Per*2+2), func(n int) bool { return l.periodStart(from, int64(n)+1) > from+d })
	return l.capacity.times(whole(int64(starts)))
}

// takes returns the time to earn some tokens, rounded up to a microsecond.
func (l *exactLimit) takes(from time.Duration, tokens num) time.Duration {
	switch {
	case !whole(0).less(tokens):
		return 0
	case l.zone != nil:
		return l.periodStart(from, tokens.over(l.capacity).ceil().int()) - from
	}
	return time.Duration(tokens.over(l.rate).ceil().atMost(whole(math.MaxInt64/1000)).int()) * us
}

// grain returns the number of parts in a token: the least that measures both refill and capacity.
func (l *exactLimit) grain() num {
	if l.zone != nil {
		return whole(1024)
	}
	refill := num{new(big.Rat).SetInt(l.rate.r.Denom())}
	return refill.times(num{new(big.Rat).SetInt(l.capacity.times(refill).r.Denom())})
}

// An account is one key.
type account struct {
	limit       *exactLimit
	used        num // as of now, and counted against the limit
	setAside    num // used too, but more than a lowered limit holds against the key
	now         time.Duration
	pausedUntil time.Duration
	latest      grant // the last that was made
}

// A grant is tokens that a call was given.
type grant struct {
	ask
	id       int
	proceeds time.Duration
	forfeit  num // what a quota had left when it was booked for a later period
}

type ask struct {
	key   string
	limit *exactLimit
	n     int64
}

func (a account) left() num { return a.limit.capacity.minus(a.used) }

// giveBack reduces what is used. A key that is using nothing has a clean slate.
func (a account) giveBack(n num) account {
	if a.used = a.used.minus(n); !whole(0).less(a.used) {
		a.used, a.setAside = whole(0), whole(0)
	}
	return a
}

// refund is giveBack for tokens that were taken under some limit, and so may be set aside by now.
func (a account) refund(n num, takenUnder *exactLimit) account {
	if !a.limit.is(takenUnder) {
		repaid := a.setAside.atMost(n.floor())
		a.setAside, n = a.setAside.minus(repaid), n.minus(repaid)
	}
	return a.giveBack(n)
}

// under keeps what was used. A lower capacity holds at most one capacity of debt against the key.
func (a account) under(l *exactLimit) account {
	if a.limit.is(l) {
		return a
	}
	used := a.used.times(l.grain()).ceil().over(l.grain())
	mostHeld := l.capacity.plus(l.capacity.floor().atLeast(whole(1)))
	if !l.capacity.floor().less(a.limit.capacity.floor()) {
		mostHeld = mostHeld.atLeast(l.capacity.plus(used.minus(l.capacity).ceil()))
	}
	used = used.plus(a.setAside)
	a.limit, a.setAside = l, used.minus(mostHeld).ceil().atLeast(whole(0))
	a.used = used.minus(a.setAside)
	return a
}

func (a account) wait(n int64) time.Duration {
	switch {
	case n == 0:
		return 0
	case a.limit.capacity.less(whole(n)):
		return tb.Never
	}
	return max(a.pausedUntil-a.now, a.limit.takes(a.now, whole(n).minus(a.left())))
}

func (a account) result(wait, maxWait time.Duration, taken int64) tb.Result {
	r := tb.Result{
		Allowed: wait <= maxWait, Taken: taken, Remaining: max(a.left().int(), 0),
		Tokens: a.left().float(), ResetAfter: a.limit.takes(a.now, a.used),
	}
	if !r.Allowed {
		r.RetryAfter = wait
	}
	return r
}

// A model maps keys to accounts. Its methods return a new one.
type model map[string]account

// at returns an ask's account at a time, under the limit that it already has.
func (m model) at(k ask, now time.Duration) account {
	a, ok := m[k.key]
	if !ok {
		return account{limit: k.limit, used: whole(0), setAside: whole(0), now: now}
	}
	a = a.giveBack(a.limit.earns(a.now, now-a.now))
	a.now = now
	return a
}

func (m model) with(key string, a account) model {
	m = maps.Clone(m)
	m[key] = a
	return m
}

func (m model) without(key string) model {
	m = maps.Clone(m)
	delete(m, key)
	return m
}

// An outcome is what a call returns.
type outcome struct {
	results tb.Results
	delay   time.Duration
	grants  []grant
}

// reserve is every verb that takes. id tells its grants from others.
func (m model) reserve(id int, now, maxWait time.Duration, asks ...ask) (model, outcome) {
	var out outcome
	for _, k := range asks {
		out.delay = max(out.delay, m.at(k, now).under(k.limit).wait(k.n))
	}
	for _, k := range asks {
		before := m.at(k, now)
		a := before.under(k.limit)
		wait, taken := a.wait(k.n), int64(0)
		if out.delay <= maxWait && k.n > 0 {
			// In a pause the tokens count as of its end: the refill until then cannot pay for them.
			// Nor can what is left of a quota pay for a call in a later period.
			unpaid, forfeit := a.limit.earns(now, max(a.pausedUntil-now, 0)).atMost(a.limit.capacity.plus(whole(1e14))), whole(0)
			if a.limit.zone != nil {
				unpaid = a.limit.earns(now, wait)
				forfeit = unpaid.minus(a.used).atLeast(whole(0)).floor()
			}
			a.used, a.latest, taken = a.used.atLeast(unpaid).plus(whole(k.n)), grant{k, id, now + wait, forfeit}, k.n
			if wait == 0 {
				a.setAside = whole(0)
			}
			out.grants = append(out.grants, a.latest)
		}
		out.results = append(out.results, a.result(wait, maxWait, taken))
		if k.n == 0 && before.setAside.less(a.setAside) {
			a = before
		}
		m = m.with(k.key, a)
	}
	return m, out
}

func (m model) upTo(now time.Duration, k ask) (model, outcome) {
	if a := m.at(k, now).under(k.limit); a.wait(1) > 0 {
		k.n = min(k.n, 1)
	} else {
		k.n = min(k.n, a.left().int())
	}
	return m.reserve(0, now, 0, k)
}

func (m model) peek(now time.Duration, k ask) outcome {
	a := m.at(k, now).under(k.limit)
	return outcome{results: tb.Results{a.result(a.wait(1), 0, 0)}}
}

func (m model) pause(now time.Duration, k ask, d time.Duration) model {
	a := m.at(k, now)
	a.pausedUntil = max(a.pausedUntil, now+d)
	return m.with(k.key, a)
}

func (m model) resume(k ask) model {
	if _, exists := m[k.key]; !exists {
		return m
	}
	a := m[k.key]
	a.pausedUntil = 0
	return m.with(k.key, a)
}

// charge is Charge, or Refund if n is negative.
func (m model) charge(now time.Duration, k ask, n int64) (model, outcome) {
	m = m.with(k.key, m.at(k, now)).settle(now, ask{k.key, k.limit, max(-n, 0)}, max(n, 0))
	return m, outcome{results: tb.Results{m[k.key].result(0, 0, max(n, 0))}}
}

// lapsed returns whether a grant from a quota may be past refunding: its period is over, or another call is booked beyond it.
func (m model) lapsed(now time.Duration, g grant) []bool {
	switch a := m.at(g.ask, now); {
	case g.limit.zone == nil || a.limit.zone == nil || g.proceeds >= a.limit.periodStart(now, 1):
		return []bool{false}
	case g.proceeds < a.limit.periodStart(now, 0) || a.latest.proceeds >= a.limit.periodStart(now, 1):
		return []bool{true}
	case a.latest.n == 0: // the model has lost track of the bookings
		return []bool{false, true}
	}
	return []bool{false}
}

func (m model) settle(now time.Duration, k ask, cost int64) model {
	a := m.at(k, now)
	switch {
	case cost == k.n:
		return m
	case cost < k.n:
		return m.with(k.key, a.refund(whole(k.n-cost), k.limit))
	}
	a.used = a.used.plus(whole(cost - k.n).atMost(a.left().plus(whole(1e14)).atLeast(whole(0)))) // debt stops growing there
	return m.with(k.key, a)
}

// cancel returns every state in which cancelling a grant may leave the model.
// TestWhatProceedsFitsTheLimit checks that the library chooses safely among them.
func (m model) cancel(now time.Duration, g grant) (choices []model) {
	a := m.at(g.ask, now)
	notEarnedBack := whole(g.n).atMost(a.limit.capacity.floor()).minus(a.limit.earns(g.proceeds, max(now-g.proceeds, 0))).atLeast(whole(0))
	refunds := []num{whole(g.n), notEarnedBack, whole(0)}
	if lapsed := m.lapsed(now, g); slices.Contains(lapsed, true) {
		if choices = append(choices, m.with(g.key, a)); len(lapsed) == 1 {
			return choices
		}
	}
	switch {
	case a.latest.id == g.id: // nothing has been granted since
		if refunds, a.latest = refunds[:1], (grant{}); g.proceeds > now {
			refunds[0] = refunds[0].plus(g.forfeit)
		}
	case a.latest.proceeds > max(now, g.proceeds): // another call waits behind it
		refunds = refunds[2:]
	case a.latest.n > 0 && max(a.latest.proceeds, g.proceeds) <= now: // others have been admitted since
		refunds = refunds[:2]
	case g.proceeds > now: // those behind it may all have been cancelled
		refunds = append(refunds, whole(g.n).plus(g.forfeit))
	}
	for _, n := range refunds {
		choices = append(choices, m.with(g.key, a.refund(n, g.limit)))
	}
	return choices
}

// distinct drops the models that equal an earlier one.
func distinct(models []model) (kept []model) {
	for _, m := range models {
		if !slices.ContainsFunc(kept, m.equal) {
			kept = append(kept, m)
		}
	}
	return kept
}

func (m model) equal(o model) bool {
	return maps.EqualFunc(m, o, func(a, b account) bool {
		return a.limit == b.limit && a.used.is(b.used) && a.setAside.is(b.setAside) && a.now == b.now &&
			a.pausedUntil == b.pausedUntil && a.latest == b.latest
	})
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
