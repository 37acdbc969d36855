package grpclimit

import (
	"context"
	"net/netip"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/rules"
)

// An Option configures a server's interceptor. Functions receive the full method name. The options that
// choose a key, a limit, a cost or a name apply to one limit: the interceptor's own, or that of the [Also] which they are in.
type Option func(*interceptor)

func (i *interceptor) apply(opts []Option) {
	for _, opt := range opts {
		i.Need(opt != nil, "a list of options")
		opt(i)
	}
}

// ofCall adapts one of an option's functions.
func ofCall[T any](i *interceptor, option string, f func(context.Context, string) T) func(*call) T {
	i.Need(f != nil, option)
	return func(c *call) T { return f(c.ctx, c.method) }
}

// KeyBy keys by any text, which is readable in Redis. A call for which it is empty is keyed by IP.
// Of several key options, the last counts.
func KeyBy(f func(ctx context.Context, method string) string) Option {
	return func(i *interceptor) { i.Rule("KeyBy").By = nil; i.KeyByFunc(ofCall(i, "KeyBy", f)) }
}

// KeyByMetadata keys by a hash of a metadata value, such as an API key. A call without it is keyed
// by IP. A client can invent values, so authenticate first.
func KeyByMetadata(name string) Option {
	return func(i *interceptor) { i.Rule("KeyByMetadata").By = []string{"header." + name} }
}

// Attribute supplies one of the application's attributes to [Rules], such as tenant or plan. f is
// called only if a rule needs it, and returns "" if the call has none.
func Attribute(name string, f func(ctx context.Context, method string) string) Option {
	return func(i *interceptor) { i.Define(name, ofCall(i, "Attribute", f)) }
}

// LimitBy chooses each call's limit. The zero Limit stands for the default one.
func LimitBy(f func(ctx context.Context, method string) tokenbucket.Limit) Option {
	return func(i *interceptor) {
		limit := ofCall(i, "LimitBy", f)
		i.Rule("LimitBy").LimitBy = func(a rules.Attributes) tokenbucket.Limit { return limit(a.(*call)) }
	}
}

// CostBy chooses each call's cost. The default is 1.
func CostBy(f func(ctx context.Context, method string) int64) Option {
	return func(i *interceptor) {
		cost := ofCall(i, "CostBy", f)
		i.Rule("CostBy").CostBy = func(a rules.Attributes) int64 { return cost(a.(*call)) }
	}
}

// Named names a limit's buckets and its metrics, with up to 64 letters, digits, '_', '.' and '-'.
// With a name, a bucket keeps its balance when its limit changes.
func Named(name string) Option { return func(i *interceptor) { i.Name(name) } }

// Also adds another limit with options of its own. A call is charged to all limits or to none.
func Also(limit tokenbucket.Limit, opts ...Option) Option {
	return func(i *interceptor) { i.Add(limit, func() { i.apply(opts) }) }
}

// Skip passes calls for which f is true without a charge. Inside [Also] it skips that limit alone.
// There may be several.
func Skip(f func(ctx context.Context, method string) bool) Option {
	return func(i *interceptor) { i.Skip(ofCall(i, "Skip", f)) }
}

// ObserveOnly charges and counts calls on buckets of their own, but passes them all. Inside [Also] it
// applies to that limit alone.
func ObserveOnly() Option { return func(i *interceptor) { i.ObserveOnly() } }

// TrustProxies names the proxies whose x-forwarded-for counts, or without that their x-real-ip. It is
// read from the right, and the client is the first address that is not a trusted proxy's.
// A peer on a Unix socket is always trusted.
func TrustProxies(prefixes ...netip.Prefix) Option { return func(i *interceptor) { i.Trust(prefixes) } }

// ClientHeader names the only metadata in which trusted proxies give the client's address. Use it
// unless they append to x-forwarded-for, which a client could otherwise forge.
func ClientHeader(name string) Option { return func(i *interceptor) { i.ClientHeader(name) } }
