package fallback

import (
	"log/slog"
	"sync"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/remote"
)

const warnEvery = time.Minute

// warnings is when each shard's failure was last logged, on the background clock.
type warnings struct {
	mu sync.Mutex
	at map[*remote.Shard]int64
}

// warn logs a shard's failure, unless it has lately. It does so on the caller's goroutine, since
// a short-lived process may end straight after its call.
func (g *Guard) warn(shard *remote.Shard) {
	w, now := &g.warnings, g.config.Background.Now()
	w.mu.Lock()
	last, warned := w.at[shard]
	due := !warned || now-last >= warnEvery.Microseconds()
	if due {
		w.at[shard] = now
	}
	w.mu.Unlock()
	if !due {
		return
	}
	log := g.logger(shard).With("cause", shard.Cause().Error())
	switch {
	case g.Store.Refused() != nil:
		log.Error("tokenbucket: Redis refuses this client, so calls fail")
	case warned && shard.Phase() != remote.Up:
		log.Warn("tokenbucket: Redis is unavailable, still in fallback", "fleet", g.FleetSize())
	default:
		log.Warn("tokenbucket: Redis is unavailable, entering fallback", "fleet", g.FleetSize())
	}
}

// sayRecovered logs the end of an outage. The next failure is logged however soon it comes.
func (g *Guard) sayRecovered(shard *remote.Shard, after time.Duration) {
	g.warnings.mu.Lock()
	delete(g.warnings.at, shard)
	g.warnings.mu.Unlock()
	g.logger(shard).Info("tokenbucket: Redis is back, leaving fallback", "after", after.Round(time.Millisecond))
}

func (g *Guard) logger(shard *remote.Shard) *slog.Logger {
	return g.config.Logger.With("prefix", g.config.Prefix, "addr", shard.Addr())
}
