package remote

import (
	"cmp"
	"context"
	"errors"
	"net"
	"strings"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// failuresToTrip is how many failed batches in a row take a shard Down.
const failuresToTrip = 3

// A Failure is Redis's failure to decide a call, as opposed to a fault of the call or its key.
type Failure struct {
	Cause      error
	MayHaveRun bool // it was sent and not answered
}

func (f *Failure) Error() string { return f.Cause.Error() }

// ErrSplit means that Redis refuses to take a call's keys together, as while their slot migrates.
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

func (s *Shard) failed(cause error, a *bucket.Ask) {
	s.cause.Store(&cause)
	if s.failures.Add(1) >= failuresToTrip && Phase(s.phase.Swap(uint32(Down))) == Up {
		s.store.OnDown(s, bucket.Target{Key: a.Key, Rule: a.Rule})
	}
}

// Addr returns the address of the shard's server, if it is known.
func (s *Shard) Addr() string {
	if s.server == nil {
		return ""
	}
	return s.server.Options().Addr
}

// anyRule is for a probe that follows a call with no limit of its own.
var anyRule = bucket.Compile(1, 1, time.Second, false)

// Probe checks that a bucket's server can decide calls again. It can outlast ctx.
//
// It charges the bucket nothing, which writes to it as any call does. No other command shows as
// much: a replica or a full server answers PING, and an ACL may forbid only the script.
//
// After a pool's worth of failed dials go-redis redials only once a second. So unless insist is
// set, a server that refused the last connection is first dialled outside the pool.
func (s *Shard) Probe(ctx context.Context, t bucket.Target, insist bool) error {
	if c, ok := s.store.Client.(cluster); ok {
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
	t.Rule = cmp.Or(t.Rule, &anyRule)
	var p plan
	p.add(&call{verb: amend, asks: []bucket.Ask{{Target: t}}, change: bucket.Charge(0)})
	s.exchange(ctx, []*plan{&p}, new(writeFlag))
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
