// Package tokenbucket lets many instances of a service share exact token-bucket limits through Redis.
//
// A key names one bucket, and the [Limit] travels with each call, so tiers and live changes need
// no registry. A bucket starts full. A denial is a [Result], not an error, and takes nothing.
//
// [New] returns a [Limiter] on Redis. Concurrent calls share round trips, and when Redis fails
// each client keeps about its limit until it returns. [NewLocal] is the same type
// without Redis, and a [Bucket] is a single bucket in this process.
//
// # Time
//
// Decisions are exact at a resolution of one microsecond. A bucket is on one of two timelines,
// and a call on the other gets [ErrInvalid].
//
// The shared timeline is the default. Each instance uses its monotonic clock plus an offset to
// Redis's clock, so no host's wall clock takes part. Only a local [Quota] follows that.
//
// The caller's timeline is for tests, replays and callers with a clock of their own: see
// [Limiter.AllowAt] and [WithClock]. All callers of a key must share its origin.
package tokenbucket
