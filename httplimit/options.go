package httplimit

import (
	"net/http"
	"net/netip"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/rules"
)

// An Option configures [Middleware] or [Rules]. Those that choose a key, a limit, a cost or a name
// apply to one limit: the middleware's own, or that of the [Also] which they are in.
//
// Given several key options, a limit has a bucket for each combination.
type Option func(*middleware)

// KeyByIP keys by the client's address, or its /64 for IPv6. It is the default.
func KeyByIP() Option { return func(m *middleware) { m.KeyBy("ip") } }

// KeyByHeader keys by a hash of a header, such as an API key. A request without it is keyed by IP.
// A client can invent values, so authenticate first or add a limit by IP with [Also].
func KeyByHeader(name string) Option { return func(m *middleware) { m.KeyBy("header." + name) } }

// KeyByRoute keys by the [http.ServeMux] pattern, whether the middleware is inside the mux or directly
// around it, or by what [RouteBy] returns. Requests whose route is not known count as one route.
// Alone, it makes all clients share a route's bucket.
func KeyByRoute() Option {
	return func(m *middleware) {
		m.KeyByFunc(func(r *request) string {
			if route, routed := r.route(); routed {
				return route
			}
			return "*"
		})
	}
}

// RouteBy supplies a request's route, such as /users/{id}, for a router other than [http.ServeMux].
// It returns "" if there is none.
func RouteBy(f func(*http.Request) string) Option {
	return func(m *middleware) { m.Need(f != nil, "RouteBy"); m.route = f }
}

// KeyByPath keys by the cleaned path. A client can make up paths, and each has a bucket of its own.
func KeyByPath() Option { return func(m *middleware) { m.KeyBy("path") } }

// KeyBy keys by any text, which is readable in Redis. A request for which it is empty is keyed by IP.
func KeyBy(f func(*http.Request) string) Option {
	return func(m *middleware) {
		m.Need(f != nil, "KeyBy")
		m.KeyByFunc(func(r *request) string { return f(r.Request) })
	}
}

// Attribute supplies one of the application's attributes to [Rules], such as tenant or plan. f is
// called only if a rule needs it, and returns "" if the request has none.
func Attribute(name string, f func(*http.Request) string) Option {
	return func(m *middleware) {
		m.Need(f != nil, "Attribute")
		m.Define(name, func(r *request) string { return f(r.Request) })
	}
}

// LimitBy chooses each request's limit, as for tiers. The zero Limit stands for the default one.
func LimitBy(f func(*http.Request) tokenbucket.Limit) Option {
	return func(m *middleware) {
		m.Need(f != nil, "LimitBy")
		m.Rule("LimitBy").LimitBy = func(a rules.Attributes) tokenbucket.Limit { return f(a.(*request).Request) }
	}
}

// CostBy chooses each request's cost. The default is 1.
func CostBy(f func(*http.Request) int64) Option {
	return func(m *middleware) {
		m.Need(f != nil, "CostBy")
		m.Rule("CostBy").CostBy = func(a rules.Attributes) int64 { return f(a.(*request).Request) }
	}
}

// Named names a limit's buckets and its metrics, with up to 64 letters, digits, '_', '.' and '-'. Without a
// name they are named by the limit itself, so middlewares share them only if their limits are equal.
// With one, a bucket keeps its balance when its limit changes.
func Named(name string) Option { return func(m *middleware) { m.Name(name) } }

// Also adds another limit with options of its own. A request is charged to all limits or to none.
func Also(limit tokenbucket.Limit, opts ...Option) Option {
	return func(m *middleware) { m.Add(limit, func() { m.apply(opts) }) }
}

// TrustProxies names the proxies whose X-Forwarded-For counts, or without that their X-Real-IP. The header is
// read from the right, and the client is the first address that is not a trusted proxy's.
// A peer on a Unix socket is always trusted.
func TrustProxies(prefixes ...netip.Prefix) Option { return func(m *middleware) { m.Trust(prefixes) } }

// ClientHeader names the only header in which trusted proxies give the client's address, such as
// X-Real-IP or CF-Connecting-IP. Use it unless they append to X-Forwarded-For, which a client could otherwise forge.
func ClientHeader(name string) Option { return func(m *middleware) { m.ClientHeader(name) } }

// Skip passes requests for which f is true without a charge. Inside [Also] it skips that limit alone.
// There may be several.
func Skip(f func(*http.Request) bool) Option {
	return func(m *middleware) {
		m.Need(f != nil, "Skip")
		m.Skip(func(r *request) bool { return f(r.Request) })
	}
}

// OnDenied replaces the plain-text 429. The rate-limit headers are already set when h runs, and the
// status is 429 unless it sets another.
func OnDenied(h http.Handler) Option {
	return func(m *middleware) { m.denied, m.storeResult = h, true }
}

// OnError replaces the plain-text 503 or 500. The status is that, unless f sets another.
func OnError(f func(http.ResponseWriter, *http.Request, error)) Option {
	return func(m *middleware) { m.failed = f }
}

// ObserveOnly charges and counts requests on buckets of their own, but passes them all and sets no
// headers. Inside [Also] it applies to that limit alone.
func ObserveOnly() Option { return func(m *middleware) { m.ObserveOnly(); m.storeResult = true } }

// StoreResult lets handlers use [ResultFrom] and [rules.FromContext]. It is an option because it copies the request.
func StoreResult() Option { return func(m *middleware) { m.storeResult = true } }

// IETFDraft10Headers adds the RateLimit and RateLimit-Policy fields of
// draft-ietf-httpapi-ratelimit-headers-10.
func IETFDraft10Headers() Option { return func(m *middleware) { m.draft10 = true } }
