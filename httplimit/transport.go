package httplimit

import (
	"context"
	"errors"
	"net/http"
	"strconv"
	"time"

	"github.com/tokenbucket/tokenbucket"
)

// maxPause keeps one bad Retry-After from stopping a fleet for long.
const maxPause = 10 * time.Minute

type transport struct {
	limiter *tokenbucket.Limiter
	key     string
	limit   tokenbucket.Limit
	base    http.RoundTripper
}

// Transport returns a RoundTripper that waits for a token from key's bucket before each request,
// as [tokenbucket.Limiter.Wait] does, and then uses base, or [http.DefaultTransport] if that is nil.
//
// A 429 with a Retry-After pauses every Transport on that key, on every instance, for that long
// but at most ten minutes. Pauses do not add up. The 429 is returned, not retried.
func Transport(l *tokenbucket.Limiter, key string, limit tokenbucket.Limit, base http.RoundTripper) http.RoundTripper {
	if base == nil {
		base = http.DefaultTransport
	}
	return &transport{l, key, limit, base}
}

func (t *transport) RoundTrip(r *http.Request) (*http.Response, error) {
	if err := t.wait(r.Context()); err != nil {
		if r.Body != nil {
			_ = r.Body.Close() // as a RoundTripper must
		}
		return nil, err
	}
	resp, err := t.base.RoundTrip(r)
	if err == nil && resp.StatusCode == http.StatusTooManyRequests {
		if d := retryAfter(resp.Header); d > 0 {
			_ = t.limiter.Pause(context.WithoutCancel(r.Context()), t.key, t.limit, d) // the caller is owed the response either way
		}
	}
	return resp, err
}

// wait tries Allow first, which a lease can answer.
func (t *transport) wait(ctx context.Context) error {
	if r, err := t.limiter.Allow(ctx, t.key, t.limit); err != nil || r.Allowed {
		return err
	}
	return t.limiter.Wait(ctx, t.key, t.limit)
}

// retryAfter reads seconds or a date. A date is taken on the server's own clock, if it sent that.
func retryAfter(h http.Header) time.Duration {
	value := h.Get("Retry-After")
	if s, err := strconv.ParseFloat(value, 64); (err == nil || errors.Is(err, strconv.ErrRange)) && s > 0 {
		return time.Duration(min(s, maxPause.Seconds()) * float64(time.Second))
	}
	until, err := http.ParseTime(value)
	if err != nil {
		return 0
	}
	now, err := http.ParseTime(h.Get("Date"))
	if err != nil {
		now = time.Now()
	}
	return min(until.Sub(now), maxPause)
}

// CloseIdleConnections lets [http.Client.CloseIdleConnections] reach the base.
func (t *transport) CloseIdleConnections() {
	if base, ok := t.base.(interface{ CloseIdleConnections() }); ok {
		base.CloseIdleConnections()
	}
}
