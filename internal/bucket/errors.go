package bucket

import (
	"errors"
	"fmt"
)

// The errors that every backend shares. The root package documents them.
var (
	ErrInvalid        = errors.New("tokenbucket: invalid argument")
	ErrTimeRegression = errors.New("tokenbucket: time is before the latest that the bucket has seen")
	ErrUnavailable    = errors.New("tokenbucket: Redis is unavailable")
	ErrClosed         = errors.New("tokenbucket: limiter is closed")
)

var errTimeline = Invalid("time is on the wrong timeline: a bucket takes either the caller's time " +
	"(AllowAt, WithClock) or the default clock, never both")

// Invalid returns an ErrInvalid with a reason, which starts with the name of the field.
func Invalid(reason string) error {
	return fmt.Errorf("%w: %s", ErrInvalid, reason)
}
