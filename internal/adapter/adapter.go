// Package adapter is what httplimit and grpclimit have in common: turning their options into rules,
// finding the client behind proxies, describing a decision in headers, and telling errors apart.
package adapter

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"sync"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/keys"
	"github.com/tokenbucket/tokenbucket/rules"
)

// A Core is an adapter for requests of type R, less what is particular to its protocol.
// Options fill it in, and Finish makes it ready.
type Core[R rules.Attributes] struct {
	Scheme  string // "http" or "grpc", which starts its keys and its package's name
	Limiter *tokenbucket.Limiter
	Set     *rules.Set // nil until Finish, unless the user has brought one
	Proxies

	rules      []*rules.Rule
	current    *rules.Rule // that options apply to
	nested     bool        // inside Also
	skips      []func(R) bool
	observe    bool
	attributes map[string]func(R) string
	unknown    sync.Map // attributes that have been logged
}

// Fail refuses a configuration under which requests could not be limited.
func (c *Core[R]) Fail(reason string) { panic(c.Scheme + "limit: " + reason) }

// Need refuses an option that was given nil.
func (c *Core[R]) Need(given bool, option string) {
	if !given {
		c.Fail(option + " must not be given nil")
	}
}

// Add adds a limit, and applies its options.
func (c *Core[R]) Add(limit tokenbucket.Limit, options func()) {
	if c.Set != nil {
		c.Rule("Also")
	}
	outer, nested := c.current, c.nested
	c.current, c.nested = &rules.Rule{Limits: []tokenbucket.Limit{limit}}, len(c.rules) > 0
	c.rules = append(c.rules, c.current)
	options()
	c.current, c.nested = outer, nested
}

// Rule returns the limit that an option applies to.
func (c *Core[R]) Rule(option string) *rules.Rule {
	if c.current == nil {
		c.Fail(option + " is for a limit that is given in code: with a rule set, say it in a rule")
	}
	return c.current
}

// Name names the present limit.
func (c *Core[R]) Name(name string) {
	if c.Rule("Named").Name = name; !keys.IsName(name) {
		c.Fail(fmt.Sprintf("Named(%.70q): %v", name, keys.ErrName))
	}
}

// KeyBy adds an attribute to the present limit's keys.
func (c *Core[R]) KeyBy(attribute string) {
	r := c.Rule("a KeyBy option")
	r.By = append(r.By, attribute)
}

// KeyByFunc is KeyBy for an attribute that has no name.
func (c *Core[R]) KeyByFunc(f func(R) string) {
	name := "option." + strconv.Itoa(len(c.attributes))
	c.Define(name, f)
	c.KeyBy(name)
}

// Define adds one of the application's attributes.
func (c *Core[R]) Define(name string, f func(R) string) {
	if c.attributes == nil {
		c.attributes = map[string]func(R) string{}
	}
	if c.attributes[name] = f; name == "ip" {
		c.Fail("the attribute ip cannot be replaced: use TrustProxies and ClientHeader")
	}
}

// Defined returns the function for one of the application's attributes, or nil.
func (c *Core[R]) Defined(name string) func(R) string { return c.attributes[name] }

// Unknown is the value of an attribute that nothing supplies. That is likely a slip, so it is logged once.
func (c *Core[R]) Unknown(name string) string {
	if _, logged := c.unknown.Load(name); !logged {
		if _, logged = c.unknown.LoadOrStore(name, true); !logged {
			slog.Warn(c.Scheme+"limit: a rule uses an attribute that nothing supplies", "attribute", name)
		}
	}
	return ""
}

// Skip passes some requests over the limit of the Also that it is in, or else over all.
func (c *Core[R]) Skip(f func(R) bool) {
	if !c.nested {
		c.skips = append(c.skips, f)
		return
	}
	earlier := c.current.Skip
	c.current.Skip = func(a rules.Attributes) bool { return earlier != nil && earlier(a) || f(a.(R)) }
}

// Skips reports whether a request passes over all limits.
func (c *Core[R]) Skips(r R) bool {
	return slices.ContainsFunc(c.skips, func(skip func(R) bool) bool { return skip(r) })
}

// ObserveOnly observes the limit of the Also that it is in, or else all.
func (c *Core[R]) ObserveOnly() {
	if c.nested {
		c.current.Observe = true
	} else {
		c.observe = true
	}
}

// Finish turns the limits into a Set, unless there is one. label goes after each one's name in keys.
func (c *Core[R]) Finish(label string) {
	if c.Limiter == nil || c.Set == nil && c.rules == nil {
		c.Fail("the limiter and the rules must not be nil")
	}
	if c.Set != nil {
		return
	}
	var list []rules.Rule
	for i, r := range c.rules {
		c.complete(r, i, label)
		for _, other := range list {
			if other.Name == r.Name && slices.Equal(other.By, r.By) && other.Observe == r.Observe &&
				other.LimitBy == nil && r.LimitBy == nil && other.Skip == nil && r.Skip == nil && !slices.Equal(other.Limits, r.Limits) {
				c.Fail(fmt.Sprintf("two limits are named %q and have the same keys: give each its own name", r.Name))
			}
		}
		list = append(list, *r)
	}
	var err error
	if c.Set, err = rules.New(list...); err != nil {
		c.Fail(err.Error())
	}
}

// complete gives the i'th limit its defaults. Without a name, its buckets are named by the limit itself and its place.
func (c *Core[R]) complete(r *rules.Rule, i int, label string) {
	start, name, place := c.Scheme+keys.Separator, r.Name, ""
	if i > 0 {
		place = " #" + strconv.Itoa(i+1)
	}
	r.Bucket = func(limit tokenbucket.Limit) string {
		if name != "" {
			return start + name + label
		}
		return start + limit.String() + place + label
	}
	if name == "" {
		r.Name = r.Limits[0].String() + place
	}
	if r.Name += label; r.LimitBy != nil && r.Limits[0] == (tokenbucket.Limit{}) {
		r.Limits = nil
	}
	if len(r.By) == 0 {
		r.By = []string{"ip"}
	}
}

// Decide charges a request.
func (c *Core[R]) Decide(ctx context.Context, r *rules.Request, into *rules.Decision) error {
	r.Observe = c.observe
	return c.Set.DecideInto(ctx, c.Limiter, r, into)
}

// TryLater reports whether an error is the fault of neither the request nor the program.
func TryLater(ctx context.Context, err error) bool {
	return ctx.Err() != nil || errors.Is(err, tokenbucket.ErrUnavailable) || errors.Is(err, tokenbucket.ErrClosed)
}

// Unavailable is TryLater, and logs any other error.
func (c *Core[R]) Unavailable(ctx context.Context, err error) bool {
	if TryLater(ctx, err) {
		return true
	}
	slog.ErrorContext(ctx, c.Scheme+"limit: cannot limit a request", "error", err)
	return false
}
