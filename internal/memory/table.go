// Package memory is a bounded table of buckets in this process.
//
// It is a hand-made hash table because a Go map can neither hold a bucket in under 100 bytes
// nor be sampled or swept a little at a time.
package memory

import (
	"hash/maphash"
	"math/bits"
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
)

// An Entry is a bucket and whatever else the table's user keeps for it.
// A pointer to one is good until the next Put or Unlock.
type Entry[X any] struct {
	Extra  X
	key    string
	State  bucket.State
	idle   uint32 // seconds since the last use, as counted by the sweeper
	denied bool   // it has denied a call
	Pinned bool   // the sweeper leaves it, even when it is full
}

// A Table maps keys to entries. It is safe for concurrent use.
type Table[X any] struct {
	seed    maphash.Seed
	shards  []shard[X]
	clock   *clock.Clock
	maxKeys int64

	_    [64]byte // keeps writes to size off the cache line of the fields above
	size atomic.Int64

	sweepMu sync.Mutex
	sweeper *time.Timer // runs while the table has entries
	closed  bool
}

// New returns a table of at most maxKeys entries.
func New[X any](maxKeys int, c *clock.Clock) *Table[X] {
	n := min(max(maxKeys/keysPerShard, 1), maxShards)
	return &Table[X]{seed: maphash.MakeSeed(), shards: make([]shard[X], 1<<(bits.Len(uint(n))-1)), clock: c, maxKeys: int64(maxKeys)}
}

// Len returns the number of entries.
func (t *Table[X]) Len() int { return int(t.size.Load()) }

// A Ref is a key's place in the table.
type Ref struct {
	hash  uint32 // never 0
	shard uint32
}

func (t *Table[X]) ref(key string) Ref {
	h := maphash.String(t.seed, key)
	return Ref{hash: uint32(h>>32) | 1, shard: uint32(h) & uint32(len(t.shards)-1)}
}

// Lock locks a key and returns its place and its entry, which is nil for a missing key.
func (t *Table[X]) Lock(key string) (Ref, *Entry[X]) {
	ref := t.ref(key)
	s := &t.shards[ref.shard]
	s.mu.Lock()
	return ref, s.find(ref.hash, key)
}

// Unlock undoes Lock.
func (t *Table[X]) Unlock(ref Ref) { t.shards[ref.shard].mu.Unlock() }

// LockAll locks the items' keys at once and loads their states. It appends their places to refs.
func (t *Table[X]) LockAll(items []bucket.Item, refs []Ref) []Ref {
	for i := range items {
		refs = append(refs, t.ref(items[i].Key))
	}
	t.eachShard(refs, (*sync.Mutex).Lock)
	for i := range items {
		items[i].State = bucket.State{}
		if e := t.Get(refs[i], items[i].Key); e != nil {
			items[i].State = e.State
		}
	}
	return refs
}

// UnlockAll undoes LockAll.
func (t *Table[X]) UnlockAll(refs []Ref) { t.eachShard(refs, (*sync.Mutex).Unlock) }

// eachShard visits each shard once and in one order, so that callers cannot deadlock.
func (t *Table[X]) eachShard(refs []Ref, f func(*sync.Mutex)) {
	var set [maxShards / 64]uint64
	for _, ref := range refs {
		set[ref.shard/64] |= 1 << (ref.shard % 64)
	}
	for i, word := range set {
		for ; word != 0; word &= word - 1 {
			f(&t.shards[i*64+bits.TrailingZeros64(word)].mu)
		}
	}
}

// Get returns the entry of a locked key, or nil.
func (t *Table[X]) Get(ref Ref, key string) *Entry[X] { return t.shards[ref.shard].find(ref.hash, key) }

// Put stores the state of a locked key. The zero state removes the key. It returns the entry,
// or nil if there is none.
func (t *Table[X]) Put(ref Ref, key string, state bucket.State) *Entry[X] {
	s := &t.shards[ref.shard]
	i := s.index(ref.hash, key)
	switch {
	case state.Rule == nil:
		if i >= 0 {
			s.remove(i)
			t.size.Add(-1)
		}
		return nil
	case i < 0:
		if !t.makeRoom(s, state) {
			return nil
		}
		i = s.insert(ref.hash, strings.Clone(key))
	}
	e := &s.entries[i]
	e.State, e.idle = state, 0
	return e
}

// makeRoom counts a new entry, or at the cap evicts one of the shard's in exchange.
func (t *Table[X]) makeRoom(s *shard[X], newcomer bucket.State) bool {
	for n := t.size.Load(); n < t.maxKeys; n = t.size.Load() {
		if t.size.CompareAndSwap(n, n+1) {
			if n == 0 {
				t.startSweeper()
			}
			return true
		}
	}
	if s.used == 0 {
		return false
	}
	s.remove(s.victim(newcomer, t.clock.Now()))
	return true
}

// Used records a call on the entry, which may be nil.
func (e *Entry[X]) Used(granted bool) {
	if e != nil {
		e.idle, e.denied = 0, e.denied || !granted
	}
}

// Do runs an op on the table's buckets.
func (t *Table[X]) Do(op *bucket.Op, items []bucket.Item) error {
	var few [4]Ref
	refs := t.LockAll(items, few[:0])
	defer t.UnlockAll(refs)
	if err := op.Apply(items); err != nil {
		return err
	}
	for i := range items {
		it := &items[i]
		if it.Source = bucket.FromLocal; op.Kind == bucket.Peek {
			continue
		}
		// As in Redis, a call that leaves a missing key full creates nothing.
		if s := it.State; s.Rule == nil || s.Rule.Own || s.Balance != s.Rule.Cap || t.Get(refs[i], it.Key) != nil {
			t.Put(refs[i], it.Key, s).Used(!it.Denied)
		}
	}
	return nil
}

// Range calls visit for every entry, with its key locked, and calls between with no lock held
// after each part of the table.
func (t *Table[X]) Range(visit func(key string, e *Entry[X]), between func()) {
	for i := range t.shards {
		s := &t.shards[i]
		s.mu.Lock()
		for j, hash := range s.hashes {
			if hash != 0 {
				visit(s.entries[j].key, &s.entries[j])
			}
		}
		s.mu.Unlock()
		between()
	}
}
