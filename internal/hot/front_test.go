package hot

// The shield and leases on the shared timeline, and their races. The root package's tests check their bounds.

import (
	"testing"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/testrig"
)

const term = 100 * time.Millisecond

func newFront(t *testing.T, term time.Duration) (*testrig.Rig, *Front) {
	r := testrig.New(t)
	f := New(r.Guard(), r.Clock, term)
	t.Cleanup(f.Close)
	return r, f
}

func TestShieldCountsDownAPause(t *testing.T) {
	r, f := newFront(t, 0)
	rule := new(bucket.Compile(10, 1, time.Second, false))
	_, err := f.Amend(t.Context(), bucket.Target{Key: "k", Rule: rule}, bucket.Pause(5000))
	r.Check(err)
	for i := range floodCalls {
		if r.Take(f, "k", rule, 1).Shielded {
			t.Fatalf("shielded after %d denials", i)
		}
	}
	r.Clock.Advance(2 * time.Millisecond)
	if o := r.Take(f, "k", rule, 1); !o.Shielded || o.Wait != 3000 {
		t.Errorf("in the pause: %+v", o)
	}
	r.Clock.Advance(3 * time.Millisecond)
	if o := r.Take(f, "k", rule, 1); o.Shielded || !o.Allowed {
		t.Errorf("after it: %+v", o)
	}
}

func TestShieldIgnoresAReplyThatARefundOvertook(t *testing.T) {
	var s shield
	rule := new(bucket.Compile(1, 1, time.Hour, false))
	ask := &bucket.Ask{Target: bucket.Target{Key: "k", Rule: rule}, N: 1}
	flood := func(epoch uint64) (shielded bool) {
		for range floodCalls {
			s.denied(0, epoch, "k", bucket.State{Rule: rule}, moment{}, 0)
		}
		return s.deny(ask, moment{}, nil) != nil
	}
	before := s.epoch.Load()
	if s.clear(); flood(before) || !flood(s.epoch.Load()) {
		t.Error("only replies to calls that began after the refund may raise the shield")
	}
}

// leased makes calls until the front holds a lease on "k", and returns it.
func leased(r *testrig.Rig, f *Front, rule *bucket.Rule) (*lease, *grant) {
	for range busyCalls {
		r.Take(f, "k", rule, 1)
	}
	l := &f.leases[f.hash("k")%leaseSlots]
	for l.held.Load() == nil {
		time.Sleep(100 * time.Microsecond) // the purchase is on another goroutine
	}
	return l, l.held.Load()
}

func TestLateLeaseKeepsWhatWasEarnedBack(t *testing.T) {
	for late, left := range map[time.Duration]int64{term - time.Millisecond: 9005, 3 * term: 9020} {
		r, f := newFront(t, term)
		rule := new(bucket.Compile(10_000, 100, time.Second, false))
		l, g := leased(r, f, rule) // 3 calls, and a lease of 6
		g.stop()                   // as if the process were stalled
		r.Clock.Advance(time.Millisecond)
		r.Take(f.Guard, "k", rule, 1001)
		r.Clock.Advance(late - time.Millisecond)
		f.release(l, g)
		r.WantLeft(f.Guard, "k", left)
	}
}

func TestOnlyCallsThatCannotBeCancelledSpendALease(t *testing.T) {
	r, f := newFront(t, term)
	rule := new(bucket.Compile(10_000, 1, time.Hour, false))
	leased(r, f, rule)
	d, err := f.Take(t.Context(), []bucket.Ask{{Target: bucket.Target{Key: "k", Rule: rule}, N: 1}}, nil)
	if r.Check(err); d[0].Leased || !r.Take(f, "k", rule, 1).Leased {
		t.Errorf("a reservation got %+v, and Allow should still get the lease", d[0])
	}
}
