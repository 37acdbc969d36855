package rules

// Finding the few matches among many rules or overrides, without looking at the rest.

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/tokenbucket/tokenbucket/internal/keys"
)

// A pattern is one value of a Match.
type pattern struct {
	text     string
	isPrefix bool
	network  netip.Prefix // instead of the text, if it is valid
}

// parsePattern returns the patterns that a value stands for.
func parsePattern(name, value string) ([]pattern, error) {
	text, isPrefix := strings.CutSuffix(value, "*")
	switch {
	case value == "":
		return nil, errors.New("a value is empty")
	case strings.Contains(text, "*") && (name == "path" || name == "host" || name == "ip" || name == "method"):
		return nil, fmt.Errorf("%q has a * before its end, and only a prefix can be matched", value)
	case name == "path" && text != "" && (text[0] != '/' || strings.Contains(text, "?")):
		return nil, fmt.Errorf("%q must start with / and have no query", value)
	case name == "ip" && !isPrefix:
		network, err := keys.ParseRange(text)
		return []pattern{{network: network}}, err
	case name == "path" && isPrefix && len(text) > 1 && text[len(text)-1] == '/': // a clean path has no final slash
		dir := cleanPath(text)
		return []pattern{{text: dir}, {text: strings.TrimSuffix(dir, "/") + "/", isPrefix: true}}, nil
	case name == "host" && isPrefix:
		return []pattern{{text: strings.ToLower(text), isPrefix: true}}, nil
	}
	return []pattern{{text: canonical(name, text), isPrefix: isPrefix}}, nil
}

// A lookup finds the patterns of one attribute that a request matches. Each has a list of numbers.
type lookup struct {
	attribute     int
	exact         map[string][]int32
	prefixes      map[string][]int32
	networks      map[netip.Prefix][]int32
	lengths, bits []int // that prefixes and networks have
}

func (l *lookup) add(p pattern, n int32) {
	switch {
	case p.network.IsValid():
		l.networks, l.bits = addTo(l.networks, p.network, n), addOnce(l.bits, p.network.Bits())
	case p.isPrefix:
		l.prefixes, l.lengths = addTo(l.prefixes, p.text, n), addOnce(l.lengths, len(p.text))
	default:
		l.exact = addTo(l.exact, p.text, n)
	}
}

func addTo[K comparable](m map[K][]int32, key K, n int32) map[K][]int32 {
	if m == nil {
		m = map[K][]int32{}
	}
	m[key] = append(m[key], n)
	return m
}

func addOnce(list []int, n int) []int {
	if slices.Contains(list, n) {
		return list
	}
	return append(list, n)
}

func (l *lookup) appendMatches(found []int32, r *reading) []int32 {
	for _, bits := range l.bits {
		if network, err := r.ip.Prefix(bits); err == nil {
			found = append(found, l.networks[network]...)
		}
	}
	if l.exact == nil && l.prefixes == nil {
		return found
	}
	value := r.value(l.attribute)
	for _, n := range l.lengths {
		if n <= len(value) && value != "" {
			found = append(found, l.prefixes[value[:n]]...)
		}
	}
	return append(found, l.exact[value]...)
}

// A condition is one attribute of a Match.
type condition struct {
	lookup
	patterns []pattern
}

// An index is a list of Matches. Each is filed under its most telling condition.
type index struct {
	matches [][]condition // without that one
	lookups []lookup
	always  []int32
}

func newIndex(matches [][]condition) index {
	type use struct {
		attribute int
		pattern
	}
	uses := map[use]int{}
	for _, conditions := range matches {
		for _, c := range conditions {
			for _, p := range c.patterns {
				uses[use{c.attribute, p}]++
			}
		}
	}
	rivals := func(c condition) (most int) {
		for _, p := range c.patterns {
			most = max(most, uses[use{c.attribute, p}])
		}
		return most
	}
	x, lookups := index{matches: matches}, map[int]lookup{}
	for i, conditions := range matches {
		if len(conditions) == 0 {
			x.always = append(x.always, int32(i))
			continue
		}
		slices.SortStableFunc(conditions, func(a, b condition) int { return rivals(a) - rivals(b) })
		l := lookups[conditions[0].attribute]
		for _, p := range conditions[0].patterns {
			l.add(p, int32(i))
		}
		l.attribute, matches[i] = conditions[0].attribute, conditions[1:]
		lookups[l.attribute] = l
	}
	x.lookups = slices.Collect(maps.Values(lookups))
	return x
}

// find returns the places of the Matches that hold, in order. It may use the storage of found, which must be empty.
func (x *index) find(found []int32, r *reading) []int32 {
	if len(x.lookups) == 0 {
		return x.always
	}
	found = append(found, x.always...)
	for i := range x.lookups {
		found = x.lookups[i].appendMatches(found, r)
	}
	slices.Sort(found)
	kept := found[:0]
	for _, n := range slices.Compact(found) {
		if holds(x.matches[n], r) {
			kept = append(kept, n)
		}
	}
	return kept
}

func holds(conditions []condition, r *reading) bool {
	for i := range conditions {
		if len(conditions[i].appendMatches(make([]int32, 0, 4), r)) == 0 {
			return false
		}
	}
	return true
}
