package memory

import (
	"math/rand/v2"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

const (
	sampleSize = 16
	// ownLife is how long a bucket on the caller's timeline outlasts its last use, as in Redis.
	ownLife = 25 * time.Hour
)

// victim chooses the slot to evict: the fullest of a sample. The newest entry is always a
// candidate and loses ties, so a flood of new keys displaces itself, not a throttled key.
func (s *shard[X]) victim(newcomer bucket.State, now int64) int {
	best, most := -1, -2.0
	consider := func(i int) {
		if f := s.entries[i].fullness(newcomer, now); f > most {
			best, most = i, f
		}
	}
	if s.hashes[s.newest] != 0 {
		consider(int(s.newest))
	}
	i := rand.IntN(len(s.hashes)) //nolint:gosec // a sample need not be secret
	for left := min(s.used, sampleSize); left > 0 && most < 1; i = s.next(i) {
		if s.hashes[i] != 0 {
			consider(i)
			left--
		}
	}
	return best
}

// fullness is the share of its capacity that a bucket holds in whole tokens, or -1 for an
// empty bucket that has denied a call.
func (e *Entry[X]) fullness(newcomer bucket.State, now int64) float64 {
	s := e.State
	if s.Rule.Own {
		now = s.Stamp
		if newcomer.Rule.Own {
			now = newcomer.Stamp
		}
	}
	s.Advance(s.Rule, now)
	switch {
	case s.Balance == s.Rule.Cap:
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
		pause := time.Duration(1+t.Len()/200_000) * time.Second
		t.sweeper = time.AfterFunc(pause, func() { t.sweep(pause) })
	}
}

// sweep drops the buckets that are full, one shard at a time, and frees their memory.
func (t *Table[X]) sweep(elapsed time.Duration) {
	for i := range t.shards {
		t.size.Add(-t.shards[i].sweep(t.clock.Now(), uint32(elapsed/time.Second)))
	}
	t.sweepMu.Lock()
	t.sweeper = nil
	t.sweepMu.Unlock()
	if t.Len() > 0 {
		t.startSweeper()
	}
}

func (s *shard[X]) sweep(now int64, seconds uint32) (dropped int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i := range s.hashes {
		for s.hashes[i] != 0 && s.entries[i].expired(now) {
			s.remove(i)
			dropped++
		}
		if e := &s.entries[i]; s.hashes[i] != 0 && e.State.Rule.Own {
			e.idle += seconds
		}
	}
	if dropped > 0 && int(s.used)*3 < len(s.hashes) {
		s.resize()
	}
	return dropped
}

func (e *Entry[X]) expired(now int64) bool {
	age := now - e.State.Stamp
	if e.State.Rule.Own {
		age = (time.Duration(e.idle)*time.Second - ownLife).Microseconds()
	}
	return !e.Pinned && age >= e.State.UntilFull()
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
