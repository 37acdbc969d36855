package fallback_test

// The steps of an outage, one by one. The root package's tests check what they add up to.

import (
	"testing"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/fallback"
	"github.com/tokenbucket/tokenbucket/internal/remote"
	"github.com/tokenbucket/tokenbucket/internal/testrig"
)

var daily = new(bucket.Compile(100, 100, 24*time.Hour, false))

// pair returns two instances that know of each other, and have seen "k" with 80 tokens left.
func pair(t *testing.T) (r *testrig.Rig, a, b *fallback.Guard) {
	r = testrig.New(t)
	a, b = r.Guard(), r.Guard()
	t.Cleanup(a.Close)
	t.Cleanup(b.Close)
	r.Clock.Advance(time.Second)
	r.Take(a, "k", daily, 20)
	r.Take(b, "k", daily, 0)
	return r, a, b
}

func TestRecoveryStepByStep(t *testing.T) {
	r, a, b := pair(t)
	want := func(when string, phase remote.Phase, o bucket.Outcome, allowed, inRedis, inFallback bool) {
		t.Helper()
		if got := a.Store.Shard("k").Phase(); got != phase || o.Allowed != allowed || o.InRedis != inRedis || o.Fallback != inFallback {
			t.Fatalf("%s: phase %v, %+v", when, got, o)
		}
	}
	r.Redis.SetError("LOADING")
	want("one failure", remote.Up, r.Take(a, "k", daily, 10), true, false, true)
	r.Take(a, "k", daily, 10)
	want("three failures", remote.Down, r.Take(a, "k", daily, 10), true, false, true)
	r.Clock.Advance(time.Second)
	want("beyond the share", remote.Down, r.Take(a, "k", daily, 11), false, false, true)

	r.Redis.SetError("")
	r.Clock.Advance(100 * time.Millisecond)
	r.WantLeft(b, "k", 50)
	want("what only Redis would admit", remote.Rejoining, r.Take(a, "k", daily, 11), false, false, true)
	want("what both admit", remote.Rejoining, r.Take(a, "k", daily, 5), true, true, true)
	r.Clock.Advance(250 * time.Millisecond)
	want("after the grace", remote.Up, r.Take(a, "k", daily, 11), true, true, false)
	r.WantLeft(b, "k", 34)
}

func TestSingleFailureIsSettledWithoutAnOutage(t *testing.T) {
	r, a, b := pair(t)
	r.Redis.SetError("LOADING")
	r.Take(a, "k", daily, 7)
	r.Clock.Advance(100 * time.Millisecond) // the first bill is refused too
	r.Redis.SetError("")
	r.Clock.Advance(time.Second)
	if r.WantLeft(b, "k", 73); a.InFallback() {
		t.Error("two failures began an outage")
	}
}

func TestCancelGoesToWhoeverGranted(t *testing.T) {
	r, a, b := pair(t)
	cancel := func(o bucket.Outcome) {
		_, err := a.Amend(t.Context(), bucket.Target{Key: "k", Rule: daily, Now: r.Clock.Now()}, o.Cancel())
		r.Check(err)
	}
	byRedis := r.Take(a, "k", daily, 1)
	r.Redis.SetError("LOADING")
	cancel(byRedis) // forfeit
	billed := r.Take(a, "k", daily, 4)
	cancel(r.Take(a, "k", daily, 16))
	r.Redis.SetError("")
	r.Clock.Advance(time.Second)
	cancel(billed) // too late
	r.Clock.Advance(time.Second)
	r.WantLeft(b, "k", 75)
}

func TestProbeNeedsAWriteAndChangesNothing(t *testing.T) {
	r, a, b := pair(t)
	probe := func() error { return a.Store.Shard("k").Probe(t.Context(), "k", false) }
	r.Check(probe())
	if r.WantLeft(b, "k", 80); r.Take(b, "k", daily, 0).NewLimit {
		t.Error("the probe changed the limit")
	}
	if r.Redis.SetError("READONLY"); probe() == nil {
		t.Error("the probe passed a server that refuses it")
	}
}
