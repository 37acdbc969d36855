package tokenbucket

import (
	"errors"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// Errors to match with [errors.Is]. No error of this package contains a key.
var (
	// ErrInvalid is a bad argument, which the message names. Nothing has changed.
	ErrInvalid = bucket.ErrInvalid
	// ErrTimeRegression is an AllowAt with a time before the latest that the bucket has seen.
	ErrTimeRegression = bucket.ErrTimeRegression
	// ErrExceedsCapacity is a wait for more tokens than the bucket can hold.
	ErrExceedsCapacity = errors.New("tokenbucket: cost exceeds the capacity")
	// ErrUnavailable means that Redis failed, under [FailClosed] or in Reset or Inspect.
	ErrUnavailable = bucket.ErrUnavailable
	// ErrClosed is a call after Close, or a wait that Close ended.
	ErrClosed = bucket.ErrClosed
)
