package hot

import (
	"context"
	"sync"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// A lease is tokens that Redis has already charged for, to be spent in this process.
// They are spent for three quarters of the term, so that the rest is back in Redis within it.
type lease struct {
	mu   sync.Mutex
	key  string
	rule *bucket.Rule

	since  int64 // when calls and demand were last halved
	calls  int
	demand int64
	latest int64 // the time of the last call, on its timeline

	fetching bool
	held     *grant
}

// A grant is one purchase from Redis. The item's N is what is left of it.
type grant struct {
	item   bucket.Item
	bought moment
	stop   func() bool
}

// spend admits the op from the lease, if that covers it.
func (f *Front) spend(l *lease, op *bucket.Op, it *bucket.Item, now moment) bool {
	l.mu.Lock()
	g := l.held
	if g == nil || l.key != it.Key {
		l.mu.Unlock()
		return false
	}
	if !l.rule.Same(it.Rule) {
		// Now, not later: returning it puts the bucket back under the old limit.
		l.held, l.key = nil, ""
		l.mu.Unlock()
		f.giveBack(g, now.op)
		return false
	}
	if g.item.N < it.N || !now.before(g.bought.add(f.term*3/4)) {
		l.mu.Unlock()
		return false
	}
	g.item.N -= it.N
	l.count(it.N, now, f.term)
	state, left := g.item.State, g.item.N
	l.mu.Unlock()

	state.Balance.Whole += left
	it.State, it.Source, op.Granted = state, bucket.FromLease, true
	return true
}

// count adds a call to the measure of recent demand, which halves every term.
func (l *lease) count(n int64, now moment, term int64) {
	if age := now.clock - l.since; age > term {
		halvings := min(age/term, 62)
		l.since, l.calls, l.demand = now.clock, l.calls>>halvings, l.demand>>halvings
	}
	l.calls, l.demand, l.latest = l.calls+1, min(l.demand+n, bucket.MaxCapacity), max(l.latest, now.op)
}

// admitted counts a call that Redis admitted, and buys a lease if the key is busy.
func (f *Front) admitted(l *lease, it *bucket.Item, now moment) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.fetching {
		return
	}
	if l.key != it.Key || !l.rule.Same(it.Rule) {
		// A majority vote: the slot goes to the key with most of its calls.
		if l.calls /= 2; l.calls > 0 || l.held != nil {
			return
		}
		l.key, l.rule, l.since, l.demand, l.latest = it.Key, it.Rule, now.clock, 0, 0
	}
	l.count(it.N, now, f.term)
	// At most half of this instance's share of the balance, so that none is starved.
	size := min(2*l.demand, it.State.Balance.Whole/(2*f.Guard.FleetSize()))
	if l.calls < hotCalls || size < 2*max(it.N, 1) {
		return
	}
	if g := l.held; g != nil && g.item.N >= it.N && now.before(g.bought.add(f.term*3/4)) {
		return // bought while this call was in flight
	}
	g := &grant{item: bucket.Item{Key: l.key, Rule: l.rule, N: size}, bought: moment{f.clock.Now(), l.latest}}
	if !l.rule.Own {
		g.bought.op = g.bought.clock
	}
	l.fetching = f.Guard.Go(func() { f.buy(l, g) })
}

func (f *Front) buy(l *lease, g *grant) {
	op, items := bucket.Op{Kind: bucket.UpTo, Now: g.bought.op}, []bucket.Item{g.item}
	bought := f.Guard.Do(context.Background(), &op, items) == nil && op.Granted
	g.item = items[0]

	l.mu.Lock()
	var old *grant
	switch {
	case !bought:
	case l.key != g.item.Key || f.closing.Load() || g.item.Source != bucket.FromRedis:
		old = g
	default:
		old, l.held = l.held, g
		g.stop = f.clock.AfterFunc(bucket.Duration(g.bought.clock+f.term*3/4-f.clock.Now()), func() { f.release(l, g) })
	}
	l.fetching = false
	latest := l.latest
	l.mu.Unlock()
	f.giveBack(old, latest)
}

// release ends a grant, if the lease still holds it. nil ends whichever it holds.
func (f *Front) release(l *lease, g *grant) {
	l.mu.Lock()
	if g == nil || g == l.held {
		g, l.held = l.held, nil
	} else {
		g = nil
	}
	latest := l.latest
	l.mu.Unlock()
	f.giveBack(g, latest)
}

// giveBack returns what is left of a grant that no lease holds. latest is the time on the caller's timeline.
func (f *Front) giveBack(g *grant, latest int64) {
	if g == nil {
		return
	}
	if g.stop != nil {
		g.stop()
	}
	if g.item.N > 0 {
		now := moment{f.clock.Now(), latest}
		if !g.item.Rule.Own {
			now.op = now.clock
		}
		// After the term, tokens that the bucket has earned back would exceed the bound.
		op := bucket.Op{Kind: bucket.Cancel, Now: now.op, Fade: !now.before(g.bought.add(f.term))}
		_ = f.other(context.Background(), &op, []bucket.Item{g.item}) // if Redis is away they are forfeit
	}
}

// void drops the lease if op resets or pauses its key or changes the limit. Its tokens are forfeit.
func (l *lease) void(op *bucket.Op, it *bucket.Item) {
	if op.Kind == bucket.Cancel {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	paused := op.Kind == bucket.Adjust && it.Change.Ceiling.Whole < bucket.MaxDebt
	if l.key == it.Key && (op.Kind == bucket.Reset || paused || !l.rule.Same(it.Rule)) {
		l.key, l.held, l.calls = "", nil, 0
	}
}
