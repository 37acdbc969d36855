package httplimit

import (
	"fmt"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/adapter"
	"github.com/tokenbucket/tokenbucket/internal/keys"
	"github.com/tokenbucket/tokenbucket/rules"
)

// keepTightest leaves one set of headers: the latest if it explains a 429, or else the one with the fewest tokens.
func keepTightest(h http.Header, own *[3]string, status int) {
	remaining := h[adapter.HeaderNames[1]]
	if own[1] == "" || len(remaining) == 1 && &remaining[0] == &own[1] {
		return
	}
	latest := func(name string) (value string) {
		if values := h[name]; len(values) > 0 {
			value = values[len(values)-1]
		}
		return value
	}
	theirs, err := strconv.ParseFloat(latest(adapter.HeaderNames[1]), 64)
	if ours, _ := strconv.ParseFloat(own[1], 64); err != nil || theirs >= ours && status != http.StatusTooManyRequests {
		adapter.PutHeaders(h, own)
		return
	}
	for i, name := range adapter.HeaderNames {
		if values := h[name]; len(values) == 0 || len(values) == 1 && &values[0] == &own[i] {
			delete(h, name) // it would describe another limit than the rest
		} else {
			h[name] = values[len(values)-1:]
		}
	}
}

func addDraft10Headers(h http.Header, d *rules.Decision) {
	for _, c := range d.Charges {
		limit, r := c.Limit, c.Result
		if c.Observe || limit == tokenbucket.Unlimited {
			continue
		}
		toEarn := func(tokens float64) int64 {
			return int64(min(math.Ceil(tokens*limit.Per.Seconds()/limit.Rate-1e-9), 1e14))
		}
		// t is the time until more quota arrives.
		t := min(toEarn(float64(r.Remaining+1)-r.Tokens), adapter.Seconds(r.ResetAfter))
		if period, _ := limit.Calendar(); period != 0 { // it all comes at once
			t = adapter.Seconds(r.ResetAfter)
		}
		if !r.Allowed {
			t = min(t, adapter.Seconds(r.RetryAfter))
		}
		name := policyName(c.Key)
		policy := fmt.Sprintf("%q;q=%d;w=%d", name, int64(limit.Capacity), max(toEarn(limit.Capacity), 1))
		if !slices.Contains(h.Values("RateLimit-Policy"), policy) { // as an outer middleware's may be
			h.Add("RateLimit-Policy", policy)
			h.Add("RateLimit", fmt.Sprintf("%q;r=%d;t=%d", name, r.Remaining, t))
		}
	}
}

// policyName returns the part of a key that names its limit: "100/min", "login" or, for a rule, "api/month".
func policyName(key string) string {
	parts := strings.Split(key, keys.Separator)
	if parts[0] == "rule" && len(parts) > 2 {
		return parts[1] + "/" + parts[2]
	}
	return parts[min(1, len(parts)-1)]
}
