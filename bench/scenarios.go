package main

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"
)

// A site is where Redis is.
type site int

const (
	loopback site = iota
	distant       // behind a round trip of 1 ms
	cluster
)

// A scenario is one kind of work. Its first contestant is ours, and is compared with the best of the rest.
type scenario struct {
	name        string
	site        site
	callers     int
	keys        int
	zipf        bool
	drained     bool
	warm        bool    // every key is used once beforehand
	byLatency   bool    // compare p50 and p99 rather than decisions a second
	target      float64 // for the ratio of ours to the best; 0 for none
	contestants []contestant
}

func (s scenario) quota() quota {
	if s.drained {
		return quota{10, time.Second}
	}
	// Nothing is denied, and no bucket refills between calls, so every decision reads and writes state.
	return quota{1_000_000_000, time.Second}
}

func versus(c contestant, peers ...[]contestant) []contestant {
	return append([]contestant{c}, slices.Concat(peers...)...)
}

func scenarios() []scenario {
	peers := slices.Concat([]contestant{redisRate, ululeLimiter, throttledRedis}, pipelined(redisRate), pipelined(ululeLimiter))
	inProcess := []contestant{sethvargo, throttledMemory, timeRateMap}
	list := []scenario{
		{name: "10,000 keys, uniform", callers: 256, keys: 10_000, target: 2, contestants: versus(shared, peers)},
		{name: "A million keys, mostly new", callers: 256, keys: 1_000_000, target: 2, contestants: versus(shared, peers)},
		{name: "10,000 keys, Zipf 1.1", callers: 256, keys: 10_000, zipf: true, target: 3, contestants: versus(shared, peers)},
		{name: "One key", callers: 256, keys: 1, target: 10, contestants: versus(shared, peers)},
		{name: "One drained key, flooded", callers: 256, keys: 1, drained: true, target: 30, contestants: versus(shared, peers)},
		{name: "One key, leased", callers: 256, keys: 1, target: 30, contestants: versus(leased, peers)},
		{name: "Cluster, 10,000 keys", site: cluster, callers: 256, keys: 10_000, target: 1.5, contestants: versus(shared, pipelined(redisRate))},
		{name: "Three limits at once", callers: 256, keys: 10_000, target: 2, contestants: []contestant{allowAll, thrice(redisRate)}},
	}
	for _, where := range []site{loopback, distant} {
		for _, n := range []int{1, 8, 64} {
			list = append(list, scenario{
				name: fmt.Sprintf("%d calling, %s", n, [...]string{"loopback", "1 ms away"}[where]), site: where,
				callers: n, keys: 10_000, byLatency: true, target: 1.1, contestants: []contestant{shared, redisRate},
			})
		}
	}
	return append(list,
		scenario{name: "One bucket, 1 calling", callers: 1, keys: 1, target: 2, contestants: []contestant{oneBucket, timeRate}},
		scenario{name: "One bucket", callers: 256, keys: 1, target: 2, contestants: []contestant{oneBucket, timeRate}},
		scenario{name: "Local, 10,000 keys", callers: 256, keys: 10_000, warm: true, target: 1.5, contestants: versus(local, inProcess)},
		scenario{name: "Local, a million keys", callers: 256, keys: 1_000_000, warm: true, target: 1.5, contestants: versus(local, inProcess)},
		scenario{name: "Fallback against local", callers: 256, keys: 10_000, warm: true, target: 0.5, contestants: []contestant{inFallback, local}},
		scenario{name: "HTTP middleware, local", callers: 256, keys: 10_000, warm: true, target: 2, contestants: []contestant{middleware, httpRate}},
		scenario{name: "Scaling: 100,000 keys", callers: 256, keys: 100_000, warm: true, contestants: versus(shared, pipelined(ululeLimiter))},
		scenario{name: "Scaling: 2,560 calling", callers: 2560, keys: 10_000, contestants: versus(shared, pipelined(ululeLimiter))},
	)
}

func keyName(i int) string { return fmt.Sprintf("user:%07d", i) }

// A workload is the keys, and the order in which callers use them.
type workload struct {
	keys  []string
	order []string
}

func (s scenario) workload() workload {
	w := workload{keys: make([]string, s.keys), order: make([]string, min(s.keys*256, 1<<22))}
	for i := range w.keys {
		w.keys[i] = keyName(i)
	}
	rng := rand.New(rand.NewPCG(1, 1)) //nolint:gosec // seeded on purpose
	zipf := rand.NewZipf(rng, 1.1, 1, uint64(s.keys-1))
	// Each use is a copy, as a key read from a request is. No map can match it by address.
	var text strings.Builder
	text.Grow(len(w.order) * len(w.keys[0]))
	for i := range w.order {
		k := rng.IntN(s.keys)
		if s.zipf {
			k = int(zipf.Uint64())
		}
		text.WriteString(w.keys[k])
		w.order[i] = text.String()[text.Len()-len(w.keys[k]):]
	}
	return w
}
