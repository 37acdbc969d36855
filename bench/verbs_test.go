package main

// Each verb and adapter on its own, for which there is no peer.

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/grpclimit"
	"github.com/tokenbucket/tokenbucket/httplimit"
	"github.com/tokenbucket/tokenbucket/internal/servers"
	"github.com/tokenbucket/tokenbucket/promlimit"
)

var (
	ctx    = context.Background()
	plenty = quota{1_000_000_000, time.Second}.limit()
	keys   = scenario{keys: 10_000}.workload().keys
)

// onEach runs a benchmark on a local limiter, on one that uses a real Redis, and on a fleet of 32.
func onEach(b *testing.B, run func(*testing.B, []*tokenbucket.Limiter)) {
	servers.Require(b, servers.Binary())
	r := newRig()
	defer r.close()
	for i, name := range []string{"local", "redis", "fleet"} {
		b.Run(name, func(b *testing.B) {
			var fleet []*tokenbucket.Limiter
			for range []int{0, 1, 32}[i] {
				client := r.client(loopback, 0)
				b.Cleanup(func() { check(client.Close()) })
				fleet = append(fleet, must(tokenbucket.New(client)))
			}
			if fleet == nil {
				fleet = append(fleet, must(tokenbucket.NewLocal()))
			}
			for _, l := range fleet {
				defer l.Close()
			}
			run(b, fleet)
			for _, l := range fleet {
				if s := l.Stats(); s.Allowed[tokenbucket.SourceFallback]+s.Denied[tokenbucket.SourceFallback] > 0 {
					b.Fatal(errWrongSource)
				}
			}
		})
	}
}

// crowd times calls from 256 goroutines, over 10,000 keys. Each goroutine keeps to one instance.
func crowd(b *testing.B, fleet []*tokenbucket.Limiter, on func(*tokenbucket.Limiter) func(i int)) {
	var callers atomic.Int64
	var calls []func(int)
	for _, l := range fleet {
		calls = append(calls, on(l))
	}
	b.ResetTimer()
	b.ReportAllocs()
	b.SetParallelism(max(256/runtime.GOMAXPROCS(0), 1))
	b.RunParallel(func(pb *testing.PB) {
		caller := int(callers.Add(1))
		call := calls[caller%len(calls)]
		for i := caller * 39; pb.Next(); i += 7919 {
			call(i % len(keys))
		}
	})
}

func requests(first, n int) []tokenbucket.Request {
	reqs := make([]tokenbucket.Request, n)
	for i := range reqs {
		reqs[i] = tokenbucket.Request{Key: keys[(first+i)%len(keys)], Limit: plenty, N: 2}
	}
	return reqs
}

func BenchmarkVerbs(b *testing.B) {
	for _, verb := range []struct {
		name string
		call func(l *tokenbucket.Limiter, i int)
	}{
		{"Allow", func(l *tokenbucket.Limiter, i int) { must(l.Allow(ctx, keys[i], plenty)) }},
		{"AllowUpTo", func(l *tokenbucket.Limiter, i int) { must(l.AllowUpTo(ctx, keys[i], plenty, 5)) }},
		{"Peek", func(l *tokenbucket.Limiter, i int) { must(l.Peek(ctx, keys[i], plenty)) }},
		{"Wait", func(l *tokenbucket.Limiter, i int) { check(l.Wait(ctx, keys[i], plenty)) }},
		{"AllowAll3", func(l *tokenbucket.Limiter, i int) { must(l.AllowAll(ctx, requests(i, 3)...)) }},
		{"AllowAll64", func(l *tokenbucket.Limiter, i int) { must(l.AllowAll(ctx, requests(i, 64)...)) }},
		{"ReserveSettle", func(l *tokenbucket.Limiter, i int) { check(must(l.Reserve(ctx, 0, requests(i, 1)...)).Settle(ctx, 1)) }},
		{"ReserveCancel", func(l *tokenbucket.Limiter, i int) { check(must(l.Reserve(ctx, 0, requests(i, 1)...)).Cancel(ctx)) }},
		{"AllowOwnLimit", func(l *tokenbucket.Limiter, i int) { must(l.Allow(ctx, keys[i], plenty.WithCapacity(1e9+float64(i)))) }},
	} {
		b.Run(verb.name, func(b *testing.B) {
			onEach(b, func(b *testing.B, fleet []*tokenbucket.Limiter) {
				crowd(b, fleet, func(l *tokenbucket.Limiter) func(int) { return func(i int) { verb.call(l, i) } })
			})
		})
	}
}

// The limit lets the last waiter go after 500 ms, so the rest of the time is the library's.
func BenchmarkTenThousandWaiters(b *testing.B) {
	onEach(b, func(b *testing.B, fleet []*tokenbucket.Limiter) {
		for round := 0; b.Loop(); round++ {
			var wg sync.WaitGroup
			for i := range 10_000 {
				l := fleet[i%len(fleet)]
				wg.Go(func() { check(l.Wait(ctx, fmt.Sprint("queue", round), tokenbucket.PerSecond(20_000).WithCapacity(1))) })
			}
			wg.Wait()
		}
	})
}

type instantUpstream struct{}

func (instantUpstream) RoundTrip(*http.Request) (*http.Response, error) {
	return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
}

func BenchmarkAdapters(b *testing.B) {
	onEach(b, func(b *testing.B, fleet []*tokenbucket.Limiter) {
		b.Run("Middleware", func(b *testing.B) {
			crowd(b, fleet, func(l *tokenbucket.Limiter) func(int) {
				serve := through(httplimit.Middleware(l, plenty))
				return func(i int) { must(serve(ctx, keys[i])) }
			})
		})
		b.Run("Transport", func(b *testing.B) {
			r := httptest.NewRequest(http.MethodGet, "/", nil)
			crowd(b, fleet, func(l *tokenbucket.Limiter) func(int) {
				rt := httplimit.Transport(l, "upstream", plenty, instantUpstream{})
				return func(int) {
					resp, err := rt.RoundTrip(r)
					check(err)
					check(resp.Body.Close())
				}
			})
		})
		b.Run("UnaryServerInterceptor", func(b *testing.B) {
			info, peers := &grpc.UnaryServerInfo{}, make([]context.Context, len(keys))
			for i := range peers {
				peers[i] = peer.NewContext(ctx, &peer.Peer{Addr: &net.TCPAddr{IP: net.IPv4(198, 18, byte(i>>8), byte(i)), Port: 50000}})
			}
			crowd(b, fleet, func(l *tokenbucket.Limiter) func(int) {
				intercept := grpclimit.UnaryServerInterceptor(l, plenty)
				return func(i int) {
					must(intercept(peers[i], nil, info, func(_ context.Context, req any) (any, error) { return req, nil }))
				}
			})
		})
		b.Run("Scrape", func(b *testing.B) {
			registry := prometheus.NewRegistry()
			registry.MustRegister(promlimit.NewCollector(fleet[0]))
			for b.Loop() {
				must(registry.Gather())
			}
		})
	})
}
