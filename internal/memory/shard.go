package memory

import "sync"

// A shard is an open-addressed hash table with linear probing. It grows by a quarter at a time,
// so it stays between 70% and 87% full.
type shard[X any] struct {
	mu      sync.Mutex
	hashes  []uint32 // 0 marks a free slot
	entries []Entry[X]
	used    int32
	newest  int32 // the slot of the entry inserted last, or of a neighbour once that is gone
}

func (s *shard[X]) home(hash uint32) int { return int(uint64(hash) * uint64(len(s.hashes)) >> 32) }

func (s *shard[X]) next(i int) int {
	if i++; i < len(s.hashes) {
		return i
	}
	return 0
}

// index returns the slot of a key, or -1.
func (s *shard[X]) index(hash uint32, key string) int {
	if s.used > 0 {
		for i := s.home(hash); s.hashes[i] != 0; i = s.next(i) {
			if s.hashes[i] == hash && s.entries[i].key == key {
				return i
			}
		}
	}
	return -1
}

func (s *shard[X]) find(hash uint32, key string) *Entry[X] {
	if i := s.index(hash, key); i >= 0 {
		return &s.entries[i]
	}
	return nil
}

// insert adds a key that is not in the shard and returns its slot.
func (s *shard[X]) insert(hash uint32, key string) int {
	if int(s.used+1)*8 > len(s.hashes)*7 {
		s.resize()
	}
	i := s.claim(hash)
	s.entries[i].key = key
	s.used++
	s.newest = int32(i)
	return i
}

func (s *shard[X]) claim(hash uint32) int {
	i := s.home(hash)
	for s.hashes[i] != 0 {
		i = s.next(i)
	}
	s.hashes[i] = hash
	return i
}

// resize fits the arrays to the number of entries.
func (s *shard[X]) resize() {
	hashes, entries, newest := s.hashes, s.entries, int(s.newest)
	n := int(s.used)*10/7 + 4
	s.hashes, s.entries, s.newest = make([]uint32, n), make([]Entry[X], n), 0
	for i, hash := range hashes {
		if hash != 0 {
			j := s.claim(hash)
			s.entries[j] = entries[i]
			if i == newest {
				s.newest = int32(j)
			}
		}
	}
}

// remove frees a slot and moves later entries back over it, so that probes need no tombstones.
func (s *shard[X]) remove(hole int) {
	for i := s.next(hole); s.hashes[i] != 0; i = s.next(i) {
		home := s.home(s.hashes[i])
		if stays := hole < home && home <= i || i < hole && (hole < home || home <= i); stays {
			continue
		}
		s.hashes[hole], s.entries[hole] = s.hashes[i], s.entries[i]
		if int(s.newest) == i {
			s.newest = int32(hole)
		}
		hole = i
	}
	s.hashes[hole], s.entries[hole] = 0, Entry[X]{}
	s.used--
}
