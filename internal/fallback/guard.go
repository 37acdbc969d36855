// Package fallback decides calls in Redis when it can and locally when it cannot, and afterwards
// tells Redis what was spent.
package fallback

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/clock"
	"github.com/tokenbucket/tokenbucket/internal/fleet"
	"github.com/tokenbucket/tokenbucket/internal/memory"
	"github.com/tokenbucket/tokenbucket/internal/remote"
	"github.com/tokenbucket/tokenbucket/internal/tasks"
)

// A Policy says what each instance enforces in an outage.
type Policy uint8

// The policies.
const (
	Adaptive  Policy = iota // the part of a key's traffic that it has been getting
	Equal                   // an equal share
	Whole                   // the whole limit
	AdmitAll                // nothing
	RefuseAll               // it fails with ErrUnavailable
)

// Config is what a Guard needs.
type Config struct {
	remote.Config
	Policy     Policy
	Background clock.Clock
	Logger     *slog.Logger
	MaxKeys    int
	FleetSize  int // 0 to learn it
}

// A Guard is a remote.Store that keeps answering in an outage. It is safe for concurrent use.
type Guard struct {
	Store *remote.Store
	Tasks *tasks.Group

	config  Config
	table   *memory.Table[notes]
	member  *fleet.Member
	outages atomic.Int64 // shards that are not Up

	habits     habits
	warnings   warnings
	settleSoon atomic.Bool
	settling   chan struct{} // a lock, held across round trips; a mutex would stall testing/synctest
}

// New returns a Guard and starts its background work. It does not wait for Redis.
func New(c Config) *Guard {
	g := &Guard{config: c, Tasks: tasks.New(c.Background), settling: make(chan struct{}, 1)}
	g.table = memory.New(c.MaxKeys, c.Clock, (*notes).linger)
	g.warnings.at = map[*remote.Shard]int64{}
	if c.OnDown = g.startRecovery; g.enforces() {
		c.OnReports = g.rememberAll
	}
	g.Store = remote.New(c.Config)
	if g.member = fleet.New(g.Store, g.Tasks); c.Policy != RefuseAll {
		g.member.Join()
	}
	return g
}

// Close stops the background work, settles up for at most closeTime, and leaves the fleet.
func (g *Guard) Close() {
	g.Tasks.Close()
	ctx, cancel := context.WithTimeout(context.Background(), closeTime)
	defer cancel()
	g.settle(ctx)
	g.member.Leave()
	g.Store.Close()
	g.table.Close()
}

// InFallback reports whether any shard's keys are being decided locally.
func (g *Guard) InFallback() bool { return g.outages.Load() > 0 }

// Keys returns the number of keys held in memory.
func (g *Guard) Keys() int { return g.table.Len() }

// FleetSize returns the number of instances that share the limits.
func (g *Guard) FleetSize() int64 {
	n := int64(g.config.FleetSize)
	if n == 0 {
		n = g.member.Size()
	}
	return min(max(n, 1), bucket.MaxScale)
}

// Take grants all of the asks or none, as bucket.Take does.
func (g *Guard) Take(ctx context.Context, asks []bucket.Ask, into bucket.Decision) (bucket.Decision, error) {
	if len(asks) > 1 {
		if groups := split(asks, g.Store.Group); groups != nil {
			return g.spread(ctx, groups)
		}
	}
	d, err := g.takeGroup(ctx, asks, into)
	if err != nil && errors.Is(err, remote.ErrSplit) {
		return g.spreadFurther(ctx, asks)
	}
	return d, err
}

// takeGroup is Take for asks that one script call can hold.
func (g *Guard) takeGroup(ctx context.Context, asks []bucket.Ask, into bucket.Decision) (bucket.Decision, error) {
	shard := g.Store.Shard(asks[0].Key)
	switch {
	case shard.Phase() == remote.Down:
		if d := g.takePlain(shard, asks, into); d != nil {
			return d, nil
		}
		return g.takeWithout(shard, asks, into, owed)
	case g.behind(shard, asks):
		return g.takeFromBoth(ctx, shard, asks, into)
	}
	return g.takeFromRedis(ctx, shard, asks, into)
}

// behind reports whether Redis may not yet know what the fleet spent in an outage. That holds for
// a shard that is rejoining, and for a key that a failover has moved off a shard that is not Up.
func (g *Guard) behind(shard *remote.Shard, asks []bucket.Ask) bool {
	return g.InFallback() && g.enforces() && (shard.Phase() == remote.Rejoining || g.anyLedger(asks, (*ledger).inOutage))
}

func (g *Guard) takeFromRedis(ctx context.Context, shard *remote.Shard, asks []bucket.Ask, into bucket.Decision) (bucket.Decision, error) {
	d, err := shard.Take(ctx, asks, into)
	f := g.failed(shard, err)
	switch {
	case f == nil:
		return d, err
	case f.MayHaveRun:
		return g.takeWithout(shard, asks, into, unanswered)
	}
	return g.takeWithout(shard, asks, into, owed)
}

// takeFromBoth makes a call pass this instance's share as well as Redis, which alone would hand
// out again what others spent in the outage.
func (g *Guard) takeFromBoth(ctx context.Context, shard *remote.Shard, asks []bucket.Ask, into bucket.Decision) (bucket.Decision, error) {
	if g.anyLedger(asks, (*ledger).isUnsettled) {
		return g.takeWithout(shard, asks, into, owed)
	}
	share, err := g.takeFromShare(shard, asks, nil, paid)
	if err != nil || !share.Granted() {
		return share, err
	}
	asks = append([]bucket.Ask(nil), asks...)
	for i := range asks {
		if asks[i].UpTo {
			asks[i].N = share[i].Taken
		}
	}
	d, err := g.takeFromRedis(ctx, shard, asks, into)
	for i := range d {
		d[i].Fallback, d[i].Wait = true, max(d[i].Wait, share[i].Wait)
	}
	return d, err
}

// takeWithout decides asks that a shard cannot.
func (g *Guard) takeWithout(shard *remote.Shard, asks []bucket.Ask, into bucket.Decision, how billing) (d bucket.Decision, err error) {
	switch {
	case g.refuses():
		return nil, g.unavailable(shard)
	case g.config.Policy == AdmitAll:
		d, err = bucket.Take(make([]bucket.State, len(asks)), asks, into)
		for i := range d {
			d[i].Fallback = true
		}
		return d, err
	}
	d, err = g.takeFromShare(shard, asks, into, how)
	g.askToSettle(shard)
	return d, err
}

// Peek answers an ask without charging it. One with no rule needs Redis.
func (g *Guard) Peek(ctx context.Context, a *bucket.Ask) (o bucket.Outcome, err error) {
	shard := g.Store.Shard(a.Key)
	if shard.Phase() != remote.Down && (a.Rule == nil || !g.behind(shard, []bucket.Ask{*a})) {
		o, err = shard.Peek(ctx, *a)
		if g.failed(shard, err) == nil {
			return o, err
		}
	}
	switch {
	case a.Rule == nil || g.refuses():
		return o, g.unavailable(shard)
	case g.config.Policy == AdmitAll:
		o, err = bucket.Peek(bucket.State{}, a)
	default:
		o, err = g.peekAtShare(shard, *a)
	}
	o.Fallback = true
	return o, err
}

// Amend applies a change in Redis, now or after the outage. A Cancel is the exception: only the
// bucket that gave the tokens knows whether anybody came later, so without it the outcome is zero.
func (g *Guard) Amend(ctx context.Context, t bucket.Target, change bucket.Change) (bucket.Outcome, error) {
	shard := g.Store.Shard(t.Key)
	var f *remote.Failure
	cancel, isCancel := change.(bucket.Cancel)
	if shard.Phase() != remote.Down && (!isCancel || cancel.InRedis) {
		o, err := shard.Amend(ctx, t, change)
		if f = g.failed(shard, err); f == nil {
			return o, err
		}
	}
	if isCancel && (cancel.InRedis || g.config.Policy == AdmitAll || !g.anyLedger([]bucket.Ask{{Target: t}}, (*ledger).isUnsettled)) {
		return bucket.Outcome{}, nil
	}
	if g.Store.Refused() != nil {
		return bucket.Outcome{}, g.unavailable(shard)
	}
	defer g.askToSettle(shard)
	return g.amendShare(shard, t, change, f)
}

// Reset deletes a bucket. It needs Redis.
func (g *Guard) Reset(ctx context.Context, key string) error {
	err := g.needRedis(key, func(shard *remote.Shard) error { return shard.Reset(ctx, key) })
	if err == nil {
		g.table.Reset(key)
	}
	return err
}

// Resume ends a bucket's pause. It needs Redis.
func (g *Guard) Resume(ctx context.Context, key string) error {
	t := bucket.Target{Key: key}
	err := g.needRedis(key, func(shard *remote.Shard) error { _, err := shard.Amend(ctx, t, bucket.Resume{}); return err })
	if err == nil {
		_, err = g.table.Amend(t, bucket.Resume{})
	}
	return err
}

func (g *Guard) needRedis(key string, call func(*remote.Shard) error) error {
	shard := g.Store.Shard(key)
	if shard.Phase() == remote.Down {
		return g.unavailable(shard)
	}
	if err := call(shard); g.failed(shard, err) == nil {
		return err
	}
	return g.unavailable(shard)
}

// failure returns an error as Redis's failure to decide, or nil if it is anything else.
func failure(err error) *remote.Failure {
	f, _ := errors.AsType[*remote.Failure](err)
	return f
}

// failed is failure for a caller's call, so it logs one.
func (g *Guard) failed(shard *remote.Shard, err error) *remote.Failure {
	f := failure(err)
	if f != nil {
		g.warn(shard)
	}
	return f
}

// refuses reports whether calls that Redis does not decide get an error.
func (g *Guard) refuses() bool { return g.config.Policy == RefuseAll || g.Store.Refused() != nil }

func (g *Guard) unavailable(shard *remote.Shard) error {
	if err := g.Store.Refused(); err != nil {
		return fmt.Errorf("%w: it has refused this client from the start: %w", bucket.ErrUnavailable, err)
	}
	return fmt.Errorf("%w: %v", bucket.ErrUnavailable, shard.Cause()) //nolint:errorlint // a socket's timeout must not pass for the caller's deadline
}
