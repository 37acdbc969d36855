package rules

// From a request to its buckets.

import (
	"cmp"
	"time"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/keys"
)

// A Charge is what one limit of one rule asks of a bucket.
type Charge struct {
	Rule string
	tokenbucket.Request
	Observe bool
	// Result is the bucket's answer. It is zero before a decision, and for an observed rule that
	// was not asked, because the request was denied, or whose bucket failed.
	Result tokenbucket.Result

	place int32 // of its rule
}

// Charges returns what a request would be charged, or else the rule that exempts it. It asks no bucket.
func (s *Set) Charges(r Request) (charges []Charge, exemptBy string) {
	return s.table.Load().charges(&r, nil)
}

func (t *table) charges(request *Request, charges []Charge) (_ []Charge, exemptBy string) {
	var few [4]known
	r := reading{Request: request, ip: keys.Client(request.IP), now: request.Time, names: t.attributes, values: few[:]}
	if len(t.attributes) > len(few) {
		r.values = make([]known, len(t.attributes))
	}
	found := t.index.find(make([]int32, 0, 8), &r)
	for _, place := range found {
		if c := t.rules[place]; c.Exempt && !c.skips(&r) {
			return nil, c.Name
		}
	}
	for _, place := range found {
		c := t.rules[place]
		if c.Exempt || c.skips(&r) {
			continue
		}
		cost := cmp.Or(c.Cost, 1)
		if c.CostBy != nil {
			cost = c.CostBy(r.Attributes)
		}
		for _, limit := range c.limitsFor(&r, make([]keyedLimit, 0, 1)) {
			charges = append(charges, Charge{})
			charge := &charges[len(charges)-1]
			charge.Rule, charge.Observe, charge.place = c.Name, c.Observe || r.Observe, place
			charge.Key, charge.Limit, charge.N = c.key(limit.start, &r), limit.Limit, cost
		}
	}
	return charges, ""
}

func (c *compiled) skips(r *reading) bool { return c.Skip != nil && c.Skip(r.Attributes) }

// limitsFor may use the storage of buf.
func (c *compiled) limitsFor(r *reading, buf []keyedLimit) []keyedLimit {
	if c.overrides == nil && c.LimitBy == nil {
		return c.limits
	}
	for _, i := range c.index.find(make([]int32, 0, 8), r) {
		o := &c.overrides[i]
		if !o.until.IsZero() && r.now.IsZero() {
			r.now = time.Now()
		}
		if o.until.IsZero() || r.now.Before(o.until) {
			return o.limits
		}
	}
	if c.LimitBy == nil {
		return c.limits
	}
	limit := c.LimitBy(r.Attributes)
	if len(c.limits) > 0 && limit == (tokenbucket.Limit{}) || len(c.limits) == 1 && limit == c.limits[0].Limit {
		return c.limits
	}
	return append(buf, c.keyed(limit))
}

func (c *compiled) key(start string, r *reading) string {
	key := append(make([]byte, 0, 96), start...)
	for _, attribute := range c.by {
		key = append(key, keys.Separator...)
		switch name := r.names[attribute]; {
		case name == "ip" || r.value(attribute) == "":
			key = keys.AppendAddr(key, r.ip)
		case isHeader(name):
			key = keys.AppendSecret(key, r.value(attribute))
		default:
			key = keys.AppendText(key, r.value(attribute))
		}
	}
	if r.Preflight {
		key = append(key, keys.Separator+"preflight"...)
	}
	// A rule's own name sets its buckets apart from every enforced one's. Nothing else does.
	if r.Observe || c.Observe && c.Bucket != nil {
		key = append(key, keys.Separator+"observed"...)
	}
	return string(key)
}
