package serve

// From Envoy's request to the parts that rules match.

import (
	"cmp"
	"fmt"
	"math"
	"strings"
	"time"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	envoytype "github.com/envoyproxy/go-control-plane/envoy/type/v3"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/keys"
	"github.com/tokenbucket/tokenbucket/rules"
)

const day = 24 * time.Hour

func partsOf(request *rls.RateLimitRequest) ([]rules.Part, error) {
	if request.Domain == "" {
		return nil, refusal("domain must not be empty")
	}
	if n := len(request.Descriptors); n == 0 || n > maxDescriptors {
		return nil, refusal(fmt.Sprintf("want 1 to %d descriptors, got %d", maxDescriptors, n))
	}
	parts := make([]rules.Part, 0, len(request.Descriptors))
	for i, d := range request.Descriptors {
		part, err := descriptor{d, request}.part()
		if err != nil {
			return nil, fmt.Errorf("descriptor %d: %w", i+1, err)
		}
		parts = append(parts, part)
	}
	return parts, nil
}

// A descriptor's attributes are its entries and its request's domain.
type descriptor struct {
	*common.RateLimitDescriptor
	request *rls.RateLimitRequest
}

func (d descriptor) Attribute(name string) string {
	if strings.EqualFold(name, "domain") {
		return d.request.Domain
	}
	for _, e := range d.Entries {
		if strings.EqualFold(e.Key, name) {
			return e.Value
		}
	}
	return ""
}

func (d descriptor) part() (p rules.Part, err error) {
	if d.IsNegativeHits {
		return p, refusal("is_negative_hits is not supported, since this server cannot grant tokens")
	}
	if err = d.checkEntries(); err != nil {
		return p, err
	}
	if text := cmp.Or(d.Attribute("ip"), d.Attribute("remote_address")); text != "" {
		var ok bool
		if p.IP, ok = keys.ParseAddr(strings.TrimSpace(text)); !ok {
			return p, refusal("ip or remote_address is not an IP address")
		}
	}
	p.Attributes, p.Hits = d, uint64(cmp.Or(d.request.HitsAddend, 1)) // a request's 0 means that it is not set
	if d.HitsAddend != nil {
		p.Hits = d.HitsAddend.Value
	}
	if d.Limit != nil {
		p.Limit, err = limitOf(d.Limit)
	}
	return p, err
}

func (d descriptor) checkEntries() error {
	if n := len(d.Entries); n == 0 || n > maxEntries {
		return refusal(fmt.Sprintf("want 1 to %d entries, got %d", maxEntries, n))
	}
	for i, e := range d.Entries {
		switch {
		case e.Key == "":
			return refusal(fmt.Sprintf("entry %d has no key", i+1))
		case d.Attribute(e.Key) != e.Value:
			return refusal(fmt.Sprintf("%.70q has two values: give entry %d another key", e.Key, i+1))
		}
	}
	return nil
}

var overrideUnits = map[envoytype.RateLimitUnit]time.Duration{
	envoytype.RateLimitUnit_SECOND: time.Second, envoytype.RateLimitUnit_MINUTE: time.Minute, envoytype.RateLimitUnit_HOUR: time.Hour,
	envoytype.RateLimitUnit_DAY: day, envoytype.RateLimitUnit_MONTH: 30 * day, envoytype.RateLimitUnit_YEAR: 365 * day,
}

func limitOf(o *common.RateLimitDescriptor_RateLimitOverride) (tokenbucket.Limit, error) {
	unit, units, n := overrideUnits[o.Unit], time.Duration(1), float64(o.RequestsPerUnit)
	if o.UnitMultiplier != nil {
		units = time.Duration(o.UnitMultiplier.Value)
	}
	switch {
	case unit == 0:
		return tokenbucket.Limit{}, refusal("limit needs a unit: SECOND, MINUTE, HOUR, DAY, MONTH or YEAR")
	case units == 0 || units > math.MaxInt64/unit:
		return tokenbucket.Limit{}, refusal("limit's unit_multiplier is 0 or too large")
	case o.Unit == envoytype.RateLimitUnit_MONTH && units == 1 && n > 0: // as in the rules file
		return tokenbucket.Quota(int64(n), tokenbucket.CalendarMonth, nil), nil
	}
	limit := tokenbucket.Limit{Capacity: max(n, 0.5), Rate: max(n, 1), Per: units * unit} // half a token admits nothing
	return limit, limit.Validate()
}
