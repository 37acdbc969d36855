package remote

// Redis has no calendar, so a plan brings the periods that its quotas are expected to be in. The script
// skips a call that needs another: at the turn of a period, on a host whose clock is wrong, or on a
// bucket that is under another quota than the caller's. That call is sent again with what it needs.

import (
	"errors"
	"slices"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/calendar"
)

const (
	maxResends = 5
	// leeway is how much later than expected a plan may run, and still cover the waits in it.
	leeway = 60_000_000
)

var errNoPeriod = errors.New("a quota's period could not be settled: Redis's clock keeps jumping")

// A need is a calendar at a time, and the longest wait from then.
type need struct {
	calendar    *calendar.Calendar
	at, maxWait int64
	own         bool
}

// An almanac is a period, and the starts of those that follow it.
type almanac struct {
	calendar *calendar.Calendar
	period   *calendar.Period
	starts   []int64
}

// covers is periodOf in the script.
func (a *almanac) covers(n need) bool {
	return a.calendar == n.calendar && a.period.Start <= n.at && n.at < a.period.End &&
		(a.starts[len(a.starts)-1] > n.at+n.maxWait || len(a.starts) > bucket.MaxPeriods)
}

func (p *plan) has(n need) bool {
	return slices.ContainsFunc(p.almanacs, func(a almanac) bool { return a.covers(n) })
}

// addAlmanacs covers what the calls are expected to need. now is the best guess at Redis's time.
func (p *plan) addAlmanacs(now func() int64) {
	p.almanacs = p.almanacs[:0]
	var sharedNow int64
	bring := func(n need) {
		if !n.own {
			if sharedNow == 0 {
				sharedNow = now()
			}
			n.at, n.maxWait = max(n.at, sharedNow), n.maxWait+leeway
		}
		if p.has(n) {
			return
		}
		period := n.calendar.At(n.at)
		a := almanac{n.calendar, period, []int64{period.End}}
		for !a.covers(n) {
			a.starts = append(a.starts, n.calendar.Start(period.Number+1+int64(len(a.starts))))
		}
		p.almanacs = append(p.almanacs, a)
	}
	for _, c := range p.calls {
		for i := range c.asks {
			if a := &c.asks[i]; a.Rule != nil && a.Rule.Calendar != nil && c.verb != peek {
				bring(need{a.Rule.Calendar, a.Now * bit(a.Rule.Own), a.MaxWait, a.Rule.Own})
			}
		}
		for _, n := range c.needs {
			bring(n)
		}
	}
}

// lacksPeriod reports whether the script has skipped an ask for want of a period, and notes what the call needs if so.
func (p *plan) lacksPeriod(c *call, a *bucket.Ask, s *bucket.State) (lacks bool) {
	for _, r := range [...]*bucket.Rule{a.Rule, s.Rule} {
		if r != nil && r.Calendar != nil && r.Own == a.Rule.Own {
			n := need{r.Calendar, max(a.Now, s.Stamp), a.MaxWait, r.Own}
			if !p.has(n) {
				lacks, c.needs = true, append(c.needs, n)
			}
		}
	}
	return lacks
}

// resend queues again a call that the script skipped, and reports whether it has.
func (s *Shard) resend(c *call) bool {
	if c.err != errNoPeriod { //nolint:errorlint // it is never wrapped
		return false
	}
	if c.resends++; c.resends > maxResends {
		s.cause.Store(&errNoPeriod)
		c.err = &Failure{Cause: errNoPeriod}
		return false
	}
	s.enqueue(c)
	return true
}

// Epoch returns the Unix time at time 0 of the store's Clock: by Redis's clock, once that is known.
func (s *Shard) Epoch() int64 {
	if offset := s.offset.Load(); offset != 0 {
		return offset
	}
	return s.store.Clock.Epoch(s.store.Clock.Now())
}
