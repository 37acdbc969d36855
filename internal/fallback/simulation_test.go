package fallback

// What clients get in an outage, beside what Redis would have given them.

import (
	"cmp"
	"flag"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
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

var (
	fleets = []int{3, 10, 50}
	table  = flag.Bool("table", false, "check the table in docs/failures.md, and print the rows that differ")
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
func arrivals(n int, route routing, even bool) (all []arrival) {
	rng := rand.New(rand.NewPCG(1, uint64(n)))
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

func (idle) Epoch(int64) int64 { return 0 }

func (idle) At(int64, func()) func() bool { return nil }

func TestClientsGetWhatRedisWouldHaveGiven(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes a minute under the race detector")
	}
	for _, r := range routings {
		if !r.promise {
			continue
		}
		t.Run(r.name, func(t *testing.T) {
			t.Parallel()
			for _, n := range fleets {
				// Even calls that go in turn can fall in step with the refill, so that one instance gets every token.
				for _, even := range []bool{false, true}[:1+strings.Count(r.name, "robin")] {
					for k, got := range simulate(t, Adaptive, n, arrivals(n, r.route, even)) {
						if kinds[k].load < 1 && got < 0.98 || got < 0.85 || got > 1.15 {
							t.Errorf("%d instances, even %v: %+v got %.3f of what Redis would give", n, even, kinds[k], got)
						}
					}
				}
			}
		})
	}
}

func TestDocumentedTable(t *testing.T) {
	if !*table {
		t.Skip("it needs -table")
	}
	docs, err := os.ReadFile("../../docs/failures.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, r := range routings {
		var columns [6][]string
		for _, n := range fleets {
			calls := arrivals(n, r.route, false)
			adaptive, equal, whole := simulate(t, Adaptive, n, calls), simulate(t, Equal, n, calls), simulate(t, Whole, n, calls)
			for i, ratio := range [...]float64{min(adaptive[0], adaptive[1]), min(equal[0], equal[1]), adaptive[2], adaptive[3], equal[2], whole[2]} {
				columns[i] = append(columns[i], fmt.Sprintf("%.2f", ratio))
			}
		}
		row := "| " + r.name + " |"
		for _, column := range columns {
			row += " " + strings.Join(column, " ") + " |"
		}
		if !strings.Contains(string(docs), row) {
			t.Errorf("docs/failures.md lacks the row\n%s", row)
		}
	}
}
