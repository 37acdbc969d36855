package tokenbucket

import (
	"math"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// Never is the RetryAfter of a cost above the capacity. It is longer than any other duration.
const Never time.Duration = math.MaxInt64

// Source says who decided a call.
type Source uint8

// The sources. The zero Source belongs to the empty Result that comes with an error.
const (
	SourceRedis    Source = iota + 1 // the shared bucket, or the flood shield's copy of it
	SourceLocal                      // a Bucket, or a Limiter from NewLocal
	SourceFallback                   // the fallback policy, since Redis failed
	SourceLease                      // tokens paid for in advance; see WithLease
)

var sourceNames = [...]string{0: "none", SourceRedis: "redis", SourceLocal: "local", SourceFallback: "fallback", SourceLease: "lease"}

// String returns "redis", "local", "fallback", "lease" or "none".
func (s Source) String() string {
	if int(s) >= len(sourceNames) {
		s = 0
	}
	return sourceNames[s]
}

func sourceOf(o *bucket.Outcome) Source {
	switch {
	case o.Leased:
		return SourceLease
	case o.Fallback:
		return SourceFallback
	case o.InRedis:
		return SourceRedis
	}
	return SourceLocal
}

// A Result is a decision, and the bucket as the call left it. In an outage, under the default
// policy or [FallbackShare], the bucket is this instance's share.
type Result struct {
	Allowed    bool
	Taken      int64         // tokens that this call took
	Remaining  int64         // whole tokens left, never negative
	Tokens     float64       // the balance, fractions and debt included
	RetryAfter time.Duration // 0 if allowed; Never if the cost exceeds the capacity
	ResetAfter time.Duration // until the bucket is full
	Source     Source
}

// set describes an ask's outcome. Returning a Result instead would cost a local call a tenth of its time.
func (r *Result) set(a *bucket.Ask, o *bucket.Outcome) {
	r.Allowed, r.Taken, r.Source = o.Allowed, o.Taken, sourceOf(o)
	if !o.Allowed {
		r.RetryAfter = bucket.Duration(o.Wait)
	}
	s := &o.State
	if s.Rule == bucket.Unlimited {
		r.Remaining, r.Tokens = math.MaxInt64, math.MaxInt64
		return
	}
	if a.N == 0 { // it may have left the bucket under another limit
		s = new(s.Under(a.Rule))
	}
	r.setBalance(s.Rule, s.Balance, s.UntilFull())
	if o.Share.Price > 1 {
		r.Tokens = o.Share.Tokens(r.Tokens)
		r.Remaining = max(int64(r.Tokens), 0)
	}
}

func (r *Result) setBalance(rule *bucket.Rule, balance bucket.Amount, untilFull int64) {
	r.Remaining, r.Tokens, r.ResetAfter = max(balance.Whole, 0), rule.Float(balance), bucket.Duration(untilFull)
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
