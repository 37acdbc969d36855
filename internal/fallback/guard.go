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

// Config is what a Guard needs. Unless it says otherwise, each instance enforces the whole limit in an outage.
type Config struct {
	remote.Config
	Background clock.Clock
	Logger     *slog.Logger
	MaxKeys    int
	FleetSize  int // 0 to learn it

	Divide    bool // enforce an equal share of the limit
	AdmitAll  bool // enforce nothing
	RefuseAll bool // fail with ErrUnavailable
}

// A Guard is a remote.Store that keeps answering in an outage. It is safe for concurrent use.
type Guard struct {
	Store *remote.Store
	Tasks *tasks.Group

	config  Config
	table   *memory.Table[*ledger] // each key's last known state, which in an outage becomes its local bucket
	member  *fleet.Member          // nil under RefuseAll, which takes no share
	outages atomic.Int64           // shards that are not Up

	settleSoon atomic.Bool
	settling   chan struct{} // a lock, held across round trips; a mutex would stall testing/synctest
}

// New returns a Guard and starts its background work. It does not wait for Redis.
func New(c Config) *Guard {
	g := &Guard{config: c, Tasks: tasks.New(c.Background), table: memory.New[*ledger](c.MaxKeys, c.Clock), settling: make(chan struct{}, 1)}
	c.OnState, c.OnDown = g.remember, g.startRecovery
	g.Store = remote.New(c.Config)
	if !c.RefuseAll {
		g.member = fleet.Join(g.Store, g.Tasks)
	}
	return g
}

// Close stops the background work, and tries once to settle up and to leave the fleet.
func (g *Guard) Close() {
	g.Tasks.Close()
	g.settle()
	if g.member != nil {
		g.member.Leave()
	}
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
	if n == 0 && g.member != nil {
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
		return g.spread(ctx, split(asks, eachAlone))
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
	if how, failed := failure(err); failed {
		return g.takeWithout(shard, asks, into, how)
	}
	return d, err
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
	case g.config.RefuseAll:
		return nil, unavailable(shard)
	case g.config.AdmitAll:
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
		if _, failed := failure(err); !failed {
			return o, err
		}
	}
	switch {
	case a.Rule == nil || g.config.RefuseAll:
		return o, unavailable(shard)
	case g.config.AdmitAll:
		o, err = bucket.Peek(bucket.State{}, a)
	default:
		share := *a
		share.Scale = g.scale()
		o, err = g.table.Peek(&share)
	}
	o.Fallback = true
	return o, err
}

// Amend applies a change in Redis, now or after the outage. A Cancel is the exception: only the
// bucket that gave the tokens knows whether anybody came later, so without it the outcome is zero.
func (g *Guard) Amend(ctx context.Context, t bucket.Target, change bucket.Change) (bucket.Outcome, error) {
	shard, how := g.Store.Shard(t.Key), owed
	cancel, isCancel := change.(bucket.Cancel)
	if shard.Phase() != remote.Down && (!isCancel || cancel.InRedis) {
		o, err := shard.Amend(ctx, t, change)
		var failed bool
		if how, failed = failure(err); !failed {
			return o, err
		}
	}
	if isCancel && (cancel.InRedis || g.config.AdmitAll || !g.anyLedger([]bucket.Ask{{Target: t}}, (*ledger).isUnsettled)) {
		return bucket.Outcome{}, nil
	}
	defer g.askToSettle(shard)
	return g.amendShare(shard, t, change, how)
}

// Reset deletes a bucket. It needs Redis.
func (g *Guard) Reset(ctx context.Context, key string) error {
	shard := g.Store.Shard(key)
	if shard.Phase() == remote.Down {
		return unavailable(shard)
	}
	err := shard.Reset(ctx, key)
	if _, failed := failure(err); failed {
		return unavailable(shard)
	}
	if err == nil {
		g.table.Reset(key)
	}
	return err
}

// failure reports whether an error is Redis's failure to decide, and how to bill the call if so.
func failure(err error) (how billing, failed bool) {
	f, failed := errors.AsType[*remote.Failure](err)
	if failed && f.MayHaveRun {
		return unanswered, true
	}
	return owed, failed
}

func unavailable(shard *remote.Shard) error {
	return fmt.Errorf("%w: %v", bucket.ErrUnavailable, shard.Cause()) //nolint:errorlint // a socket's timeout must not pass for the caller's deadline
}
