package remote

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// A writeFlag says whether any of a batch has been written to a socket. A batch that times out
// before that is withheld for good, so it is known not to have run.
type writeFlag struct{ atomic.Uint32 }

const (
	unwritten uint32 = iota
	written
	withheld
)

// A payload is a script argument that sets a writeFlag when go-redis writes it.
type payload struct {
	data []byte
	flag *writeFlag
}

// MarshalBinary implements encoding.BinaryMarshaler.
func (p *payload) MarshalBinary() ([]byte, error) {
	if p.flag.CompareAndSwap(unwritten, written); p.flag.Load() == withheld {
		return nil, errUnsent
	}
	return p.data, nil
}

// String is what hooks that log commands print.
func (p *payload) String() string { return "<plan>" }

// once is a command that go-redis does not resend when its reply is lost.
type once struct{ *redis.StringCmd }

// NoRetry implements redis.Cmder.
func (once) NoRetry() bool { return true }

// A trip takes one batch to Redis. A worker reuses its memory from batch to batch.
type trip struct {
	plans   []*plan // in use up to its length
	byGroup map[string]*plan
	flag    *writeFlag
	landed  int64 // on the store's Clock
}

// send makes one script call for each group of keys. It does not change the calls' arguments,
// since a batch that times out meanwhile is answered without it.
func (t *trip) send(s *Shard, b *batch) {
	s.store.loadTopology()
	t.plans, t.flag = t.plans[:0], b.written
	if t.byGroup == nil {
		t.byGroup = map[string]*plan{}
	}
	clear(t.byGroup)
	var p *plan
	var group string
	for _, c := range b.calls {
		if c.withdrawn() {
			continue
		}
		if next := s.scriptGroup(c.asks[0].Key); p == nil || next != group {
			if group, p = next, t.byGroup[next]; p == nil {
				p = t.newPlan()
				t.byGroup[group] = p
			}
		}
		p.add(c)
	}
	s.exchange(context.Background(), t.plans, t.flag)

	// Redis may refuse keys together that it accepts apart.
	n := len(t.plans)
	for _, p := range t.plans[:n] {
		if s.refusedTogether(p) {
			for _, c := range p.calls {
				t.newPlan().add(c)
			}
			p.calls = p.calls[:0]
		}
	}
	s.exchange(context.Background(), t.plans[n:], t.flag)
	t.landed = s.store.Clock.Now()
}

// keys returns how many keys were sent.
func (t *trip) keys() (n int) {
	for _, p := range t.plans {
		n += len(p.keys)
	}
	return n
}

func (t *trip) newPlan() *plan {
	t.plans = slices.Grow(t.plans, 1)[:len(t.plans)+1]
	p := &t.plans[len(t.plans)-1]
	if *p == nil {
		*p = new(plan)
	}
	(*p).reset()
	return *p
}

func (s *Shard) refusedTogether(p *plan) bool {
	err := p.cmd.Err()
	if err == nil {
		return false
	}
	crossSlot := redis.HasErrorPrefix(err, "CROSSSLOT")
	if crossSlot { // a plain client in front of a sharded service
		s.store.mixesTags.Store(false)
	}
	return crossSlot || redis.IsTryAgainError(err)
}

// exchange sends the plans, and again with the script's text where Redis lacks it.
func (s *Shard) exchange(ctx context.Context, plans []*plan, flag *writeFlag) {
	if len(plans) == 0 {
		return
	}
	now := s.store.Clock.Now() + s.offset.Load()
	for _, p := range plans {
		p.write(now)
		p.cmd = p.command(s.store, flag)
	}
	s.process(ctx, plans)
	var again []*plan
	for _, p := range plans {
		if err := p.cmd.Err(); err != nil && redis.HasErrorPrefix(err, "NOSCRIPT") {
			args := slices.Clone(p.cmd.Args())
			args[0], args[1] = "eval", s.store.Script
			p.cmd, again = newCommand(args), append(again, p)
		}
	}
	if len(again) > 0 {
		s.process(ctx, again)
	}
}

func newCommand(args []any) once {
	cmd := redis.NewStringCmd(context.Background(), args...)
	cmd.SetFirstKeyPos(3)
	return once{cmd}
}

// process leaves each command with its reply or its error.
func (s *Shard) process(ctx context.Context, plans []*plan) {
	var err error
	if len(plans) == 1 {
		err = s.store.Client.Process(ctx, plans[0].cmd)
	} else {
		pipe := s.store.Client.Pipeline()
		for _, p := range plans {
			_ = pipe.Process(ctx, p.cmd) // only queues it
		}
		_, err = pipe.Exec(ctx)
	}
	for _, p := range plans {
		if err != nil && p.cmd.Err() == nil && p.cmd.Val() == "" {
			p.cmd.SetErr(err)
		}
	}
}

// deliver answers the calls of a batch that came back in time.
func (t *trip) deliver(s *Shard, rtt time.Duration) {
	var failure *Failure
	var failedAsk *bucket.Ask
	calls, wrote := 0, false
	for _, p := range t.plans {
		if len(p.calls) == 0 {
			continue
		}
		calls += len(p.calls)
		err := p.cmd.Err()
		if err == nil {
			var planWrote bool
			if planWrote, err = p.replay(s, t.landed); err == nil {
				wrote = wrote || planWrote
				continue
			}
		}
		if s.refusedTogether(p) && len(p.keys) > 1 {
			err = ErrSplit
		} else {
			_, refused := errors.AsType[redis.Error](err)
			failure = &Failure{Cause: s.store.redact(err), MayHaveRun: !refused && t.flag.Load() == written}
			err, failedAsk = failure, &p.calls[0].asks[0]
		}
		for _, c := range p.calls {
			c.err = err
		}
	}

	m := &s.store.Metrics
	switch {
	case failure != nil:
		m.Errors.Add(1)
		s.failed(failure.Cause, failedAsk)
	case calls > 0:
		m.Latency.observe(LatencyBounds[:], rtt.Microseconds())
		m.Size.observe(SizeBounds[:], int64(calls))
		if wrote {
			s.wrote()
		}
	}
	for _, p := range t.plans {
		for _, c := range p.calls {
			if !s.answer(c, c.err) {
				s.giveBack(c)
			}
		}
	}
}
