package serve

// From a decision to Envoy's response.

import (
	"context"
	"math"
	"time"

	core "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/adapter"
	"github.com/tokenbucket/tokenbucket/rules"
)

// decide answers a request, and leaves the decision in d.
func (s *server) decide(ctx context.Context, request *rls.RateLimitRequest, d *rules.Decision) (*rls.RateLimitResponse, error) {
	parts, err := partsOf(request)
	if err == nil {
		err = s.Rules.DecideParts(ctx, s.Limiter, parts, d)
	}
	if err != nil {
		return nil, err
	}
	response := &rls.RateLimitResponse{OverallCode: code(d.Allowed), Statuses: make([]*rls.RateLimitResponse_DescriptorStatus, len(parts))}
	for i := range parts {
		response.Statuses[i] = statusOf(d.TightestOf(i))
	}
	// Envoy can make the other headers from the statuses.
	if value, ok := adapter.RetryAfter(d); ok {
		response.ResponseHeadersToAdd = []*core.HeaderValue{{Key: "Retry-After", Value: value}}
	}
	return response, nil
}

func code(allowed bool) rls.RateLimitResponse_Code {
	if allowed {
		return rls.RateLimitResponse_OK
	}
	return rls.RateLimitResponse_OVER_LIMIT
}

// statusOf describes a descriptor's tightest charge, which is nil if no rule applies.
func statusOf(c *rules.Charge) *rls.RateLimitResponse_DescriptorStatus {
	if c == nil {
		return &rls.RateLimitResponse_DescriptorStatus{Code: code(true)}
	}
	s := &rls.RateLimitResponse_DescriptorStatus{Code: code(c.Result.Allowed), LimitRemaining: uint32(min(c.Result.Remaining, math.MaxUint32))}
	if c.Limit != tokenbucket.Unlimited {
		s.CurrentLimit, s.DurationUntilReset = rateLimitOf(c.Rule, c.Limit), &durationpb.Duration{Seconds: adapter.Seconds(c.Result.ResetAfter)}
	}
	return s
}

// units are those that a response can name, from the longest.
var units = []struct {
	name   rls.RateLimitResponse_RateLimit_Unit
	length time.Duration
}{
	{rls.RateLimitResponse_RateLimit_WEEK, 7 * day}, {rls.RateLimitResponse_RateLimit_DAY, day}, {rls.RateLimitResponse_RateLimit_HOUR, time.Hour},
	{rls.RateLimitResponse_RateLimit_MINUTE, time.Minute}, {rls.RateLimitResponse_RateLimit_SECOND, time.Second},
}

// rateLimitOf gives a limit's rate in whole numbers. The protocol has no place for its capacity.
func rateLimitOf(name string, limit tokenbucket.Limit) *rls.RateLimitResponse_RateLimit {
	n, per := limit.Rate, limit.Per
	if limit.Capacity < 1 {
		n = 0
	}
	for i := len(units) - 1; i >= 0 && (math.Abs(n-math.Round(n)) > 1e-6 || per%time.Second != 0); i-- { // 0.5/s is 30/min
		n, per = limit.Rate*units[i].length.Seconds()/limit.Per.Seconds(), units[i].length
	}
	r := &rls.RateLimitResponse_RateLimit{Name: name, RequestsPerUnit: uint32(min(math.Round(n), math.MaxUint32))}
	if period, _ := limit.Calendar(); period == tokenbucket.CalendarMonth {
		r.Unit = rls.RateLimitResponse_RateLimit_MONTH
		return r
	}
	for _, unit := range units {
		if per%unit.length == 0 {
			if r.Unit = unit.name; per > unit.length {
				r.UnitMultiplier = wrapperspb.UInt32(uint32(min(per/unit.length, math.MaxUint32)))
			}
			break
		}
	}
	return r
}
