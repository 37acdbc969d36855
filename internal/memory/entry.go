package memory

import (
	"sync"
	"unsafe"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// An Entry is a bucket and whatever else the table's user keeps for it. Without that it is 64 bytes,
// one cache line. It may be used while it is locked. The zero Entry is a missing key, in no table.
type Entry[X any] struct {
	Extra X
	sync.Mutex

	rule    *bucket.Rule
	balance bucket.Amount
	stamp   int64
	rest    *rest

	keyData *byte // with keyLen, a string in 10 bytes rather than 16
	keyLen  uint16
	idle    uint16 // minutes since the last use, as counted by the sweeper
	Pinned  bool   // the sweeper leaves it, even when it is full
	denied  bool   // it has denied a call
	counted bool   // it is part of the table's size
	removed bool
}

// rest is the part of a state that most buckets never need.
type rest struct{ dueAfter, pause, setAside, epoch int64 }

// Key returns the entry's key.
func (e *Entry[X]) Key() string { return unsafe.String(e.keyData, e.keyLen) } //nolint:gosec // both come from one string

// Load returns the bucket.
func (e *Entry[X]) Load() (s bucket.State) {
	e.load(&s)
	return s
}

func (e *Entry[X]) load(s *bucket.State) {
	s.Rule, s.Balance, s.Stamp, s.Due = e.rule, e.balance, e.stamp, e.stamp
	if r := e.rest; r != nil {
		s.Due, s.Pause, s.SetAside, s.Epoch = e.stamp+r.dueAfter, r.pause, r.setAside, r.epoch
	}
}

// Store keeps the state in which a call left the bucket, and whether it was denied.
func (e *Entry[X]) Store(s *bucket.State, denied bool) {
	e.rule, e.balance, e.stamp, e.idle, e.denied = s.Rule, s.Balance, s.Stamp, 0, e.denied || denied
	if e.rest == nil {
		if s.Due == s.Stamp && s.Pause == 0 && s.SetAside == 0 && s.Epoch == 0 {
			return
		}
		e.rest = new(rest)
	}
	*e.rest = rest{s.Due - s.Stamp, s.Pause, s.SetAside, s.Epoch}
}

// Take runs bucket.Take on locked entries and keeps the new states.
func Take[X any](entries []*Entry[X], asks []bucket.Ask, into bucket.Decision) (bucket.Decision, error) {
	var few [3]bucket.State
	states := few[:min(len(entries), len(few))]
	if len(entries) > len(few) {
		states = make([]bucket.State, len(entries))
	}
	for i, e := range entries {
		e.load(&states[i])
	}
	d, err := bucket.Take(states, asks, into)
	for i := range d {
		entries[i].Store(&d[i].State, !d[i].Allowed)
	}
	return d, err
}

// PlainRule returns the bucket's rule if TakePlain can be used on it: it is on the shared timeline,
// is not paused, and has nothing set aside. Otherwise it returns nil. A quota must pass LeftInPeriod too.
func (e *Entry[X]) PlainRule() *bucket.Rule {
	if e.rule == nil || e.rule.Own || e.rest != nil && (e.rest.pause > 0 || e.rest.setAside > 0) {
		return nil
	}
	return e.rule
}

// LeftInPeriod returns the time until a quota's period ends. It is 0 if TakePlain cannot be used:
// the period has ended, the wall clock has been set, or there is debt.
func (e *Entry[X]) LeftInPeriod(now, epoch int64) int64 {
	if e.rest == nil || e.rest.epoch != epoch || e.balance.Whole < 0 {
		return 0
	}
	return max(e.rule.Calendar.At(e.stamp+epoch).End-max(now, e.stamp)-epoch, 0)
}

// Rule returns the bucket's rule, or nil for a missing key.
func (e *Entry[X]) Rule() *bucket.Rule { return e.rule }

// TakePlain is Take for nearly all calls, and twice as fast, like the script's first loop. It takes
// as many tokens as there are from least > 0 to most, or none.
func (e *Entry[X]) TakePlain(now, least, most int64) (taken int64, left bucket.Amount) {
	if left = e.balanceAt(now); left.Whole < least {
		e.denied = true
		return 0, left
	}
	taken = min(most, left.Whole)
	left.Whole -= taken
	e.leave(now, left)
	return taken, left
}

// PayPlain is TakePlain for a cost that need not be whole.
func (e *Entry[X]) PayPlain(now int64, cost bucket.Amount) (left bucket.Amount, paid bool) {
	if left = e.rule.Sub(e.balanceAt(now), cost); left.Whole >= 0 {
		e.leave(now, left)
	}
	return left, left.Whole >= 0
}

func (e *Entry[X]) balanceAt(now int64) bucket.Amount {
	if now > e.stamp {
		return e.rule.Refilled(e.balance, now-e.stamp)
	}
	return e.balance
}

// leave stores what a plain take has left.
func (e *Entry[X]) leave(now int64, left bucket.Amount) {
	if e.balance, e.stamp = left, max(now, e.stamp); e.rest != nil && e.rest.dueAfter != 0 {
		e.rest.dueAfter = 0
	}
}

// Amend runs bucket.Amend and keeps the new state.
func (e *Entry[X]) Amend(t bucket.Target, change bucket.Change) (o bucket.Outcome, err error) {
	if o, err = bucket.Amend(e.Load(), t, change); err == nil {
		e.Store(&o.State, false)
	}
	return o, err
}
