// Package fallback decides calls in Redis when it can and locally when it cannot, and afterwards
// tells Redis what was spent.
package fallback

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/clock"
	"github.com/tokenbucket/tokenbucket/internal/memory"
	"github.com/tokenbucket/tokenbucket/internal/remote"
	"github.com/tokenbucket/tokenbucket/internal/settings"
)

// A Guard is a remote.Store that keeps answering in an outage. It is safe for concurrent use.
type Guard struct {
	Store *remote.Store

	settings settings.Settings
	clock    *clock.Clock
	table    *memory.Table[*ledger] // each key's last known state, which in an outage becomes its local bucket
	fleet    fleet
	outages  atomic.Int64 // shards that are not Up

	life      context.Context // ends at Close
	end       context.CancelFunc
	unsettled chan struct{} // signalled when there may be something to tell Redis
	hurry     chan struct{} // cuts one pause short
	settling  chan struct{} // a lock, held across round trips; a mutex would stall testing/synctest

	mu      sync.Mutex // orders starting a task with Close
	running sync.WaitGroup
}

// New returns a Guard and starts its background work. It does not wait for Redis.
func New(client redis.UniversalClient, script string, s settings.Settings, c *clock.Clock) *Guard {
	g := &Guard{
		settings:  s,
		clock:     c,
		table:     memory.New[*ledger](s.MaxKeys, c),
		unsettled: make(chan struct{}, 1),
		settling:  make(chan struct{}, 1),
		hurry:     make(chan struct{}),
	}
	g.life, g.end = context.WithCancel(context.Background())
	g.Store = remote.New(remote.Config{
		Client: client, Script: script, Prefix: s.Prefix, Timeout: s.Timeout, Clock: c,
		Member:  s.Policy != settings.Closed, // it takes no share in an outage
		OnState: g.remember,
		OnFleet: g.fleet.saw,
		OnDown:  g.startRecovery,
	})
	g.Go(g.settleWhenAsked)
	if g.Store.Member {
		g.Go(g.heartbeat)
	}
	if s.OnStart != nil {
		s.OnStart(g.catchUp)
	}
	return g
}

// Go runs a task that Close waits for. It reports false, and does not run it, once Close has begun.
func (g *Guard) Go(task func()) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.life.Err() != nil {
		return false
	}
	g.running.Go(task)
	return true
}

// Close stops the background work, and tries once to settle up and to leave the fleet.
func (g *Guard) Close() {
	g.mu.Lock()
	g.end()
	g.mu.Unlock()
	g.running.Wait()
	g.settle()
	if g.Store.Member && g.Store.Shard(remote.FleetKey).Phase() != remote.Down {
		_ = g.Store.Leave() // membership lapses by itself otherwise
	}
	g.Store.Close()
	g.table.Close()
}

// InFallback reports whether any shard's keys are being decided locally.
func (g *Guard) InFallback() bool { return g.outages.Load() > 0 }

// Keys returns the number of keys held in memory.
func (g *Guard) Keys() int { return g.table.Len() }

// Do runs an op. Redis's failure is an error only under the Closed policy, and for Reset and AsIs.
func (g *Guard) Do(ctx context.Context, op *bucket.Op, items []bucket.Item) error {
	if len(items) > 1 {
		if groups := g.split(op, items, false); len(groups) > 1 {
			return g.spread(ctx, op, items, groups)
		}
	}
	shard := g.Store.Shard(items[0].Key)
	if op.Kind == bucket.Cancel && !items[0].InRedis {
		if g.settings.Policy == settings.Open {
			return nil // it took nothing
		}
		return g.local(shard, op, items, owe)
	}

	var err error
	switch phase := shard.Phase(); {
	case phase == remote.Down:
		return g.without(shard, op, items, owe)
	case phase == remote.Rejoining, g.InFallback() && g.anyLedger(items, (*ledger).inOutage):
		// The second is a key that a failover has moved to another shard.
		err = g.rejoining(ctx, shard, op, items)
	default:
		err = shard.Do(ctx, op, items)
	}
	if err == nil {
		if op.Kind == bucket.Reset {
			g.forget(items[0].Key)
		}
		return nil
	}
	if errors.Is(err, remote.ErrSplit) {
		return g.spread(ctx, op, items, g.split(op, items, true))
	}
	if f, ok := errors.AsType[*remote.Failure](err); ok {
		if f.MayHaveRun {
			return g.without(shard, op, items, unsure)
		}
		return g.without(shard, op, items, owe)
	}
	return err
}

// without decides an op that a shard cannot.
func (g *Guard) without(shard *remote.Shard, op *bucket.Op, items []bucket.Item, how billing) error {
	policy := g.settings.Policy
	switch {
	case op.Kind == bucket.Cancel:
		return nil // only Redis knows whether anybody came later
	case op.Kind == bucket.Reset, op.AsIs, op.Kind != bucket.Adjust && policy == settings.Closed:
		return fmt.Errorf("%w: %v", bucket.ErrUnavailable, shard.Cause()) //nolint:errorlint // a socket's timeout must not pass for the caller's deadline
	case op.Kind != bucket.Adjust && policy == settings.Open:
		for i := range items {
			items[i].State, items[i].Source = bucket.State{}, bucket.FromFallback
		}
		return op.Apply(items)
	}
	err := g.local(shard, op, items, how)
	if shard.Phase() != remote.Down { // otherwise recovery will settle
		g.askToSettle()
	}
	return err
}

// rejoining runs an op while Redis may not yet know what the fleet spent in the outage. Trusting
// it would hand out those tokens again, so a call has to pass this instance's share as well.
func (g *Guard) rejoining(ctx context.Context, shard *remote.Shard, op *bucket.Op, items []bucket.Item) error {
	if op.Kind > bucket.Peek || op.AsIs || g.settings.Policy > settings.Local {
		return shard.Do(ctx, op, items)
	}
	if g.anyLedger(items, func(l *ledger) bool { return l.unsettled }) {
		return g.without(shard, op, items, owe)
	}
	gate := *op
	if err := g.local(shard, &gate, items, paid); err != nil || !gate.Granted {
		*op = gate
		return err
	}
	err := shard.Do(ctx, op, items)
	op.Delay = max(op.Delay, gate.Delay)
	for i := range items {
		items[i].Source = bucket.FromFallback
	}
	return err
}
