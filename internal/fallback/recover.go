package fallback

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/remote"
	"github.com/tokenbucket/tokenbucket/internal/tasks"
)

const (
	probeInterval = 100 * time.Millisecond
	// probePatience is how long a probe may hang before another goes out, in case only its connection is dead.
	probePatience = 500 * time.Millisecond
	// grace is how long a shard stays Rejoining, for the other instances to find it and settle up.
	grace = 250 * time.Millisecond
	// movedGrace stands in for it when keys have moved to another server. Each instance has to refresh
	// its client's topology to find them, and go-redis may try the dead one first.
	movedGrace = 2 * time.Second
)

// A recovery brings one shard from Down, through Rejoining, to Up.
type recovery struct {
	*Guard
	shard *remote.Shard
	key   string // one that was on the shard
	start time.Time
	stall time.Duration // how long another instance's client may be stuck on the server

	caller           tasks.Caller
	probes, insistAt int
	passed           atomic.Bool // a probe has, perhaps after its patience ran out
}

func (g *Guard) startRecovery(shard *remote.Shard, key string) {
	g.outages.Add(1)
	r := &recovery{Guard: g, shard: shard, key: key, start: time.Now(), stall: shard.Stall(), insistAt: 10}
	g.Tasks.After(probeInterval, r.rejoin)
}

// rejoin settles up once the shard answers, and then gives the other instances time to do the same.
func (r *recovery) rejoin() {
	if r.warn(r.shard); !r.probe() {
		r.Tasks.After(probeInterval, r.rejoin)
		return
	}
	r.shard.Advance(remote.Down, remote.Rejoining)
	// Between outages that follow closely, heartbeats alone might never get through.
	defer r.Tasks.Go(func() { r.member.Renew(r.Tasks.Context) })
	r.settle(r.Tasks.Context)
	if !r.divides() || r.FleetSize() == 1 {
		r.finish()
		return
	}
	wait := grace
	if r.Store.Moved(r.key, r.shard) {
		wait = movedGrace + r.stall
	}
	r.Tasks.After(wait, func() {
		if r.shard.Phase() == remote.Rejoining {
			r.trim(r.shard, wait)
		}
		r.finish()
	})
}

func (r *recovery) finish() {
	if !r.shard.Advance(remote.Rejoining, remote.Up) { // it has failed again
		r.Tasks.After(probeInterval, r.rejoin)
		return
	}
	r.outages.Add(-1)
	r.sayRecovered(r.shard, time.Since(r.start))
}

// probe reports whether the server that holds the key accepts a write. After a failover that
// is another server, and the old shard is left with no keys.
func (r *recovery) probe() bool {
	if r.passed.Swap(false) || r.Store.Moved(r.key, r.shard) && r.Store.Shard(r.key).Phase() == remote.Up {
		return true
	}
	r.probes++
	insist := r.probes == r.insistAt
	if insist {
		r.insistAt += min(r.insistAt, 300)
	}
	_ = r.caller.Call(r.Tasks.Context, max(probePatience, r.config.Timeout), func(ctx context.Context) error {
		err := r.shard.Probe(ctx, r.key, insist)
		if err == nil && r.shard.Phase() == remote.Down {
			r.passed.Store(true)
		}
		return err
	})
	return r.passed.Swap(false)
}
