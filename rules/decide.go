package rules

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/tokenbucket/tokenbucket"
)

// A Decision is the answer to a request.
type Decision struct {
	Allowed  bool
	DeniedBy string // the rule with the longest wait, if the request is denied
	ExemptBy string
	Charges  []Charge

	limiter *tokenbucket.Limiter
	outer   *Decision
	used    atomic.Bool // it has paid for a later decision's charges
}

// Tightest returns the charge that matters most to the client: the enforced one with the longest
// wait, or else the fewest tokens. It is nil if no enforced rule applied.
func (d *Decision) Tightest() *Charge { return d.tightest(false, 0) }

// TightestObserved is [Decision.Tightest] for the rules that are only observed.
func (d *Decision) TightestObserved() *Charge { return d.tightest(true, 0) }

// TightestOf is [Decision.Tightest] for one of the parts that [Set.DecideParts] was given.
func (d *Decision) TightestOf(part int) *Charge { return d.tightest(false, 1<<part) }

func (d *Decision) tightest(observed bool, parts uint64) (best *Charge) {
	for i := range d.Charges {
		c := &d.Charges[i]
		if r := &c.Result; c.Observe == observed && r.Source != 0 && c.parts&parts == parts &&
			(best == nil || r.RetryAfter > best.Result.RetryAfter || r.RetryAfter == best.Result.RetryAfter && r.Remaining < best.Result.Remaining) {
			best = c
		}
	}
	return best
}

type contextKey struct{}

// NewContext returns a context that carries a decision, as a handler's does behind httplimit or grpclimit.
// The next decision under it does not charge the same buckets again.
func NewContext(ctx context.Context, d *Decision) context.Context {
	return context.WithValue(ctx, contextKey{}, d)
}

// FromContext returns the decision that a context carries, or nil.
func FromContext(ctx context.Context) *Decision {
	d, _ := ctx.Value(contextKey{}).(*Decision)
	return d
}

// Decide charges a request to every enforced rule that applies, or to none if any denies it. If none
// does, it goes on to charge each observed rule. The error is the limiter's, for the enforced rules.
func (s *Set) Decide(ctx context.Context, l *tokenbucket.Limiter, r Request) (*Decision, error) {
	d := new(Decision)
	if err := s.DecideInto(ctx, l, &r, d); err != nil {
		return nil, err
	}
	return d, nil
}

// DecideInto is [Set.Decide] for a server that reuses the memory of a decision which nothing holds any longer.
func (s *Set) DecideInto(ctx context.Context, l *tokenbucket.Limiter, r *Request, d *Decision) error {
	t := s.table.Load()
	*d = Decision{limiter: l, Charges: d.Charges[:0]}
	d.Charges, d.ExemptBy = t.charges(r, d.Charges)
	return s.decide(ctx, t, d)
}

// decide asks the buckets for a decision's charges, and counts the outcome.
func (s *Set) decide(ctx context.Context, t *table, d *Decision) error {
	// Only once, or a handler that makes many inner requests would have them all for nothing.
	if outer := FromContext(ctx); outer != nil && outer.Allowed && !outer.used.Swap(true) {
		d.outer = outer
	}
	if err := d.ask(ctx, d.Charges, false); err != nil {
		return err
	}
	if c := d.Tightest(); c != nil && !c.Result.Allowed {
		d.DeniedBy = c.Rule
	} else {
		d.Allowed = true
	}
	counters := t.countersOf(d.limiter, s.reloads)
	for rest := d.Charges; len(rest) > 0; {
		n := 1
		for n < len(rest) && rest[n].place == rest[0].place {
			n++
		}
		if rest[0].Observe && d.Allowed {
			_ = d.ask(ctx, rest[:n], true) // it must not fail a request
		}
		count(counters[rest[0].place], rest[:n], d.Allowed)
		rest = rest[n:]
	}
	return nil
}

// ask charges the enforced or the observed charges, all or none.
func (d *Decision) ask(ctx context.Context, charges []Charge, observed bool) (err error) {
	if len(charges) == 1 && charges[0].Observe == observed && d.outer == nil { // as most are
		c := &charges[0]
		c.Result, err = d.limiter.AllowN(ctx, c.Key, c.Limit, c.N)
		return err
	}
	asked, requests := make([]*Charge, 0, 4), make([]tokenbucket.Request, 0, 4)
	for i := range charges {
		c := &charges[i]
		if c.Observe != observed {
			continue
		}
		request := c.Request
		if paid := d.paid(c.Key); paid != nil {
			if request.N -= paid.N; request.N <= 0 && c.N >= 0 && paid.Limit == c.Limit {
				c.Result = paid.Result
				continue
			}
			request.N = max(request.N, min(c.N, 0))
		}
		asked, requests = append(asked, c), append(requests, request)
	}
	switch len(asked) {
	case 0:
	case 1: // which a lease can answer
		asked[0].Result, err = d.limiter.AllowN(ctx, requests[0].Key, requests[0].Limit, requests[0].N)
	default:
		var results tokenbucket.Results
		results, err = d.limiter.AllowAll(ctx, requests...)
		for i, r := range results {
			asked[i].Result = r
		}
	}
	return err
}

// paid returns an outer decision's charge on a key, if there is one.
func (d *Decision) paid(key string) *Charge {
	for outer := d.outer; outer != nil; outer = outer.outer {
		if i := slices.IndexFunc(outer.Charges, func(c Charge) bool { return c.Key == key && c.Result.Source != 0 }); i >= 0 && outer.limiter == d.limiter {
			return &outer.Charges[i]
		}
	}
	return nil
}
