// Package memory is a bounded table of buckets in this process.
//
// It is a hand-made hash table because cores that share a lock spend their time passing its cache
// line around. Here a call on a known key writes to one line only, its entry's. docs/code.md
// compares it with the alternatives.
package memory

import (
	"hash/maphash"
	"math/bits"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/clock"
)

const (
	maxShards    = 256
	keysPerShard = 256 // at least, when the table is full: enough to choose a victim from
	// Beyond shortKey bytes each, keys share a budget, which is at least minBudget.
	shortKey, budgetPerKey, minBudget = 128, 64, 4 << 20
)

// A Table maps keys of at most bucket.MaxKeyLen bytes to entries. It is safe for concurrent use.
//
// Whoever holds a shard's lock never waits for an entry's, so the two cannot deadlock.
type Table[X any] struct {
	seed    maphash.Seed
	shards  []shard[X]
	clock   clock.Clock
	maxKeys int64
	budget  int64
	linger  func(*X) int64

	_    [64]byte // keeps writes to size off the cache line of the fields above
	size atomic.Int64
	long atomic.Int64 // bytes of the budget in use

	sweepMu sync.Mutex
	sweeper *time.Timer   // runs while the table has entries
	swept   time.Duration // the sum of its pauses
	closed  bool
}

// New returns a table of at most maxKeys entries, or fewer if their keys are long. An entry is
// dropped once its bucket is full, unless linger is given and says how much longer to keep it,
// beyond a further quarter of the time that it took to fill.
func New[X any](maxKeys int, c clock.Clock, linger func(*X) int64) *Table[X] {
	n := min(max(maxKeys/keysPerShard, 1), maxShards)
	return &Table[X]{
		seed: maphash.MakeSeed(), shards: make([]shard[X], 1<<(bits.Len(uint(n))-1)), clock: c, linger: linger,
		maxKeys: int64(maxKeys), budget: max(min(int64(maxKeys), 1<<40)*budgetPerKey, minBudget),
	}
}

// Len returns the number of entries.
func (t *Table[X]) Len() int { return int(t.size.Load()) }

func (t *Table[X]) place(key string) (*shard[X], uint32) {
	h := maphash.String(t.seed, key)
	return &t.shards[h&uint64(len(t.shards)-1)], uint32(h >> 32)
}

// TryLock returns a key's entry, locked, if that can be had at once. Otherwise it returns nil.
func (t *Table[X]) TryLock(key string) *Entry[X] {
	s, hash := t.place(key)
	// Locking before comparing the key fetches the entry's cache line once, not twice.
	e := s.guess(hash)
	if e == nil || !e.TryLock() {
		return nil
	}
	if e.counted && !e.removed && e.Key() == key {
		return e
	}
	e.Unlock()
	return nil
}

// Lock returns a key's entry, locked. For a missing key that is a new one.
func (t *Table[X]) Lock(key string) *Entry[X] {
	if e := t.TryLock(key); e != nil {
		return e
	}
	s, hash := t.place(key)
	for {
		e := s.findOrAdd(hash, key)
		if e.Lock(); !e.removed {
			return e
		}
		e.Unlock()
	}
}

// Unlock undoes Lock. An entry with the zero State leaves the table.
func (t *Table[X]) Unlock(e *Entry[X]) {
	if !e.counted || e.rule == nil {
		t.admitOrRemove(e)
	}
	e.Unlock()
}

// admitOrRemove counts a new entry, evicting another at the cap, or removes an empty one. As in
// Redis, a call on the shared timeline that leaves a missing key full creates nothing.
func (t *Table[X]) admitOrRemove(e *Entry[X]) {
	state := e.Load()
	keep := state.Rule != nil && (state.Rule.Own || e.Pinned || !state.Fresh())
	s, hash := t.place(e.Key())
	s.mu.Lock()
	defer s.mu.Unlock()
	if keep && t.makeRoom(s, e, &state) {
		e.counted, s.newest = true, e
		return
	}
	if e.counted {
		t.size.Add(-1)
	}
	t.remove(s, s.index(hash, e))
}

// makeRoom counts a new entry. It evicts one other if the table is full, and those with long keys while that is over budget.
func (t *Table[X]) makeRoom(s *shard[X], e *Entry[X], state *bucket.State) bool {
	if !t.grow() && !t.evict(s, state, false) {
		return false
	}
	if excess := e.excess(); excess > 0 {
		for t.long.Add(excess); t.long.Load() > t.budget && t.evict(s, state, true); {
			t.size.Add(-1)
		}
	}
	return true
}

// excess returns how much of the budget the entry's key takes.
func (e *Entry[X]) excess() int64 { return max(int64(e.keyLen)-shortKey, 0) }

// remove frees a slot of a locked shard, and its part of the budget.
func (t *Table[X]) remove(s *shard[X], i int) {
	if e := s.load()[i].entry.Load(); e.counted && e.excess() > 0 {
		t.long.Add(-e.excess())
	}
	s.remove(i)
}

func (t *Table[X]) grow() bool {
	for n := t.size.Load(); n < t.maxKeys; n = t.size.Load() {
		if t.size.CompareAndSwap(n, n+1) {
			if n == 0 {
				t.startSweeper()
			}
			return true
		}
	}
	return false
}

// LockAll locks the asks' keys, and appends their entries in the same order.
func (t *Table[X]) LockAll(asks []bucket.Ask, entries []*Entry[X]) []*Entry[X] {
	if len(asks) == 1 {
		return append(entries, t.Lock(asks[0].Key))
	}
	order := slices.Grow(make([]int, 0, 4), len(asks))
	entries = slices.Grow(entries, len(asks))
	for i := range asks {
		order, entries = append(order, i), append(entries, nil)
	}
	// In the order of the keys, so that callers cannot deadlock.
	slices.SortFunc(order, func(a, b int) int { return strings.Compare(asks[a].Key, asks[b].Key) })
	for _, i := range order {
		entries[i] = t.Lock(asks[i].Key)
	}
	return entries
}

// UnlockAll undoes LockAll.
func (t *Table[X]) UnlockAll(entries []*Entry[X]) {
	for _, e := range entries {
		t.Unlock(e)
	}
}

// Each calls visit with every entry, locked.
func (t *Table[X]) Each(visit func(*Entry[X])) {
	var entries []*Entry[X]
	for i := range t.shards {
		entries = t.shards[i].appendTo(entries[:0])
		for _, e := range entries {
			if e.Lock(); e.counted && !e.removed {
				visit(e)
			}
			e.Unlock()
		}
	}
}
