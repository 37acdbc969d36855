package tokenbucket_test

import (
	"cmp"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"pgregory.net/rapid"

	tb "github.com/tokenbucket/tokenbucket"
)

var runs = flag.Int("runs", 300, "cases for each property test")

// property checks a property from a fixed seed, unless -rapid.seed gives another.
func (e *env) property(check func(t *rapid.T, key func(int) string)) {
	n := *runs
	if e.slow {
		n /= 10
	}
	noError(e, flag.Set("rapid.checks", fmt.Sprint(n)))
	noError(e, flag.Set("rapid.nofailfile", "true"))
	if flag.Lookup("rapid.seed").Value.String() == "0" {
		noError(e, flag.Set("rapid.seed", "1"))
	}
	rapid.Check(e.T, func(t *rapid.T) {
		run := prefixes.Add(1)
		check(t, func(i int) string { return fmt.Sprintf("{%d}%d", run, i) })
	})
}

// wide draws from 1 to 10^digits, with every magnitude likely.
func wide(t *rapid.T, digits int, label string) int64 {
	top := int64(1)
	for range rapid.IntRange(1, digits).Draw(t, label+" digits") {
		top *= 10
	}
	return top - rapid.Int64Range(0, top-1).Draw(t, label)
}

// anyLimit covers one a year to a billion a second, and capacities to 10^12.
var anyLimit = rapid.Custom(func(t *rapid.T) *exactLimit {
	per := rapid.SampledFrom([]time.Duration{sec, sec + 333, time.Minute, 7 * time.Minute, time.Hour, day, 7 * day, year}).Draw(t, "per")
	denominator := rapid.SampledFrom([]int64{1, 1, 2, 3, 10})
	return exactly(frac(wide(t, 12, "capacity"), denominator.Draw(t, "over")), frac(wide(t, 9, "rate"), denominator.Draw(t, "over")), per)
})

// smallLimit makes ties and coincidences likely.
var smallLimit = rapid.Custom(func(t *rapid.T) *exactLimit {
	return exactly(frac(rapid.Int64Range(2, 20).Draw(t, "capacity"), 2), whole(rapid.SampledFrom([]int64{1, 2, 4}).Draw(t, "rate")), sec)
})

func drawAsk(t *rapid.T, key string, l *exactLimit) ask {
	return ask{key, l, min(rapid.Int64Range(0, 11).Draw(t, "tenths")*max(l.capacity.int(), 10)/10, 1e12)}
}

func drawTime(t *rapid.T, l *exactLimit) time.Duration {
	if rapid.Bool().Draw(t, "round") {
		return min(l.takes(whole(rapid.Int64Range(0, 12).Draw(t, "tokens"))), day)
	}
	return min(time.Duration(wide(t, 11, "micros"))*us, day)
}

func requests(asks []ask) (reqs []tb.Request) {
	for _, a := range asks {
		reqs = append(reqs, tb.Request{Key: a.key, Limit: a.limit.Limit, N: a.n})
	}
	return reqs
}

// A move is one call, on the limiter and on the model.
type move struct {
	name  string
	real  func(l *tb.Limiter) tb.Results
	model func(m model, now time.Duration) (model, outcome)
}

// A held reservation is the same in the limiter and in the model.
type held struct {
	asks []ask
	real *tb.Reservation
}

func single(r tb.Result, err error) tb.Results { return tb.Results{must(r, err)} }

func nothing(err error) tb.Results { return must(tb.Results(nil), err) }

// simpleMoves returns a move for each verb that leaves no reservation.
func simpleMoves(asks []ask, d time.Duration) []move {
	a, lim := asks[0], asks[0].limit.Limit
	return []move{
		{"AllowN", func(l *tb.Limiter) tb.Results { return single(l.AllowN(ctx, a.key, lim, a.n)) },
			func(m model, now time.Duration) (model, outcome) { return m.reserve(now, 0, a) }},
		{"AllowAll", func(l *tb.Limiter) tb.Results { return must(l.AllowAll(ctx, requests(asks)...)) },
			func(m model, now time.Duration) (model, outcome) { return m.reserve(now, 0, asks...) }},
		{"AllowUpTo", func(l *tb.Limiter) tb.Results { return single(l.AllowUpTo(ctx, a.key, lim, a.n)) },
			func(m model, now time.Duration) (model, outcome) { return m.upTo(now, a) }},
		{"Peek", func(l *tb.Limiter) tb.Results { return single(l.Peek(ctx, a.key, lim)) },
			func(m model, now time.Duration) (model, outcome) { return m, m.peek(now, a) }},
		{"Pause", func(l *tb.Limiter) tb.Results { return nothing(l.Pause(ctx, a.key, lim, d)) },
			func(m model, now time.Duration) (model, outcome) { return m.pause(now, a, d), outcome{} }},
		{"Reset", func(l *tb.Limiter) tb.Results { return nothing(l.Reset(ctx, a.key)) },
			func(m model, _ time.Duration) (model, outcome) { return m.without(a.key), outcome{} }},
	}
}

func (m model) cancelAll(now time.Duration, asks []ask, bookings []booking) model {
	for _, a := range asks {
		m = m.with(a.key, m.at(a, now))
	}
	for _, bk := range bookings {
		m = m.cancel(now, bk)
	}
	return m
}

func TestAgainstTheModel(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		var now atomic.Int64
		// Time on the fake clock passes only for the shield, which would otherwise hide the script.
		l := e.plain(tb.WithClock(func() time.Duration { e.clock.Advance(sec); return time.Duration(now.Load()) }), fakeTime(e.clock))
		e.property(func(t *rapid.T, key func(int) string) {
			now.Store(rapid.Int64Range(0, int64(100*year/us)).Draw(t, "origin") * 1000)
			at := func() time.Duration { return time.Duration(now.Load()) }
			gen := rapid.SampledFrom([]*rapid.Generator[*exactLimit]{anyLimit, smallLimit}).Draw(t, "range")
			limits := rapid.SliceOfN(gen, 3, 3).Draw(t, "limits")
			draw := func(t *rapid.T) (asks []ask) {
				for _, i := range rapid.SliceOfNDistinct(rapid.IntRange(0, 2), 1, 3, rapid.ID).Draw(t, "keys") {
					asks = append(asks, drawAsk(t, key(i), limits[i]))
				}
				return asks
			}
			m := model{}
			var open []held
			var bookings [][]booking
			take := func(t *rapid.T) (held, []booking) {
				if len(open) == 0 {
					t.Skip("no reservation")
				}
				i := len(open) - 1 - rapid.IntRange(0, len(open)-1).Draw(t, "from the end")
				h, bks := open[i], bookings[i]
				open, bookings = slices.Delete(open, i, i+1), slices.Delete(bookings, i, i+1)
				return h, bks
			}
			check := func(t *rapid.T, name string, got tb.Results, want outcome) {
				if !want.matches(got) {
					t.Fatalf("%s = %+v, want %+v", name, got, want.results)
				}
			}
			call := func(t *rapid.T) {
				asks := draw(t)
				mv := rapid.SampledFrom(simpleMoves(asks, drawTime(t, asks[0].limit))).Draw(t, "verb")
				var want outcome
				m, want = mv.model(m, at())
				check(t, mv.name, mv.real(l), want)
			}
			reserve := func(t *rapid.T) {
				asks, patience := draw(t), rapid.SampledFrom([]time.Duration{0, sec, 12 * time.Hour}).Draw(t, "maxWait")
				r := must(l.Reserve(ctx, patience, requests(asks)...))
				var want outcome
				m, want = m.reserve(at(), patience, asks...)
				check(t, "Reserve", r.Results(), want)
				equal(t, "Delay", r.Delay(), want.delay)
				if r.OK() {
					open, bookings = append(open, held{asks, r}), append(bookings, want.bookings)
				}
			}
			t.Repeat(map[string]func(*rapid.T){
				"call": call, "call again": call, "reserve": reserve, "reserve again": reserve,
				"time passes":   func(t *rapid.T) { now.Add(int64(drawTime(t, rapid.SampledFrom(limits).Draw(t, "for")))) },
				"limit changes": func(t *rapid.T) { limits[0] = gen.Draw(t, "to") },
				"cancel": func(t *rapid.T) {
					h, bks := take(t)
					noError(t, h.real.Cancel(ctx))
					m = m.cancelAll(at(), h.asks, bks)
				},
				"settle": func(t *rapid.T) {
					h, _ := take(t)
					var used []int64
					for _, a := range h.asks {
						used = append(used, drawAsk(t, "", a.limit).n)
						m = m.settle(at(), a, used[len(used)-1])
					}
					noError(t, h.real.Settle(ctx, used...))
				},
				"": func(t *rapid.T) {
					for key, b := range m {
						a := ask{key: key, limit: b.limit}
						check(t, "Peek", single(l.Peek(ctx, key, b.limit.Limit)), m.peek(at(), a))
					}
				},
			})
		})
	})
}

// A use is tokens that were really used at a time.
type use struct {
	at time.Duration
	n  float64
}

// excess returns how far the uses in the worst interval go beyond capacity + rate × length.
func excess(uses []use, lim tb.Limit) float64 {
	slices.SortStableFunc(uses, func(a, b use) int { return cmp.Compare(a.at, b.at) })
	var level, worst float64
	var last time.Duration
	for _, u := range uses {
		level = max(level-lim.Rate*float64(u.at-last)/float64(lim.Per), 0) + u.n
		last, worst = u.at, max(worst, level)
	}
	return worst - lim.Capacity
}

// This test has no model: whatever Cancel and waiting do, what proceeds must fit the limit.
func TestWhatProceedsFitsTheLimit(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		l := e.instance()
		e.property(func(t *rapid.T, tagged func(int) string) {
			key := tagged
			if rapid.Bool().Draw(t, "without a tag") {
				key = func(i int) string { return tagged(i)[1:] }
			}
			limits := rapid.SliceOfN(smallLimit, 2, 2).Draw(t, "limits")
			type call struct {
				held
				at time.Duration
			}
			var calls []*call
			reserve := func(t *rapid.T) {
				var asks []ask
				for _, i := range rapid.SliceOfNDistinct(rapid.IntRange(0, 1), 1, 2, rapid.ID).Draw(t, "keys") {
					asks = append(asks, drawAsk(t, key(i), limits[i]))
				}
				r := must(l.Reserve(ctx, rapid.SampledFrom([]time.Duration{0, 5 * sec, time.Hour}).Draw(t, "maxWait"), requests(asks)...))
				if r.OK() {
					calls = append(calls, &call{held{asks, r}, e.clock.Now() + r.Delay()})
				}
			}
			refunded := map[string]float64{}
			end := func(finish func(t *rapid.T, c *call)) func(*rapid.T) {
				return func(t *rapid.T) {
					open := slices.DeleteFunc(slices.Clone(calls), func(c *call) bool { return c.real == nil })
					if len(open) == 0 {
						t.Skip("no reservation")
					}
					c := rapid.SampledFrom(open).Draw(t, "reservation")
					finish(t, c)
					c.real = nil
				}
			}
			actions := map[string]func(*rapid.T){
				"reserve": reserve, "reserve again": reserve,
				"up to": func(t *rapid.T) {
					a := ask{key(0), limits[0], 0}
					a.n = must(l.AllowUpTo(ctx, a.key, a.limit.Limit, rapid.Int64Range(1, 10).Draw(t, "n"))).Taken
					calls = append(calls, &call{held{asks: []ask{a}}, e.clock.Now()})
				},
				"time passes": func(t *rapid.T) { e.clock.Advance(time.Duration(rapid.IntRange(1, 20).Draw(t, "quarters")) * 250 * ms) },
				"cancel": end(func(t *rapid.T, c *call) {
					noError(t, c.real.Cancel(ctx))
					c.asks = nil
				}),
			}
			if rapid.Bool().Draw(t, "with Settle") {
				// A refund is like a refill: calls already granted knew nothing of it.
				actions["settle"] = end(func(t *rapid.T, c *call) {
					var used []int64
					for i, a := range c.asks {
						used = append(used, drawAsk(t, "", a.limit).n)
						c.asks[i].n = min(a.n, used[i])
						refunded[a.key] += float64(a.n - c.asks[i].n)
					}
					noError(t, c.real.Settle(ctx, used...))
				})
			}
			t.Repeat(actions)
			for i, lim := range limits {
				var uses []use
				for _, c := range calls {
					for _, a := range c.asks {
						if a.key == key(i) {
							uses = append(uses, use{c.at, float64(a.n)})
						}
					}
				}
				if over := excess(uses, lim.Limit); over > refunded[key(i)] {
					t.Fatalf("%v tokens too many under %v: %v", over, lim.Limit, uses)
				}
			}
		})
	})
}

// A world is the state of the linearizability check.
type world struct {
	buckets  model
	bookings map[int][]booking
}

// A transition checks a call's results against a world, and returns the next.
type transition func(w world) (world, bool)

func TestLinearizable(t *testing.T) {
	limits := []*exactLimit{exactly(whole(12), whole(2), sec), exactly(whole(7), whole(3), sec)}
	on(t, everyBackend, func(e *env) {
		ls := []*tb.Limiter{e.instance(), e.instance(), e.instance()}
		var mu sync.Mutex
		var history []porcupine.Operation
		var tick atomic.Int64
		record := func(call func() transition) {
			start := tick.Add(1)
			step := call()
			end := tick.Add(1)
			mu.Lock()
			defer mu.Unlock()
			history = append(history, porcupine.Operation{Call: start, Input: step, Return: end})
		}
		for round := range 25 {
			e.clock.Advance(1500 * ms)
			now := e.clock.Now()
			together(6, func(caller int) {
				id := round*6 + caller
				l, rng := ls[caller%3], rand.New(rand.NewPCG(uint64(id), 1))
				for range 2 {
					asks := []ask{{"{k}0", limits[0], 1 + rng.Int64N(2)}, {"{k}1", limits[1], 1}}
					rng.Shuffle(2, func(i, j int) { asks[i], asks[j] = asks[j], asks[i] })
					mv := simpleMoves(asks, 250*ms)[rng.IntN(6)]
					record(func() transition {
						got := mv.real(l)
						return func(w world) (world, bool) {
							m, want := mv.model(w.buckets, now)
							return world{m, w.bookings}, want.matches(got)
						}
					})
				}
				asks := []ask{{"{k}0", limits[0], 2}, {"{k}1", limits[1], 2}}[:1+rng.IntN(2)]
				var r *tb.Reservation
				record(func() transition {
					r = must(l.Reserve(ctx, 2*sec, requests(asks)...))
					return func(w world) (world, bool) {
						m, want := w.buckets.reserve(now, 2*sec, asks...)
						bookings := maps.Clone(w.bookings)
						if r.OK() {
							bookings[id] = want.bookings
						}
						return world{m, bookings}, want.matches(r.Results()) && want.delay == r.Delay()
					}
				})
				if !r.OK() {
					return
				}
				cancel, used := rng.IntN(2) == 0, 3*rng.Int64N(2)
				record(func() transition {
					if cancel {
						nothing(r.Cancel(ctx))
					} else {
						nothing(r.Settle(ctx, slices.Repeat([]int64{used}, len(asks))...))
					}
					return func(w world) (world, bool) {
						next := world{w.buckets, maps.Clone(w.bookings)}
						delete(next.bookings, id)
						if cancel {
							next.buckets = next.buckets.cancelAll(now, asks, w.bookings[id])
							return next, true
						}
						for _, a := range asks {
							next.buckets = next.buckets.settle(now, a, used)
						}
						return next, true
					}
				})
			})
		}
		equal(e, "linearizable", porcupine.CheckOperations(porcupine.Model{
			Init: func() any { return world{model{}, map[int][]booking{}} },
			Step: func(state, input, _ any) (bool, any) {
				next, ok := input.(transition)(state.(world))
				return ok, next
			},
			Equal: func(a, b any) bool { return a.(world).equal(b.(world)) },
		}, history), true)
	})
}

func (w world) equal(o world) bool {
	return maps.EqualFunc(w.buckets, o.buckets, func(a, b modelBucket) bool {
		return a.tokens.is(b.tokens) && a.stamp == b.stamp && a.due == b.due
	}) && maps.EqualFunc(w.bookings, o.bookings, func(a, b []booking) bool {
		return slices.EqualFunc(a, b, func(x, y booking) bool { return x.due == y.due && x.prev == y.prev && x.held.is(y.held) })
	})
}
