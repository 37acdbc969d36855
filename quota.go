package tokenbucket

import (
	"cmp"
	"math"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/calendar"
)

// A Period is a stretch of the calendar.
type Period uint8

// The periods of a [Quota].
const (
	CalendarHour  = Period(calendar.Hour)
	CalendarDay   = Period(calendar.Day)
	CalendarWeek  = Period(calendar.Week) // from Monday
	CalendarMonth = Period(calendar.Month)
)

// Quota returns a limit of n tokens in each calendar period, in a zone from [time.LoadLocation], or
// in UTC if that is nil. Its bucket fills all at once when a period starts. Unused tokens do not
// carry over, and debt does.
//
// Periods follow Redis's clock, or the wall clock for a local bucket. On the caller's timeline, time
// 0 is the Unix epoch. The Limit's Per is the period's usual length, and its fields must not be changed.
func Quota(n int64, period Period, zone *time.Location) Limit {
	return quota(float64(n), calendar.Unit(period), cmp.Or(zone, time.UTC).String())
}

func quota(n float64, unit calendar.Unit, zone string) Limit {
	c, err := calendar.For(unit, zone)
	if err != nil {
		return Limit{Capacity: n, Rate: n, Per: unit.Length(), kind: &kind{err: err}}
	}
	k, ok := kinds.Load(c)
	if !ok {
		k, _ = kinds.LoadOrStore(c, &kind{calendar: c})
	}
	return Limit{Capacity: n, Rate: n, Per: bucket.Duration(c.Length), kind: k.(*kind)}
}

// Calendar returns the period and the zone of a [Quota]. For any other limit they are 0 and nil.
func (l Limit) Calendar() (Period, *time.Location) {
	if c := l.calendar(); c != nil {
		return Period(c.Unit), c.Zone
	}
	return 0, nil
}

func (l Limit) calendar() *calendar.Calendar {
	if l.kind == nil {
		return nil
	}
	return l.kind.calendar
}

func (l Limit) validateQuota() error {
	switch {
	case l.kind.err != nil:
		return bucket.Invalid(l.kind.err.Error())
	case l.kind == Unlimited.kind || l.Capacity != l.Rate || l.Per.Microseconds() != l.kind.calendar.Length:
		return bucket.Invalid("capacity, rate and period cannot be changed in a quota or in Unlimited: for bursts, add a second limit")
	case !(l.Capacity >= 1 && l.Capacity <= bucket.MaxCapacity) || l.Capacity != math.Trunc(l.Capacity):
		return bucket.Invalid("capacity of a quota must be a whole number from 1 to 1e12, got " + formatNumber(l.Capacity))
	}
	return nil
}
