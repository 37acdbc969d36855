package bucket

// A Change is a [Charge], a [Pause], a [Cancel] or a [Bill]. None of them can be denied.
type Change interface{ isChange() }

// A Charge takes so many tokens, into debt if need be. A negative one refunds, up to the capacity.
type Charge int64

// A Pause grants nothing for so long. Of several, the one that ends last stands.
type Pause int64

// A Cancel gives back the tokens of a take, as far as that cannot let calls exceed the limit.
type Cancel struct {
	Tokens       int64
	Due, PrevDue int64 // the bucket's Due after the take, and without it
	InRedis      bool  // where the tokens were taken
	// LessEarned keeps back what the bucket has earned since the take. It is for tokens that were
	// held for a while: had they stayed in the bucket, that refill might have overflowed.
	LessEarned bool
}

// A Bill tells a bucket what happened while it could not be reached. Amounts are under the target's rule.
type Bill struct {
	Ceiling Amount // the most that the bucket can rightly hold, in case it was lost
	Owed    Amount // negative for a refund
	Floor   int64  // the lowest that Owed may take the balance
	Pause   int64
}

func (Charge) isChange() {}
func (Pause) isChange()  {}
func (Cancel) isChange() {}
func (Bill) isChange()   {}

// Cancel returns the change that undoes a granted take.
func (o *Outcome) Cancel() Cancel {
	return Cancel{Tokens: o.Taken, Due: o.State.Due, PrevDue: o.PrevDue, InRedis: o.InRedis}
}

// Amend applies a change. The bucket keeps its limit, which may be newer than the target's.
func Amend(s State, t Target, change Change) (Outcome, error) {
	if err := s.open(&t); err != nil {
		return Outcome{}, err
	}
	switch c := change.(type) {
	case Charge:
		s.charge(t.Rule, Amount{Whole: scaled(int64(c), t.Scale)}, -MaxDebt)
	case Pause:
		s.Pause = max(s.Pause, int64(c))
	case Cancel:
		s.cancel(t.Rule, c, scaled(c.Tokens, t.Scale))
	case Bill:
		s.bill(t.Rule, c)
	}
	return Outcome{State: s, Scale: t.Scale, Allowed: true}, nil
}

// charge takes an amount, but does not push the balance below floor. A refund of what was taken
// under another limit goes first to what is set aside, since that is where those tokens are counted.
func (s *State) charge(takenUnder *Rule, a Amount, floor int64) {
	if a.Whole < 0 && !s.Rule.Same(takenUnder) {
		repaid := min(s.SetAside, s.Rule.Sub(Amount{}, a).Whole)
		s.SetAside, a.Whole = s.SetAside-repaid, a.Whole+repaid
	}
	lowest := lesser(s.Balance, Amount{Whole: floor})
	s.setBalance(greater(s.Rule.Sub(s.Balance, a), lowest))
}

func (s *State) cancel(takenUnder *Rule, c Cancel, tokens int64) {
	r, refund := s.Rule, Amount{Whole: -tokens}
	switch {
	case s.Due == c.Due: // no call proceeds after it
		s.Due = c.PrevDue
	case max(s.Due, c.Due) > s.Stamp:
		// Others were told their turns on the strength of this call. A newcomer who got its
		// tokens would proceed together with one of them.
		return
	case c.LessEarned:
		refund = lesser(r.Sub(r.Earned(s.Stamp-c.Due), Amount{Whole: min(tokens, r.Cap.Whole)}), Amount{})
	}
	s.charge(takenUnder, refund, -MaxDebt)
}

func (s *State) bill(takenUnder *Rule, b Bill) {
	if s.Rule.Same(takenUnder) {
		s.Balance = lesser(s.Balance, b.Ceiling)
	}
	s.charge(takenUnder, s.Rule.convert(b.Owed, takenUnder), b.Floor)
	s.Pause = max(s.Pause, b.Pause)
}
