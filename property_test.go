package tokenbucket_test

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"pgregory.net/rapid"

	tb "github.com/tokenbucket/tokenbucket"
)

var runs = flag.Int("runs", 200, "cases for each property test")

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

// quotaOrNot changes between quotas and plain limits.
var quotaOrNot = rapid.Custom(func(t *rapid.T) *exactLimit {
	n, period := rapid.Int64Range(1, 20).Draw(t, "n"), tb.Period(rapid.IntRange(0, 4).Draw(t, "period"))
	if period == 0 {
		return exactly(whole(n), whole(n), time.Hour)
	}
	return exactQuota(n, period, must(time.LoadLocation(rapid.SampledFrom([]string{"UTC", "Europe/Berlin", "Australia/Adelaide"}).Draw(t, "zone"))))
})

func drawAsk(t *rapid.T, key string, l *exactLimit) ask {
	return ask{key, l, min(rapid.Int64Range(0, 11).Draw(t, "tenths")*max(l.capacity.int(), 10)/10, 1e12)}
}

func drawTime(t *rapid.T, l *exactLimit) time.Duration {
	if l.zone != nil {
		return l.Per / 4 * time.Duration(rapid.IntRange(0, 9).Draw(t, "quarters"))
	}
	if rapid.Bool().Draw(t, "round") {
		return min(l.takes(0, whole(rapid.Int64Range(0, 12).Draw(t, "tokens"))), day)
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

func single(r tb.Result, err error) tb.Results { return tb.Results{must(r, err)} }

func nothing(err error) tb.Results { return must(tb.Results(nil), err) }

// simpleMoves returns a move for each verb that leaves no reservation.
func simpleMoves(asks []ask, d time.Duration) []move {
	a, lim := asks[0], asks[0].limit.Limit
	return []move{
		{"AllowN", func(l *tb.Limiter) tb.Results { return single(l.AllowN(ctx, a.key, lim, a.n)) },
			func(m model, now time.Duration) (model, outcome) { return m.reserve(0, now, 0, a) }},
		{"AllowAll", func(l *tb.Limiter) tb.Results { return must(l.AllowAll(ctx, requests(asks)...)) },
			func(m model, now time.Duration) (model, outcome) { return m.reserve(0, now, 0, asks...) }},
		{"AllowUpTo", func(l *tb.Limiter) tb.Results { return single(l.AllowUpTo(ctx, a.key, lim, a.n)) },
			func(m model, now time.Duration) (model, outcome) { return m.upTo(now, a) }},
		{"Peek", func(l *tb.Limiter) tb.Results { return single(l.Peek(ctx, a.key, lim)) },
			func(m model, now time.Duration) (model, outcome) { return m, m.peek(now, a) }},
		{"Pause", func(l *tb.Limiter) tb.Results { return nothing(l.Pause(ctx, a.key, lim, d)) },
			func(m model, now time.Duration) (model, outcome) { return m.pause(now, a, d), outcome{} }},
		{"Resume", func(l *tb.Limiter) tb.Results { return nothing(l.Resume(ctx, a.key)) },
			func(m model, _ time.Duration) (model, outcome) { return m.resume(a), outcome{} }},
		{"Charge", func(l *tb.Limiter) tb.Results { return single(l.Charge(ctx, a.key, lim, a.n)) },
			func(m model, now time.Duration) (model, outcome) { return m.charge(now, a, a.n) }},
		{"Refund", func(l *tb.Limiter) tb.Results { return single(l.Refund(ctx, a.key, lim, a.n)) },
			func(m model, now time.Duration) (model, outcome) { return m.charge(now, a, -a.n) }},
		{"Reset", func(l *tb.Limiter) tb.Results { return nothing(l.Reset(ctx, a.key)) },
			func(m model, _ time.Duration) (model, outcome) { return m.without(a.key), outcome{} }},
	}
}

// A trial plays one sequence of calls on a limiter and on the model.
type trial struct {
	*env
	limiter *tb.Limiter
	now     func() time.Duration
	key     func(int) string
	limits  []*exactLimit // of each key's next call
	models  []model       // every one that agrees with the limiter so far
	open    []held
	ids     int
}

// A held reservation has been neither cancelled nor settled.
type held struct {
	asks   []ask
	real   *tb.Reservation
	grants []grant
}

// expect steps the models, and keeps those whose outcome is what the limiter returned.
func (tr *trial) expect(t *rapid.T, name string, got tb.Results, step func(model) (model, outcome)) (want outcome) {
	var next []model
	var agreed outcome
	for _, m := range tr.models {
		if m, want = step(m); want.matches(got) {
			next, agreed = append(next, m), want
		}
	}
	if len(next) == 0 {
		t.Fatalf("%s = %+v, want %+v", name, got, want.results)
	}
	tr.models = distinct(next)
	return agreed
}

func (tr *trial) draw(t *rapid.T) (asks []ask) {
	for _, i := range rapid.SliceOfNDistinct(rapid.IntRange(0, 2), 1, 3, rapid.ID).Draw(t, "keys") {
		asks = append(asks, drawAsk(t, tr.key(i), tr.limits[i]))
	}
	return asks
}

func (tr *trial) call(t *rapid.T) {
	asks := tr.draw(t)
	mv := rapid.SampledFrom(simpleMoves(asks, drawTime(t, asks[0].limit))).Draw(t, "verb")
	tr.expect(t, mv.name, mv.real(tr.limiter), func(m model) (model, outcome) { return mv.model(m, tr.now()) })
}

func (tr *trial) reserve(t *rapid.T) {
	asks, patience := tr.draw(t), rapid.SampledFrom([]time.Duration{0, sec, 12 * time.Hour}).Draw(t, "maxWait")
	r := must(tr.limiter.Reserve(ctx, patience, requests(asks)...))
	tr.ids++
	want := tr.expect(t, "Reserve", r.Results(), func(m model) (model, outcome) { return m.reserve(tr.ids, tr.now(), patience, asks...) })
	if equal(t, "Delay", r.Delay(), want.delay); r.OK() {
		tr.open = append(tr.open, held{asks, r, want.grants})
	}
}

func (tr *trial) takeHeld(t *rapid.T) held {
	if len(tr.open) == 0 {
		t.Skip("no reservation")
	}
	i := len(tr.open) - 1 - rapid.IntRange(0, len(tr.open)-1).Draw(t, "from the end")
	h := tr.open[i]
	tr.open = slices.Delete(tr.open, i, i+1)
	return h
}

func (tr *trial) cancel(t *rapid.T) {
	h := tr.takeHeld(t)
	noError(t, h.real.Cancel(ctx))
	for _, g := range h.grants {
		var choices []model
		for _, m := range tr.models {
			choices = append(choices, m.cancel(tr.now(), g)...)
		}
		tr.models = distinct(choices)
	}
}

func (tr *trial) settle(t *rapid.T) {
	h := tr.takeHeld(t)
	var used []int64
	for _, a := range h.asks {
		cost := drawAsk(t, "", a.limit).n
		used = append(used, cost)
		var choices []model
		for _, m := range tr.models {
			lapsed := []bool{false}
			if i := slices.IndexFunc(h.grants, func(g grant) bool { return g.key == a.key }); cost < a.n {
				lapsed = m.lapsed(tr.now(), h.grants[i])
			}
			for _, nothingBack := range lapsed {
				if nothingBack {
					choices = append(choices, m.with(a.key, m.at(a, tr.now())))
				} else {
					choices = append(choices, m.settle(tr.now(), a, cost))
				}
			}
		}
		tr.models = distinct(choices)
	}
	noError(t, h.real.Settle(ctx, used...))
}

// wait has a call with ten minutes to spare wait its turn, perhaps through a pause that comes later.
func (tr *trial) wait(t *rapid.T) {
	a, l := tr.draw(t)[0], tr.limiter
	_, want := tr.models[0].reserve(0, tr.now(), 0, a)
	if len(tr.models) > 1 || want.delay > 10*sec && want.delay <= 10*time.Minute {
		t.Skip("the answer is not certain")
	}
	hurried, cancel := context.WithTimeout(ctx, 10*time.Minute)
	defer cancel()
	done := block(l, func() error { return l.WaitN(hurried, a.key, a.limit.Limit, a.n) })
	tr.clock.Advance(0)
	book := func() {
		tr.ids++
		tr.models[0], want = tr.models[0].reserve(tr.ids, tr.now(), 5*time.Minute, a)
	}
	book()
	if want.delay > 0 && want.grants != nil && rapid.Bool().Draw(t, "paused") {
		pause := min(drawTime(t, a.limit), 10*sec)
		noError(t, l.Pause(ctx, a.key, a.limit.Limit, pause))
		if tr.models[0] = tr.models[0].pause(tr.now(), a, pause); pause > want.delay { // its turn moves to the end
			tr.models = tr.models[0].cancel(tr.now(), want.grants[0])
			book()
		}
	}
	switch {
	case want.delay == tb.Never:
		isError(t, <-done, tb.ErrExceedsCapacity)
	case want.delay > 5*time.Minute:
		isError(t, <-done, context.DeadlineExceeded)
	case want.delay > 0:
		tr.clock.Advance(want.delay - us)
		equal(t, "waiters just before the turn", l.Stats().Waiters, 1)
		tr.clock.Advance(us)
		equal(t, "waiters at the turn", l.Stats().Waiters, 0)
		fallthrough
	default:
		noError(t, <-done)
	}
}

func (tr *trial) peekAtAll(t *rapid.T) {
	for i, l := range tr.limits {
		a := ask{key: tr.key(i), limit: l}
		tr.expect(t, "Peek", single(tr.limiter.Peek(ctx, a.key, l.Limit)), func(m model) (model, outcome) { return m, m.peek(tr.now(), a) })
	}
}

func TestAgainstTheModel(t *testing.T) {
	on(t, everyBackend, func(e *env) {
		var lead atomic.Int64 // of the caller's clock over the env's
		now := func() time.Duration { return time.Duration(lead.Load()) + e.clock.Elapsed() }
		l := e.plain(tb.WithClock(now), tb.FakeTime(e.clock))
		e.property(func(t *rapid.T, key func(int) string) {
			lead.Store(rapid.Int64Range(0, int64(100*year/us)).Draw(t, "origin")*1000 - int64(e.clock.Elapsed()))
			gen := rapid.SampledFrom([]*rapid.Generator[*exactLimit]{anyLimit, smallLimit, quotaOrNot}).Draw(t, "range")
			tr := &trial{env: e, limiter: l, now: now, key: key, limits: rapid.SliceOfN(gen, 3, 3).Draw(t, "limits"), models: []model{{}}}
			changes := 0
			t.Repeat(map[string]func(*rapid.T){
				"call": tr.call, "call again": tr.call, "reserve": tr.reserve, "reserve again": tr.reserve,
				"cancel": tr.cancel, "settle": tr.settle, "wait": tr.wait, "": tr.peekAtAll,
				"time passes": func(t *rapid.T) { lead.Add(int64(drawTime(t, rapid.SampledFrom(tr.limits).Draw(t, "for")))) },
				"a period ends": func(t *rapid.T) {
					if tr.limits[0].zone == nil {
						t.Skip("it is no quota")
					}
					lead.Add(int64(max(tr.limits[0].periodStart(now(), 1)-now()-rapid.SampledFrom([]time.Duration{0, us, sec}).Draw(t, "but for"), 0)))
				},
				"limit changes": func(t *rapid.T) {
					if changes++; changes > 6 {
						t.Skip("any more would be refused as two limits on one key")
					}
					tr.limits[0] = gen.Draw(t, "to")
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

// This test has no model: whatever Cancel, Pause and reserving ahead do, what proceeds must fit the limit.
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
				asks []ask
				real *tb.Reservation
				at   []time.Duration // when each bucket had paid
			}
			var calls []*call
			reserve := func(t *rapid.T) {
				var asks []ask
				for _, i := range rapid.SliceOfNDistinct(rapid.IntRange(0, 1), 1, 2, rapid.ID).Draw(t, "keys") {
					asks = append(asks, drawAsk(t, key(i), limits[i]))
				}
				// Each bucket is charged as if it were alone, so its own wait counts: a call that cannot wait is told that.
				c, never := &call{asks: asks}, tb.Request{Key: key(2), Limit: tb.PerSecond(1), N: 2}
				for _, r := range must(l.AllowAll(ctx, append(requests(asks), never)...)) {
					c.at = append(c.at, e.clock.Elapsed()+min(r.RetryAfter, day))
				}
				c.real = must(l.Reserve(ctx, rapid.SampledFrom([]time.Duration{0, 5 * sec, time.Hour}).Draw(t, "maxWait"), requests(asks)...))
				if c.real.OK() {
					calls = append(calls, c)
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
					calls = append(calls, &call{asks: []ask{a}, at: []time.Duration{e.clock.Elapsed()}})
				},
				"pause":       func(t *rapid.T) { noError(t, l.Pause(ctx, key(0), limits[0].Limit, drawTime(t, limits[0])%(20*sec))) },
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
					for j, a := range c.asks {
						if a.key == key(i) {
							uses = append(uses, use{c.at[j], float64(a.n)})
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

// A queued call is one of many that wait for one key.
type queued struct {
	instance int
	n        int64
	done     waiter
	cancel   context.CancelFunc
}

// Waiters come and go on three instances, among pauses and other calls.
func TestWaitersKeepEveryPromise(t *testing.T) {
	const tick = 125 * ms // every turn under a small limit is a multiple of it
	on(t, everyBackend, func(e *env) {
		ls := []*tb.Limiter{e.instance(), e.instance(), e.instance()}
		e.property(func(t *rapid.T, keys func(int) string) {
			key, lim := keys(0), smallLimit.Draw(t, "limit").Limit
			var queue []queued
			var uses []use
			var pausedUntil time.Duration
			defer func() {
				for _, q := range queue {
					q.cancel()
					if err := <-q.done; err != nil {
						isError(t, err, context.Canceled)
					}
				}
			}()
			pass := func(t *rapid.T, d time.Duration) {
				e.clock.Advance(d)
				for ended := 0; ended != len(queue)-e.blocked(ls...); runtime.Gosched() {
					ended = 0
					for _, q := range queue {
						ended += len(q.done)
					}
				}
				var stillWaiting [3]bool
				queue = slices.DeleteFunc(queue, func(q queued) bool {
					if len(q.done) == 0 {
						stillWaiting[q.instance] = true
						return false
					}
					if q.cancel(); <-q.done == nil {
						equal(t, "proceeded in a pause", e.clock.Elapsed() < pausedUntil, false)
						equal(t, "overtook an earlier waiter", stillWaiting[q.instance], false)
						uses = append(uses, use{e.clock.Elapsed(), float64(q.n)})
					}
					return true
				})
			}
			instance := rapid.IntRange(0, 2)
			arrive := func(t *rapid.T) {
				q := queued{instance: instance.Draw(t, "instance"), n: rapid.Int64Range(1, min(int64(lim.Capacity), 3)).Draw(t, "n")}
				var waiting context.Context
				waiting, q.cancel = context.WithCancel(ctx)
				q.done = block(ls[q.instance], func() error { return ls[q.instance].WaitN(waiting, key, lim, q.n) })
				queue = append(queue, q)
			}
			t.Repeat(map[string]func(*rapid.T){
				"arrive": arrive, "arrive again": arrive, "and again": arrive, "": func(t *rapid.T) { pass(t, 0) },
				"time passes": func(t *rapid.T) {
					for range rapid.IntRange(1, 8).Draw(t, "ticks") {
						pass(t, tick)
					}
				},
				"allow": func(t *rapid.T) {
					uses = append(uses, use{e.clock.Elapsed(), float64(admitted(1, key, lim, ls[instance.Draw(t, "instance")]))})
				},
				"pause": func(t *rapid.T) {
					d := tick * time.Duration(rapid.IntRange(1, 16).Draw(t, "ticks"))
					noError(t, ls[instance.Draw(t, "instance")].Pause(ctx, key, lim, d))
					pausedUntil = max(pausedUntil, e.clock.Elapsed()+d)
				},
				"leave": func(t *rapid.T) {
					if len(queue) == 0 {
						t.Skip("nobody waits")
					}
					q := rapid.SampledFrom(queue).Draw(t, "waiter")
					q.cancel()
					for len(q.done) == 0 {
						runtime.Gosched()
					}
				},
			})

			// What is booked now may be forfeit, but from here on no token is wasted.
			r := must(ls[0].Peek(ctx, key, lim))
			needed := 9 - min(r.Tokens, 0) + 3*lim.Rate
			for _, q := range queue {
				needed += float64(q.n)
			}
			for end := max(pausedUntil, e.clock.Elapsed()) + time.Duration(needed/lim.Rate*float64(sec)); len(queue) > 0 && e.clock.Elapsed() < end; {
				pass(t, tick)
			}
			equal(t, "waiters left when all could have been served", len(queue), 0)
			between(t, "worst excess", excess(uses, lim), -lim.Capacity, 0)
		})
	})
}

// A transition returns the models that a call, with the results that it had, can lead to.
type transition func(m model) []model

func TestLinearizable(t *testing.T) {
	limits := []*exactLimit{exactly(whole(12), whole(2), sec), exactly(whole(7), whole(3), sec)}
	on(t, everyBackend, func(e *env) {
		ls := []*tb.Limiter{e.instance(), e.instance(), e.instance()}
		var mu sync.Mutex
		var history []porcupine.Operation
		var tick atomic.Int64
		// A call is one step, except that Cancel and Settle are one for each key.
		record := func(call func() []transition) {
			start := tick.Add(1)
			steps := call()
			end := tick.Add(1)
			mu.Lock()
			defer mu.Unlock()
			for _, step := range steps {
				history = append(history, porcupine.Operation{Call: start, Input: step, Return: end})
			}
		}
		agreeing := func(got tb.Results, step func(model) (model, outcome)) []transition {
			return []transition{func(m model) []model {
				if next, want := step(m); want.matches(got) {
					return []model{next}
				}
				return nil
			}}
		}
		for round := range 25 {
			e.clock.Advance(1500 * ms)
			now := e.clock.Elapsed()
			together(6, func(caller int) {
				id := 1 + round*6 + caller
				l, rng := ls[caller%3], rand.New(rand.NewPCG(uint64(id), 1))
				for range 2 {
					asks := []ask{{"{k}0", limits[0], 1 + rng.Int64N(2)}, {"{k}1", limits[1], 1}}
					rng.Shuffle(2, func(i, j int) { asks[i], asks[j] = asks[j], asks[i] })
					mv := simpleMoves(asks, 250*ms)[rng.IntN(9)]
					record(func() []transition {
						return agreeing(mv.real(l), func(m model) (model, outcome) { return mv.model(m, now) })
					})
				}
				asks := []ask{{"{k}0", limits[0], 2}, {"{k}1", limits[1], 2}}[:1+rng.IntN(2)]
				var r *tb.Reservation
				record(func() []transition {
					r = must(l.Reserve(ctx, 2*sec, requests(asks)...))
					return agreeing(r.Results(), func(m model) (model, outcome) { return m.reserve(id, now, 2*sec, asks...) })
				})
				switch cost := 3 * rng.Int64N(2); {
				case !r.OK():
				case len(asks) == 1 && rng.IntN(3) > 0:
					record(func() []transition {
						nothing(r.Cancel(ctx))
						return []transition{func(m model) []model { return m.cancel(now, grant{asks[0], id, now + r.Delay(), whole(0)}) }}
					})
				default:
					record(func() (steps []transition) {
						nothing(r.Settle(ctx, slices.Repeat([]int64{cost}, len(asks))...))
						for _, a := range asks {
							steps = append(steps, func(m model) []model { return []model{m.settle(now, a, cost)} })
						}
						return steps
					})
				}
			})
		}
		check := porcupine.NondeterministicModel{
			Init: func() []any { return []any{model{}} },
			Step: func(state, input, _ any) (next []any) {
				for _, m := range input.(transition)(state.(model)) {
					next = append(next, m)
				}
				return next
			},
			Equal: func(a, b any) bool { return a.(model).equal(b.(model)) },
		}
		equal(e, "linearizable", porcupine.CheckOperations(check.ToModel(), history), true)
	})
}
