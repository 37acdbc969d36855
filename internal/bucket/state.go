package bucket

// State is one bucket. The zero State is a missing key, which is a full bucket under any rule.
type State struct {
	Rule    *Rule
	Balance Amount // negative while in debt
	Stamp   int64  // when Balance was right
	Due     int64  // the latest time at which a granted call proceeds
}

// Check reports whether a call may use the bucket. A strict call may not be late.
func (s *State) Check(r *Rule, now int64, strict bool) error {
	switch {
	case s.Rule == nil:
		return nil
	case s.Rule.Own != r.Own:
		return errTimeline
	case strict && now < s.Stamp:
		return ErrTimeRegression
	}
	return nil
}

// Advance refills the bucket up to now under the rule it has, then puts it under r.
// A late call leaves the stamp where it is.
func (s *State) Advance(r *Rule, now int64) {
	old := s.Rule
	if old == nil {
		*s = State{Rule: r, Balance: r.Cap, Stamp: now}
		return
	}
	if now > s.Stamp {
		s.Balance = lesser(old.Add(s.Balance, old.Earned(now-s.Stamp)), old.Cap)
		s.Stamp = now
	}
	if old != r {
		s.Balance.Part, _ = mulDiv(s.Balance.Part, r.Unit, old.Unit)
		s.Rule, s.Balance = r, lesser(s.Balance, r.Cap)
	}
}

// Wait returns how long a call that costs n has to wait. With scale above 1 the bucket stands
// for one instance's share, where each token costs scale. A share too small ever to hold the
// cost admits it on credit, so that such calls still pass at the share's rate.
func (s *State) Wait(n, scale int64) int64 {
	r := s.Rule
	if n == 0 {
		return 0
	}
	if n > r.Cap.Whole {
		return Never
	}
	if cost := n * scale; cost <= r.Cap.Whole {
		n = cost
	}
	return r.Until(s.Balance, Amount{Whole: n})
}

// Take takes n tokens if the bucket has them. It is Apply for the commonest op, after Advance.
func (s *State) Take(n int64) bool {
	if n > 0 {
		if n > s.Balance.Whole {
			return false
		}
		s.spend(n, 0)
	}
	return true
}

// spend charges a call that proceeds after delay.
func (s *State) spend(n, delay int64) {
	s.Balance.Whole -= n
	s.Due = max(s.Due, s.Stamp+delay)
}

// UntilFull returns the time from the stamp until the bucket is full.
func (s *State) UntilFull() int64 { return s.Rule.Until(s.Balance, s.Rule.Cap) }

// fullAfter returns the balance that grows to the capacity in exactly d, within the debt limit.
func (r *Rule) fullAfter(d int64) Amount {
	return greater(r.Sub(r.Cap, r.Earned(d)), Amount{Whole: -MaxDebt})
}
