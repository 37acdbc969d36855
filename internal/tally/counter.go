package tally

import (
	"sync/atomic"

	"github.com/tokenbucket/tokenbucket/internal/stripe"
)

// An Outcome is what a rule did to a request.
type Outcome uint8

// The outcomes.
const (
	Allowed Outcome = iota
	Denied
	WouldDeny
)

var outcomeNames = [...]string{Allowed: "allowed", Denied: "denied", WouldDeny: "would_deny"}

// A Rule counts the requests that rules of one name have applied to.
type Rule [16]struct {
	counts [len(outcomeNames)]atomic.Uint64
	_      [40]byte
}

// Count counts a request.
func (r *Rule) Count(o Outcome) { r[stripe.Mine()%uint(len(r))].counts[o].Add(1) }

func (r *Rule) total(o int) (n uint64) {
	for i := range r {
		n += r[i].counts[o].Load()
	}
	return n
}
