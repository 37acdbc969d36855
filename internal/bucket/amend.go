package bucket

// A Change is a [Charge], a [Pause], a [Resume], a [Cancel] or a [Bill]. None of them can be denied.
type Change interface{ isChange() }

// A Charge takes so many tokens, into debt if need be. A negative one refunds, up to the capacity.
type Charge struct {
	Tokens   int64
	TakenFor int64 // of the take that a refund is for, if that was from a quota
}

// A Pause grants nothing for so long. Of several, the one that ends last stands.
type Pause int64

// A Resume ends a pause. Its target needs no rule or time.
type Resume struct{}

// A Cancel gives back the tokens of a take, as far as that cannot let calls exceed the limit.
type Cancel struct {
	Tokens            int64
	Forfeit, TakenFor int64 // the take's, on a quota
	Due, PrevDue      int64 // the bucket's Due after the take, and without it
	InRedis           bool  // where the tokens were taken
	// LessEarned keeps back what the bucket has earned since the take. It is for tokens that were
	// held for a while: had they stayed in the bucket, that refill might have overflowed.
	LessEarned bool
}

// A Bill tells a bucket what happened while it could not be reached. Amounts are under the target's rule.
type Bill struct {
	IfLost   Amount // the balance to start from if the key is missing
	Admitted Amount // negative for a refund
	Floor    int64  // the lowest that Admitted may take the balance, and at most one capacity of debt in any case
	Settled  int64  // charged into any debt
	Pause    int64
	Unless   Mark // for a bill that may have been charged already: it is not, if the bucket has passed this
}

// A Mark is a moment in a bucket's history. The balance tells apart moments with the same stamp.
type Mark struct {
	Set          bool
	Stamp, Whole int64
}

// passed reports whether a bucket may have been written since the mark. So may one that is missing.
func (m Mark) passed(s *State) bool {
	return m.Set && (s.Rule == nil || s.Stamp > m.Stamp || s.Stamp == m.Stamp && s.Balance.Whole != m.Whole)
}

func (Charge) isChange() {}
func (Pause) isChange()  {}
func (Resume) isChange() {}
func (Cancel) isChange() {}
func (Bill) isChange()   {}

// Cancel returns the change that undoes a granted take.
func (o *Outcome) Cancel() Cancel {
	return Cancel{Tokens: o.Taken, Forfeit: o.Forfeit, TakenFor: o.TakenFor(), Due: o.State.Due, PrevDue: o.PrevDue, InRedis: o.InRedis}
}

// Amend applies a change. The bucket keeps its limit, which may be newer than the target's.
func Amend(s State, t Target, change Change) (Outcome, error) {
	if change == (Resume{}) {
		s.Pause = 0
		return Outcome{State: s, Allowed: true}, nil
	}
	found := s
	if err := s.open(&t); err != nil {
		return Outcome{}, err
	}
	switch c := change.(type) {
	case Charge:
		if c.Tokens > 0 || !s.Lapsed(c.TakenFor) {
			s.charge(t.Rule, t.Share.Cost(s.Rule, c.Tokens), -MaxDebt)
		}
	case Pause:
		s.Pause = max(s.Pause, int64(c))
	case Cancel:
		s.cancel(t.Rule, c, t.Share.Cost(s.Rule, c.Tokens))
	case Bill:
		s.bill(t.Rule, c, &found)
	}
	return Outcome{State: s, Share: t.Share, Allowed: true}, nil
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

func (s *State) cancel(takenUnder *Rule, c Cancel, tokens Amount) {
	r, refund := s.Rule, s.Rule.Sub(Amount{}, tokens)
	switch {
	case s.Lapsed(c.TakenFor):
		return
	case s.Due == c.Due: // no call proceeds after it
		if s.Due = c.PrevDue; c.Due > s.Stamp {
			refund.Whole -= c.Forfeit
		}
	case max(s.Due, c.Due) > s.Stamp:
		// Others were told their turns on the strength of this call. A newcomer who got its
		// tokens would proceed together with one of them.
		return
	case c.LessEarned:
		refund = lesser(r.Sub(r.Earned(s.Stamp-c.Due), lesser(tokens, Amount{Whole: r.Cap.Whole})), Amount{})
	}
	s.charge(takenUnder, refund, -MaxDebt)
}

// bill is given the bucket as it was found, as well as refilled.
func (s *State) bill(takenUnder *Rule, b Bill, found *State) {
	if found.Rule == nil {
		s.setBalance(b.IfLost)
	}
	if b.Unless.passed(found) {
		return
	}
	s.charge(takenUnder, s.Rule.convert(b.Admitted, takenUnder), max(b.Floor, -s.Rule.Cap.Whole))
	s.charge(takenUnder, Amount{Whole: b.Settled}, -MaxDebt)
	s.Pause = max(s.Pause, b.Pause)
}
