package remote

import (
	"cmp"
	"context"
	"errors"
	"net"
	"sync/atomic"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// failuresToTrip is how many failed batches in a row take a shard Down.
const failuresToTrip = 3

// Phase is how far a shard is trusted. The shard itself goes Down; its user brings it back.
type Phase uint32

// The phases.
const (
	Up        Phase = iota
	Down            // do not call it
	Rejoining       // it answers, but does not yet know all that happened while it was Down
)

type health struct {
	phase    atomic.Uint32
	failures atomic.Int32
	cause    atomic.Pointer[error]
}

// Phase returns the shard's phase.
func (h *health) Phase() Phase { return Phase(h.phase.Load()) }

// Advance moves the shard from one phase to another, and reports whether it was in the first.
func (h *health) Advance(from, to Phase) bool {
	if from == Down {
		h.failures.Store(0)
	}
	return h.phase.CompareAndSwap(uint32(from), uint32(to))
}

// Cause returns why the shard last failed. It is nil only if it never has.
func (h *health) Cause() error {
	if err := h.cause.Load(); err != nil {
		return *err
	}
	return nil
}

// wrote ends a run of failures. A batch that only read proves nothing: a replica or a full server answers those.
func (s *Shard) wrote() {
	if raise(&s.store.wrote); s.failures.Load() != 0 {
		s.failures.Store(0)
	}
}

func (s *Shard) failed(cause error, key string) {
	s.cause.Store(&cause)
	if s.failures.Add(1) >= failuresToTrip && Phase(s.phase.Swap(uint32(Down))) == Up {
		s.store.OnDown(s, key)
	}
}

// Addr returns the address of the shard's server, if it is known.
func (s *Shard) Addr() string {
	if s.server == nil {
		return ""
	}
	return s.server.Options().Addr
}

// Stall returns how long go-redis may wait on the shard's server, if that last failed by hanging.
func (s *Shard) Stall() time.Duration {
	if cause := s.Cause(); s.server != nil && (errors.Is(cause, errTimeout) || errors.Is(cause, errUnsent)) {
		return max(s.server.Options().ReadTimeout, 0)
	}
	return 0
}

// Probe checks that a key's server can decide calls again. It can outlast ctx.
//
// The script writes to the key and leaves it as it was. No other command shows as much: a replica
// or a full server answers PING, and an ACL may forbid only the script.
//
// After a pool's worth of failed dials go-redis redials only once a second. So unless insist is
// set, a server that refused the last connection is first dialled outside the pool.
func (s *Shard) Probe(ctx context.Context, key string, insist bool) error {
	if c := s.store.cluster; c != nil {
		c.ReloadState(ctx) // go-redis does not look for a failover after a command that it may not retry
	}
	s.store.loadTopology()
	if op, ok := errors.AsType[*net.OpError](s.Cause()); ok && op.Op == "dial" && s.server != nil && !insist {
		options := s.server.Options()
		conn, err := options.Dialer(ctx, options.Network, options.Addr)
		if err != nil {
			return err
		}
		_ = conn.Close() // it has served its purpose
	}
	_, err := s.alone(ctx, probe, key)
	switch {
	case err == nil:
		raise(&s.store.wrote)
	case refusalOf(err) != forbiddenKey: // which is no fault of the server's
		err = s.store.redact(err)
		s.cause.Store(&err)
		return err
	}
	return nil
}

// Time reads the clock of the server that holds a key, through the script, since proxies refuse TIME.
// Like a call, it shows whether the server has stopped answering. It can outlast ctx.
func (s *Store) Time(ctx context.Context, key string) (time.Time, error) {
	s.loadTopology()
	now, err := s.Shard(key).alone(ctx, nothing, key)
	return time.UnixMicro(now), err
}

// alone makes a script call of the library's own, outside any batch, and returns Redis's time.
func (s *Shard) alone(ctx context.Context, v verb, key string) (int64, error) {
	p := &plan{internal: true}
	p.add(&call{verb: v, asks: []bucket.Ask{{Target: bucket.Target{Key: key}}}})
	s.exchange(ctx, new(progress), p)
	reply := replyReader{rest: p.cmd.Val()}
	now := reply.time()
	if err := cmp.Or(p.cmd.Err(), reply.err); err != nil {
		return 0, err
	}
	s.learnOffset(now, p.now, s.store.Clock.Now())
	return now, nil
}
