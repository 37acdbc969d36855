package main

// Calls that arrive by themselves, as a service's requests do, whether or not earlier ones have returned.

import (
	"context"
	"io"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"
)

const (
	lightLoad  = 2000 // calls a second, over the whole fleet
	mostP99    = 5000 // microseconds
	ladderStep = 1.15
)

// arrive makes Poisson arrivals at a rate, each on a random instance. It returns their latencies
// from when each was due, which counts a generator that falls behind, and from when each began.
func arrive(fleet []decide, order []string, perSecond float64, length time.Duration) (fromDue, fromStart []time.Duration, failed bool) {
	rng := rand.New(rand.NewPCG(2, 2)) //nolint:gosec // seeded on purpose
	n := max(int(perSecond*length.Seconds()), 1)
	fromDue, fromStart = make([]time.Duration, n), make([]time.Duration, n)
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	var failures atomic.Int64
	var wg sync.WaitGroup
	start, next := time.Now(), time.Duration(0)
	for i := range n {
		next += time.Duration(rng.ExpFloat64() / perSecond * 1e9)
		due, d := next, fleet[rng.IntN(len(fleet))]
		if early := due - time.Since(start); early > 0 {
			nap(early)
		}
		wg.Go(func() {
			began := time.Since(start)
			if ok, _ := d(ctx, order[i%len(order)]); !ok {
				failures.Add(1)
			}
			ended := time.Since(start)
			fromDue[i], fromStart[i] = ended-due, ended-began
		})
	}
	wg.Wait()
	return fromDue, fromStart, failures.Load() > 0
}

// warmFleet opens a scenario's fleet and its connections.
func (r *rig) warmFleet(s scenario, w workload, c contestant, length time.Duration) ([]decide, func()) {
	fleet, closeAll := r.open(c, s.site, s.shape, s.quota())
	arrive(fleet, w.order, 5*lightLoad, length/2)
	return fleet, closeAll
}

// atLightLoad measures latency when nothing queues.
func (r *rig) atLightLoad(s scenario, w workload, c contestant, length time.Duration) sample {
	fleet, closeAll := r.warmFleet(s, w, c, 4*length)
	defer closeAll()
	_, latencies, failed := arrive(fleet, w.order, lightLoad, 4*length)
	return sample{perSecond: lightLoad, p50: quantile(latencies, 0.5), p99: quantile(latencies, 0.99), wrong: failed}
}

// highestLoad raises the load until p99 has been too high twice running, and returns the last that was not.
func (r *rig) highestLoad(s scenario, w workload, c contestant, length time.Duration) (best sample) {
	fleet, closeAll := r.warmFleet(s, w, c, length)
	defer closeAll()
	for load, misses := 15_000.0, 0; misses < 2; load *= ladderStep {
		latencies, _, failed := arrive(fleet, w.order, load, length/2)
		if p99 := quantile(latencies, 0.99); p99 < mostP99 && !failed {
			best, misses = sample{perSecond: load, p50: quantile(latencies, 0.5), p99: p99}, 0
		} else {
			misses++
		}
	}
	return best
}

func (r *rig) openLoop(out io.Writer, peers func([]contestant) []contestant, rounds int, length time.Duration) {
	s := scenario{name: "Highest load with p99 under 5 ms, 32 instances", shape: typical, keys: 10_000, target: 1.5, contestants: peers(versus(shared, redisPeers))}
	w := s.workload()
	highest := interleave(s, rounds, func(c contestant) sample { return r.highestLoad(s, w, c, length) })
	highest.printDetail(out)
	printSummary(out, []result{highest})

	printf(out, "| 2,000 calls a second on 32 instances | p50 µs | Against redis_rate | p99 µs | Against redis_rate | Target |\n|---|--:|--:|--:|--:|---|\n")
	s.contestants = []contestant{shared, redisRate}
	for where, name := range []string{loopback: "Loopback", distant: "1 ms away"} {
		s.site = site(where)
		res := interleave(s, rounds, func(c contestant) sample { return r.atLightLoad(s, w, c, length) })
		met := max(middle(res.ratios(1, p50)), middle(res.ratios(1, p99))) <= 1.1 && !res.medians[0].wrong
		printf(out, "| %s | %s | %s | %s | %s | at most 1.1x: %s |\n", name, short(res.medians[0].p50), res.spread(1, p50), short(res.medians[0].p99), res.spread(1, p99), verdict(met))
	}
	printf(out, "\n")
}
