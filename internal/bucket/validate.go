// Package bucket is the validation and the exact arithmetic that every backend shares.
// It has no clock, lock or I/O. Times and durations are whole microseconds.
package bucket

import (
	"fmt"
	"time"
)

const year = 365 * 24 * time.Hour

// The bounds keep every number that the script handles below 2^53, where Lua's floats are exact.
const (
	MaxKeyLen   = 4096
	MaxCapacity = 1_000_000_000_000
	MaxDebt     = 100_000_000_000_000
	MaxWait     = int64(50 * year / time.Microsecond)

	maxTime      = 200 * year
	maxTerm      = 1 << 52 // of a rate's numerator and denominator
	minPerSecond = 0.01 / float64(year/time.Second)
	maxPerSecond = 1e12
)

// Limit is a limit as the caller wrote it.
type Limit struct {
	Capacity float64
	Rate     float64
	Per      time.Duration
}

// Validate reports the first field that is out of range.
func (l Limit) Validate() error {
	switch perSecond := l.Rate / l.Per.Seconds(); {
	case !(l.Capacity > 0 && l.Capacity <= MaxCapacity):
		return Invalid(fmt.Sprintf("capacity must be above 0 and at most 1e12, got Capacity %v", l.Capacity))
	case l.Per <= 0:
		return Invalid(fmt.Sprintf("period must be positive, got Per %v", l.Per))
	case !(perSecond >= minPerSecond && perSecond <= maxPerSecond):
		return Invalid(fmt.Sprintf("rate must be from one a century to 1e12 a second, got Rate %v in %v", l.Rate, l.Per))
	}
	return nil
}

// ValidateKey checks a key's length. The error does not repeat the key, which may be a secret.
func ValidateKey(key string) error {
	if key == "" || len(key) > MaxKeyLen {
		return keyLengthError(len(key))
	}
	return nil
}

func keyLengthError(n int) error {
	return Invalid(fmt.Sprintf("key must be 1 to %d bytes, got %d", MaxKeyLen, n))
}

// Cost validates a cost. Costs too high for any bucket all come back as one value that cannot overflow.
func Cost(n int64) (int64, error) {
	if n < 0 {
		return 0, Invalid(fmt.Sprintf("cost n must not be negative, got %d", n))
	}
	return min(n, MaxCapacity+1), nil
}

// Time validates a reading of the caller's clock and converts it to microseconds.
func Time(now time.Duration) (int64, error) {
	if now < 0 || now > maxTime {
		return 0, Invalid(fmt.Sprintf("time now must be from 0 to 200 years, got %v", now))
	}
	return now.Microseconds(), nil
}
