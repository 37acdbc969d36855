package remote

// Getting script calls through go-redis, at most once each.

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"

	"github.com/redis/go-redis/v9"
)

// A payload is the plan as a script argument. It notes when go-redis writes it.
type payload struct {
	plan     *plan
	shard    *Shard
	progress *progress
	sent     bool
}

// MarshalBinary implements encoding.BinaryMarshaler. A plan that has timed out goes as an empty
// one, since an error would make go-redis close a connection that it may just have set up.
func (p *payload) MarshalBinary() ([]byte, error) {
	now := p.shard.store.uptime()
	if p.shard.asked(now); !p.progress.write(now, p.plan) {
		return emptyPlan[:], nil
	}
	p.sent = true
	return p.plan.writer.buf, nil
}

// String is what hooks that log commands print.
func (p *payload) String() string { return "<plan>" }

// once is a command that go-redis does not resend when its reply is lost.
type once struct{ *redis.StringCmd }

// NoRetry implements redis.Cmder.
func (once) NoRetry() bool { return true }

func newCommand(args []any) once {
	cmd := redis.NewStringCmd(context.Background(), args...)
	cmd.SetFirstKeyPos(3)
	return once{cmd}
}

// withText returns the same script call for a server that lacks the script.
func (s *Store) withText(cmd once) once {
	args := slices.Clone(cmd.Args())
	args[0], args[1] = "eval", s.Script
	return newCommand(args)
}

// exchange sends the plans, and again with the script's text where Redis lacks it.
func (s *Shard) exchange(ctx context.Context, pr *progress, plans ...*plan) {
	now, cmds := s.store.Clock.Now()+s.offset.Load(), make([]redis.Cmder, 0, 1)
	for _, p := range plans {
		cmds = append(cmds, p.command(s, pr, now))
	}
	s.process(ctx, pr, cmds)
	cmds = cmds[:0]
	for _, p := range plans {
		if err := p.cmd.Err(); err != nil && redis.HasErrorPrefix(err, "NOSCRIPT") {
			p.cmd, p.payload.sent = s.store.withText(p.cmd), false
			cmds = append(cmds, p.cmd)
		}
	}
	s.process(ctx, pr, cmds)
	for _, p := range plans {
		s.store.noteWelcome(p.cmd.Err())
	}
}

// process leaves each command with its reply or its error. It tries again with those that found no
// open connection, for as long as the batch lasts.
func (s *Shard) process(ctx context.Context, pr *progress, cmds []redis.Cmder) {
	if len(cmds) == 0 {
		return
	}
	before := pr.connecting(s.store.uptime())
	s.checkTLS()
	for unsent := s.roundTrip(ctx, cmds); len(unsent) > 0 && ctx.Err() == nil; cmds, unsent = unsent, s.roundTrip(ctx, unsent) {
		st, withheld := pr.load()
		if withheld {
			return
		}
		if len(unsent) < len(cmds) {
			before.written, before.told = st.written, st.told
		}
		if pr.goBackTo(before); !errors.Is(unsent[0].Err(), errStale) {
			s.waitForPool()
		}
		for _, cmd := range unsent {
			cmd.SetErr(nil)
		}
	}
}

// roundTrip returns the commands that could not be sent.
func (s *Shard) roundTrip(ctx context.Context, cmds []redis.Cmder) (unsent []redis.Cmder) {
	var err error
	if len(cmds) == 1 {
		err = s.store.Client.Process(ctx, cmds[0])
	} else {
		pipe := s.store.Client.Pipeline()
		for _, cmd := range cmds {
			_ = pipe.Process(ctx, cmd) // only queues it
		}
		_, err = pipe.Exec(ctx)
	}
	if s.listen(err); err == nil {
		return nil
	}
	for _, cmd := range cmds {
		if script, ok := cmd.(once); ok && script.Err() == nil && script.Val() == "" { // a hook failed it
			cmd.SetErr(err)
		}
		if refusalOf(cmd.Err()) == notSent {
			unsent = append(unsent, cmd)
		}
	}
	return unsent
}

// listen notes what the end of a round trip shows of the server. A connection that it has closed is a sign of life.
func (s *Shard) listen(err error) {
	now := s.store.uptime()
	if err == nil {
		s.heard(now)
		return
	}
	op, _ := errors.AsType[*net.OpError](err)
	switch {
	case op != nil && (op.Op == "dial" || op.Timeout()):
		s.asked(now - min(now, s.store.Timeout))
	case isReply(err) || errors.Is(err, errStale):
		s.heard(now)
	case op != nil || errors.Is(err, io.EOF):
		s.heard(now)
		s.checkConnections() // in case the client's own dialler uses TLS
	}
}
