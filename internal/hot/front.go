// Package hot answers calls on very busy keys in this process, in front of Redis: denials from
// the flood shield, and admissions from leases.
//
// Both keep a fixed array of slots, indexed by the key's hash. A busy key wins its slot,
// and the other keys pay for one lookup.
package hot

import (
	"context"
	"hash/maphash"
	"sync/atomic"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/clock"
	"github.com/tokenbucket/tokenbucket/internal/fallback"
)

const shieldSlots, leaseSlots = 256, 8192

// A Front is a fallback.Guard with the shield and leases before it. It is safe for concurrent use.
type Front struct {
	*fallback.Guard

	clock   clock.Clock
	seed    maphash.Seed
	term    int64              // of a lease
	leases  *[leaseSlots]lease // nil if they are off
	closing atomic.Bool
	shields [shieldSlots]shield
}

// New returns a Front. A term of 0 turns leases off.
func New(g *fallback.Guard, c clock.Clock, term time.Duration) *Front {
	f := &Front{Guard: g, clock: c, seed: maphash.MakeSeed(), term: term.Microseconds()}
	if f.term > 0 {
		f.leases = new([leaseSlots]lease)
	}
	return f
}

// A moment is a time on both the limiter's clock and the bucket's timeline, which may be the caller's.
type moment struct{ clock, bucket int64 }

func (m moment) add(d int64) moment { return moment{m.clock + d, m.bucket + d} }

func (m moment) before(o moment) bool { return m.clock < o.clock && m.bucket < o.bucket }

func (f *Front) hash(key string) uint64 { return maphash.String(f.seed, key) }

// Take is the guard's, unless a lease or the shield can answer.
func (f *Front) Take(ctx context.Context, asks []bucket.Ask, into bucket.Decision) (bucket.Decision, error) {
	a := &asks[0]
	if len(asks) > 1 || a.MaxWait > 0 || a.UpTo || a.Strict || a.KeepLimit {
		return f.pass(ctx, asks, into)
	}
	hash, now := f.hash(a.Key), moment{a.Now, a.Now}
	if a.Rule.Own {
		now.clock = f.clock.Now()
	}
	leasable := f.leases != nil && a.Leasable
	if leasable {
		if d := f.spend(&f.leases[hash%leaseSlots], a, now, into); d != nil {
			return d, nil
		}
	}
	s := &f.shields[hash%shieldSlots]
	if d := s.deny(a, now, into); d != nil {
		return d, nil
	}

	epoch := s.epoch.Load()
	d, err := f.pass(ctx, asks, into)
	switch {
	case err != nil || d[0].Fallback:
	case !d[0].Allowed:
		s.denied(hash, epoch, a.Key, d[0].State, now, f.clock.Now())
	case leasable:
		f.admitted(&f.leases[hash%leaseSlots], a, &d[0].State, now)
	}
	return d, err
}

// pass hands asks to the guard. A change of limit ends the key's lease and shield.
func (f *Front) pass(ctx context.Context, asks []bucket.Ask, into bucket.Decision) (bucket.Decision, error) {
	for i := 0; f.leases != nil && i < len(asks); i++ {
		if !asks[i].KeepLimit {
			f.endLease(asks[i].Key, asks[i].Rule)
		}
	}
	d, err := f.Guard.Take(ctx, asks, into)
	for i := range d {
		if d[i].NewLimit {
			f.clearShield(asks[i].Key)
		}
	}
	return d, err
}

// Amend is the guard's. It ends the key's shield, and a pause ends its lease too.
func (f *Front) Amend(ctx context.Context, t bucket.Target, change bucket.Change) (bucket.Outcome, error) {
	if _, pause := change.(bucket.Pause); pause && f.leases != nil {
		f.endLease(t.Key, nil)
	}
	defer f.clearShield(t.Key)
	return f.Guard.Amend(ctx, t, change)
}

// Resume is the guard's. It ends the key's shield.
func (f *Front) Resume(ctx context.Context, key string) error {
	defer f.clearShield(key)
	return f.Guard.Resume(ctx, key)
}

// Reset is the guard's. It ends the key's lease and shield.
func (f *Front) Reset(ctx context.Context, key string) error {
	if f.leases != nil {
		f.endLease(key, nil)
	}
	defer f.clearShield(key)
	return f.Guard.Reset(ctx, key)
}

func (f *Front) clearShield(key string) { f.shields[f.hash(key)%shieldSlots].clear() }

// Close returns the leases and closes the guard.
func (f *Front) Close() {
	f.closing.Store(true)
	for i := 0; f.leases != nil && i < leaseSlots; i++ {
		l := &f.leases[i]
		l.mu.Lock()
		if g := l.held.Load(); g != nil {
			f.Tasks.Go(func() { f.release(l, g) })
		}
		l.mu.Unlock()
	}
	f.Guard.Close()
}
