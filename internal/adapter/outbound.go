package adapter

import (
	"cmp"
	"context"
	"time"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// MaxPause keeps one bad answer from a server from stopping a fleet for long.
const MaxPause = 10 * time.Minute

// An Outbound is the limit on a client's calls.
type Outbound struct {
	Limiter *tokenbucket.Limiter
	Limit   tokenbucket.Limit
	MaxWait time.Duration // 0 for none
}

// Check returns why no call could be made under a key, if none could.
func (o *Outbound) Check(key string) error {
	if o.Limiter == nil {
		return bucket.Invalid("limiter must not be nil")
	}
	return cmp.Or(bucket.ValidateKey(key), o.Limit.Validate())
}

// Wait takes a token, in turn. It tries Allow first, which a lease can answer.
func (o *Outbound) Wait(ctx context.Context, key string) error {
	if r, err := o.Limiter.Allow(ctx, key, o.Limit); err != nil || r.Allowed {
		return err
	}
	if o.MaxWait > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, o.MaxWait)
		defer cancel()
	}
	return o.Limiter.Wait(ctx, key, o.Limit)
}

// BackOff pauses a key on every instance, if d is positive. The caller is owed its response either way.
func (o *Outbound) BackOff(ctx context.Context, key string, d time.Duration) {
	if d > 0 {
		_ = o.Limiter.Pause(context.WithoutCancel(ctx), key, o.Limit, min(d, MaxPause))
	}
}
