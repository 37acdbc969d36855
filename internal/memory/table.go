// Package memory is a bounded table of buckets in this process.
//
// It is a hand-made hash table because cores that share a lock spend their time passing its cache
// line around. Here a call on a known key writes to one line only, its entry's. A Go map also can
// neither be sampled nor hold a bucket in under 100 bytes.
package memory

import (
	"hash/maphash"
	"math/bits"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/clock"
)

const (
	maxShards    = 256
	keysPerShard = 256 // at least, when the table is full: enough to choose a victim from
)

// An Entry is a bucket and whatever else the table's user keeps for it. Without that it is 64 bytes.
// Its exported fields may be used while it is locked. The zero State is a missing key.
type Entry[X any] struct {
	Extra X
	mu    sync.Mutex
	State bucket.State

	keyData *byte // with keyLen, a string in 10 bytes rather than 16
	keyLen  uint16
	idle    uint16 // minutes since the last use, as counted by the sweeper
	Pinned  bool   // the sweeper leaves it, even when it is full
	denied  bool   // it has denied a call
	counted bool   // it is part of the table's size
	removed bool
}

// Key returns the entry's key.
func (e *Entry[X]) Key() string { return unsafe.String(e.keyData, e.keyLen) } //nolint:gosec // both come from one string

// Used records a call on the entry.
func (e *Entry[X]) Used(denied bool) { e.idle, e.denied = 0, e.denied || denied }

// A Table maps keys of at most bucket.MaxKeyLen bytes to entries. It is safe for concurrent use.
//
// Whoever holds a shard's lock never waits for an entry's, so the two cannot deadlock.
type Table[X any] struct {
	seed    maphash.Seed
	shards  []shard[X]
	clock   *clock.Clock
	maxKeys int64

	_    [64]byte // keeps writes to size off the cache line of the fields above
	size atomic.Int64

	sweepMu sync.Mutex
	sweeper *time.Timer   // runs while the table has entries
	swept   time.Duration // the sum of its pauses
	closed  bool
}

// New returns a table of at most maxKeys entries.
func New[X any](maxKeys int, c *clock.Clock) *Table[X] {
	n := min(max(maxKeys/keysPerShard, 1), maxShards)
	return &Table[X]{seed: maphash.MakeSeed(), shards: make([]shard[X], 1<<(bits.Len(uint(n))-1)), clock: c, maxKeys: int64(maxKeys)}
}

// Len returns the number of entries.
func (t *Table[X]) Len() int { return int(t.size.Load()) }

func (t *Table[X]) place(key string) (*shard[X], uint32) {
	h := maphash.String(t.seed, key)
	return &t.shards[h&uint64(len(t.shards)-1)], uint32(h >> 32)
}

// TryLock returns a key's entry, locked and with a state, if that can be had at once. Otherwise it returns nil.
func (t *Table[X]) TryLock(key string) *Entry[X] {
	s, hash := t.place(key)
	// Locking before comparing the key fetches the entry's cache line once, not twice.
	e := s.guess(hash)
	if e == nil || !e.mu.TryLock() {
		return nil
	}
	if e.counted && !e.removed && e.Key() == key {
		return e
	}
	e.mu.Unlock()
	return nil
}

// Lock returns a key's entry, locked. For a missing key that is a new one, which Unlock keeps
// only if it has been given a state.
func (t *Table[X]) Lock(key string) *Entry[X] {
	if e := t.TryLock(key); e != nil {
		return e
	}
	s, hash := t.place(key)
	for e := s.find(hash, key); ; e = nil {
		if e == nil {
			e = s.findOrAdd(hash, key)
		}
		if e.mu.Lock(); !e.removed {
			return e
		}
		e.mu.Unlock()
	}
}

// Unlock undoes Lock. An entry with the zero State leaves the table.
func (t *Table[X]) Unlock(e *Entry[X]) {
	if !e.counted || e.State.Rule == nil {
		t.admitOrRemove(e)
	}
	e.mu.Unlock()
}

// admitOrRemove counts a new entry, evicting another at the cap, or removes an empty one.
func (t *Table[X]) admitOrRemove(e *Entry[X]) {
	keep := e.State.Rule != nil
	s, hash := t.place(e.Key())
	s.mu.Lock()
	defer s.mu.Unlock()
	if keep && (t.grow() || t.evict(s, &e.State)) {
		e.counted, s.newest = true, e
		return
	}
	if e.counted {
		t.size.Add(-1)
	}
	s.remove(s.index(hash, e))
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

// LockAll locks the items' keys and loads their states. It appends their entries, in the same order.
func (t *Table[X]) LockAll(items []bucket.Item, entries []*Entry[X]) []*Entry[X] {
	if len(items) == 1 {
		e := t.Lock(items[0].Key)
		items[0].State = e.State
		return append(entries, e)
	}
	var few [4]int
	order := few[:0]
	for i := range items {
		order, entries = append(order, i), append(entries, nil)
	}
	// In the order of the keys, so that callers cannot deadlock.
	slices.SortFunc(order, func(a, b int) int { return strings.Compare(items[a].Key, items[b].Key) })
	for _, i := range order {
		entries[i] = t.Lock(items[i].Key)
		items[i].State = entries[i].State
	}
	return entries
}

// UnlockAll undoes LockAll.
func (t *Table[X]) UnlockAll(entries []*Entry[X]) {
	for _, e := range entries {
		t.Unlock(e)
	}
}

// Store keeps the state in which a call left a locked entry. As in Redis, a call on the shared
// timeline that leaves a missing key full creates nothing.
func (e *Entry[X]) Store(s *bucket.State, denied bool) {
	if e.counted || s.Rule != nil && (s.Rule.Own || s.Balance != s.Rule.Cap) {
		e.State = *s
		e.Used(denied)
	}
}

// Do runs an op on the table's buckets.
func (t *Table[X]) Do(op *bucket.Op, items []bucket.Item) error {
	var few [4]*Entry[X]
	entries := t.LockAll(items, few[:0])
	err := op.Apply(items)
	for i, e := range entries {
		items[i].Source = bucket.FromLocal
		if err == nil && op.Kind != bucket.Peek {
			e.Store(&items[i].State, items[i].Denied)
		}
	}
	t.UnlockAll(entries)
	return err
}

// All yields every entry, not locked. Entries added or removed meanwhile may or may not appear.
func (t *Table[X]) All(yield func(*Entry[X]) bool) {
	var entries []*Entry[X]
	for i := range t.shards {
		entries = t.shards[i].appendTo(entries[:0])
		for _, e := range entries {
			if !yield(e) {
				return
			}
		}
	}
}

// Visit calls f with an entry from All locked, unless it has left the table. f must leave it a state.
func (e *Entry[X]) Visit(f func()) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.counted && !e.removed {
		f()
	}
}
