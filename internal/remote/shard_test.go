package remote

// The batcher, in fake time.

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// A route is the way to a server. It delays each script call, and notes how many keys it has.
type route struct {
	*Shard
	mu     sync.Mutex
	delay  time.Duration
	server chan struct{} // if set, it is held for work each script call, which others must wait for
	sizes  []int
}

func (r *route) DialHook(next redis.DialHook) redis.DialHook { return next }

func (r *route) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func (r *route) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		if cmd.Name() == "evalsha" {
			r.mu.Lock()
			r.sizes = append(r.sizes, cmd.Args()[2].(int))
			delay := r.delay
			r.mu.Unlock()
			time.Sleep(delay)
			if r.server != nil {
				r.server <- struct{}{}
				time.Sleep(time.Duration(20+2*cmd.Args()[2].(int)) * time.Microsecond)
				<-r.server
			}
		}
		return next(ctx, cmd)
	}
}

func (r *route) setDelay(d time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.delay = d
}

func (r *route) sent() []int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.sizes)
}

var plenty = compile(1e6, 1e-6, false)

func (r *route) take(ctx context.Context, key string) (bucket.Decision, error) {
	return r.Take(ctx, []bucket.Ask{askFor(key, plenty, 1)}, nil)
}

func (r *route) used(t *testing.T, key string) int64 {
	o, err := r.Peek(t.Context(), askFor(key, plenty, 1))
	check(t, err)
	return plenty.Cap.Whole - o.State.Balance.Whole
}

// overRoutes runs a test on so many instances of one server.
func overRoutes(t *testing.T, n int, delay time.Duration, test func(t *testing.T, rs []*route)) {
	synctest.Test(t, func(t *testing.T) {
		mini := miniredis.NewMiniRedis()
		t.Cleanup(func() {
			mini.Close()
			time.Sleep(time.Hour) // for go-redis's goroutines to end
		})
		dial := func(context.Context, string, string) (net.Conn, error) { return mini.Dial() }
		var rs []*route
		for i := range n {
			store := newStore(t, &redis.Options{Addr: "127.0.0.1:0", Dialer: dial}, nil)
			defer store.Close()
			rs = append(rs, &route{Shard: store.home, delay: delay})
			store.home.tested.Store(uint32(together))
			store.home.retestAt.Store(math.MaxInt64)
			store.Client.AddHook(rs[i])
		}
		test(t, rs)
	})
}

func overRoute(t *testing.T, delay time.Duration, test func(t *testing.T, r *route)) {
	overRoutes(t, 1, delay, func(t *testing.T, rs []*route) { test(t, rs[0]) })
}

// arrivals makes calls at an interval, whether or not earlier ones have returned, and returns the longest that any took.
func (r *route) arrivals(t *testing.T, n int, every time.Duration) time.Duration {
	took := make([]time.Duration, n)
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() {
			start := time.Now()
			if _, err := r.take(t.Context(), fmt.Sprint(i)); err != nil {
				t.Error(err)
			}
			took[i] = time.Since(start)
		})
		time.Sleep(every)
	}
	wg.Wait()
	return slices.Max(took)
}

func TestNearServerGetsOneBatchAtATime(t *testing.T) {
	overRoute(t, 50*time.Microsecond, func(t *testing.T, r *route) {
		longest := r.arrivals(t, 200, 10*time.Microsecond)
		if sizes := r.sent(); len(sizes) > 50 || longest > 100*time.Microsecond {
			t.Errorf("batches of %v, and a call took %v", sizes, longest)
		}
	})
}

func TestFarServerGetsCallsAsTheyCome(t *testing.T) {
	overRoute(t, 50*time.Microsecond, func(t *testing.T, r *route) {
		r.arrivals(t, 10, time.Millisecond)
		r.setDelay(2 * time.Millisecond) // as after a failover to another zone
		r.arrivals(t, 30, routeMemory/10)
		r.arrivals(t, 50, 410*time.Microsecond)
		if longest := r.arrivals(t, 100, 410*time.Microsecond); longest > r.delay*5/4 {
			t.Errorf("a call took %v over a round trip of %v", longest, r.delay)
		}
	})
}

func TestSaturatedServerGetsLargeBatches(t *testing.T) {
	for _, delay := range []time.Duration{0, 200 * time.Microsecond} {
		overRoutes(t, 40, delay, func(t *testing.T, rs []*route) {
			server := make(chan struct{}, 1)
			for _, r := range rs {
				r.server = server
				r.arrivals(t, 1, 0)
			}
			var wg sync.WaitGroup
			for i := range 8 * len(rs) {
				wg.Go(func() {
					for range 20 {
						if _, err := rs[i/8].take(t.Context(), fmt.Sprint(i)); err != nil {
							t.Error(err)
						}
					}
				})
			}
			wg.Wait()
			for _, r := range rs {
				// With one batch in flight, a caller misses at most every other.
				if sizes := r.sent(); len(sizes) > 2*20+8 {
					t.Errorf("%v away, 8 callers went in batches of %v", delay, sizes)
				}
			}
		})
	}
}

// An instance that starts on a saturated server takes the queue for distance. That must not feed on itself.
func TestLongSaturationDoesNotOpenTheWindow(t *testing.T) {
	w, widest := window{size: 1}, 0
	for now := time.Duration(0); now < 20*routeMemory; {
		rtt := time.Duration(w.size) * 2 * time.Millisecond // every instance does as this one does
		now += rtt
		w.observe(now, rtt, rtt)
		widest = max(widest, w.size)
	}
	if w.distance != 2*time.Millisecond {
		t.Errorf("the distance grew to %v, and the window to %d", w.distance, widest)
	}
}

func TestDeadConnectionHoldsUpNoLaterCall(t *testing.T) {
	overRoute(t, 50*time.Microsecond, func(t *testing.T, r *route) {
		r.arrivals(t, 10, time.Millisecond)
		r.setDelay(2 * r.store.Timeout)
		go r.take(t.Context(), "stuck") //nolint:errcheck // it times out
		synctest.Wait()
		r.setDelay(50 * time.Microsecond)
		if longest := r.arrivals(t, 10, r.store.Timeout/50); longest > r.store.Timeout/10 {
			t.Errorf("a call took %v", longest)
		}
	})
}

func TestLoneCallLeavesAtOnce(t *testing.T) {
	overRoute(t, time.Millisecond, func(t *testing.T, r *route) {
		for range 10 {
			start := time.Now()
			_, err := r.take(t.Context(), "k")
			if check(t, err); time.Since(start) != time.Millisecond {
				t.Fatalf("a round trip of 1ms took %v", time.Since(start))
			}
		}
	})
}

func TestCallsInFlightShareTheNextTrip(t *testing.T) {
	overRoute(t, time.Millisecond, func(t *testing.T, r *route) {
		var wg sync.WaitGroup
		for i := range 2000 {
			wg.Go(func() {
				if d, err := r.take(t.Context(), fmt.Sprint(i)); err != nil || !d.Granted() {
					t.Errorf("call %d: %+v, %v", i, d, err)
				}
			})
			synctest.Wait()
		}
		wg.Wait()
		if sizes := r.sent(); sizes[0] != 1 || len(sizes) > 25 || slices.Max(sizes) > maxBatchItems {
			t.Errorf("2000 calls went in batches of %v", sizes)
		}
	})
}

func TestCallThatTimesOutUnsentNeverRuns(t *testing.T) {
	overRoute(t, 15*time.Minute, func(t *testing.T, r *route) {
		// Only the first is given time to set up a connection.
		for i, want := range [failuresToTrip]time.Duration{r.store.SetUpTime(), r.store.Timeout, r.store.Timeout} {
			if r.Phase() != Up {
				t.Fatalf("down after %d failures", i)
			}
			start := time.Now()
			_, err := r.take(t.Context(), "k")
			if f, ok := errors.AsType[*Failure](err); !ok || f.MayHaveRun || time.Since(start) != want {
				t.Fatalf("%+v after %v, want a call that has not run, after %v", err, time.Since(start), want)
			}
		}
		time.Sleep(15 * time.Minute)
		r.setDelay(0)
		if used := r.used(t, "k"); used != 0 || r.Phase() != Down {
			t.Errorf("%d tokens used in phase %v, want none and Down", used, r.Phase())
		}
		if pool := r.store.Client.PoolStats(); pool.Misses != pool.TotalConns {
			t.Errorf("connections were thrown away: %+v", pool)
		}
	})
}

func TestCallersWhoLeaveAreNotCharged(t *testing.T) {
	overRoute(t, time.Second, func(t *testing.T, r *route) {
		hurried, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		var wg sync.WaitGroup
		for range 100 { // the first few are in flight, and the rest queued
			wg.Go(func() {
				if _, err := r.take(hurried, "k"); !errors.Is(err, context.DeadlineExceeded) {
					t.Errorf("error = %v", err)
				}
			})
			synctest.Wait()
		}
		wg.Wait()
		time.Sleep(time.Minute)
		if used := r.used(t, "k"); used != 0 {
			t.Errorf("%d tokens used", used)
		}
	})
}
