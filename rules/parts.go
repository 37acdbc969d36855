package rules

// A request that is described in several parts, as Envoy's descriptors describe one.

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

const maxParts = 64

// A Part is some of a request's attributes. It is matched on its own, and a rule applies to it only
// if it has all of the rule's By attributes.
type Part struct {
	Request
	Hits  uint64            // multiplies each rule's cost, so 0 costs nothing
	Limit tokenbucket.Limit // unless it is zero, replaces each rule's limits, on buckets of its own
}

// DecideParts is [Set.DecideInto] for a request in up to 64 parts. All of them are charged or none.
// Where several bring the same client under the same rule, it is charged once: the highest of
// their costs, under the first override that any of them matches.
func (s *Set) DecideParts(ctx context.Context, l *tokenbucket.Limiter, parts []Part, d *Decision) error {
	if len(parts) > maxParts {
		return bucket.Invalid(fmt.Sprintf("a request may have at most %d parts, got %d", maxParts, len(parts)))
	}
	t, claims := s.table.Load(), make([]claim, 0, 4)
	for i := range parts {
		claims = t.addClaims(claims, &parts[i], 1<<i)
		if n := enforced(claims); n > maxLimits {
			return bucket.Invalid(fmt.Sprintf("at most %d limits may apply to a request, got %d or more", maxLimits, n))
		}
	}
	slices.SortStableFunc(claims, func(a, b claim) int { return cmp.Compare(a.place, b.place) })
	*d = Decision{limiter: l, Charges: d.Charges[:0]}
	for _, c := range claims {
		for _, limit := range c.limits {
			request := tokenbucket.Request{Key: limit.start + c.client, Limit: limit.Limit, N: c.cost}
			d.Charges = append(d.Charges, Charge{Rule: t.rules[c.place].Name, Request: request, Observe: c.observe, place: c.place, parts: c.parts})
		}
	}
	return s.decide(ctx, t, d)
}

// A claim is what one rule asks of one client.
type claim struct {
	place   int32
	client  string // the end of its keys
	observe bool
	cost    int64
	limits  []keyedLimit
	rank    int // of those limits: the lowest wins
	parts   uint64
}

func (t *table) addClaims(claims []claim, p *Part, bit uint64) []claim {
	r := t.read(&p.Request, make([]known, 4))
	found := t.index.find(make([]int32, 0, 8), &r)
	if t.exemption(found, &r) != nil {
		return claims
	}
	for _, place := range found {
		rule := t.rules[place]
		if rule.Exempt || rule.skips(&r) || slices.ContainsFunc(rule.by, r.lacks) {
			continue
		}
		c := claim{place: place, client: rule.key("", &r), observe: rule.Observe || r.Observe, cost: times(rule.cost(&r), p.Hits), parts: bit}
		if p.Limit == (tokenbucket.Limit{}) {
			c.limits, c.rank = rule.limitsFor(&r, nil)
		} else {
			c.limits, c.rank = []keyedLimit{{p.Limit, rule.keyStart(p.Limit.String())}}, -1
		}
		claims = merge(claims, c)
	}
	return claims
}

func merge(claims []claim, c claim) []claim {
	for i := range claims {
		if same := &claims[i]; same.place == c.place && same.client == c.client {
			same.cost, same.parts = max(same.cost, c.cost), same.parts|c.parts
			if c.rank < same.rank {
				same.limits, same.rank = c.limits, c.rank
			}
			return claims
		}
	}
	return append(claims, c)
}

func enforced(claims []claim) (limits int) {
	for i := range claims {
		if !claims[i].observe {
			limits += len(claims[i].limits)
		}
	}
	return limits
}

// times multiplies, and stops at a cost that no bucket can hold.
func times(cost int64, hits uint64) int64 {
	return int64(min(float64(cost)*float64(hits), 2*bucket.MaxCapacity))
}
