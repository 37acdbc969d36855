package memory

import (
	"math"
	"math/rand/v2"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

const (
	sampleSize = 12
	maxSearch  = 128 // slots, while every entry so far is throttled
	// ownLife is how long a bucket on the caller's timeline outlasts its last use, as in Redis.
	ownLife = 24*time.Hour + 2*time.Minute
)

// evict removes the fullest of a sample of the shard's entries, or of those with long keys. The
// newest is always a candidate and loses ties, so a flood of new keys displaces itself and not a throttled key.
func (t *Table[X]) evict(s *shard[X], newcomer *bucket.State, longOnly bool) bool {
	now := t.clock.Now()
	var victim *Entry[X]
	most, left := -2.0, sampleSize
	consider := func(e *Entry[X]) {
		if e == nil || longOnly && e.excess() == 0 || !e.TryLock() { // one in use is no victim
			return
		}
		if e.counted {
			left--
			if f := e.fullness(newcomer, now); f > most {
				victim, e, most = e, victim, f
			}
		}
		if e != nil {
			e.Unlock()
		}
	}
	consider(s.newest)
	newestBusy := s.newest != nil && victim == nil && !longOnly
	ss := s.load()
	i := rand.IntN(len(ss)) //nolint:gosec // a sample need not be secret
	for n := 0; n < len(ss) && most < 1 && (left > 0 || most < 0 && n < maxSearch); n, i = n+1, ss.next(i) {
		consider(ss[i].entry.Load())
	}
	if victim == nil {
		return false
	}
	defer victim.Unlock()
	if most < 0 && newestBusy { // a better victim is only a moment away
		return false
	}
	_, hash := t.place(victim.Key())
	t.remove(s, s.index(hash, victim))
	return true
}

// fullness is the share of its capacity that a bucket holds in whole tokens, or -1 for one that
// is throttled: paused, or empty and known to have denied a call.
func (e *Entry[X]) fullness(newcomer *bucket.State, now int64) float64 {
	s := e.Load()
	if s.Rule.Own {
		now = s.Stamp
		if newcomer.Rule.Own {
			now = newcomer.Stamp
		}
	}
	switch s = s.At(now); {
	case s.Pause > 0:
		return -1
	case s.Fresh():
		return 1
	case s.Balance.Whole > 0:
		return float64(s.Balance.Whole) / float64(s.Rule.Cap.Whole)
	case e.denied:
		return -1
	}
	return 0
}

// startSweeper schedules a sweep, unless one is pending. Large tables are swept less often.
func (t *Table[X]) startSweeper() {
	t.sweepMu.Lock()
	defer t.sweepMu.Unlock()
	if t.sweeper == nil && !t.closed {
		before := t.swept
		t.swept += time.Duration(1+t.Len()/200_000) * time.Second
		minutes := int(t.swept/time.Minute - before/time.Minute)
		t.sweeper = time.AfterFunc(t.swept-before, func() { t.sweep(minutes) })
	}
}

// sweep drops the buckets that are full, one shard at a time, and frees their memory.
func (t *Table[X]) sweep(minutes int) {
	for i := range t.shards {
		t.sweepShard(&t.shards[i], t.clock.Now(), minutes)
	}
	t.sweepMu.Lock()
	t.sweeper = nil
	t.sweepMu.Unlock()
	if t.Len() > 0 {
		t.startSweeper()
	}
}

func (t *Table[X]) sweepShard(s *shard[X], now int64, minutes int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	ss, before := s.load(), s.used
	for i := 0; i < len(ss); i++ {
		e := ss[i].entry.Load()
		if e == nil || !e.TryLock() {
			continue
		}
		e.idle = uint16(min(int(e.idle)+minutes, math.MaxUint16))
		if e.counted && !e.Pinned && t.expired(e, now) {
			t.remove(s, i)
			t.size.Add(-1)
			i-- // another entry may have moved in
		}
		e.Unlock()
	}
	if s.used < before && s.used*4 < len(ss) {
		s.resize()
	}
}

func (t *Table[X]) expired(e *Entry[X], now int64) bool {
	s := e.Load()
	age := now - s.Stamp
	if s.Rule.Own {
		age = (time.Duration(e.idle)*time.Minute - ownLife).Microseconds()
	}
	needed := max(s.UntilFull(), s.Pause)
	if t.linger != nil {
		needed += needed/4 + t.linger(&e.Extra)
	}
	return age >= needed
}

// Close stops the sweeper.
func (t *Table[X]) Close() {
	t.sweepMu.Lock()
	defer t.sweepMu.Unlock()
	t.closed = true
	if t.sweeper != nil {
		t.sweeper.Stop()
	}
}
