package httplimit

import (
	"cmp"
	"errors"
	"net/http"
	"net/netip"
	"regexp"

	"github.com/tokenbucket/tokenbucket"
)

// An Option configures [Middleware]. The options that choose a key, a limit, a cost or a name
// apply to one limit, and are the ones that make sense inside [Also].
//
// Given several key options, a limit has a bucket for each combination.
type Option func(*middleware, *rule)

// A part is one part of a request's key. Where its text is empty, the client's address stands in.
type part struct {
	text   func(r *http.Request, next http.Handler) string
	secret bool
}

func keyBy(secret bool, text func(*http.Request, http.Handler) string) Option {
	return func(_ *middleware, ru *rule) { ru.parts = append(ru.parts, part{text, secret}) }
}

// KeyByIP keys by the client's address, or its /64 for IPv6. It is the default.
func KeyByIP() Option {
	return keyBy(false, func(*http.Request, http.Handler) string { return "" })
}

// KeyByHeader keys by a hash of a header, such as an API key. A request without it is keyed by IP.
// A client can invent values, so authenticate first or add a limit by IP with [Also].
func KeyByHeader(name string) Option {
	name = http.CanonicalHeaderKey(name)
	return keyBy(true, func(r *http.Request, _ http.Handler) string {
		if name == "Host" { // net/http moves this one out of the headers
			return r.Host
		}
		return r.Header.Get(name)
	})
}

// KeyByRoute keys by the [http.ServeMux] pattern, whether the middleware is inside the mux or
// directly around it, and otherwise by the path. Alone, it makes all clients share a route's bucket.
func KeyByRoute() Option {
	return keyBy(false, func(r *http.Request, next http.Handler) string {
		if mux, ok := next.(*http.ServeMux); ok {
			_, pattern := mux.Handler(r)
			return pattern
		}
		return cmp.Or(r.Pattern, r.URL.Path)
	})
}

// KeyBy keys by any text, which is readable in Redis. A request for which it is empty is keyed by IP.
func KeyBy(f func(*http.Request) string) Option {
	return keyBy(false, func(r *http.Request, _ http.Handler) string { return f(r) })
}

// LimitBy chooses each request's limit, as for tiers. The zero Limit stands for the default one.
func LimitBy(f func(*http.Request) tokenbucket.Limit) Option {
	return func(_ *middleware, ru *rule) { ru.limitBy = f }
}

// CostBy chooses each request's cost. The default is 1.
func CostBy(f func(*http.Request) int64) Option {
	return func(_ *middleware, ru *rule) { ru.costBy = f }
}

var nameSyntax = regexp.MustCompile(`^[\w.-]{1,64}$`)

// Named names a limit's buckets, with up to 64 letters, digits, '_', '.' and '-'. Without a name
// they are named by the limit itself, so middlewares share them only if their limits are equal.
// With one, a bucket keeps its balance when its limit changes.
func Named(name string) Option {
	return func(m *middleware, ru *rule) {
		if ru.name = name; !nameSyntax.MatchString(name) {
			m.err = errors.New("a name must be 1 to 64 letters, digits, '_', '.' and '-'")
		}
	}
}

// Also adds another limit with options of its own. A request is charged to all limits or to none.
func Also(limit tokenbucket.Limit, opts ...Option) Option {
	return func(m *middleware, _ *rule) { m.add(limit, opts) }
}

// TrustProxies names the proxies whose X-Forwarded-For counts. The header is read from the right,
// and the client is the first address that is not a trusted proxy's.
func TrustProxies(prefixes ...netip.Prefix) Option {
	return func(m *middleware, _ *rule) {
		for _, p := range prefixes {
			if p.Addr().Is4In6() && p.Bits() >= 96 {
				p = netip.PrefixFrom(p.Addr().Unmap(), p.Bits()-96)
			}
			m.trusted = append(m.trusted, p)
		}
	}
}

// Skip passes requests for which f is true without a charge.
func Skip(f func(*http.Request) bool) Option {
	return func(m *middleware, _ *rule) { m.skip = f }
}

// OnDenied replaces the plain-text 429. The rate-limit headers are already set when h runs.
func OnDenied(h http.Handler) Option {
	return func(m *middleware, _ *rule) { m.denied, m.storeResult = h, true }
}

// ObserveOnly charges and counts requests as usual, but passes them all and sets no headers.
func ObserveOnly() Option {
	return func(m *middleware, _ *rule) { m.observeOnly, m.storeResult = true, true }
}

// StoreResult lets handlers use [ResultFrom]. It is an option because it copies the request,
// which nearly doubles the middleware's cost.
func StoreResult() Option {
	return func(m *middleware, _ *rule) { m.storeResult = true }
}

// IETFDraft10Headers adds the RateLimit and RateLimit-Policy fields of
// draft-ietf-httpapi-ratelimit-headers-10.
func IETFDraft10Headers() Option {
	return func(m *middleware, _ *rule) { m.draft10 = true }
}
