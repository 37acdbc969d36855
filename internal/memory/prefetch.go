package memory

import "runtime"

const prefetchGroup = 32

// Prefetch makes it quicker to Lock n keys, and changes nothing. Finding a key in a table that has
// left the processor's cache is a chain of reads from memory. Here the keys' chains advance side by side.
func (t *Table[X]) Prefetch(n int, key func(i int) string) {
	var read byte
	for first := 0; first < n-1; first += prefetchGroup { // one key alone gains nothing
		var shards [prefetchGroup]*shard[X]
		var hashes [prefetchGroup]uint32
		group := min(n-first, prefetchGroup)
		for i := range group {
			shards[i], hashes[i] = t.place(key(first + i))
		}
		for i := range group {
			if ss := shards[i].load(); len(ss) > 0 {
				ss[ss.home(hashes[i])].hash.Load()
			}
		}
		for i := range group {
			if e := shards[i].guess(hashes[i]); e != nil && e.keyLen > 0 {
				read += *e.keyData // which needs no lock, since an entry's key never changes
			}
		}
	}
	runtime.KeepAlive(read) // or the compiler would drop the reads
}
