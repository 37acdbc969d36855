package fallback

// A share of a bucket is the same bucket with every cost multiplied by the size of the fleet.
// So the state last seen in Redis serves as it is, and the arithmetic stays exact.

import (
	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/memory"
	"github.com/tokenbucket/tokenbucket/internal/remote"
)

type entry = memory.Entry[*ledger]

// billing is how Redis comes to know of a call that is decided on the share.
type billing uint8

const (
	owed       billing = iota // it has not run in Redis, and is charged later
	unanswered                // it was sent and may have run, so it must not be charged again
	paid                      // it is about to run in Redis too
)

// enforces reports whether the policy decides calls on a bucket in this process.
func (g *Guard) enforces() bool { return !g.config.AdmitAll && !g.config.RefuseAll }

// scale is what a token costs in a share.
func (g *Guard) scale() int64 {
	if !g.config.Divide {
		return 1
	}
	return g.FleetSize()
}

// takePlain is a short cut for most calls of an outage: one ask that is granted at once, on a key that
// already owes tokens under the same limit. For any other call it does nothing and returns nil.
func (g *Guard) takePlain(shard *remote.Shard, asks []bucket.Ask, into bucket.Decision) bucket.Decision {
	a, scale := &asks[0], g.scale()
	if len(asks) > 1 || a.N == 0 || a.Ahead > 0 || !g.enforces() {
		return nil
	}
	e := g.table.TryLock(a.Key)
	if e == nil {
		return nil
	}
	defer e.Unlock()
	l := e.Extra
	if l == nil || l.owed <= 0 || l.shard != shard || l.seen.Rule != a.Rule || e.PlainRule() != a.Rule {
		return nil
	}
	taken, left := e.TakePlain(a.Now, a.N*scale, a.N*scale)
	if taken == 0 {
		return nil
	}
	into = append(into, bucket.Outcome{})
	o, stamp := &into[0], e.Load().Stamp
	o.State.Rule, o.State.Balance, o.State.Stamp, o.State.Due = a.Rule, left, stamp, stamp
	o.Allowed, o.Fallback, o.Taken, o.Scale, o.PrevDue = true, true, a.N, scale, stamp
	l.owe(float64(a.N), o)
	return into
}

func (g *Guard) takeFromShare(shard *remote.Shard, asks []bucket.Ask, into bucket.Decision, how billing) (bucket.Decision, error) {
	entries, scaled := g.table.LockAll(asks, make([]*entry, 0, 1)), make([]bucket.Ask, 0, 1)
	for i, e := range entries {
		scaled = append(scaled, asks[i])
		scaled[i].Scale = g.scale()
		openLedger(e, shard)
	}
	d, err := memory.Take(entries, scaled, into)
	for i := range d {
		o, l := &d[i], entries[i].Extra
		o.Fallback, l.unsettled = true, l.unsettled || how != paid
		if l.follow(&o.State); how == owed && o.Taken > 0 {
			l.owe(float64(o.Taken), o)
		}
		entries[i].Pinned = l.owed < 0
	}
	g.table.UnlockAll(entries)
	return d, err
}

func (g *Guard) amendShare(shard *remote.Shard, t bucket.Target, change bucket.Change, how billing) (bucket.Outcome, error) {
	e := g.table.Lock(t.Key)
	defer g.table.Unlock(e)
	l, before := openLedger(e, shard), e.Load()
	t.Scale = g.scale()
	o, err := e.Amend(t, change)
	if err != nil {
		return o, err
	}
	o.Fallback, l.unsettled = true, true
	l.follow(&o.State)
	switch c := change.(type) {
	case bucket.Charge:
		if how == owed {
			l.owe(float64(c), &o)
		} else if c > 0 {
			l.lowerCeiling(t.Now, c)
		}
	case bucket.Pause:
		l.paused = true
	case bucket.Cancel:
		if r := before.Rule; r != nil { // unless a Reset came first
			back := r.Float(r.Sub(o.State.Balance, before.At(t.Now).Balance)) / float64(t.Scale)
			l.owed -= min(back, max(l.owed, 0))
		}
	}
	e.Pinned = l.owed < 0
	return o, nil
}

// remember keeps the state that Redis reported for a key.
func (g *Guard) remember(key string, state bucket.State, denied bool) {
	e := g.table.Lock(key)
	defer g.table.Unlock(e)
	switch l := e.Extra; {
	case l == nil || !l.unsettled && !l.inOutage():
		e.Extra, e.Pinned = nil, false
		e.Store(&state, denied)
	case state.Rule != nil && state.Rule.Own == e.Load().Rule.Own:
		// Redis has yet to hear of some spending, so its word can only lower the share.
		if !l.unsettled {
			l.seen, e.Pinned = state, false
		}
		share := e.Load().At(state.Stamp).Under(state.Rule)
		state = state.At(share.Stamp)
		if share.Pause = max(share.Pause, state.Pause); state.Balance.Less(share.Balance) {
			share.Balance = state.Balance
		}
		e.Store(&share, denied)
	}
}
