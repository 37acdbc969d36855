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
	"github.com/tokenbucket/tokenbucket/internal/clock"
	"github.com/tokenbucket/tokenbucket/internal/servers"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// runBatch sends calls as one batch, and returns its plan.
func runBatch(s *Shard, calls []*Call) *plan {
	var t trip
	t.send(s, &batch{calls: calls, written: new(writeFlag)})
	t.deliver(s, 0)
	return t.plans[0]
}

func newCall(op bucket.Op, items ...bucket.Item) *Call {
	return &Call{op: op, items: items, done: make(chan error, 1)}
}

func newStore(t *testing.T, addr string, onState func(string, bucket.State, bool)) *Store {
	script, err := os.ReadFile("../../script.lua")
	check(t, err)
	client := redis.NewClient(&redis.Options{Addr: addr})
	t.Cleanup(func() { _ = client.Close() })
	return New(Config{Client: client, Script: string(script), Prefix: "p:", Timeout: time.Minute, Clock: clock.New(nil), OnState: onState})
}

func compile(t *testing.T, capacity, rate float64, own bool) *bucket.Rule {
	r, err := bucket.Compile(bucket.Limit{Capacity: capacity, Rate: rate, Per: time.Second}, own)
	check(t, err)
	return r
}

// Go's replay of a batch decides what callers are told, and the script what is stored.
// The two must agree on any mixture of calls, including those that fail.
func TestScriptStoresWhatGoReplays(t *testing.T) {
	t.Run("miniredis", func(t *testing.T) { agree(t, miniredis.RunT(t).Addr(), 60) })
	t.Run("redis", func(t *testing.T) {
		servers.Require(t, servers.Binary())
		server, err := servers.Start()
		check(t, err)
		defer server.Close()
		agree(t, server.Addr, 3000)
	})
}

func agree(t *testing.T, addr string, batches int) {
	ctx, rng := context.Background(), rand.New(rand.NewPCG(1, 2))
	states := map[string]bucket.State{}
	store := newStore(t, addr, func(key string, s bucket.State, _ bool) { states[key] = s })
	check(t, store.Client.Set(ctx, "p:0", "text", 0).Err())
	shared := newCall(bucket.Op{}, bucket.Item{Key: "1", Rule: compile(t, 1e6, 1e-6, false), N: 1e6})
	runBatch(store.home, []*Call{shared}) // key 1 is on the other timeline
	rules := []*bucket.Rule{compile(t, 10, 3, true), compile(t, 4.5, 0.7, true), compile(t, 1e9, 999_999_937.5, true)}

	var now int64
	var granted []*Call
	for range batches {
		var calls []*Call
		for range 1 + rng.IntN(40) {
			now += rng.Int64N(2) * rng.Int64N(2) * rng.Int64N(400_000)
			op := bucket.Op{Kind: bucket.Kind(rng.IntN(2) * rng.IntN(6)), Now: max(now-rng.Int64N(2)*1000, 0)}
			keys := rng.Perm(12)[:1]
			switch {
			case op.Kind == bucket.Take && rng.IntN(2) == 0:
				keys, op.MaxWait = rng.Perm(12)[:1+rng.IntN(3)], rng.Int64N(3)*1_000_000
				op.Hold = rng.Int64N(2) * rng.Int64N(op.MaxWait+1)
			case op.Kind == bucket.Take:
				op.Strict = rng.IntN(4) == 0
			case op.Kind == bucket.Adjust:
				keys = rng.Perm(12)[:1+rng.IntN(3)]
			case op.Kind == bucket.Reset && keys[0] == 1:
				continue
			case op.Kind == bucket.Cancel && len(granted) > 0:
				op.Fade = rng.IntN(2) == 0
				calls, granted = append(calls, newCall(op, granted[len(granted)-1].items...)), granted[:len(granted)-1]
				continue
			}
			var items []bucket.Item
			for _, k := range keys {
				it := bucket.Item{Key: fmt.Sprint(k), Rule: rules[(k+rng.IntN(20)/19)%3], N: rng.Int64N(4)}
				it.Change = &bucket.Change{Ceiling: it.Rule.Amount(rng.Float64() * 20), Charge: it.Rule.Amount(rng.Float64()*8 - 5), Floor: -rng.Int64N(3)}
				items = append(items, it)
			}
			calls = append(calls, newCall(op, items...))
		}
		if len(calls) == 0 {
			continue
		}
		runBatch(store.home, calls)
		for _, c := range calls {
			if f, ok := errors.AsType[*Failure](<-c.done); ok {
				t.Fatal(f)
			}
			if c.err == nil && c.op.Kind == bucket.Take && c.op.Granted {
				granted = append(granted, c)
			}
		}
		delete(states, "1")
		for key, want := range states {
			var got bucket.State
			for field, value := range store.Client.HGetAll(ctx, "p:"+key).Val() {
				if got.Rule != nil || want.Rule == nil || field != want.Rule.Name {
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

func TestCrowdFoldsIntoFewSteps(t *testing.T) {
	store := newStore(t, miniredis.RunT(t).Addr(), func(string, bucket.State, bool) {})
	rule := compile(t, 60, 1e-6, false)
	var calls []*Call
	for i := range 100 {
		calls = append(calls,
			newCall(bucket.Op{}, bucket.Item{Key: "hot", Rule: rule, N: 1}),
			newCall(bucket.Op{}, bucket.Item{Key: strings.Repeat("k", i+1), Rule: rule, N: 1}))
	}
	const header, step = 7, 78
	if p := runBatch(store.home, calls); len(p.buf) != header+2*step || len(p.wire) != 101 {
		t.Errorf("%d bytes of plan for %d keys, want two steps for 101", len(p.buf), len(p.wire))
	}
	for i := range 100 {
		if c := calls[2*i]; c.op.Granted != (i < 60) || c.items[0].State.Balance.Whole != int64(max(59-i, 0)) {
			t.Fatalf("caller %d was not answered in arrival order: %+v", i, c.items[0].State)
		}
	}
}
