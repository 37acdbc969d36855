package fallback

import (
	"context"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/remote"
)

const (
	probeInterval = 100 * time.Millisecond
	// grace is how long a shard stays Rejoining, for the other instances to find it and settle up.
	grace = 250 * time.Millisecond
	// When keys have moved to another server, each instance has to refresh its client's topology
	// to find them, and go-redis can spend most of a second on the dead one first. These stand in
	// for probeInterval and grace then.
	movedLag   = 600 * time.Millisecond
	movedGrace = 2 * time.Second

	// A probe of a hung server holds a connection until go-redis gives up on it. Meanwhile a few
	// more go out, in case only that connection is dead.
	maxProbes     = 10
	probePatience = 600 * time.Millisecond
	probeTimeout  = maxProbes * probePatience
)

// pause waits, and reports whether the guard is still open.
func (g *Guard) pause(d time.Duration) bool {
	t := time.NewTimer(d)
	defer t.Stop()
	select {
	case <-t.C:
	case <-g.hurry:
	case <-g.life.Done():
	}
	return g.life.Err() == nil
}

func (g *Guard) startRecovery(shard *remote.Shard, key string) {
	g.outages.Add(1)
	g.Go(func() {
		defer g.outages.Add(-1)
		start := time.Now()
		log := g.settings.Logger.With("prefix", g.settings.Prefix, "addr", shard.Addr())
		log.Warn("tokenbucket: Redis is unavailable, entering fallback", "cause", shard.Cause().Error(), "fleet", g.FleetSize())
		if g.recover(shard, key) {
			log.Info("tokenbucket: Redis is back, leaving fallback", "after", time.Since(start).Round(time.Millisecond))
		}
	})
}

// recover brings a shard from Down to Up. It reports false if the guard closes first.
func (g *Guard) recover(shard *remote.Shard, key string) bool {
	for g.awaitWrite(shard, key) {
		shard.Advance(remote.Down, remote.Rejoining)
		if g.Store.Member {
			g.Go(func() { g.join() })
		}
		g.settle()
		wait := grace
		if g.moved(key, shard) {
			wait = movedGrace
		}
		if g.scale() > 1 && !g.pause(wait) {
			break
		}
		if shard.Advance(remote.Rejoining, remote.Up) {
			return true
		}
	}
	return false
}

// moved reports whether a key has left a shard whose server was known.
func (g *Guard) moved(key string, from *remote.Shard) bool {
	return from.Addr() != "" && g.Store.Shard(key) != from
}

// awaitWrite returns true once the server that holds key accepts a write. After a failover that
// is another server, and the old shard is left with no keys.
func (g *Guard) awaitWrite(shard *remote.Shard, key string) bool {
	results := make(chan error, maxProbes)
	ticker := time.NewTicker(probeInterval)
	defer ticker.Stop()
	start := time.Now()
	var last time.Time
	out, insistAfter := 0, time.Second
	for {
		select {
		case <-g.life.Done():
			return false
		case err := <-results:
			if out--; err == nil {
				return true
			}
			continue
		case <-ticker.C:
		case <-g.hurry:
		}
		target := g.Store.Shard(key)
		if target != shard && target.Phase() == remote.Up {
			return true
		}
		if out > 0 && (out == maxProbes || time.Since(last) < probePatience) {
			continue
		}
		insist := time.Since(start) > insistAfter
		if insist {
			insistAfter += min(insistAfter, 30*time.Second)
		}
		out, last = out+1, time.Now()
		go func() {
			ctx, cancel := context.WithTimeout(g.life, probeTimeout)
			defer cancel()
			results <- shard.Probe(ctx, key, insist)
		}()
	}
}

// catchUp ends every outage without waiting for timers. Redis must be back.
func (g *Guard) catchUp() {
	for g.life.Err() == nil {
		for g.InFallback() && g.life.Err() == nil {
			select {
			case g.hurry <- struct{}{}:
			case <-time.After(100 * time.Microsecond):
			}
		}
		g.settle()
		if g.Store.Member {
			g.join()
		}
		if !g.InFallback() {
			return
		}
	}
}
