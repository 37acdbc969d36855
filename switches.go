package tokenbucket

import (
	"fmt"
	"hash/maphash"
	"sync"
	"sync/atomic"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/clock"
)

// A program that checks one key against 100/h and then 10/s means both to hold, but the bucket
// would refill at the faster rate, and the slower limit would never deny. That looks much like a
// change of plan, where requests in flight bring the old limit a few more times. The difference is
// that those are soon over, and seldom take strict turns with the new.
const (
	tooManySwitches = 7
	inFlight        = 5_000_000  // microseconds for which the old limit may still turn up
	settled         = 1_000_000  // a limit that comes again this long after a switch has won
	stale           = 60_000_000 // a key that has not switched for this long gives way to another
)

// switches watches some of the keys whose limit this process has changed.
type switches struct {
	count atomic.Int32
	slots [1024]atomic.Pointer[watchedKey]
}

type watchedKey struct {
	key   string
	since int64

	mu         sync.Mutex
	limit      Limit // of the latest call
	switchedAt atomic.Int64
	switches   int
	repeated   bool  // the two limits have not taken strict turns
	refused    Limit // the one of the two that gets the error, once there is one
}

var switchSeed = maphash.MakeSeed()

func (s *switches) slot(key string) *atomic.Pointer[watchedKey] {
	return &s.slots[maphash.String(switchSeed, key)%uint64(len(s.slots))]
}

// watch starts watching a key, if there is room.
func (s *switches) watch(key string, now int64) {
	slot := s.slot(key)
	old := slot.Load()
	if old != nil && (old.key == key || now-old.switchedAt.Load() < stale) {
		return
	}
	w := &watchedKey{key: key, since: now}
	if w.switchedAt.Store(now); slot.CompareAndSwap(old, w) && old == nil {
		s.count.Add(1)
	}
}

func (s *switches) watching(key string) bool { return s.count.Load() > 0 && s.find(key) != nil }

func (s *switches) find(key string) *watchedKey {
	if w := s.slot(key).Load(); w != nil && w.key == key {
		return w
	}
	return nil
}

// check counts a call that is about to take tokens, and refuses it if its key is plainly being used for two limits.
func (s *switches) check(key string, limit Limit, c clock.Clock) error {
	if s.count.Load() == 0 {
		return nil
	}
	w := s.find(key)
	if w == nil || limit == Unlimited {
		return nil
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	previous, now := w.limit, c.Now()
	if w.limit = limit; previous == (Limit{}) {
		return nil
	}
	if !rivals(previous, limit) {
		if w.repeated = true; now-w.switchedAt.Load() > settled && s.slot(key).CompareAndSwap(w, nil) {
			s.count.Add(-1)
		}
		return nil
	}
	w.switchedAt.Store(now)
	if w.switches++; w.refused == (Limit{}) && w.switches >= tooManySwitches && (!w.repeated || now-w.since > inFlight) {
		w.refused = limit
	}
	if limit != w.refused {
		return nil
	}
	return bucket.Invalid(fmt.Sprintf("key is used with both %v and %v, and a bucket has one limit: use two keys, one for each limit", previous, limit))
}

// rivals reports whether two limits look meant to hold together, as a burst limit and a quota do.
// Two sizes of one plan do not: they have one period, and one of them is no less in any way.
func rivals(a, b Limit) bool {
	if a.Per == b.Per {
		return (a.Capacity-b.Capacity)*(a.Rate-b.Rate) < 0
	}
	return a.Capacity != b.Capacity || a.Rate*b.Per.Seconds() != b.Rate*a.Per.Seconds()
}
