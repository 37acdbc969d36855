// Package hot answers calls on very busy keys in this process, in front of Redis: denials from
// the flood shield, and admissions from leases.
//
// Both keep a small fixed array of slots, indexed by the key's hash. A busy key wins its slot,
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

const (
	slots = 256
	// hotCalls is how many calls in quick succession make a key busy.
	hotCalls = 32
)

// A Front is a fallback.Guard with the shield and leases before it. It is safe for concurrent use.
type Front struct {
	Guard *fallback.Guard

	clock   *clock.Clock
	seed    maphash.Seed
	term    int64 // of a lease
	leases  *[slots]lease
	closing atomic.Bool
	shields [slots]shield
}

// New returns a Front. A term of 0 turns leases off.
func New(g *fallback.Guard, c *clock.Clock, term time.Duration) *Front {
	f := &Front{Guard: g, clock: c, seed: maphash.MakeSeed(), term: term.Microseconds()}
	if f.term > 0 {
		f.leases = new([slots]lease)
	}
	return f
}

// A moment is a time on both the clock and the op's timeline, which may be the caller's.
type moment struct{ clock, op int64 }

func (m moment) add(d int64) moment { return moment{m.clock + d, m.op + d} }

func (m moment) before(o moment) bool { return m.clock < o.clock && m.op < o.op }

// Do runs an op, and reports whether the shield answered it.
func (f *Front) Do(ctx context.Context, op *bucket.Op, items []bucket.Item) (shielded bool, err error) {
	if !op.Plain(items) || op.Strict {
		return false, f.other(ctx, op, items)
	}
	it, now := &items[0], moment{op.Now, op.Now}
	if it.Rule.Own {
		now.clock = f.clock.Now()
	}
	hash := maphash.String(f.seed, it.Key)
	s := &f.shields[hash%slots]
	if f.leases != nil && f.spend(&f.leases[hash%slots], op, it, now) {
		return false, nil
	}
	if s.deny(op, it, now) {
		return true, nil
	}

	epoch := s.epoch.Load()
	if err := f.Guard.Do(ctx, op, items); err != nil || it.Source != bucket.FromRedis {
		return false, err
	}
	if !op.Granted {
		s.denied(hash, epoch, it, now)
	} else if f.leases != nil {
		f.admitted(&f.leases[hash%slots], it, now)
	}
	return false, nil
}

// other runs an op that is never answered here, and drops what it makes untrue.
func (f *Front) other(ctx context.Context, op *bucket.Op, items []bucket.Item) error {
	if op.Kind == bucket.Peek {
		return f.Guard.Do(ctx, op, items)
	}
	if f.leases != nil && op.Kind != bucket.Cancel {
		for i := range items {
			f.void(&f.leases[maphash.String(f.seed, items[i].Key)%slots], op, &items[i])
		}
	}
	err := f.Guard.Do(ctx, op, items)
	for i := range items {
		it := &items[i]
		if s := &f.shields[maphash.String(f.seed, it.Key)%slots]; op.Kind > bucket.Peek || s.outdated(it) {
			s.clear()
		}
	}
	return err
}

// Close returns the leases and closes the guard.
func (f *Front) Close() {
	if f.leases != nil {
		f.closing.Store(true)
		for i := range f.leases {
			l := &f.leases[i]
			l.mu.Lock()
			if g := l.held.Load(); g != nil {
				f.Guard.Go(func() { f.release(l, g) })
			}
			l.mu.Unlock()
		}
	}
	f.Guard.Close()
}
