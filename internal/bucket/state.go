package bucket

// State is one bucket. The zero State is a missing key, which is a full bucket under any rule.
type State struct {
	Rule     *Rule
	Balance  Amount // negative while in debt
	Stamp    int64  // when Balance and Pause were right
	Due      int64  // when the call that was granted last proceeds
	Pause    int64  // how long from Stamp nothing is granted
	SetAside int64  // tokens in use that a lowered capacity does not count as debt; see Under
	Epoch    int64  // for a quota: the Unix time at time 0
}

// A Target is the bucket that a call is about, and when the call is made.
type Target struct {
	Key   string
	Rule  *Rule // the caller's limit
	Now   int64
	Epoch int64 // for a quota: the Unix time at time 0
	Share Share
}

// open readies the bucket for a call: it creates a missing one, and refills any other.
func (s *State) open(t *Target) error {
	switch {
	case s.Rule == nil:
		*s = State{Rule: t.Rule, Balance: t.Rule.Cap, Stamp: t.Now, Epoch: t.Epoch}
	case s.Rule.Own != t.Rule.Own:
		return errTimeline
	default:
		if s.Refill(t.Now); t.Rule.Calendar != nil && t.Epoch != s.Epoch {
			s.follow(t.Epoch)
		}
	}
	return nil
}

// At returns the bucket as it will be at a time, if nothing happens to it.
func (s State) At(now int64) State {
	s.Refill(now)
	return s
}

// Refill moves the stamp on to now. A late call leaves it where it is.
func (s *State) Refill(now int64) {
	if elapsed := now - s.Stamp; elapsed > 0 {
		s.setBalance(s.Rule.Add(s.Balance, s.earnedIn(elapsed)))
		s.Stamp, s.Pause = now, max(s.Pause-elapsed, 0)
	}
}

// setBalance stops at the capacity. A full bucket has nothing in use, like a missing key.
func (s *State) setBalance(balance Amount) {
	if s.Balance = balance; !balance.Less(s.Rule.Cap) {
		s.Balance, s.SetAside = s.Rule.Cap, 0
	}
}

// Under returns the bucket under another limit, with as much in use as before.
//
// A lower capacity leaves at most one capacity of debt, so that a downgrade locks nobody out for
// long. The rest is set aside, not forgotten: in a rolling deploy the higher limit may be back with
// the next call, and it must not start afresh.
func (s State) Under(r *Rule) State {
	old := s.Rule
	if s.Rule = r; old.Same(r) {
		return s
	}
	s.Balance = r.Sub(r.Cap, r.convert(old.Sub(old.Cap, s.Balance), old))
	lowest := -max(r.Cap.Whole, 1)
	if r.Cap.Whole >= old.Cap.Whole {
		lowest = min(lowest, s.Balance.Whole) // a debt that was run up stays a debt
	}
	whole := s.Balance.Whole - s.SetAside
	s.Balance.Whole = max(whole, lowest)
	s.SetAside = min(s.Balance.Whole-whole, MaxDebt)
	return s
}

// usable returns the balance that a call can be booked against, if it proceeds after d. What would
// overflow before then does not count, or calls booked in a pause could all proceed together at its end.
func (s *State) usable(d int64) Amount {
	if d == 0 {
		return s.Balance
	}
	r := s.Rule
	return lesser(s.Balance, greater(r.Sub(r.Cap, s.earnedIn(d)), Amount{Whole: -MaxDebt}))
}

// UntilFull returns the time from the stamp until the bucket is full.
func (s *State) UntilFull() int64 { return s.Until(s.Balance, s.Rule.Cap) }

// FullAt returns about when the bucket will be full, or was. A refill does not change that.
// For a quota it is a count that rises with each token used.
func (s *State) FullAt() float64 {
	r := s.Rule
	if r.Calendar != nil {
		return float64(1 + r.Cap.Whole - s.Balance.Whole)
	}
	return float64(s.Stamp) + (float64(r.Cap.Whole-s.Balance.Whole)*float64(r.Unit)+float64(r.Cap.Part-s.Balance.Part))/float64(r.Gain)
}

// Fresh reports whether the bucket decides as a missing key would.
func (s *State) Fresh() bool { return s.Balance == s.Rule.Cap && s.Pause == 0 }
