package httplimit

import (
	"errors"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/adapter"
	"github.com/tokenbucket/tokenbucket/internal/keys"
)

type transport struct {
	adapter.Outbound
	key     string
	perHost bool
	base    http.RoundTripper
}

// A TransportOption configures [Transport].
type TransportOption func(*transport)

// PerHost gives each host a bucket of its own, and its own pauses.
func PerHost() TransportOption { return func(t *transport) { t.perHost = true } }

// MaxWait fails a request that would wait longer than d for its turn, with an error that matches
// [context.DeadlineExceeded]. The default, 0, leaves that to the request's context.
func MaxWait(d time.Duration) TransportOption { return func(t *transport) { t.MaxWait = d } }

// Transport returns a RoundTripper that waits for a token from key's bucket before each request,
// as [tokenbucket.Limiter.Wait] does, and then uses base, or [http.DefaultTransport] if that is nil.
//
// A 429 or a 503 with a Retry-After pauses every Transport on that key, on every instance, for that long
// but at most ten minutes. Pauses do not add up. The response is returned, not retried.
// It panics if every request would fail, as under an invalid limit.
func Transport(l *tokenbucket.Limiter, key string, limit tokenbucket.Limit, base http.RoundTripper, opts ...TransportOption) http.RoundTripper {
	t := &transport{Outbound: adapter.Outbound{Limiter: l, Limit: limit}, key: key, base: base}
	if base == nil {
		t.base = http.DefaultTransport
	}
	for _, opt := range opts {
		opt(t)
	}
	if err := t.Check(key); err != nil {
		panic(err)
	}
	return t
}

func (t *transport) RoundTrip(r *http.Request) (*http.Response, error) {
	key := t.key
	if t.perHost {
		key = string(keys.AppendText([]byte(key+keys.Separator), host(r.URL)))
	}
	if err := t.Wait(r.Context(), key); err != nil {
		if r.Body != nil {
			_ = r.Body.Close() // as a RoundTripper must
		}
		return nil, err
	}
	resp, err := t.base.RoundTrip(r)
	if err == nil && (resp.StatusCode == http.StatusTooManyRequests || resp.StatusCode == http.StatusServiceUnavailable) {
		t.BackOff(r.Context(), key, retryAfter(resp.Header))
	}
	return resp, err
}

// host returns a URL's host in one spelling, with its port unless that is a usual one.
func host(u *url.URL) string {
	name := strings.ToLower(strings.TrimSuffix(u.Hostname(), "."))
	if port := u.Port(); port != "" && port != "80" && port != "443" {
		return net.JoinHostPort(name, port)
	}
	return name
}

// retryAfter reads seconds or a date. A date is taken on the server's own clock, if it sent that.
func retryAfter(h http.Header) time.Duration {
	value := h.Get("Retry-After")
	if s, err := strconv.ParseFloat(value, 64); (err == nil || errors.Is(err, strconv.ErrRange)) && s > 0 {
		return time.Duration(min(s, adapter.MaxPause.Seconds()) * float64(time.Second))
	}
	until, err := http.ParseTime(value)
	if err != nil {
		return 0
	}
	now, err := http.ParseTime(h.Get("Date"))
	if err != nil {
		now = time.Now()
	}
	return until.Sub(now)
}

// CloseIdleConnections lets [http.Client.CloseIdleConnections] reach the base.
func (t *transport) CloseIdleConnections() {
	if base, ok := t.base.(interface{ CloseIdleConnections() }); ok {
		base.CloseIdleConnections()
	}
}
