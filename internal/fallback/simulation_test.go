package fallback

// What clients get in an outage, beside what Redis would have given them. Run with -v for the table.

import (
	"cmp"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/clock"
	"github.com/tokenbucket/tokenbucket/internal/remote"
)

const (
	perMinute               = 100
	withRedis, withoutRedis = 5 * time.Minute, 2 * time.Minute
	clientsOfEachKind       = 12
)

// A routing returns the instance, of n, for a client's next call. Each client has its own order of the instances.
type routing func(rng *rand.Rand, order []int, call int, inOutage bool) int

func sticky(_ *rand.Rand, order []int, _ int, _ bool) int { return order[0] }

func random(rng *rand.Rand, order []int, _ int, _ bool) int { return rng.IntN(len(order)) }

var routings = []struct {
	name    string
	route   routing
	promise bool // the targets hold
}{
	{"Sticky", sticky, true},
	{"Pooled", func(rng *rand.Rand, order []int, _ int, _ bool) int { return order[rng.IntN(min(4, len(order)-1))] }, true},
	{"Pooled, in turn", func(_ *rand.Rand, order []int, call int, _ bool) int { return order[call%min(4, len(order)-1)] }, true},
	{"Skewed", func(rng *rand.Rand, order []int, _ int, _ bool) int { return rng.IntN(2) * rng.IntN(len(order)) }, true},
	{"Round-robin", func(_ *rand.Rand, order []int, call int, _ bool) int { return order[call%len(order)] }, true},
	{"Random", random, true},
	{"Skewed for each client", func(rng *rand.Rand, order []int, _ int, _ bool) int { return order[rng.IntN(2)*rng.IntN(len(order))] }, false},
	{"Sticky, then random", changing(sticky, random), false},
	{"Random, then sticky", changing(random, sticky), false},
}

func changing(before, during routing) routing {
	return func(rng *rand.Rand, order []int, call int, inOutage bool) int {
		if inOutage {
			return during(rng, order, call, inOutage)
		}
		return before(rng, order, call, inOutage)
	}
}

// A kind of client calls at half its limit or three times it, from the start or only in the outage.
type kind struct {
	load  float64
	known bool
}

var kinds = []kind{{0.5, true}, {0.5, false}, {3, true}, {3, false}}

type arrival struct {
	at       time.Duration
	kind     int
	key      string
	instance int
}

// arrivals returns every client's calls in order of time. They come at random, or else evenly.
func arrivals(seed uint64, n int, route routing, even bool) (all []arrival) {
	rng := rand.New(rand.NewPCG(seed, uint64(n)))
	for k, kind := range kinds {
		for client := range max(clientsOfEachKind, n) {
			key, order, gap := fmt.Sprint(k, ":", client), rng.Perm(n), float64(time.Minute)/perMinute/kind.load
			i := slices.Index(order, client%n) // so that every instance has clients
			order[0], order[i] = order[i], order[0]
			at := time.Duration(rng.Float64() * gap)
			if !kind.known {
				at += withRedis
			}
			for call := 0; at < withRedis+withoutRedis; call++ {
				all = append(all, arrival{at, k, key, route(rng, order, call, at >= withRedis)})
				if even {
					at += time.Duration(gap)
				} else {
					at += time.Duration(rng.ExpFloat64() * gap)
				}
			}
		}
	}
	slices.SortFunc(all, func(a, b arrival) int { return cmp.Compare(a.at, b.at) })
	return all
}

// simulate returns, for each kind of client, what was admitted in the outage over what Redis would
// have admitted. The guards are real. Redis is bucket.Take, which the script is tested to agree with.
func simulate(t *testing.T, policy Policy, n int, calls []arrival) (ratios [4]float64) {
	synctest.Test(t, func(t *testing.T) {
		now, rule := clock.New(), new(bucket.Compile(perMinute, perMinute, time.Minute, false))
		guards := make([]*Guard, n)
		for i := range guards {
			guards[i] = New(Config{
				Config: remote.Config{Clock: now, Timeout: time.Second}, Policy: policy, Background: idle{},
				Logger: slog.New(slog.DiscardHandler), MaxKeys: 256, FleetSize: n,
			})
			defer guards[i].table.Close()
		}
		redis, start := map[string]bucket.State{}, time.Now()
		var got, want [4]float64
		for _, c := range calls {
			time.Sleep(time.Until(start.Add(c.at.Truncate(time.Microsecond))))
			g, ask := guards[c.instance], []bucket.Ask{{Target: bucket.Target{Key: c.key, Rule: rule, Now: now.Now()}, N: 1}}
			before := redis[c.key]
			d, _ := bucket.Take([]bucket.State{before}, ask, nil)
			if d.Granted() {
				redis[c.key] = d[0].State
			}
			if c.at < withRedis {
				g.remember(reportOf(c.key, before, &d[0]))
				continue
			}
			g.Store.Shard(c.key).Advance(remote.Up, remote.Down)
			local, err := g.Take(t.Context(), ask, nil)
			if err != nil {
				t.Fatal(err)
			}
			got[c.kind], want[c.kind] = got[c.kind]+float64(local[0].Taken), want[c.kind]+float64(d[0].Taken)
		}
		for k := range ratios {
			ratios[k] = got[k] / want[k]
		}
	})
	return ratios
}

func reportOf(key string, before bucket.State, o *bucket.Outcome) *remote.Report {
	r := &remote.Report{Key: key, State: o.State, Denied: !o.Allowed}
	if before.Rule != nil {
		r.Before = before.FullAt()
	}
	if r.After = r.Before; o.Allowed {
		r.After = o.State.FullAt()
	}
	return r
}

// idle is a clock whose timers never fire, so that no heartbeat or probe needs a client.
type idle struct{}

func (idle) Now() int64 { return 0 }

func (idle) At(int64, func()) func() bool { return nil }

func TestClientsGetWhatRedisWouldHaveGiven(t *testing.T) {
	for _, r := range routings {
		for _, n := range []int{3, 10, 50} {
			for _, even := range []bool{false, true} {
				if !testing.Verbose() && (!r.promise || even && r.name != "Round-robin") {
					continue
				}
				calls := arrivals(1, n, r.route, even)
				got := simulate(t, Adaptive, n, calls)
				for k, kind := range kinds {
					if missed := kind.load < 1 && got[k] < 0.98 || got[k] < 0.85 || got[k] > 1.15; missed && r.promise {
						t.Errorf("%s on %d instances, even %v: %+v got %.3f of what Redis would give", r.name, n, even, kind, got[k])
					}
				}
				if testing.Verbose() && !even {
					t.Logf("%-22s %2d adaptive %.2f equal %.2f whole %.2f", r.name, n, got, simulate(t, Equal, n, calls), simulate(t, Whole, n, calls))
				}
			}
		}
	}
}
