package httplimit

import (
	"fmt"
	"math"
	"net/http"
	"strconv"
	"time"

	"github.com/tokenbucket/tokenbucket"
)

// seconds rounds up, so that a client which waits that long is not early.
func seconds(d time.Duration) int64 {
	if d%time.Second > 0 {
		return int64(d/time.Second) + 1
	}
	return int64(d / time.Second)
}

func setHeaders(h http.Header, limit tokenbucket.Limit, r tokenbucket.Result) {
	// The three values share one string and one slice, and the names are in net/http's own spelling.
	var buf [64]byte
	b := strconv.AppendInt(buf[:0], int64(limit.Capacity), 10)
	i := len(b)
	b = strconv.AppendInt(b, r.Remaining, 10)
	j := len(b)
	text := string(strconv.AppendInt(b, seconds(r.ResetAfter), 10))
	values := []string{text[:i], text[i:j], text[j:]}
	h["X-Ratelimit-Limit"], h["X-Ratelimit-Remaining"], h["X-Ratelimit-Reset"] = values[0:1:1], values[1:2:2], values[2:]
	if !r.Allowed && r.RetryAfter != tokenbucket.Never {
		h.Set("Retry-After", strconv.FormatInt(seconds(r.RetryAfter), 10))
	}
}

func (m *middleware) setDraft10Headers(h http.Header, reqs []tokenbucket.Request, results tokenbucket.Results) {
	for i, r := range results {
		limit := reqs[i].Limit
		if limit == tokenbucket.Unlimited {
			continue
		}
		toEarn := func(tokens float64) int64 {
			return int64(min(math.Ceil(tokens*limit.Per.Seconds()/limit.Rate-1e-9), 1e14))
		}
		// t is the time until more quota arrives.
		t := min(toEarn(float64(r.Remaining+1)-r.Tokens), seconds(r.ResetAfter))
		if period, _ := limit.Calendar(); period != 0 { // it all comes at once
			t = seconds(r.ResetAfter)
		}
		if !r.Allowed {
			t = min(t, seconds(r.RetryAfter))
		}
		name := m.rules[i].label(limit)
		h.Add("RateLimit-Policy", fmt.Sprintf("%q;q=%d;w=%d", name, int64(limit.Capacity), max(toEarn(limit.Capacity), 1)))
		h.Add("RateLimit", fmt.Sprintf("%q;r=%d;t=%d", name, r.Remaining, t))
	}
}
