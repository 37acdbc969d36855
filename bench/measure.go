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

// drive calls decide from many goroutines for a time. It times one call in stride.
func drive(d decide, callers int, order []string, length time.Duration, stride int) (total tally, took time.Duration) {
	var stop atomic.Bool
	var mu sync.Mutex
	var wg sync.WaitGroup
	start := time.Now()
	for c := range callers {
		wg.Go(func() {
			ctx, cancel := context.WithCancel(context.Background()) // as a server's requests have
			defer cancel()
			var t tally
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
	nodes := r.nodes(s.site)
	client := r.client(s.site, s.callers)
	defer func() { _ = client.Close() }() // one contestant closes it itself
	flush(nodes)
	q, opened := s.quota(), time.Now()
	d, closeIt := c.open(client, q)
	defer closeIt()
	if s.warm {
		useEach(d, w.keys)
	}
	warmUp, _ := drive(d, s.callers, w.order[:min(len(w.order), 10_000)], length/10, 16)
	runtime.GC()

	stride := 1
	if !s.byLatency {
		stride = 1 + warmUp.decided/5000
	}
	cpu, allocs := redisCPU(nodes), mallocs()
	t, took := drive(d, s.callers, w.order, length, stride)
	cpu, allocs = redisCPU(nodes)-cpu, mallocs()-allocs

	wrong := t.admitted != t.decided
	if s.drained {
		n := warmUp.admitted + t.admitted
		wrong = n < q.burst || n > q.burst+int(time.Since(opened)/q.every)
	}
	slices.Sort(t.latencies)
	quantile := func(q float64) float64 { return t.latencies[int(q*float64(len(t.latencies)))].Seconds() * 1e6 }
	n := float64(max(t.decided, 1))
	return sample{n / took.Seconds(), quantile(0.5), quantile(0.99), cpu * 1e6 / n, allocs / n, float64(t.failed) / (n + float64(t.failed)), wrong}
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

// run interleaves the contestants, starting each round with another.
func (r *rig) run(s scenario, rounds int, length time.Duration) result {
	w, runs := s.workload(), make([][]sample, len(s.contestants))
	for round := range rounds {
		for i := range s.contestants {
			i = (i + round) % len(s.contestants)
			runs[i] = append(runs[i], r.measure(s, w, s.contestants[i], length))
		}
	}
	res := result{scenario: s, runs: runs}
	for _, samples := range runs {
		res.medians = append(res.medians, median(samples))
	}
	return res
}
