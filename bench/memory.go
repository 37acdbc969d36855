package main

import (
	"context"
	"fmt"
	"io"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
)

func heap() float64 {
	runtime.GC()
	runtime.GC() // what was in a sync.Pool survives the first
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc)
}

// memoryPerKey prints what a used bucket costs, in Redis with its key and in process without it.
func (r *rig) memoryPerKey(w io.Writer) {
	q, nodes := quota{100, 36 * time.Second}, r.nodes(loopback)
	printf(w, "| Memory for each key | Keys | Bytes |\n|---|--:|--:|\n")
	each := func(where string, n int, used func() float64, less int, cs ...contestant) {
		keys := scenario{keys: n}.workload().keys
		for _, c := range cs {
			flush(nodes)
			client := r.client(loopback, 64)
			d, closeIt := c.open(client, q)
			before := used()
			useEach(d, keys)
			printf(w, "| %s: %s | %d | %.0f |\n", where, c.name, n, (used()-before)/float64(n)-float64(less))
			runtime.KeepAlive(d)
			closeIt()
			check(client.Close())
		}
		runtime.KeepAlive(keys)
	}
	each("Redis", 200_000, func() float64 { return info(nodes, "used_memory") - info(nodes, "mem_clients_normal") }, 0, shared, redisRate, ululeLimiter)
	for _, n := range []int{10_000, 1_000_000} {
		each("Process", n, heap, len(keyName(0)), local) // it keeps a copy of the key, and the peers keep the caller's
		each("Process", n, heap, 0, sethvargo, throttledMemory, timeRateMap)
	}
}

// soak uses a shared and a local limiter.
func (r *rig) soak(w io.Writer, length time.Duration) {
	client := r.client(loopback, 64)
	// The shared buckets expire. The local ones outlast the run, so only the bound on keys holds them down.
	inRedis, closeShared := shared.open(client, quota{100, time.Second})
	defer closeShared()
	inProcess, closeLocal := local.open(client, quota{100, time.Hour})
	defer closeLocal()
	r.useNewKeys(w, length, "Live heap", heap, inRedis, inProcess)
}

// soakServer uses buckets that last long enough for the server to reach its bound on keys.
func (r *rig) soakServer(w io.Writer, length time.Duration) {
	s, stop := ourServer.start(r.single.Addr, quota{100, 36 * time.Second})
	defer stop()
	d, disconnect := inGRPC(1)(s)
	defer disconnect()
	r.useNewKeys(w, length, "The server's resident memory", func() float64 { return s.metric("process_resident_memory_bytes") }, d)
}

// useNewKeys gives limiters a new key on every call, and prints the memory as it goes.
func (r *rig) useNewKeys(w io.Writer, length time.Duration, what string, used func() float64, limiters ...decide) {
	var calls atomic.Int64
	var wg sync.WaitGroup
	ctx, stop := context.WithCancel(context.Background())
	for range 256 {
		wg.Go(func() {
			for ctx.Err() == nil {
				key := "user:" + strconv.FormatInt(calls.Add(1), 10)
				for _, d := range limiters {
					_, _ = d(ctx, key) // only the memory matters
				}
			}
		})
	}
	printf(w, "| Time | New keys so far | %s, MB | Redis, MB |\n|--:|--:|--:|--:|\n", what)
	start := time.Now()
	for i := range 5 {
		at := length * time.Duration(i+1) / 5
		time.Sleep(at - time.Since(start))
		printf(w, "| %v | %d | %.0f | %.0f |\n", at, calls.Load(), used()/1e6, info(r.nodes(loopback), "used_memory")/1e6)
	}
	stop()
	wg.Wait()
}

func printf(w io.Writer, format string, args ...any) { must(fmt.Fprintf(w, format, args...)) }
