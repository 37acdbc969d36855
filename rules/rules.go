// Package rules decides which limits apply to a request, from Go values or from a YAML file that
// can change while the program runs. httplimit.Rules and grpclimit.Rules mount a [Set] on a server.
//
// A request is a set of attributes: ip, method, host, path, route, header.NAME, and any that the
// application adds, such as tenant. Every rule that matches applies, and all are charged or none.
package rules

import (
	"sync/atomic"
	"time"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/tally"
)

// A Match holds if each of its attributes has one of the listed values. A value that ends in * is a
// prefix, and one for ip may be a range such as 10.0.0.0/8. An empty Match always holds.
type Match map[string][]string

// A Rule limits the requests that match it.
type Rule struct {
	Name string // up to 64 letters, digits, '_', '.' and '-'
	When Match
	// Exempt has no other rule apply to the request. Such a rule has no other settings.
	Exempt bool
	// By names the attributes that choose a bucket. With none, all requests share one. The client's
	// address stands in for one that a request lacks, and header values are hashed.
	By        []string
	Limits    []tokenbucket.Limit // each with another period
	Cost      int64               // 0 stands for 1
	Observe   bool                // count what it would deny, and deny nothing
	Overrides []Override          // the first that matches replaces Limits

	// The rest cannot be written in a file.

	Skip    func(Attributes) bool              // passes over this rule alone
	LimitBy func(Attributes) tokenbucket.Limit // replaces Limits, unless it returns the zero Limit
	CostBy  func(Attributes) int64             // replaces Cost
	// Bucket returns the start of a key, in place of the rule's name and the limit's period. The
	// name is then only a label, and may be any text.
	Bucket func(tokenbucket.Limit) string

	lines lines
}

// An Override gives some requests other limits. They share a bucket with any limit of the same period.
type Override struct {
	When   Match
	Limits []tokenbucket.Limit
	Until  time.Time // when it ends; the zero Time for never

	lines lines
}

// A Set is rules that are ready for use. It is safe for concurrent use.
type Set struct {
	table   atomic.Pointer[table]
	reloads *tally.Reloads // nil unless it follows a file
	stop    func()
}

// New checks rules and returns them as a Set. Errors match [tokenbucket.ErrInvalid].
func New(rules ...Rule) (*Set, error) {
	t, err := compile(rules)
	if err != nil {
		return nil, err
	}
	s := &Set{stop: func() {}}
	s.table.Store(t)
	return s, nil
}

// Names returns the rules' names, in order.
func (s *Set) Names() (names []string) {
	for _, r := range s.table.Load().rules {
		names = append(names, r.Name)
	}
	return names
}

// Uses reports whether any rule matches or chooses its buckets by an attribute.
func (s *Set) Uses(attribute string) bool {
	_, ok := s.table.Load().numbers[canonicalName(attribute)]
	return ok
}

// Close stops a Set from [Watch] following its file. Its rules stay in force.
func (s *Set) Close() { s.stop() }
