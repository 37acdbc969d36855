package adapter

import (
	"net/http"
	"strconv"
	"time"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/rules"
)

// HeaderNames are in net/http's own spelling.
var HeaderNames = [3]string{"X-Ratelimit-Limit", "X-Ratelimit-Remaining", "X-Ratelimit-Reset"}

// Seconds rounds up, so that a client which waits that long is not early.
func Seconds(d time.Duration) int64 {
	if d%time.Second > 0 {
		return int64(d/time.Second) + 1
	}
	return int64(d / time.Second)
}

// SetHeaders describes a decision's tightest limit, if it has one. The header's values are slices of values, and share one string.
func SetHeaders(h http.Header, values *[3]string, d *rules.Decision) {
	c := d.Tightest()
	if c == nil || c.Limit == tokenbucket.Unlimited {
		return
	}
	var buf [64]byte
	b := strconv.AppendInt(buf[:0], int64(c.Limit.Capacity), 10)
	i := len(b)
	b = strconv.AppendInt(b, c.Result.Remaining, 10)
	j := len(b)
	text := string(strconv.AppendInt(b, Seconds(c.Result.ResetAfter), 10))
	*values = [3]string{text[:i], text[i:j], text[j:]}
	PutHeaders(h, values)
	if value, ok := RetryAfter(d); ok {
		h.Set("Retry-After", value)
	}
}

// RetryAfter returns that header's value, unless the request is allowed or no retry can succeed.
func RetryAfter(d *rules.Decision) (value string, ok bool) {
	if d.Allowed {
		return "", false
	}
	wait := d.Tightest().Result.RetryAfter
	return strconv.FormatInt(Seconds(wait), 10), wait != tokenbucket.Never
}

// PutHeaders sets the headers in HeaderNames.
func PutHeaders(h http.Header, values *[3]string) {
	for i, name := range HeaderNames {
		h[name] = values[i : i+1 : i+1]
	}
}
