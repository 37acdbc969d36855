// Package bucket is the exact arithmetic of a token bucket, and the bounds and errors that every backend
// shares. It has no clock, lock or I/O. Times and durations are whole microseconds.
//
// [Take] and [Amend] are the two ways to change a bucket. script.lua does the same in Redis, in
// functions with the same names.
package bucket

import (
	"errors"
	"fmt"
	"time"
)

// The bounds keep every number that the script handles below 2^53, where Lua's floats are exact.
const (
	MaxKeyLen   = 4096
	MaxCapacity = 1_000_000_000_000
	MaxDebt     = 100_000_000_000_000
	MaxWait     = int64(50 * Year / time.Microsecond)
	MaxScale    = 1_000_000
	Year        = 365 * 24 * time.Hour

	maxTime = 200 * Year
	maxTerm = 1 << 52 // of a rate's numerator and denominator
)

// The errors that every backend shares. The root package documents them.
var (
	ErrInvalid        = errors.New("tokenbucket: invalid argument")
	ErrTimeRegression = errors.New("tokenbucket: time is before the latest that the bucket has seen")
	ErrUnavailable    = errors.New("tokenbucket: Redis is unavailable")
	ErrDamaged        = errors.New("tokenbucket: the key holds no bucket that this release can read, and was left as it is")
	ErrClosed         = errors.New("tokenbucket: limiter is closed")
)

var errTimeline = Invalid("time is on the wrong timeline: a bucket takes either the caller's time " +
	"(AllowAt, WithClock) or the default clock, never both")

// Invalid returns an ErrInvalid with a reason, which starts with the name of the field.
func Invalid(reason string) error {
	return fmt.Errorf("%w: %s", ErrInvalid, reason)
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
		return 0, costError(n)
	}
	return min(n, MaxCapacity+1), nil
}

func costError(n int64) error { return Invalid(fmt.Sprintf("cost n must not be negative, got %d", n)) }

// Time validates a reading of the caller's clock and converts it to microseconds.
func Time(now time.Duration) (int64, error) {
	if now < 0 || now > maxTime {
		return 0, Invalid(fmt.Sprintf("time now must be from 0 to 200 years, got %v", now))
	}
	return now.Microseconds(), nil
}

// Micros converts a wait or a pause, and keeps it from 0 to MaxWait.
func Micros(d time.Duration) int64 { return min(max(d.Microseconds(), 0), MaxWait) }
