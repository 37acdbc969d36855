package remote

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
)

// failuresToTrip is how many failed batches in a row take a shard Down.
const failuresToTrip = 3

// A Failure is Redis's failure to decide a call, as opposed to a fault of the call or its key.
type Failure struct {
	Cause      error
	MayHaveRun bool // it was sent and not answered
}

func (f *Failure) Error() string { return f.Cause.Error() }

// ErrSplit means that Redis refuses to take the op's keys together, as while their slot migrates.
// Nothing has run.
var ErrSplit = errors.New("tokenbucket: the keys cannot be used together now")

var (
	errTimeout = errors.New("no answer within the timeout")
	errUnsent  = errors.New("no working connection within the timeout")
)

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
func (h *health) wrote() {
	if h.failures.Load() != 0 {
		h.failures.Store(0)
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
	if s.options == nil {
		return ""
	}
	return s.options.Addr
}

// Probe checks that the server holding key accepts writes, and changes nothing. It can outlast ctx.
//
// After a pool's worth of failed dials go-redis redials only once a second. So unless insist is
// set, a server that refused the last connection is first dialled outside the pool.
func (s *Shard) Probe(ctx context.Context, key string, insist bool) error {
	if c, ok := s.store.Client.(cluster); ok {
		c.ReloadState(ctx) // go-redis does not look for a failover after a command that it may not retry
	}
	s.store.loadTopology()
	if op, ok := errors.AsType[*net.OpError](s.Cause()); ok && op.Op == "dial" && s.options != nil && !insist {
		conn, err := s.options.Dialer(ctx, s.options.Network, s.options.Addr)
		if err != nil {
			return err
		}
		_ = conn.Close() // it has served its purpose
	}
	var p plan
	p.reset(s.store)
	p.chore(stepProbe, key, 0)
	p.finish(0, new(writeFlag))
	s.exchange(ctx, []*plan{&p})
	if err := p.cmd.Err(); err != nil {
		err = s.store.redact(err)
		s.cause.Store(&err)
		return err
	}
	return nil
}

// redact cuts a server's error short where it starts to quote a key or a command's arguments.
func (s *Store) redact(err error) error {
	if _, ok := errors.AsType[redis.Error](err); ok {
		for _, quote := range []string{", with args", " '" + s.Prefix} {
			if before, _, found := strings.Cut(err.Error(), quote); found {
				return errors.New(before)
			}
		}
	}
	return err
}
