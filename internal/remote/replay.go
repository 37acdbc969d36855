package remote

import "github.com/tokenbucket/tokenbucket/internal/bucket"

// A Report is what a batch did to a bucket.
type Report struct {
	Key    string
	State  bucket.State // as the batch left it, on the store's Clock
	Denied bool         // it denied a call
	// FullAt before the batch, or 0 if it found no bucket under this limit, and after it. They are on
	// the bucket's own timeline, so reports can be compared exactly.
	Before, After float64

	found *bucket.Rule
	wrote bool
}

// replay works out each call's outcome by doing in Go, in order, what the script did. landed is
// when the reply arrived. It reports whether the script is sure to have written anything.
func (p *plan) replay(s *Shard, landed int64) (wrote bool, err error) {
	reply := replyReader{rest: p.cmd.Val()}
	redisTime := reply.time()
	for _, k := range p.order {
		key := &p.keys[k]
		key.State, key.err = reply.state(key.rule)
		if st := &key.State; st.Stamp > redisTime+tolerance && !st.Rule.Own && st.Rule.Calendar == nil { // Redis's clock has stepped back
			st.Stamp, st.Due = redisTime, max(st.Due-(st.Stamp-redisTime), 0)
		}
		if key.found = key.State.Rule; key.found != nil && s.store.OnReports != nil {
			key.Before = key.State.FullAt()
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
	}

	offset := s.learnOffset(redisTime, p.now, landed)
	p.reports = p.reports[:0]
	for k := range p.keys {
		key := &p.keys[k]
		if wrote = wrote || key.wrote; key.err == nil && s.store.OnReports != nil {
			key.finish(offset)
			p.reports = append(p.reports, &key.Report)
		}
	}
	if s.store.OnReports != nil {
		s.store.OnReports(p.reports)
	}
	return wrote, nil
}

// finish completes a report after the last call on its bucket.
func (r *Report) finish(offset int64) {
	st := &r.State
	if st.Rule == nil || r.found == nil || !r.found.Same(st.Rule) {
		r.Before = 0
	}
	if r.After = r.Before; st.Rule == nil {
		return
	}
	if r.wrote {
		r.After = st.FullAt()
	}
	if !st.Rule.Own {
		if st.Stamp, st.Due = st.Stamp-offset, st.Due-offset; st.Rule.Calendar != nil {
			st.Epoch = offset
		}
	}
}

// run applies a call to the plan's buckets, and leaves it its decision.
func (p *plan) run(c *call, sharedNow int64) (err error) {
	p.states = p.states[:0]
	for i, k := range c.keys {
		if err := p.keys[k].err; err != nil {
			return err
		}
		a := &c.asks[i]
		if a.Rule == nil || !a.Rule.Own {
			a.Now, a.Epoch = sharedNow, 0
		}
		if a.Rule != nil && c.verb != peek && p.lacksPeriod(c, a, &p.keys[k].State) {
			err = errNoPeriod
		}
		p.states = append(p.states, p.keys[k].State)
	}
	if err != nil {
		return err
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
			key.State, key.Denied = o.State, key.Denied || c.verb == take && !o.Allowed
			key.wrote = key.wrote || c.verb == amend && o.State.Rule != nil || o.Taken > 0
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
