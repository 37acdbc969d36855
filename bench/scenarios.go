package main

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A site is where Redis is.
type site int

const (
	loopback site = iota
	distant       // behind a round trip of 1 ms
	cluster
	ring
)

// A shape is a fleet: so many instances, each with its own client and so many callers.
type shape struct{ instances, each int }

func (s shape) callers() int { return s.instances * s.each }

func (s shape) String() string { return fmt.Sprintf("%d x %d", s.instances, s.each) }

var (
	alone       = shape{1, 1}
	oneInstance = shape{1, 256}
	typical     = shape{32, 16}
	shapes      = []shape{{64, 4}, typical, {8, 32}, oneInstance}
)

// A scenario is one kind of work. Its first contestant is ours, and is compared with the best of the rest.
type scenario struct {
	name string
	site site
	shape
	keys        int
	zipf        bool
	drained     bool
	warm        bool    // every key is used once beforehand
	ceiling     bool    // measure that too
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

// The peers that can come first on a busy Redis. throttled and plain ulule/limiter are in the last scenario for scale.
var redisPeers = slices.Concat([]contestant{redisRate}, pipelined(redisRate), pipelined(ululeLimiter))

func scenarios() (list []scenario) {
	const keys = 10_000
	inProcess, ours := []contestant{sethvargo, throttledMemory, timeRateMap}, versus(shared, redisPeers)
	for _, s := range shapes {
		list = append(list, scenario{name: "Uniform, " + s.String(), shape: s, keys: keys, ceiling: true, target: 2, contestants: ours})
	}
	for _, s := range shapes {
		list = append(list, scenario{name: "Uniform, 1 ms away, " + s.String(), site: distant, shape: s, keys: keys, ceiling: true, target: 2, contestants: ours})
	}
	for _, s := range shapes {
		list = append(list, scenario{name: "Zipf, " + s.String(), shape: s, keys: keys, zipf: true, ceiling: true, target: 2, contestants: ours})
	}
	list[len(list)-1].target = 3
	for _, s := range shapes[:3] {
		list = append(list, scenario{name: "Zipf, leased, " + s.String(), shape: s, keys: keys, zipf: true, target: 5, contestants: versus(leased, redisPeers)})
	}
	sharded := shape{8, 32}
	return append(list,
		scenario{name: "Ring, 8 x 32", site: ring, shape: sharded, keys: keys, target: 2, contestants: []contestant{shared, redisRate, ululeLimiter}}, // it has no AutoPipeline
		scenario{name: "Cluster, 8 x 32", site: cluster, shape: sharded, keys: keys, ceiling: true, target: 1.5, contestants: ours},
		scenario{name: "Cluster with hash tags, 8 x 32", site: cluster, shape: sharded, keys: keys, target: 1.5, contestants: versus(tagged, redisPeers)},
		scenario{name: "A million keys, mostly new, 32 x 16", shape: typical, keys: 1_000_000, ceiling: true, target: 1.5, contestants: ours},
		scenario{name: "One key, 32 x 16", shape: typical, keys: 1, contestants: ours},
		scenario{name: "One drained key, flooded, 32 x 16", shape: typical, keys: 1, drained: true, contestants: ours},
		scenario{name: "Three limits at once, 32 x 16", shape: typical, keys: keys, target: 2, contestants: []contestant{allowAll, thrice(redisRate)}},
		scenario{name: "100,000 limits against one", shape: oneInstance, keys: 100_000, warm: true, target: 0.8, contestants: []contestant{manyLimits, shared}},
		scenario{name: "A quota against a plain limit, 32 x 16", shape: typical, keys: keys, target: 0.83, contestants: []contestant{monthly, shared}},
		scenario{name: "A quota against a plain limit, alone", shape: alone, keys: 1000, target: 0.83, contestants: []contestant{monthly, shared}},
		scenario{name: "A quota against a plain limit, local", shape: oneInstance, keys: keys, warm: true, target: 0.83, contestants: []contestant{localMonthly, local}},
		scenario{name: "A lone caller", shape: alone, keys: 1000, target: 1, contestants: []contestant{shared, redisRate, handedOver(redisRate)}},
		scenario{name: "A lone caller, 1 ms away", site: distant, shape: alone, keys: keys, target: 1, contestants: []contestant{shared, redisRate}},
		scenario{name: "8 callers, 1 ms away", site: distant, shape: shape{1, 8}, keys: keys, contestants: []contestant{shared, redisRate}},
		scenario{name: "One bucket, 1 calling", shape: alone, keys: 1, target: 2, contestants: []contestant{oneBucket, timeRate}},
		scenario{name: "One bucket", shape: oneInstance, keys: 1, target: 2, contestants: []contestant{oneBucket, timeRate}},
		scenario{name: "Local, 10,000 keys", shape: oneInstance, keys: keys, warm: true, target: 1.5, contestants: versus(local, inProcess)},
		scenario{name: "Local, a million keys", shape: oneInstance, keys: 1_000_000, warm: true, target: 1.5, contestants: versus(local, inProcess)},
		scenario{name: "Fallback against local", shape: oneInstance, keys: keys, warm: true, target: 0.5, contestants: []contestant{inFallback, local}},
		scenario{name: "HTTP middleware, local", shape: oneInstance, keys: keys, warm: true, target: 2, contestants: []contestant{middleware, httpRate}},
		scenario{name: "HTTP middleware, 10 rules", shape: oneInstance, keys: keys, warm: true, contestants: []contestant{underRules(10, 10), httpRate}},
		scenario{name: "HTTP middleware, 1,000 rules against 10", shape: oneInstance, keys: keys, warm: true, target: 0.5, contestants: []contestant{underRules(1000, 10), underRules(10, 10)}},
		scenario{name: "HTTP middleware, 10,000 overrides against 10", shape: oneInstance, keys: keys, warm: true, target: 0.5, contestants: []contestant{underRules(10, 10_000), underRules(10, 10)}},
		scenario{name: "Peers without pipelining, 32 x 16", shape: typical, keys: keys, contestants: []contestant{shared, redisRate, ululeLimiter, throttledRedis}},
	)
}

func keyName(i int) string { return fmt.Sprintf("user:%07d", i) }

func keyNumber(key string) int { return must(strconv.Atoi(strings.TrimPrefix(key, "user:"))) }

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
