package tokenbucket

import (
	"errors"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// Errors to match with [errors.Is]. No error of this package contains a key.
var (
	// ErrInvalid is a bad argument, which the message names. Nothing has changed.
	ErrInvalid = errInvalid
	// ErrTimeRegression is an AllowAt with a time before the latest that the bucket has seen.
	ErrTimeRegression = errTimeRegression
	// ErrExceedsCapacity is a wait for more tokens than the bucket can hold.
	ErrExceedsCapacity = errors.New("tokenbucket: cost exceeds the capacity")
	// ErrUnavailable means that Redis failed, under [FailClosed] or in Reset, Resume or Inspect. Under any
	// policy, it means that Redis has refused the client from the start, or that its ACL forbids the key.
	ErrUnavailable = errUnavailable
	// ErrDamaged is a key in Redis that holds something other than a bucket that this release
	// can read. The key is left as it is.
	ErrDamaged = errDamaged
	// ErrClosed is a call after Close, or a wait that Close ended.
	ErrClosed = errClosed
)

// These keep an internal package out of the documentation above.
var (
	errInvalid, errTimeRegression         = bucket.ErrInvalid, bucket.ErrTimeRegression
	errUnavailable, errDamaged, errClosed = bucket.ErrUnavailable, bucket.ErrDamaged, bucket.ErrClosed
)
