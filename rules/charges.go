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

	place int32  // of its rule
	parts uint64 // that led to it, a bit for each
}

// Charges returns what a request would be charged, or else the rule that exempts it. It asks no bucket.
func (s *Set) Charges(r Request) (charges []Charge, exemptBy string) {
	return s.table.Load().charges(&r, nil)
}

func (t *table) charges(request *Request, charges []Charge) (_ []Charge, exemptBy string) {
	r := t.read(request, make([]known, 4))
	found := t.index.find(make([]int32, 0, 8), &r)
	if c := t.exemption(found, &r); c != nil {
		return nil, c.Name
	}
	for _, place := range found {
		c := t.rules[place]
		if c.Exempt || c.skips(&r) {
			continue
		}
		cost := c.cost(&r)
		limits, _ := c.limitsFor(&r, make([]keyedLimit, 0, 1))
		for _, limit := range limits {
			charges = append(charges, Charge{})
			charge := &charges[len(charges)-1]
			charge.Rule, charge.Observe, charge.place = c.Name, c.Observe || r.Observe, place
			charge.Key, charge.Limit, charge.N = c.key(limit.start, &r), limit.Limit, cost
		}
	}
	return charges, ""
}

// read starts a reading. It may use the storage of values, which must be zero.
func (t *table) read(request *Request, values []known) reading {
	if len(t.attributes) > len(values) {
		values = make([]known, len(t.attributes))
	}
	return reading{Request: request, ip: keys.Client(request.IP), now: request.Time, names: t.attributes, values: values}
}

// exemption returns the first of the matching rules that exempts the request, or nil.
func (t *table) exemption(found []int32, r *reading) *compiled {
	for _, place := range found {
		if c := t.rules[place]; c.Exempt && !c.skips(r) {
			return c
		}
	}
	return nil
}

func (c *compiled) cost(r *reading) int64 {
	if c.CostBy != nil {
		return c.CostBy(r.Attributes)
	}
	return cmp.Or(c.Cost, 1)
}

func (c *compiled) skips(r *reading) bool { return c.Skip != nil && c.Skip(r.Attributes) }

// limitsFor also returns how many overrides did not apply. It may use the storage of buf.
func (c *compiled) limitsFor(r *reading, buf []keyedLimit) (_ []keyedLimit, passedOver int) {
	if c.overrides == nil && c.LimitBy == nil {
		return c.limits, 0
	}
	for _, i := range c.index.find(make([]int32, 0, 8), r) {
		o := &c.overrides[i]
		if !o.until.IsZero() && r.now.IsZero() {
			r.now = time.Now()
		}
		if o.until.IsZero() || r.now.Before(o.until) {
			return o.limits, int(i)
		}
	}
	if c.LimitBy == nil {
		return c.limits, len(c.overrides)
	}
	limit := c.LimitBy(r.Attributes)
	if len(c.limits) > 0 && limit == (tokenbucket.Limit{}) || len(c.limits) == 1 && limit == c.limits[0].Limit {
		return c.limits, len(c.overrides)
	}
	return append(buf, c.keyed(limit)), len(c.overrides)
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
