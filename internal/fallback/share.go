package fallback

import (
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/memory"
	"github.com/tokenbucket/tokenbucket/internal/remote"
	"github.com/tokenbucket/tokenbucket/internal/settings"
)

// A share of a bucket is the same bucket with every cost multiplied by the size of the fleet.
// So the state last seen in Redis serves as it is, and the arithmetic stays exact.

// A ledger is what Redis has to be told about a key. A key has one from its first local decision
// until Redis decides for it again.
type ledger struct {
	seen      bucket.State // Redis cannot rightly hold more than this, refilled
	owed      float64      // tokens; negative for a refund
	unsettled bool
	shard     *remote.Shard // whose failure the ledger stems from
}

// inOutage reports whether other instances may still have something to tell Redis about the key.
func (l *ledger) inOutage() bool { return l.shard.Phase() != remote.Up }

type entry = memory.Entry[*ledger]

// billing is how Redis comes to know of an op that is run locally.
type billing uint8

const (
	owe    billing = iota // it has not run in Redis, and is charged later
	unsure                // it was sent and not answered, and must not be charged twice
	paid                  // it is about to run in Redis too
)

// scale is what a token costs in a local bucket.
func (g *Guard) scale() int64 {
	if g.settings.Policy != settings.Share {
		return 1
	}
	return g.FleetSize()
}

// local runs an op on this instance's share.
func (g *Guard) local(shard *remote.Shard, op *bucket.Op, items []bucket.Item, how billing) error {
	var few [4]*entry
	entries := g.table.LockAll(items, few[:0])
	op.Scale = g.scale()
	err := op.Apply(items)
	op.Scale = 0
	for i, e := range entries {
		it := &items[i]
		it.Source, it.InRedis = bucket.FromFallback, false
		if err != nil || op.Kind == bucket.Peek {
			continue
		}
		l := e.Extra
		if l == nil {
			l = &ledger{seen: e.State, shard: shard}
			e.Extra = l
		} else if l.shard != shard && !l.inOutage() {
			l.shard = shard
		}
		l.record(op, it, &e.State, how)
		e.State, e.Pinned = it.State, l.owed < 0
		e.Used(it.Denied)
	}
	g.table.UnlockAll(entries)
	return err
}

// record enters an op that took an item's bucket from before to its present state.
func (l *ledger) record(op *bucket.Op, it *bucket.Item, before *bucket.State, how billing) {
	if l.seen.Rule != it.Rule {
		l.seen.Advance(it.Rule, op.Now)
	}
	if how == paid {
		return
	}
	l.unsettled = true
	var spent float64
	switch op.Kind {
	case bucket.Adjust:
		change := *it.Change
		if how == owe {
			spent = float64(change.Charge.Whole)
		}
		// An unanswered charge becomes a ceiling, which takes nothing more if the charge did run.
		if how == owe || change.Charge.Whole < 0 {
			change.Charge = bucket.Amount{}
		}
		l.seen.Advance(it.Rule, op.Now)
		l.seen.Adjust(&change, 1)
	case bucket.Cancel:
		before.Advance(it.Rule, op.Now)
		back := it.Rule.Float(it.Rule.Sub(it.State.Balance, before.Balance)) / float64(it.Scale)
		l.owed -= min(back, max(l.owed, 0))
	default:
		if how == owe && op.Granted {
			spent = float64(it.N)
		}
	}
	if spent != 0 {
		l.owed += spent
		l.forgive(&it.State, it.Scale, movedLag) // the most that the bill may need
	}
}

// forgive drops the part of the debt that the share has earned back.
//
// Instances return up to lag apart, and Redis refills meanwhile while the late ones still spend
// that same refill. So a share that is in use forgives that much later.
func (l *ledger) forgive(share *bucket.State, scale int64, lag time.Duration) {
	r := share.Rule
	missing := r.Sub(r.Cap, share.Balance)
	if scale > 1 && !r.Own {
		missing = r.Add(missing, r.Earned(lag.Microseconds()))
	}
	l.owed = min(l.owed, r.Float(missing)/float64(scale))
}

func (g *Guard) anyLedger(items []bucket.Item, test func(*ledger) bool) bool {
	for i := range items {
		e := g.table.Lock(items[i].Key)
		found := e.Extra != nil && test(e.Extra)
		g.table.Unlock(e)
		if found {
			return true
		}
	}
	return false
}

// remember keeps the state that Redis reported for a key.
func (g *Guard) remember(key string, state bucket.State, denied bool) {
	e := g.table.Lock(key)
	defer g.table.Unlock(e)
	switch l := e.Extra; {
	case l == nil || !l.unsettled && !l.inOutage():
		e.Extra, e.Pinned = nil, false
		e.Store(&state, denied)
	case state.Rule != nil && state.Rule.Own == e.State.Rule.Own:
		// Redis has yet to hear of some spending, so its word can only lower the share.
		if !l.unsettled {
			l.seen, e.Pinned = state, false
		}
		now := max(state.Stamp, e.State.Stamp)
		state.Advance(state.Rule, now)
		e.State.Advance(state.Rule, now)
		e.State.Adjust(&bucket.Change{Ceiling: state.Balance}, 1)
	}
}

// forget drops what a Reset has made void.
func (g *Guard) forget(key string) {
	e := g.table.Lock(key)
	e.State = bucket.State{}
	g.table.Unlock(e)
}
