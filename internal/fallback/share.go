package fallback

// Deciding calls on this instance's share of a bucket.

import (
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/memory"
	"github.com/tokenbucket/tokenbucket/internal/remote"
)

// An entry holds a key's last known state, which in an outage becomes its share.
type entry = memory.Entry[notes]

type notes struct {
	ledger  *ledger
	traffic traffic
}

// linger returns how long to keep an entry whose bucket is full. It is at least as long as Redis
// does, or this instance would take its own last write for another's.
func (n *notes) linger() int64 {
	switch {
	case n.traffic.samples > 0 || n.ledger != nil && n.ledger.room > 0:
		return (2 * time.Minute).Microseconds()
	case n.traffic.fullAt != 0:
		return (4 * time.Second).Microseconds()
	}
	return 0
}

// billing is how Redis comes to know of a take that is decided on the share.
type billing uint8

const (
	owed       billing = iota // it has not run in Redis, and is charged later
	unanswered                // it was sent and may have run, so it must not be charged again
	paid                      // it is about to run in Redis too
)

// enforces reports whether the policy decides calls on a bucket in this process.
func (g *Guard) enforces() bool { return g.config.Policy != AdmitAll && g.config.Policy != RefuseAll }

// divides reports whether the instances split a limit among them.
func (g *Guard) divides() bool { return g.config.Policy == Adaptive || g.config.Policy == Equal }

// shareOf returns this instance's share of a locked entry, for a call that costs n, and the most
// that its overdraft may grow to. Its price stays the same while the key has a ledger.
func (g *Guard) shareOf(e *entry, t *bucket.Target, n int64) (share bucket.Share, room float32) {
	switch {
	case e.Extra.ledger != nil:
		return e.Extra.ledger.share, e.Extra.ledger.room
	case g.config.Policy == Equal:
		return bucket.Share{Price: float32(g.FleetSize())}, 0
	case g.config.Policy == Adaptive:
		state := bucket.State{Rule: t.Rule, Balance: t.Rule.Cap}
		if e.Rule() != nil {
			state = e.Load().At(t.Now).Under(t.Rule)
		}
		return g.adaptiveShare(&e.Extra.traffic, state, n)
	}
	return share, 0
}

// useClockOf has a quota go on following Redis's clock, rather than this host's.
func useClockOf(shard *remote.Shard, t *bucket.Target) {
	if t.Rule.Calendar != nil && !t.Rule.Own {
		t.Epoch = shard.Epoch()
	}
}

// takePlain is a short cut for most calls of an outage: one ask that is granted at once, on a key that
// already owes tokens under the same limit. For any other call it does nothing and returns nil.
func (g *Guard) takePlain(shard *remote.Shard, asks []bucket.Ask, into bucket.Decision) bucket.Decision {
	a := &asks[0]
	if len(asks) > 1 || a.N == 0 || a.Ahead > 0 || !g.enforces() || g.refuses() {
		return nil
	}
	e := g.table.TryLock(a.Key)
	if e == nil {
		return nil
	}
	defer e.Unlock()
	l := e.Extra.ledger
	if l == nil || l.owed <= 0 || l.share.Overdraft < l.room || l.shard != shard || l.seen.Rule != a.Rule || e.PlainRule() != a.Rule || a.Rule.Calendar != nil {
		return nil
	}
	left, paid := e.PayPlain(a.Now, l.share.Cost(a.Rule, a.N))
	if !paid {
		return nil
	}
	into = append(into, bucket.Outcome{})
	o, stamp := &into[0], e.Load().Stamp
	o.State.Rule, o.State.Balance, o.State.Stamp, o.State.Due = a.Rule, left, stamp, stamp
	o.Allowed, o.Fallback, o.Taken, o.Share, o.PrevDue = true, true, a.N, l.share, stamp
	l.admit(o)
	return into
}

func (g *Guard) takeFromShare(shard *remote.Shard, asks []bucket.Ask, into bucket.Decision, how billing) (bucket.Decision, error) {
	entries, shared := g.table.LockAll(asks, make([]*entry, 0, 1)), make([]bucket.Ask, 0, 1)
	for i, e := range entries {
		shared = append(shared, asks[i])
		a := &shared[i]
		useClockOf(shard, &a.Target)
		a.Share = g.openLedger(e, shard, &a.Target, a.Least()).share
	}
	d, err := memory.Take(entries, shared, into)
	for i := range d {
		o, l := &d[i], entries[i].Extra.ledger
		o.Fallback, l.unsettled = true, l.unsettled || how != paid
		if l.follow(&o.State); how == owed && o.Taken > 0 {
			l.admit(o)
		}
		entries[i].Pinned = l.outlastsRefill()
	}
	g.table.UnlockAll(entries)
	return d, err
}

func (g *Guard) peekAtShare(shard *remote.Shard, a bucket.Ask) (bucket.Outcome, error) {
	useClockOf(shard, &a.Target)
	e := g.table.Lock(a.Key)
	defer g.table.Unlock(e)
	a.Share, _ = g.shareOf(e, &a.Target, a.N)
	return bucket.Peek(e.Load(), &a)
}

// amendShare applies a change that Redis has yet to get, or that it failed to answer.
func (g *Guard) amendShare(shard *remote.Shard, t bucket.Target, change bucket.Change, f *remote.Failure) (bucket.Outcome, error) {
	useClockOf(shard, &t)
	e := g.table.Lock(t.Key)
	defer g.table.Unlock(e)
	l, before := g.openLedger(e, shard, &t, 1), e.Load()
	t.Share = l.share
	o, err := e.Amend(t, change)
	if err != nil {
		return o, err
	}
	o.Fallback, l.unsettled = true, true
	l.follow(&o.State)
	switch c := change.(type) {
	case bucket.Charge:
		switch {
		case c.Tokens < 0 && o.State.Lapsed(c.TakenFor):
		case f != nil && f.MayHaveRun:
			l.doubt(t, bucket.Bill{Settled: c.Tokens}, f)
		default:
			l.settle(float64(c.Tokens), &o.State)
		}
	case bucket.Pause:
		l.paused = true
	case bucket.Cancel:
		if r := before.Rule; r != nil { // unless a Reset came first
			back := r.Float(r.Sub(o.State.Balance, before.At(t.Now).Balance)) / l.price()
			l.owed -= min(back, max(l.owed, 0))
		}
	}
	e.Pinned = l.outlastsRefill()
	return o, nil
}

func (g *Guard) rememberAll(reports []*remote.Report) {
	g.table.Prefetch(len(reports), func(i int) string { return reports[i].Key })
	for _, r := range reports {
		g.remember(r)
	}
}

// remember keeps what Redis has reported of a key.
func (g *Guard) remember(r *remote.Report) {
	e := g.table.Lock(r.Key)
	defer g.table.Unlock(e)
	if g.config.Policy == Adaptive {
		if old := e.Rule(); old != nil && r.State.Rule != nil && !old.Same(r.State.Rule) {
			e.Extra.traffic.fullAt = 0 // under another limit it means something else
		}
		e.Extra.traffic.observe(r, &g.habits)
	}
	switch l, state := e.Extra.ledger, &r.State; {
	case l == nil || !l.unsettled && !l.inOutage():
		e.Extra.ledger, e.Pinned = nil, false
		e.Store(state, r.Denied)
	case state.Rule != nil && state.Rule.Own == e.Rule().Own:
		// Redis has yet to hear of some spending, so its word can only lower the share.
		l.seen = *state
		share := e.Load().At(state.Stamp).Under(state.Rule)
		share.Epoch = state.Epoch
		redis := state.At(share.Stamp)
		if share.Pause = max(share.Pause, redis.Pause); redis.Balance.Less(share.Balance) {
			share.Balance = redis.Balance
		}
		e.Store(&share, r.Denied)
	}
}
