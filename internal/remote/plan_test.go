package remote

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/calendar"
	"github.com/tokenbucket/tokenbucket/internal/clock"
	"github.com/tokenbucket/tokenbucket/internal/servers"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// runBatch sends calls as one batch, and returns its plan.
func runBatch(s *Shard, calls []*call) *plan {
	var t trip
	t.send(s, &batch{calls: calls})
	t.deliver(s, 0)
	return t.plans[0]
}

func newCall(v verb, change bucket.Change, asks ...bucket.Ask) *call {
	return &call{verb: v, change: change, asks: asks, done: make(chan error, 1)}
}

func newStore(t *testing.T, options *redis.Options, onReports func([]*Report)) *Store {
	script, err := os.ReadFile("../../script.lua")
	check(t, err)
	client := redis.NewClient(options)
	t.Cleanup(func() { _ = client.Close() })
	return New(Config{
		Client: client, Script: string(script), Prefix: "p:", Timeout: time.Minute, Clock: clock.New(),
		OnReports: onReports, OnDown: func(*Shard, string) {},
	})
}

func compile(capacity, rate float64, own bool) *bucket.Rule {
	return new(bucket.Compile(capacity, rate, time.Second, own))
}

func askFor(key string, rule *bucket.Rule, n int64) bucket.Ask {
	return bucket.Ask{Target: bucket.Target{Key: key, Rule: rule}, N: n}
}

// Go's replay of a batch decides what callers are told, and the script what is stored.
// The two must agree on any mixture of calls, including those that fail.
func TestScriptStoresWhatGoReplays(t *testing.T) {
	t.Run("miniredis", func(t *testing.T) { agree(t, miniredis.RunT(t).Addr(), 40) })
	t.Run("redis", func(t *testing.T) {
		servers.Require(t, servers.Binary())
		server, err := servers.Start()
		check(t, err)
		defer server.Close()
		agree(t, server.Addr, map[bool]int{false: 2000, true: 200}[testing.Short()])
	})
}

const hour = 3600e6

// A mixer makes random calls on twelve keys.
type mixer struct {
	*rand.Rand
	rules   []*bucket.Rule
	now     int64
	pace    int64 // multiplies every length of time
	granted []*call
}

func (m *mixer) ask(key int) bucket.Ask {
	a := askFor(fmt.Sprint(key), m.rules[(key+m.IntN(10)/9*m.IntN(4))%4], m.Int64N(4))
	if m.IntN(10) == 0 {
		a.N = m.Int64N(a.Rule.Cap.Whole + 2)
	}
	a.Now = max(m.now-m.Int64N(2)*1000, 0)
	return a
}

func (m *mixer) call() *call {
	m.now += m.Int64N(2) * m.Int64N(2) * m.Int64N(400_000) * m.pace
	a := m.ask(m.IntN(12))
	switch m.IntN(16) {
	case 0, 1:
		var asks []bucket.Ask
		for _, key := range m.Perm(12)[:1+m.IntN(3)] {
			asks = append(asks, m.ask(key))
			asks[len(asks)-1].MaxWait = m.Int64N(3) * 1_000_000 * m.pace
		}
		return newCall(take, nil, asks...)
	case 2:
		a.N, a.Ahead, a.KeepLimit, a.MaxWait = a.N+1, m.Int64N(12), m.IntN(2) == 0, 3_000_000*m.pace
	case 3:
		a.UpTo, a.KeepLimit = true, m.IntN(2) == 0
	case 4:
		a.Strict, a.KeepLimit = true, m.IntN(4) == 0
	case 5:
		if m.IntN(4) == 0 {
			return newCall(amend, bucket.Resume{}, askFor(a.Key, nil, 0))
		}
		return newCall(peek, nil, a)
	case 6:
		if a.Key != "1" && m.IntN(4) == 0 {
			return newCall(reset, nil, askFor(a.Key, nil, 0))
		}
	case 7:
		return newCall(amend, bucket.Charge{Tokens: m.Int64N(20) - 12, TakenFor: m.Int64N(2) * max(a.Now-m.Int64N(hour), 0)}, a)
	case 8:
		return newCall(amend, bucket.Pause(m.Int64N(2)*m.Int64N(2_000_000)*m.pace), a)
	case 9:
		return newCall(amend, bucket.Bill{
			IfLost: a.Rule.Amount(m.Float64() * 20), Admitted: a.Rule.Amount(m.Float64()*16 - 7), Floor: 3 - m.Int64N(12),
			Settled: m.Int64N(5) - 2, Pause: m.Int64N(2) * 1000, Unless: bucket.Mark{Set: m.IntN(2) == 0, Stamp: a.Now, Whole: m.Int64N(5)},
		}, a)
	case 10:
		if n := len(m.granted); n > 0 {
			last := m.granted[n-1]
			cancel := last.decision[0].Cancel()
			a.Key, a.Rule, cancel.LessEarned, m.granted = last.asks[0].Key, last.asks[0].Rule, m.IntN(2) == 0, m.granted[:n-1]
			return newCall(amend, cancel, a)
		}
	}
	return newCall(take, nil, a)
}

func agree(t *testing.T, addr string, batches int) {
	ctx, states := context.Background(), map[string]bucket.State{}
	store := newStore(t, &redis.Options{Addr: addr}, func(reports []*Report) {
		for _, r := range reports {
			states[r.Key] = r.State
		}
	})
	check(t, store.Client.Set(ctx, "p:0", "text", 0).Err())
	runBatch(store.home, []*call{newCall(take, nil, askFor("1", compile(1e6, 1e-6, false), 1e6))}) // key 1 is on the other timeline
	m := mixer{Rand: rand.New(rand.NewPCG(1, 2)), pace: 1}
	m.rules = []*bucket.Rule{compile(10, 3, true), compile(4.5, 0.7, true), compile(1e9, 999_999_937.5, true), compile(300, 1.0/7, true)}
	for batch := range 2 * batches {
		if batch == batches { // from here on there are quotas, and hours pass
			hours, days := must(calendar.For(calendar.Hour, "Asia/Kathmandu")), must(calendar.For(calendar.Day, "UTC"))
			m.rules[0], m.rules[2], m.rules[3] = new(bucket.CompileQuota(5, hours, true)), new(bucket.CompileQuota(130, days, true)), new(bucket.CompileQuota(2, hours, true))
			m.rules[1], m.pace = compile(4.5, 0.001, true), 4000
		}
		var calls []*call
		for range 1 + m.IntN(1+m.IntN(40)) {
			calls = append(calls, m.call())
			calls[len(calls)-1].resends = maxResends // one that the script skips is not sent again
		}
		runBatch(store.home, calls)
		for _, c := range calls {
			if f, ok := errors.AsType[*Failure](<-c.done); ok && !errors.Is(f.Cause, errNoPeriod) {
				t.Fatal(f)
			}
			if c.err == nil && c.decision[0].Taken > 0 {
				m.granted = append(m.granted, c)
			}
		}
		delete(states, "1")
		for key, want := range states {
			var got bucket.State
			for field, value := range store.Client.HGetAll(ctx, "p:"+key).Val() {
				if got.Rule != nil || want.Rule == nil || field[1:] != want.Rule.Name {
					t.Fatalf("key %s has the field %q, want the state %+v", key, field, want)
				}
				got = decodeState(value, want.Rule)
			}
			if got != want {
				t.Fatalf("key %s: Redis has %+v, Go %+v", key, got, want)
			}
		}
	}
	if text := store.Client.Get(ctx, "p:0").Val(); text != "text" {
		t.Errorf("the string became %q", text)
	}
}

func TestCrowdFoldsIntoFewRuns(t *testing.T) {
	store := newStore(t, &redis.Options{Addr: miniredis.RunT(t).Addr()}, nil)
	rule := compile(60, 1e-6, false)
	var calls []*call
	for i := range 100 {
		calls = append(calls, newCall(take, nil, askFor("hot", rule, 1)), newCall(take, nil, askFor(strings.Repeat("k", i+1), rule, 1)))
	}
	var twoRuns planWriter
	twoRuns.header(0)
	for range 2 {
		twoRuns.run(0, &calls[0].asks[0], 0)
	}
	if p := runBatch(store.home, calls); len(p.writer.buf) != len(twoRuns.buf) || len(p.order) != 101 {
		t.Errorf("%d bytes of plan for %d keys, want two runs for 101", len(p.writer.buf), len(p.order))
	}
	for i := range 100 {
		if o := calls[2*i].decision[0]; o.Allowed != (i < 60) || o.State.Balance.Whole != int64(max(59-i, 0)) {
			t.Fatalf("caller %d was not answered in arrival order: %+v", i, o)
		}
	}
}

func TestShortReplyIsAnError(t *testing.T) {
	for size := range timeSize + shortSize + 2 {
		reply := replyReader{rest: strings.Repeat("\x00", size)}
		reply.time()
		if _, _ = reply.state(nil); !errors.Is(reply.err, errReply) {
			t.Errorf("a reply of %d bytes: %v", size, reply.err)
		}
	}
}
