package remote

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// A trip takes one batch to Redis. A worker reuses its memory from batch to batch.
type trip struct {
	plans   []*plan // in use up to its length
	byGroup map[string]*plan
	unsent  []*call
	failure *Failure // of those; without one, their keys cannot go together
	landed  int64    // on the store's Clock
}

// send makes one script call for each group of keys. It does not change the calls' arguments,
// since a batch that times out meanwhile is answered without it.
func (t *trip) send(s *Shard, b *batch) {
	s.store.loadTopology()
	t.plans, t.unsent, t.failure = t.plans[:0], nil, nil
	layout, err := s.layoutFor(b.calls, &b.progress)
	if err != nil {
		t.unsent, t.failure = b.calls, &Failure{Cause: s.store.redact(err)}
		return
	}
	t.divide(s, layout, b.calls)
	s.exchange(context.Background(), &b.progress, t.plans...)

	// Redis may refuse calls together that it accepts apart.
	n := len(t.plans)
	for _, p := range t.plans[:n] {
		if r := refusalOf(p.cmd.Err()); len(p.calls) > 1 && (r == notTogether || r == forbiddenKey) {
			for _, c := range p.calls {
				t.newPlan().add(c)
			}
			p.calls = p.calls[:0]
		}
	}
	if len(t.plans) > n {
		s.exchange(context.Background(), &b.progress, t.plans[n:]...)
	}
	t.landed = s.store.Clock.Now()
}

// divide makes a plan for each group of keys.
func (t *trip) divide(s *Shard, l layout, calls []*call) {
	if t.byGroup == nil {
		t.byGroup = map[string]*plan{}
	}
	clear(t.byGroup)
	var p *plan
	var group string
	for _, c := range calls {
		if c.withdrawn() {
			continue
		}
		next := s.scriptGroup(l, c.asks[0].Key)
		if slices.ContainsFunc(c.asks[1:], func(a bucket.Ask) bool { return s.scriptGroup(l, a.Key) != next }) {
			t.unsent = append(t.unsent, c)
			continue
		}
		if p == nil || next != group {
			if group, p = next, t.byGroup[next]; p == nil {
				p = t.newPlan()
				t.byGroup[group] = p
			}
		}
		p.add(c)
	}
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

// deliver answers the calls of a batch that came back in time.
func (t *trip) deliver(s *Shard, rtt time.Duration) {
	var failedKey string
	failure, unsentErr := t.failure, ErrSplit
	if failure != nil {
		failedKey, unsentErr = t.unsent[0].asks[0].Key, failure
	}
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
		switch r := refusalOf(err); {
		case r == forbiddenKey:
			err = fmt.Errorf("%w for this key: %w", bucket.ErrUnavailable, s.store.redact(err))
		case r == notTogether && len(p.keys) > 1:
			err = ErrSplit
		default:
			if r == unknown && isReply(err) && len(p.keys) > 1 { // it may have become a proxy for several shards
				s.tested.Store(uint32(untested))
			}
			failure = &Failure{Cause: s.store.redact(err), MayHaveRun: p.mayHaveRun(), SentAt: p.now}
			err, failedKey = failure, p.keys[0].Key
		}
		for _, c := range p.calls {
			c.err = err
		}
	}

	m := &s.store.Metrics
	if wrote {
		s.wrote()
	}
	switch {
	case failure != nil:
		m.Errors.Add(1)
		s.failed(failure.Cause, failedKey)
	case calls > 0:
		m.Latency.observe(LatencyBounds[:], rtt.Microseconds())
		m.Size.observe(SizeBounds[:], int64(calls))
	}
	for _, c := range t.unsent {
		s.answer(c, unsentErr)
	}
	for _, p := range t.plans {
		for _, c := range p.calls {
			if !s.resend(c) && !s.answer(c, c.err) {
				s.giveBack(c)
			}
		}
	}
}
