package bucket

// A quota is a bucket with another refill: a whole capacity at the start of each calendar period.

import (
	"encoding/binary"

	"github.com/tokenbucket/tokenbucket/internal/calendar"
)

const (
	// MaxPeriods is how far ahead a quota can be booked. Redis has no calendar, and is sent that many.
	MaxPeriods = 100
	quotaUnit  = 1024 // parts in a token, for shares and changes of limit
)

// CompileQuota returns the rule for so many tokens in each period.
func CompileQuota(n int64, c *calendar.Calendar, own bool) Rule {
	name := []byte{'S'}
	if own {
		name[0] = 'C'
	}
	name = append(binary.AppendUvarint(name, uint64(n)), c.Name...)
	return Rule{Own: own, Cap: Amount{Whole: n}, Unit: quotaUnit, Calendar: c, Name: string(name)}
}

func parseQuota(name string) (*Rule, error) {
	n, size := binary.Uvarint([]byte(name[1:]))
	c, err := calendar.For(calendar.Unit(name[1+size]), name[2+size:])
	if err != nil {
		return nil, err
	}
	return new(CompileQuota(int64(n), c, name[0] == 'C')), nil
}

// Period returns the period that a quota is in.
func (s *State) Period() *calendar.Period { return s.Rule.Calendar.At(s.Stamp + s.Epoch) }

// startsIn returns how many periods start within d of the stamp.
func (s *State) startsIn(d int64) int64 {
	p, then := s.Period(), s.Stamp+s.Epoch+d
	if then < p.End {
		return 0
	}
	return s.Rule.Calendar.At(then).Number - p.Number
}

// earnedIn returns what the bucket earns within d of the stamp.
func (s *State) earnedIn(d int64) Amount {
	if s.Rule.Calendar == nil {
		return s.Rule.Earned(d)
	}
	whole, _ := mulDiv(s.startsIn(d), s.Rule.Cap.Whole, 1)
	return Amount{Whole: whole}
}

// Until returns the time from the stamp in which a balance grows to goal.
func (s *State) Until(balance, goal Amount) int64 {
	r := s.Rule
	if r.Calendar == nil || !balance.Less(goal) {
		return r.Until(balance, goal)
	}
	gap, p, start := r.Sub(goal, balance), s.Period(), int64(0)
	switch periods := (gap.Whole + min(gap.Part, 1) + r.Cap.Whole - 1) / r.Cap.Whole; {
	case periods == 1:
		start = p.End
	case periods > 2*huge/r.Calendar.Length:
		return huge
	default:
		start = r.Calendar.Start(p.Number + periods)
	}
	return min(start-s.Stamp-s.Epoch, huge)
}

// follow takes up a new reading of the calendar's clock. If that has gone back into an earlier period
// it is ignored, or the present one would start again.
func (s *State) follow(epoch int64) {
	if s.Rule.Calendar != nil {
		if s.Stamp+epoch < s.Period().Start {
			return
		}
		s.setBalance(s.Rule.Add(s.Balance, s.earnedIn(epoch-s.Epoch)))
	}
	s.Epoch = epoch
}

// Lapsed reports whether tokens that were for a time belong to a period that is over, or that has been
// closed by a booking for a later one. They cannot be given back. A time of 0 never lapses.
func (s *State) Lapsed(takenFor int64) bool {
	if s.Rule.Calendar == nil || takenFor == 0 {
		return false
	}
	p := s.Period()
	return takenFor < p.Start || takenFor < p.End && s.Due+s.Epoch >= p.End
}

// TakenFor returns when a quota's granted call proceeds, on the calendar's clock, or 0 under any other rule.
func (o *Outcome) TakenFor() int64 {
	if o.State.Rule == nil || o.State.Rule.Calendar == nil {
		return 0
	}
	return max(o.State.Due+o.State.Epoch, 1)
}
