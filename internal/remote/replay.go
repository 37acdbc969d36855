package remote

import "github.com/tokenbucket/tokenbucket/internal/bucket"

// replay works out each call's outcome by doing in Go, in order, what the script did. landed is
// when the reply arrived. It reports whether the script is sure to have written anything.
func (p *plan) replay(s *Shard, landed int64) (wrote bool, err error) {
	reply := replyReader{rest: p.cmd.Val()}
	redisTime := reply.time()
	for _, k := range p.order {
		key := &p.keys[k]
		key.state, key.err = reply.state(key.rule)
		if st := &key.state; st.Stamp > redisTime+tolerance && !st.Rule.Own { // Redis's clock has stepped back
			st.Stamp, st.Due = redisTime, max(st.Due-(st.Stamp-redisTime), 0)
		}
	}
	if reply.err != nil {
		return false, reply.err
	}
	now := p.now
	if now > redisTime || now < redisTime-tolerance {
		now = redisTime
	}
	for _, c := range p.calls {
		c.err = p.run(c, now)
		wrote = wrote || c.err == nil && (c.verb == amend || c.decision[0].Taken > 0)
	}

	offset := s.learnOffset(redisTime, p.now, landed)
	for k := range p.keys {
		if key := &p.keys[k]; key.err == nil {
			if st := &key.state; st.Rule != nil && !st.Rule.Own {
				st.Stamp, st.Due = st.Stamp-offset, st.Due-offset
			}
			s.store.OnState(key.name, key.state, key.denied)
		}
	}
	return wrote, nil
}

// run applies a call to the plan's buckets, and leaves it its decision.
func (p *plan) run(c *call, sharedNow int64) (err error) {
	p.states = p.states[:0]
	for i, k := range c.keys {
		if err := p.keys[k].err; err != nil {
			return err
		}
		if a := &c.asks[i]; a.Rule == nil || !a.Rule.Own {
			a.Now = sharedNow
		}
		p.states = append(p.states, p.keys[k].state)
	}
	if c.verb == take {
		c.decision, err = bucket.Take(p.states, c.asks, c.decision[:0])
	} else {
		c.decision = append(c.decision[:0], bucket.Outcome{}) // which is all that reset leaves
	}
	switch c.verb {
	case peek:
		c.decision[0], err = bucket.Peek(p.states[0], &c.asks[0])
	case amend:
		c.decision[0], err = bucket.Amend(p.states[0], c.asks[0].Target, c.change)
	}
	if err != nil {
		return err
	}
	for i, k := range c.keys {
		o, key := &c.decision[i], &p.keys[k]
		if o.InRedis = true; c.verb != peek {
			key.state, key.denied = o.State, key.denied || c.verb == take && !o.Allowed
		}
	}
	return nil
}

// learnOffset returns Redis's clock less ours, in the light of a reply. Redis read its clock before
// the reply landed, so each sample is too low and the highest is the best. Only a time that turns
// out to be ahead of Redis's shows that the clocks have moved apart.
func (s *Shard) learnOffset(redisTime, told, landed int64) int64 {
	offset := s.offset.Load()
	if sample := redisTime - landed; sample > offset || told > redisTime {
		offset = sample
		s.offset.Store(offset)
	}
	return offset
}
