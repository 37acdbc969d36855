package fallback

import (
	"context"
	"log/slog"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/remote"
	"github.com/tokenbucket/tokenbucket/internal/tasks"
)

const (
	probeInterval = 100 * time.Millisecond
	// probePatience is how long a probe may hang before another goes out, in case only its connection is dead.
	probePatience = 500 * time.Millisecond
	// grace is how long a shard stays Rejoining, for the other instances to find it and settle up.
	grace = 250 * time.Millisecond
	// When keys have moved to another server, each instance has to refresh its client's topology
	// to find them, and go-redis can spend most of a second on the dead one first. These stand in
	// for probeInterval and grace then.
	movedLag   = 600 * time.Millisecond
	movedGrace = 2 * time.Second
)

// A recovery brings one shard from Down, through Rejoining, to Up.
type recovery struct {
	*Guard
	shard  *remote.Shard
	target bucket.Target // a bucket that was on the shard
	start  time.Time
	log    *slog.Logger

	caller           tasks.Caller
	probes, insistAt int
}

func (g *Guard) startRecovery(shard *remote.Shard, t bucket.Target) {
	g.outages.Add(1)
	r := &recovery{Guard: g, shard: shard, target: t, start: time.Now(), insistAt: 10}
	r.log = g.config.Logger.With("prefix", g.config.Prefix, "addr", shard.Addr())
	g.Tasks.Go(func() {
		r.log.Warn("tokenbucket: Redis is unavailable, entering fallback", "cause", shard.Cause().Error(), "fleet", g.FleetSize())
	})
	g.Tasks.After(probeInterval, r.rejoin)
}

// rejoin settles up once the shard answers, and then gives the other instances time to do the same.
func (r *recovery) rejoin() {
	if !r.probe() {
		r.Tasks.After(probeInterval, r.rejoin)
		return
	}
	r.shard.Advance(remote.Down, remote.Rejoining)
	if r.member != nil {
		r.member.Renew()
	}
	r.settle()
	switch {
	case r.scale() == 1:
		r.finish()
	case r.moved(r.target.Key, r.shard):
		r.Tasks.After(movedGrace, r.finish)
	default:
		r.Tasks.After(grace, r.finish)
	}
}

func (r *recovery) finish() {
	if !r.shard.Advance(remote.Rejoining, remote.Up) { // it has failed again
		r.Tasks.After(probeInterval, r.rejoin)
		return
	}
	r.outages.Add(-1)
	r.log.Info("tokenbucket: Redis is back, leaving fallback", "after", time.Since(r.start).Round(time.Millisecond))
}

// probe reports whether the server that holds the target accepts a write. After a failover that
// is another server, and the old shard is left with no keys.
func (r *recovery) probe() bool {
	if now := r.Store.Shard(r.target.Key); now != r.shard && now.Phase() == remote.Up {
		return true
	}
	r.probes++
	insist := r.probes == r.insistAt
	if insist {
		r.insistAt += min(r.insistAt, 300)
	}
	probe := func(ctx context.Context) error { return r.shard.Probe(ctx, r.target, insist) }
	return r.caller.Call(r.Tasks.Context, max(probePatience, r.config.Timeout), probe) == nil
}

// moved reports whether a key has left a shard whose server was known.
func (g *Guard) moved(key string, from *remote.Shard) bool {
	return from.Addr() != "" && g.Store.Shard(key) != from
}
