package memory

import (
	"math/rand/v2"
	"strconv"
	"sync"
	"testing"
	"unsafe"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/clock"
)

func TestEntryFillsOneCacheLine(t *testing.T) {
	if size := unsafe.Sizeof(Entry[struct{}]{}); size > 64 {
		t.Errorf("an entry is %d bytes", size)
	}
}

// Each goroutine checks its own keys against a map, while the others move them about and prefetch them.
func TestTableIsAMap(t *testing.T) {
	table := New[struct{}](1000, clock.NewManual(nil), nil)
	defer table.Close()
	rule := &bucket.Rule{Cap: bucket.Amount{Whole: 1}, Gain: 1, Unit: 1}
	var wg sync.WaitGroup
	var models [4]map[string]int64
	for g := range models {
		model := map[string]int64{}
		models[g] = model
		wg.Go(func() {
			rng := rand.New(rand.NewPCG(uint64(g), 0))
			for i := range int64(50_000) {
				if i%100 == 0 {
					table.Prefetch(rng.IntN(3*prefetchGroup), func(int) string { return strconv.Itoa(rng.IntN(1000)) })
				}
				key := strconv.Itoa(rng.IntN(200)*len(models) + g)
				e := table.Lock(key)
				if e.Load().Due != model[key] {
					t.Errorf("key %s holds %d, want %d", key, e.Load().Due, model[key])
				}
				if rng.IntN(2) == 0 {
					e.Store(&bucket.State{Rule: rule, Due: i}, false)
					model[key] = i
				} else {
					e.Store(&bucket.State{}, false)
					delete(model, key)
				}
				table.Unlock(e)
			}
		})
	}
	wg.Wait()
	var listed, want int
	table.Each(func(*Entry[struct{}]) { listed++ })
	for _, model := range models {
		want += len(model)
	}
	if listed != want || table.Len() != want {
		t.Errorf("Each visits %d entries and Len is %d, want %d", listed, table.Len(), want)
	}
}
