// Package tally counts rules' decisions for each limiter, so that its metrics include them.
package tally

import (
	"runtime"
	"sync"
	"sync/atomic"
	"weak"

	"github.com/tokenbucket/tokenbucket"
)

// Reloads counts the changes of one file.
type Reloads struct{ Loaded, Refused atomic.Uint64 }

// A Tally is one limiter's counts.
type Tally struct {
	// Mounts counts the HTTP middlewares that have been made for the limiter, and the handlers that they have wrapped.
	Mounts atomic.Int64

	rules, files sync.Map
}

var tallies sync.Map // by weak pointers to limiters

// Of returns a limiter's Tally.
func Of(l *tokenbucket.Limiter) *Tally {
	key := weak.Make(l)
	t, known := tallies.LoadOrStore(key, new(Tally))
	if !known {
		runtime.AddCleanup(l, func(key weak.Pointer[tokenbucket.Limiter]) { tallies.Delete(key) }, key)
	}
	return t.(*Tally)
}

// Rule returns the counts for a name.
func (t *Tally) Rule(name string) *Rule {
	r, ok := t.rules.Load(name)
	if !ok {
		r, _ = t.rules.LoadOrStore(name, new(Rule))
	}
	return r.(*Rule)
}

// Follow includes a file's counts, unless they are nil.
func (t *Tally) Follow(r *Reloads) {
	if r != nil {
		t.files.Store(r, true)
	}
}

// Decisions calls visit with each rule's count of each outcome.
func (t *Tally) Decisions(visit func(rule, outcome string, n uint64)) {
	for name, counts := range t.rules.Range {
		for o, outcome := range outcomeNames {
			visit(name.(string), outcome, counts.(*Rule).total(o))
		}
	}
}

// Reloads calls visit with the count of each outcome, over all files.
func (t *Tally) Reloads(visit func(outcome string, n uint64)) {
	var loaded, refused uint64
	for r := range t.files.Range {
		loaded, refused = loaded+r.(*Reloads).Loaded.Load(), refused+r.(*Reloads).Refused.Load()
	}
	visit("loaded", loaded)
	visit("refused", refused)
}
