package main

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/servers"
)

var errWrongSource = errors.New("decided by the wrong backend")

// A sample is one contestant's run, or the median of several.
type sample struct {
	perSecond float64
	p50, p99  float64 // microseconds
	redisCPU  float64 // microseconds a decision
	allocs    float64 // a decision
	failed    float64 // share of calls that ended in an error; they do not count as decisions
	wrong     bool    // it admitted too many or too few
}

type tally struct {
	decided, admitted, failed int
	latencies                 []time.Duration
}

// drive calls a fleet from many goroutines for a time. It times one call in stride.
func drive(fleet []decide, callers int, order []string, length time.Duration, stride int) (total tally, took time.Duration) {
	var stop atomic.Bool
	var mu sync.Mutex
	var wg sync.WaitGroup
	start := time.Now()
	for c := range callers {
		wg.Go(func() {
			ctx, cancel := context.WithCancel(context.Background()) // as a server's requests have
			defer cancel()
			var t tally
			d := fleet[c%len(fleet)]
			for i, untimed := len(order)*c/callers, c%stride; !stop.Load(); i++ {
				if i == len(order) {
					i = 0
				}
				var before time.Duration
				if untimed == 0 {
					before = time.Since(start)
				}
				ok, err := d(ctx, order[i])
				if untimed--; untimed < 0 {
					now := time.Since(start)
					t.latencies, untimed = append(t.latencies, now-before), stride-1
					if now > length {
						stop.Store(true)
					}
				}
				t.count(ok, err)
			}
			mu.Lock()
			defer mu.Unlock()
			total = tally{total.decided + t.decided, total.admitted + t.admitted, total.failed + t.failed, append(total.latencies, t.latencies...)}
		})
	}
	wg.Wait()
	return total, time.Since(start)
}

func (t *tally) count(ok bool, err error) {
	if err != nil {
		t.failed++
		return
	}
	if t.decided++; ok {
		t.admitted++
	}
}

// useEach makes one call on each key.
func useEach(d decide, keys []string) {
	var wg sync.WaitGroup
	for part := range slices.Chunk(keys, len(keys)/64+1) {
		wg.Go(func() {
			for _, key := range part {
				must(d(context.Background(), key))
			}
		})
	}
	wg.Wait()
}

// measure runs one contestant on an empty Redis, after a warm-up that opens its connections.
func (r *rig) measure(s scenario, w workload, c contestant, length time.Duration) sample {
	nodes, q, opened := r.nodes(s.site), s.quota(), time.Now()
	fleet, closeAll := r.open(c, s.site, s.shape, q)
	defer closeAll()
	if s.warm {
		useEach(fleet[0], w.keys)
	}
	warmOrder := w.order[:min(len(w.order), 100_000)]
	if c.name == leased.name { // long enough for leases to end and be renewed
		length, warmOrder = 6*length, w.order
	}
	batch := 1
	if c.name == ceilingName {
		batch = s.ceilingBatch()
	}
	warmUp, _ := drive(fleet, s.callers()/batch, warmOrder, length/2, 16)
	runtime.GC()

	stride := 1 + warmUp.decided/25_000
	cpu, allocs := redisCPU(nodes), mallocs()
	t, took := drive(fleet, s.callers()/batch, w.order, length, stride)
	cpu, allocs = redisCPU(nodes)-cpu, mallocs()-allocs

	wrong := t.admitted != t.decided
	if s.drained {
		n := warmUp.admitted + t.admitted
		wrong = n < q.burst || n > q.burst+int(time.Since(opened)/q.every)
	}
	n := float64(max(t.decided*batch, 1))
	return sample{n / took.Seconds(), quantile(t.latencies, 0.5), quantile(t.latencies, 0.99), cpu * 1e6 / n, allocs / n, float64(t.failed) / (n + float64(t.failed)), wrong}
}

// quantile returns microseconds. It sorts the latencies.
func quantile(latencies []time.Duration, q float64) float64 {
	slices.Sort(latencies)
	return latencies[int(q*float64(len(latencies)))].Seconds() * 1e6
}

func redisCPU(nodes []*servers.Redis) float64 {
	return info(nodes, "used_cpu_sys") + info(nodes, "used_cpu_user")
}

func mallocs() float64 {
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return float64(m.Mallocs)
}

func middle(values []float64) float64 {
	slices.Sort(values)
	return values[len(values)/2]
}

// median takes the median of each figure, and is wrong if any run was.
func median(runs []sample) sample {
	of := func(figure func(sample) float64) float64 {
		var values []float64
		for _, s := range runs {
			values = append(values, figure(s))
		}
		return middle(values)
	}
	return sample{
		of(perSecond), of(p50), of(p99), of(func(s sample) float64 { return s.redisCPU }),
		of(func(s sample) float64 { return s.allocs }), of(func(s sample) float64 { return s.failed }),
		slices.ContainsFunc(runs, func(s sample) bool { return s.wrong }),
	}
}

// interleave measures each contestant once a round, starting each round with another.
func interleave(s scenario, rounds int, measure func(contestant) sample) result {
	res := result{scenario: s, runs: make([][]sample, len(s.contestants))}
	for round := range rounds {
		for i := range s.contestants {
			i = (i + round) % len(s.contestants)
			res.runs[i] = append(res.runs[i], measure(s.contestants[i]))
		}
	}
	for _, samples := range res.runs {
		res.medians = append(res.medians, median(samples))
	}
	return res
}
