package tokenbucket

import (
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// Never is the RetryAfter of a cost above the capacity. It is longer than any other duration.
const Never time.Duration = bucket.Never

// Source says who decided a call.
type Source uint8

// The sources. The zero Source belongs to the empty Result that comes with an error.
const (
	SourceRedis    = Source(bucket.FromRedis)    // the shared bucket, or the flood shield's copy of it
	SourceLocal    = Source(bucket.FromLocal)    // a Bucket, or a Limiter from NewLocal
	SourceFallback = Source(bucket.FromFallback) // the fallback policy, since Redis failed
	SourceLease    = Source(bucket.FromLease)    // tokens paid for in advance; see WithLease
)

// String returns "redis", "local", "fallback", "lease" or "none".
func (s Source) String() string {
	if s > SourceLease {
		s = 0
	}
	return [...]string{"none", "redis", "local", "fallback", "lease"}[s]
}

// A Result is a decision, and the bucket as the call left it. Under [FallbackShare] in an outage,
// the bucket is this instance's share.
type Result struct {
	Allowed    bool
	Taken      int64         // tokens that this call took
	Remaining  int64         // whole tokens left, never negative
	Tokens     float64       // the balance, fractions and debt included
	RetryAfter time.Duration // 0 if allowed; Never if the cost exceeds the capacity
	ResetAfter time.Duration // until the bucket is full
	Source     Source
}

// set describes an item after its op has run.
func (r *Result) set(op *bucket.Op, it *bucket.Item) {
	r.Allowed, r.Source = !it.Denied, Source(it.Source)
	if !r.Allowed {
		r.RetryAfter = bucket.Duration(it.Wait)
	} else if op.Granted && op.Kind != bucket.Peek {
		r.Taken = it.N
	}
	r.setBalance(&it.State)
	if it.Scale > 1 {
		r.Remaining, r.Tokens = r.Remaining/it.Scale, r.Tokens/float64(it.Scale)
	}
}

func (r *Result) setBalance(s *bucket.State) {
	r.Remaining, r.Tokens, r.ResetAfter = max(s.Balance.Whole, 0), s.Rule.Float(s.Balance), bucket.Duration(s.UntilFull())
}

// Results are the results of one call with several requests, in request order. When the call is
// denied, Allowed is false only for the limits that denied it, and Taken is 0 for all.
type Results []Result

// Allowed reports whether every limit allowed the call. It is false for the nil that comes with an error.
func (rs Results) Allowed() bool {
	for _, r := range rs {
		if !r.Allowed {
			return false
		}
	}
	return len(rs) > 0
}

// RetryAfter returns the time until every limit would allow the call.
func (rs Results) RetryAfter() time.Duration {
	var d time.Duration
	for _, r := range rs {
		d = max(d, r.RetryAfter)
	}
	return d
}
