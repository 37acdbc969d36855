package bucket

// What no public call reaches directly. The root package's suite covers the rest, on every backend.

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"
)

const second = 1_000_000

func rule(capacity, perSecond float64) *Rule {
	return new(Compile(capacity, perSecond, time.Second, false))
}

func holding(r *Rule, tokens float64) State { return State{Rule: r, Balance: r.Amount(tokens)} }

func take(t *testing.T, s State, a Ask) Outcome {
	t.Helper()
	d, err := Take([]State{s}, []Ask{a}, nil)
	if err != nil {
		t.Fatal(err)
	}
	return d[0]
}

func TestCompile(t *testing.T) {
	for _, c := range []struct {
		capacity, rate float64
		per            time.Duration
		cap            Amount
		gain, unit     int64
	}{
		{100, 100, time.Minute, Amount{100, 0}, 1, 600_000},
		{1, 0.1, time.Second, Amount{1, 0}, 1, 10_000_000},
		{2.5, 1.0 / 3, time.Microsecond, Amount{2, 3}, 2, 6},
		{1e12, 1e12, time.Second, Amount{1e12, 0}, 1_000_000, 1},
	} {
		r := Compile(c.capacity, c.rate, c.per, true)
		if parsed, _ := ParseRule(r.Name); r.Cap != c.cap || r.Gain != c.gain || r.Unit != c.unit || *parsed != r {
			t.Errorf("%+v compiles to %+v, whose name reads back as %+v", c, r, parsed)
		}
	}
	r := Compile(math.E, math.Pi, 24*time.Hour, false)
	if short := math.Pi - float64(r.Gain)/float64(r.Unit)*86400e6; r.Unit > maxTerm || short < -1e-15 || short > 1e-14 {
		t.Errorf("π a day is %d/%d, which is %g short", r.Gain, r.Unit, short)
	}
}

func TestWholeNumbersCompileAsRatiosDo(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	upTo := func(bits int) int64 { return 1 + rng.Int64N(1<<(1+rng.IntN(bits))) }
	for range 5000 {
		capacity, rate, per := float64(upTo(39)), float64(upTo(42)), time.Duration(upTo(30)*upTo(24))
		if got, want := Compile(capacity, rate, per, false), compileRatios(capacity, rate, per).onTimeline(false); got != want {
			t.Fatalf("%v in %v: %+v, want %+v", rate, per, got, want)
		}
	}
}

func TestTakeForAQueueOrAShare(t *testing.T) {
	ten, other := rule(10, 1), rule(50, 5)
	for name, c := range map[string]struct {
		ask         Ask
		taken, wait int64
		left        float64
	}{
		"a group may exceed the capacity":                    {Ask{Target: Target{Rule: ten}, N: 2, Ahead: 20, MaxWait: MaxWait}, 22, 18 * second, -18},
		"but no member of it":                                {Ask{Target: Target{Rule: ten}, N: 11, Ahead: 1, MaxWait: MaxWait}, 0, Never, 4},
		"a booking keeps the limit":                          {Ask{Target: Target{Rule: other}, N: 5, KeepLimit: true}, 0, second, 4},
		"a share's tokens are dearer":                        {Ask{Target: Target{Rule: ten, Share: Share{Price: 2.25}}, N: 2}, 0, second / 2, 4},
		"so fewer are to be had":                             {Ask{Target: Target{Rule: ten, Share: Share{Price: 3}}, N: 5, UpTo: true}, 1, 0, 1},
		"a tiny share admits on credit once it is half full": {Ask{Target: Target{Rule: ten, Share: Share{Price: 100}}, N: 2, MaxWait: MaxWait}, 2, second, -196},
		"an overdraft pays for more":                         {Ask{Target: Target{Rule: ten, Share: Share{Price: 3, Overdraft: 2.5}}, N: 5, UpTo: true}, 2, 0, -2},
	} {
		o := take(t, holding(ten, 4), c.ask)
		if o.Taken != c.taken || o.Wait != c.wait || o.State.Rule != ten || ten.Float(o.State.Balance) != c.left {
			t.Errorf("%s: %+v", name, o)
		}
	}
}

func TestShareThatAdmitsACostAdmitsEverySmallerOne(t *testing.T) {
	r := rule(100, 1)
	for _, share := range []Share{{Price: 1}, {Price: 1.7}, {Price: 3}, {Price: 50}, {Price: 50, Overdraft: 70}, {Price: 1000}} {
		for balance := -80.0; balance <= 100; balance += 2.5 {
			o := Outcome{State: holding(r, balance), Share: share}
			for n := range int64(100) {
				if o.WaitFor(0, n) > o.WaitFor(0, n+1) || o.WaitFor(0, n+1) > o.State.UntilFull() {
					t.Fatalf("%+v at %v: %d waits %d, and %d waits %d", share, balance, n, o.WaitFor(0, n), n+1, o.WaitFor(0, n+1))
				}
			}
		}
	}
}

func TestDebtStopsGrowing(t *testing.T) {
	r := rule(1e12, 1e12)
	s := holding(r, 0)
	for range 200 {
		o, _ := Amend(s, Target{Rule: r, Share: Share{Price: MaxScale}}, Charge{Tokens: 64 * MaxCapacity})
		s = o.State
	}
	if o := take(t, s, Ask{Target: Target{Rule: r}, N: 1, MaxWait: MaxWait}); s.Balance.Whole != -MaxDebt || o.Allowed {
		t.Errorf("at a balance of %d, %+v", s.Balance.Whole, o)
	}
}

func TestAmend(t *testing.T) {
	ten, other := rule(10, 1), rule(50, 0.25)
	paid := holding(ten, 4)
	paid.Stamp, paid.Due = 3*second, 2*second // a call was granted after the one that is cancelled
	for name, c := range map[string]struct {
		under  *Rule
		change Change
		left   float64
	}{
		"tokens that were never usable come back whole":          {ten, Cancel{Tokens: 5}, 9},
		"others come back less what was earned":                  {ten, Cancel{Tokens: 5, LessEarned: true}, 6},
		"a group counts for one capacity":                        {ten, Cancel{Tokens: 50, Due: -5 * second, LessEarned: true}, 6},
		"a bill restores no bucket that exists":                  {ten, Bill{IfLost: ten.Amount(3), Admitted: ten.Amount(5.5), Floor: -MaxDebt}, -1.5},
		"it leaves at most one capacity of debt":                 {ten, Bill{Admitted: ten.Amount(99), Floor: -MaxDebt}, -10},
		"apart from what was settled":                            {ten, Bill{Admitted: ten.Amount(99), Settled: 15}, -15},
		"a doubtful one is charged if nothing has written since": {ten, Bill{Settled: 1, Unless: Mark{true, 3 * second, 4}}, 3},
		"but not if the balance has changed":                     {ten, Bill{Settled: 1, Unless: Mark{true, 3 * second, 5}}, 4},
		"or the stamp":                                           {ten, Bill{Settled: 1, Unless: Mark{true, 2 * second, 4}}, 4},
		"it stops at its floor":                                  {ten, Bill{Admitted: ten.Amount(9)}, 0},
		"it may refund":                                          {ten, Bill{Admitted: ten.Amount(-9.5)}, 10},
		"under another limit only its charge counts":             {other, Bill{Admitted: other.Amount(1.25), Floor: -MaxDebt}, 2.75},
	} {
		o, err := Amend(paid, Target{Rule: c.under}, c.change)
		if err != nil || o.State.Rule != ten || ten.Float(o.State.Balance) != c.left {
			t.Errorf("%s: %+v, %v", name, o.State, err)
		}
	}
}

func TestChangingBackAndForthMakesNoTokens(t *testing.T) {
	rules := []*Rule{rule(1000, 1.0/7), rule(2.5, 3), rule(0.5, 1e6), rule(1000, 1.0/7)}
	for _, tokens := range []float64{1000, 999.99, 997.25, 3.5, 0, -700} {
		s := holding(rules[0], tokens)
		for _, r := range rules[1:] {
			if s = s.Under(r); s.Balance.Whole < -max(r.Cap.Whole, 1) || r.Cap.Less(s.Balance) {
				t.Errorf("%v tokens became %+v under %+v", tokens, s, r)
			}
		}
		if lost := tokens - s.Rule.Float(s.Balance); lost < 0 || lost >= 1 || s.SetAside != 0 {
			t.Errorf("%v tokens came back as %+v", tokens, s)
		}
	}
}
