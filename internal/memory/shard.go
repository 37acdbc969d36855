package memory

import (
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"
)

// A shard is an open-addressed hash table with linear probing. Changing it takes its lock.
// Reading takes none, and so may miss an entry that is being moved or find one just removed.
type shard[X any] struct {
	slots atomic.Pointer[slots[X]]

	mu     sync.Mutex
	used   int
	newest *Entry[X] // the entry counted last
}

type slots[X any] []slot[X]

type slot[X any] struct {
	entry atomic.Pointer[Entry[X]]
	hash  atomic.Uint32
}

func (ss slots[X]) home(hash uint32) int { return int(uint64(hash) * uint64(len(ss)) >> 32) }

func (ss slots[X]) next(i int) int {
	if i++; i < len(ss) {
		return i
	}
	return 0
}

func (ss slots[X]) add(hash uint32, e *Entry[X]) {
	i := ss.home(hash)
	for ss[i].entry.Load() != nil {
		i = ss.next(i)
	}
	ss[i].hash.Store(hash)
	ss[i].entry.Store(e)
}

func (s *shard[X]) load() slots[X] {
	if ss := s.slots.Load(); ss != nil {
		return *ss
	}
	return nil
}

// guess returns the first entry with a hash.
func (s *shard[X]) guess(hash uint32) *Entry[X] {
	ss := s.load()
	for i, left := ss.home(hash), len(ss); left > 0; i, left = ss.next(i), left-1 {
		if e := ss[i].entry.Load(); e == nil || ss[i].hash.Load() == hash {
			return e
		}
	}
	return nil
}

func (s *shard[X]) findOrAdd(hash uint32, key string) *Entry[X] {
	s.mu.Lock()
	defer s.mu.Unlock()
	ss := s.load()
	for i := ss.home(hash); len(ss) > 0 && ss[i].entry.Load() != nil; i = ss.next(i) {
		if e := ss[i].entry.Load(); ss[i].hash.Load() == hash && e.Key() == key {
			return e
		}
	}
	if s.used++; s.used*4 > len(ss)*3 {
		s.resize()
	}
	// A copy, since the caller's key may be part of something large.
	e := &Entry[X]{keyData: unsafe.StringData(strings.Clone(key)), keyLen: uint16(len(key))} //nolint:gosec // see Entry
	s.load().add(hash, e)
	return e
}

// resize leaves the slots 57% full. They grow again at 75%.
func (s *shard[X]) resize() {
	old, ss := s.load(), make(slots[X], s.used*7/4+1)
	for i := range old {
		if e := old[i].entry.Load(); e != nil {
			ss.add(old[i].hash.Load(), e)
		}
	}
	s.slots.Store(&ss)
}

// index returns the slot of an entry that is in the shard.
func (s *shard[X]) index(hash uint32, e *Entry[X]) int {
	ss := s.load()
	i := ss.home(hash)
	for ss[i].entry.Load() != e {
		i = ss.next(i)
	}
	return i
}

// remove frees the slot of a locked entry and moves later ones back over it, so that probes need no tombstones.
func (s *shard[X]) remove(hole int) {
	ss := s.load()
	e := ss[hole].entry.Load()
	if e.removed = true; s.newest == e {
		s.newest = nil
	}
	for i := ss.next(hole); ss[i].entry.Load() != nil; i = ss.next(i) {
		hash := ss[i].hash.Load()
		if home := ss.home(hash); hole < home && home <= i || i < hole && (hole < home || home <= i) {
			continue // its home is after the hole
		}
		ss[hole].hash.Store(hash)
		ss[hole].entry.Store(ss[i].entry.Load())
		hole = i
	}
	ss[hole].entry.Store(nil)
	s.used--
}

func (s *shard[X]) appendTo(entries []*Entry[X]) []*Entry[X] {
	s.mu.Lock()
	defer s.mu.Unlock()
	ss := s.load()
	for i := range ss {
		if e := ss[i].entry.Load(); e != nil {
			entries = append(entries, e)
		}
	}
	return entries
}
