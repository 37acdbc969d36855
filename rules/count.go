package rules

import (
	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/tally"
)

// maxLimiters is how many limiters a table remembers, and so keeps from being collected.
const maxLimiters = 8

// counters are a limiter's, for each rule of a table.
type counters struct {
	limiter *tokenbucket.Limiter
	rules   []*tally.Rule
}

// countersOf returns a limiter's counters, by the rules' places. Several limiters may share a table.
func (t *table) countersOf(l *tokenbucket.Limiter, reloads *tally.Reloads) []*tally.Rule {
	var known []counters
	if p := t.counters.Load(); p != nil {
		known = *p
	}
	for _, c := range known {
		if c.limiter == l {
			return c.rules
		}
	}

	all, rules := tally.Of(l), make([]*tally.Rule, len(t.rules))
	all.Follow(reloads)
	for i, r := range t.rules {
		if !r.Exempt {
			rules[i] = all.Rule(r.Name)
		}
	}
	known = append([]counters{{l, rules}}, known[:min(len(known), maxLimiters-1)]...)
	t.counters.Store(new(known)) // whoever loses a race here finds the same counters again
	return rules
}

// count counts one rule's part in a decision. A rule that would have let a denied request pass has none.
func count(counter *tally.Rule, charges []Charge, allowed bool) {
	denies := false
	for i := range charges {
		if charges[i].Result.Source == 0 {
			return
		}
		denies = denies || !charges[i].Result.Allowed
	}
	switch {
	case denies && charges[0].Observe:
		counter.Count(tally.WouldDeny)
	case denies:
		counter.Count(tally.Denied)
	case allowed:
		counter.Count(tally.Allowed)
	}
}
