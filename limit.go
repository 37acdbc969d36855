package tokenbucket

import (
	"fmt"
	"sync"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/calendar"
)

const day = 24 * time.Hour

// A Limit describes a bucket. In any stretch of time it admits at most Capacity plus what Rate adds.
// A [Quota] and [Unlimited] are Limits too.
//
// A fractional Capacity or Rate means the simplest ratio that the float stands for: 0.1 is 1/10
// and 1.0/3 is 1/3. A capacity below 1 is valid and admits nothing.
type Limit struct {
	Capacity float64       // most tokens the bucket holds: the burst
	Rate     float64       // tokens added...
	Per      time.Duration // ...in this much time

	kind *kind // nil unless it is a Quota or Unlimited
}

type kind struct {
	calendar *calendar.Calendar
	err      error // why a quota has none
}

var kinds sync.Map // by calendar, so that equal quotas compare equal

func per(n float64, d time.Duration) Limit { return Limit{Capacity: max(n, 1), Rate: n, Per: d} }

// PerSecond returns a limit of n a second, with a capacity of n but at least 1.
func PerSecond(n float64) Limit { return per(n, time.Second) }

// PerMinute returns a limit of n a minute, with a capacity of n but at least 1.
func PerMinute(n float64) Limit { return per(n, time.Minute) }

// PerHour returns a limit of n an hour, with a capacity of n but at least 1.
func PerHour(n float64) Limit { return per(n, time.Hour) }

// PerDay returns a limit of n in 24 hours, with a capacity of n but at least 1.
func PerDay(n float64) Limit { return per(n, day) }

// WithCapacity returns the limit with another capacity.
func (l Limit) WithCapacity(c float64) Limit {
	l.Capacity = c
	return l
}

// Validate returns an [ErrInvalid] unless the capacity is above 0 and at most 1e12, the period is
// positive, and the rate is from one a century to 1e12 a second.
func (l Limit) Validate() error {
	const minPerSecond, maxPerSecond = 0.01 / float64(bucket.Year/time.Second), 1e12
	switch perSecond := l.Rate / l.Per.Seconds(); {
	case l == Unlimited:
	case l.kind != nil:
		return l.validateQuota()
	case !(l.Capacity > 0 && l.Capacity <= bucket.MaxCapacity):
		return bucket.Invalid(fmt.Sprintf("capacity must be above 0 and at most 1e12, got Capacity %v", l.Capacity))
	case l.Per <= 0:
		return bucket.Invalid(fmt.Sprintf("period must be positive, got Per %v", l.Per))
	case !(perSecond >= minPerSecond && perSecond <= maxPerSecond):
		return bucket.Invalid(fmt.Sprintf("rate must be from one a century to 1e12 a second, got Rate %v in %v", l.Rate, l.Per))
	}
	return nil
}

// compile converts a valid limit.
func (l Limit) compile(own bool) bucket.Rule {
	if c := l.calendar(); c != nil {
		return bucket.CompileQuota(int64(l.Capacity), c, own)
	}
	return bucket.Compile(l.Capacity, l.Rate, l.Per, own)
}
