package rules

// Checking rules, and preparing them for matching.

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/keys"
)

const (
	maxLimits = 64 // on one request, as in AllowAll
	maxBy     = 16 // keeps a key within its bound
)

var attributeSyntax = regexp.MustCompile(`^[\w.-]{0,127}\w$`)

// A table is a Set's rules at one time.
type table struct {
	rules      []*compiled
	index      index
	attributes []string // by their numbers
	numbers    map[string]int
	counters   atomic.Pointer[[]counters]
}

type compiled struct {
	Rule
	by        []int
	limits    []keyedLimit
	overrides []override
	index     index // of the overrides
}

type override struct {
	limits []keyedLimit
	until  time.Time
}

// A keyedLimit is a limit, and the start of its buckets' keys.
type keyedLimit struct {
	tokenbucket.Limit
	start string
}

// lines has the line of each field that came from a file, and under "" that of them all.
type lines map[string]int

// A fault is an error in one field.
type fault struct {
	line  int
	field string
	cause error
}

func (l lines) fault(field string, cause error) *fault {
	return &fault{cmp.Or(l[field], l[""]), field, cause}
}

func (f *fault) in(rule string) error {
	text := fmt.Sprintf("%s: %s: %s", rule, f.field, reason(f.cause))
	if f.line > 0 {
		text = fmt.Sprintf("line %d: %s", f.line, text)
	}
	return invalid(text)
}

// reason drops the start that every ErrInvalid has.
func reason(err error) string { return strings.TrimPrefix(err.Error(), bucket.ErrInvalid.Error()+": ") }

// An invalid is an ErrInvalid that reads well after a file's name.
type invalid string

func (e invalid) Error() string { return string(e) }

func (invalid) Unwrap() error { return bucket.ErrInvalid }

func compile(rules []Rule) (*table, error) {
	t := &table{numbers: map[string]int{}}
	var matches [][]condition
	names, always := map[string]bool{}, 0
	for i, r := range rules {
		c := &compiled{Rule: r}
		conditions, f := t.conditions(r.When, r.lines)
		if f == nil {
			f = t.prepare(c)
		}
		if len(r.When) == 0 && !r.Observe {
			always += len(r.Limits)
		}
		switch {
		case f != nil:
		case r.Bucket == nil && names[r.Name]:
			f = r.lines.fault("name", errors.New("an earlier rule has it too"))
		case always > maxLimits:
			f = r.lines.fault("limit", fmt.Errorf("more than %d would apply to every request", maxLimits))
		}
		if f != nil && r.Name == "" {
			return nil, f.in(fmt.Sprint("rule ", i+1))
		} else if f != nil {
			return nil, f.in(fmt.Sprintf("rule %.70q", r.Name))
		}
		names[r.Name] = true
		t.rules, matches = append(t.rules, c), append(matches, conditions)
	}
	t.index = newIndex(matches)
	return t, nil
}

// attribute returns an attribute's number.
func (t *table) attribute(name string) (int, error) {
	if !attributeSyntax.MatchString(name) {
		return 0, fmt.Errorf("%.70q is not the name of an attribute, such as path, tenant or header.x-api-key", name)
	}
	name = canonicalName(name)
	n, ok := t.numbers[name]
	if !ok {
		n, t.attributes = len(t.attributes), append(t.attributes, name)
		t.numbers[name] = n
	}
	return n, nil
}

func (t *table) conditions(m Match, at lines) (conditions []condition, f *fault) {
	for _, name := range slices.Sorted(maps.Keys(m)) {
		var c condition
		var err error
		if c.attribute, err = t.attribute(name); err == nil && len(m[name]) == 0 {
			err = fmt.Errorf("%s has no value", name)
		}
		for i := 0; i < len(m[name]) && err == nil; i++ {
			var patterns []pattern
			patterns, err = parsePattern(t.attributes[c.attribute], m[name][i])
			c.patterns = append(c.patterns, patterns...)
		}
		if err != nil {
			return nil, &fault{cmp.Or(at["when."+name], at[""]), "when", err}
		}
		for _, p := range c.patterns {
			c.add(p, 0)
		}
		conditions = append(conditions, c)
	}
	return conditions, nil
}

// prepare checks and compiles all of a rule but its Match.
func (t *table) prepare(c *compiled) (f *fault) {
	switch {
	case c.Bucket == nil && !keys.IsName(c.Name):
		return c.lines.fault("name", keys.ErrName)
	case c.Exempt && (len(c.By)+len(c.Limits)+len(c.Overrides) > 0 || c.Cost != 0 || c.Observe || c.LimitBy != nil):
		return c.lines.fault("exempt", errors.New("such a rule has only a name and a when"))
	case c.Exempt && len(c.When) == 0 && c.Skip == nil:
		return c.lines.fault("exempt", errors.New("without a when it would switch off every rule"))
	case c.Exempt:
		return nil
	case c.Cost < 0:
		return c.lines.fault("cost", errors.New("it must not be negative"))
	case len(c.By) > maxBy:
		return c.lines.fault("by", fmt.Errorf("it has more than %d attributes", maxBy))
	}
	for _, name := range c.By {
		n, err := t.attribute(name)
		if err != nil {
			return c.lines.fault("by", err)
		}
		c.by = append(c.by, n)
	}
	if len(c.Limits) > 0 || c.LimitBy == nil {
		if c.limits, f = c.keyedLimits(c.Limits, c.lines); f != nil {
			return f
		}
	}
	var matches [][]condition
	for _, o := range c.Overrides {
		conditions, f := t.conditions(o.When, o.lines)
		limits, limitsFault := c.keyedLimits(o.Limits, o.lines)
		if f = cmp.Or(f, limitsFault); f != nil {
			f.field = fmt.Sprintf("override %d: %s", len(matches)+1, f.field)
			return f
		}
		c.overrides, matches = append(c.overrides, override{limits, o.Until}), append(matches, conditions)
	}
	c.index = newIndex(matches)
	return nil
}

func (c *compiled) keyedLimits(limits []tokenbucket.Limit, at lines) (keyed []keyedLimit, f *fault) {
	if len(limits) == 0 || len(limits) > maxLimits {
		return nil, at.fault("limit", fmt.Errorf("want 1 to %d, such as 100/min", maxLimits))
	}
	for _, limit := range limits {
		if err := limit.Validate(); err != nil {
			return nil, at.fault("limit", err)
		}
		k := c.keyed(limit)
		switch {
		case c.Cost > 1 && float64(c.Cost) > limit.Capacity:
			return nil, at.fault("limit", fmt.Errorf("%v can never admit the cost of %d", limit, c.Cost))
		case slices.ContainsFunc(keyed, func(other keyedLimit) bool { return other.start == k.start }):
			return nil, at.fault("limit", fmt.Errorf("%v has the same period as another, and they would share a bucket", limit))
		}
		keyed = append(keyed, k)
	}
	return keyed, nil
}

// keyed names a limit's buckets by its period, so that they keep their use when it is edited.
func (c *compiled) keyed(limit tokenbucket.Limit) keyedLimit {
	if c.Bucket != nil {
		return keyedLimit{limit, c.Bucket(limit)}
	}
	_, period, _ := strings.Cut(limit.String(), "/")
	period, _, _ = strings.Cut(period, " capacity ")
	period, _, _ = strings.Cut(period, " in ")
	return keyedLimit{limit, c.keyStart(period)}
}

func (c *compiled) keyStart(part string) string {
	return "rule" + keys.Separator + c.Name + keys.Separator + part
}
