package bucket

// Kind is what an Op does.
type Kind uint8

// Every verb of the library is one of these.
const (
	Take   Kind = iota // take N from every item or from none, waiting at most MaxWait
	UpTo               // take as many of N as there are, and set N to that
	Peek               // Take, on a copy that the backend does not store
	Adjust             // apply the item's Change, whatever the balance
	Cancel             // give back as much of a Take as is safe
	Reset              // forget the bucket
)

// MaxScale is the largest fleet. A cost times MaxScale fits an int64.
const MaxScale = 1_000_000

// An Op is one atomic step on one or more items with distinct keys.
type Op struct {
	Kind    Kind
	Strict  bool // refuse a late call
	Fade    bool // for Cancel: the tokens were usable, so what has been earned back is not returned again
	AsIs    bool // for Peek: use the rule that the bucket is under, and leave a missing key missing
	Granted bool // set by Apply
	Now     int64
	MaxWait int64
	Hold    int64 // for Take: proceed no sooner than this
	Scale   int64 // see State.Wait; 0 means 1
	Delay   int64 // set by Apply: the wait until every item can pay
}

// Source says which backend decided. The root package documents the values.
type Source uint8

// The sources.
const (
	FromRedis Source = iota + 1
	FromLocal
	FromFallback
	FromLease
)

// An Item is one bucket's part in an Op.
type Item struct {
	Key    string
	Rule   *Rule
	N      int64
	Change *Change // for Adjust

	State   State   // the backend loads it, Apply updates it
	Wait    int64   // set by Apply: the wait for this item alone
	Receipt Receipt // set by Take and UpTo, read by Cancel
	Scale   int64   // set by Apply: State.Balance is this many times the caller's share
	Denied  bool    // set by Apply: this item is a reason why the op was not granted
	Source  Source  // set by the backend
	InRedis bool    // set by the backend: the Receipt is for the bucket in Redis
}

// A Change lowers a balance to Ceiling, then subtracts Charge, which may be negative.
// A charge does not push the balance below Floor, nor a refund above the capacity.
type Change struct {
	Ceiling, Charge Amount
	Floor           int64
}

// Charge returns the Change that takes n tokens, into debt if need be, or refunds -n.
func Charge(n int64) *Change {
	return &Change{Ceiling: Amount{Whole: MaxDebt}, Charge: Amount{Whole: n}, Floor: -MaxDebt}
}

// Pause returns the Change after which a bucket has no token for d.
func (r *Rule) Pause(d int64) *Change {
	return &Change{Ceiling: greater(r.Sub(Amount{Whole: 1}, r.Earned(d)), Amount{Whole: -MaxDebt}), Floor: -MaxDebt}
}

// A Receipt is what Cancel needs to know of a Take.
type Receipt struct {
	Due  int64  // the bucket's Due after the call
	Prev int64  // the bucket's Due once the call is undone
	Held Amount // refill given up because another bucket made the call wait
}

// Plain reports whether the op takes from one bucket now or not at all.
func (op *Op) Plain(items []Item) bool {
	return op.Kind == Take && len(items) == 1 && op.MaxWait == 0
}

// Apply runs op on the items' states. After an error the states are unchanged.
// script.lua makes the same changes in Redis.
func (op *Op) Apply(items []Item) error {
	if op.AsIs {
		it := &items[0]
		if it.State.Rule == nil {
			return nil
		}
		if it.Rule = it.State.Rule; it.Rule.Own {
			op.Now = it.State.Stamp
		}
	}
	for i := range items {
		if it := &items[i]; op.Kind != Reset {
			if err := it.State.Check(it.Rule, op.Now, op.Strict); err != nil {
				return err
			}
		}
	}
	scale := max(op.Scale, 1)
	op.Granted, op.Delay = true, op.Hold
	for i := range items {
		it := &items[i]
		s := &it.State
		if op.Kind == Reset {
			*s = State{}
			continue
		}
		s.Advance(it.Rule, op.Now)
		it.Scale = scale
		switch op.Kind {
		case Adjust:
			s.Adjust(it.Change, scale)
		case Cancel:
			s.cancel(it, scale, op.Fade)
		case UpTo:
			it.N = min(it.N, max(s.Balance.Whole/scale, 1))
			fallthrough
		default:
			it.Wait = s.Wait(it.N, scale)
			op.Delay = max(op.Delay, it.Wait)
			it.Denied = it.Wait > op.MaxWait || it.N > 0 && s.Balance.Whole <= -MaxDebt
			op.Granted = op.Granted && !it.Denied
		}
	}
	if op.Granted && op.Kind <= UpTo {
		for i := range items {
			if it := &items[i]; it.N > 0 {
				it.commit(op.Delay)
			}
		}
	}
	return nil
}

// commit charges an item for a call that proceeds after delay.
func (it *Item) commit(delay int64) {
	s, r := &it.State, it.Rule
	prev, held := s.Due, Amount{}
	if it.Wait < delay {
		// Another bucket makes the call wait. If this one refilled meanwhile, a whole burst could
		// proceed beside the call, so it is charged as of the time when the call proceeds.
		level := lesser(s.Balance, r.fullAfter(delay))
		held, s.Balance = r.Sub(s.Balance, level), level
	}
	s.spend(it.N*it.Scale, delay)
	if queued := delay > 0 && it.Wait == delay; !queued && held == (Amount{}) {
		prev = s.Due // later calls can proceed before this one, and would be forgotten
	}
	it.Receipt = Receipt{Due: s.Due, Prev: prev, Held: held}
}

// Adjust applies a change to a bucket in which each token costs scale.
func (s *State) Adjust(c *Change, scale int64) {
	balance := lesser(s.Balance, c.Ceiling)
	floor := lesser(balance, Amount{Whole: c.Floor})
	charge := Amount{c.Charge.Whole * scale, c.Charge.Part}
	s.Balance = lesser(greater(s.Rule.Sub(balance, charge), floor), s.Rule.Cap)
}

// cancel gives back only what cannot let two calls proceed together. Later waiters were told
// their turns on the strength of this call, so while there are any it gives back nothing.
func (s *State) cancel(it *Item, scale int64, fade bool) {
	r, rc := s.Rule, it.Receipt
	back := Amount{Whole: it.N * scale}
	switch {
	case s.Due == rc.Due: // nobody proceeds later
		if rc.Held == (Amount{}) || rc.Due > s.Stamp && r.Add(s.Balance, back) == r.fullAfter(rc.Due-s.Stamp) {
			s.Due, back = rc.Prev, r.Add(back, rc.Held)
		}
	case s.Due > s.Stamp || rc.Due > s.Stamp:
		return
	case fade:
		back = greater(r.Sub(back, r.Earned(s.Stamp-rc.Due)), Amount{})
	}
	s.Balance = lesser(r.Add(s.Balance, back), r.Cap)
}
