package bucket

import "slices"

// An Ask is a request for tokens from one bucket.
type Ask struct {
	Target
	N       int64
	MaxWait int64 // the longest wait that the caller accepts
	Ahead   int64 // further tokens to take, for waiters who proceed before this one; none on a quota

	UpTo      bool // fewer than N will do, but not none
	Strict    bool // refuse a call that is earlier than the bucket's stamp
	KeepLimit bool // leave an existing bucket under the limit that it has
	Leasable  bool // it will never be cancelled, so a lease may pay for it
}

// Least returns the fewest tokens that will do.
func (a *Ask) Least() int64 {
	if a.UpTo {
		return min(a.N, 1)
	}
	return a.N
}

// An Outcome is one bucket's answer.
type Outcome struct {
	State   State // as the call left it
	Taken   int64
	Wait    int64 // until the bucket can pay, or Never
	Share   Share // the target's
	Forfeit int64 // what a quota had left, when the call was booked for a later period
	PrevDue int64 // what State.Due goes back to if the call is cancelled

	Allowed  bool // the bucket can pay within MaxWait
	NewLimit bool // the bucket was under another limit until this call

	// Each layer that has a hand in the answer sets its own mark.
	InRedis, Fallback, Shielded, Leased bool
}

// A Decision is the outcomes of asks that are granted together or not at all.
type Decision []Outcome

// Granted reports whether every bucket allowed the call.
func (d Decision) Granted() bool {
	for i := range d {
		if !d[i].Allowed {
			return false
		}
	}
	return true
}

// Delay returns the time until every bucket can pay.
func (d Decision) Delay() (delay int64) {
	for i := range d {
		delay = max(delay, d[i].Wait)
	}
	return delay
}

// Take charges every bucket or none, and returns their outcomes in the storage of into, which must
// be empty. Even a denied ask puts its bucket under its limit.
//
// Each bucket is charged now, and as if it were alone: a wait on one holds no place on the others.
func Take(states []State, asks []Ask, into Decision) (Decision, error) {
	d := slices.Grow(into, len(asks))[:len(asks)]
	for i := range asks {
		d[i] = Outcome{}
		d[i].State = states[i]
		if err := d[i].quote(&asks[i]); err != nil {
			return nil, err
		}
	}
	if d.Granted() {
		for i := range asks {
			d[i].grant(&asks[i])
		}
	}
	return d, nil
}

// Peek answers as Take would, and charges nothing. An ask with no rule is for the bucket as it is:
// under its own limit, and as of its last call if that was on the caller's timeline.
func Peek(s State, a *Ask) (o Outcome, err error) {
	if a.Rule == nil {
		if s.Rule == nil {
			return o, nil
		}
		a = &Ask{Target: Target{Rule: s.Rule, Now: a.Now, Epoch: s.Epoch}, N: a.N}
		if s.Rule.Own {
			a.Now = s.Stamp
		}
	}
	o.State = s
	err = o.quote(a)
	return o, err
}

// quote brings o.State up to date, and works out whether it can pay.
func (o *Outcome) quote(a *Ask) error {
	s := &o.State
	if err := s.open(&a.Target); err != nil {
		return err
	}
	if a.Strict && a.Now < s.Stamp {
		return ErrTimeRegression
	}
	if s.Rule != a.Rule && !a.KeepLimit {
		// A call that costs nothing is not reason enough to set use aside.
		if next := s.Under(a.Rule); a.N > 0 || next.SetAside <= s.SetAside {
			o.NewLimit, *s = !s.Rule.Same(a.Rule), next
		}
	}
	least := a.Least()
	o.Share = a.Share
	o.Wait = o.WaitFor(a.Ahead, least)
	o.Allowed = o.Wait <= a.MaxWait && (least == 0 || s.Balance.Whole > -MaxDebt) &&
		(s.Rule.Calendar == nil || s.startsIn(o.Wait) <= MaxPeriods)
	return nil
}

// WaitFor returns how long after this outcome a call that costs n could proceed, if calls that
// cost ahead go first.
func (o *Outcome) WaitFor(ahead, n int64) int64 {
	s := &o.State
	switch {
	case n == 0:
		return 0
	case n > s.Rule.Cap.Whole:
		return Never
	}
	return max(s.Pause, s.Until(s.usable(s.Pause), o.Share.need(s.Rule, ahead, n)))
}

// grant charges an ask that quote allowed.
func (o *Outcome) grant(a *Ask) {
	s := &o.State
	if o.Taken = a.Ahead + a.N; a.UpTo {
		o.Taken = min(a.N, max(a.Share.holds(s.Rule, s.Balance), 1))
	}
	if o.Taken == 0 {
		return
	}
	// Only a call that waits for tokens is sure to be the last to proceed, so only it may put Due back.
	if o.PrevDue = s.Stamp + o.Wait; o.Wait > s.Pause {
		o.PrevDue = s.Due
	}
	usable := s.usable(s.Pause)
	if s.Rule.Calendar != nil { // unused tokens do not carry over
		usable = s.usable(o.Wait)
		o.Forfeit = s.Rule.Sub(s.Balance, usable).Whole
	}
	s.Balance, s.Due = s.Rule.Sub(usable, a.Share.Cost(s.Rule, o.Taken)), s.Stamp+o.Wait
	if o.Wait == 0 {
		s.SetAside = 0 // the lower limit has stood for long enough to pay off its debt
	}
}
