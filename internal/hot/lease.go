package hot

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// A lease measures the demand for one key, and holds the tokens bought for it in advance.
type lease struct {
	held atomic.Pointer[grant] // changed under mu

	mu     sync.Mutex
	key    string
	rule   *bucket.Rule
	since  int64 // when calls and demand were last halved
	calls  int64
	demand int64
	buying bool
}

// A grant is tokens that Redis has already charged for. They are spent for three quarters of the
// term, so that the rest is back in Redis within it.
type grant struct {
	item   bucket.Item
	bought moment
	stop   func() bool

	_      [64]byte // keeps the writes below off the cache lines above
	left   atomic.Int64
	latest atomic.Int64 // the time of the last call, on the caller's timeline
}

// end returns when a grant stops being spent.
func (f *Front) end(g *grant) moment { return g.bought.add(f.term * 3 / 4) }

func (f *Front) covers(g *grant, left, n int64, now moment) bool {
	return left > 0 && left >= n && now.before(f.end(g))
}

// spend admits the op from the lease, if that covers it.
func (f *Front) spend(l *lease, op *bucket.Op, it *bucket.Item, now moment) bool {
	g := l.held.Load()
	if g == nil || g.item.Key != it.Key {
		return false
	}
	if it.Rule.Own {
		g.latest.Store(now.op)
	}
	if !g.item.Rule.Same(it.Rule) {
		f.release(l, g) // now, since returning it later would bring the old limit back
		return false
	}
	for left := g.left.Load(); f.covers(g, left, it.N, now); left = g.left.Load() {
		if g.left.CompareAndSwap(left, left-it.N) {
			it.State, it.Source, op.Granted = g.item.State, bucket.FromLease, true
			it.State.Balance.Whole += left - it.N
			return true
		}
	}
	return false
}

// count adds to the measure of recent demand, which halves every term.
func (l *lease) count(calls, tokens, now, term int64) {
	if halvings := (now - l.since) / term; halvings > 0 {
		l.since, l.calls, l.demand = now, l.calls>>halvings, l.demand>>halvings
	}
	l.calls, l.demand = l.calls+calls, min(l.demand+tokens, bucket.MaxCapacity)
}

// admitted counts a call that Redis admitted, and buys a grant if the key is busy.
func (f *Front) admitted(l *lease, it *bucket.Item, now moment) {
	l.mu.Lock()
	defer l.mu.Unlock()
	old := l.held.Load()
	if l.key != it.Key || !l.rule.Same(it.Rule) {
		// The slot goes to the key with most of its calls.
		if l.calls = max(l.calls-1, 0); l.buying || old != nil || l.calls > 0 && now.clock-l.since < 2*f.term {
			return
		}
		l.key, l.rule, l.since, l.calls, l.demand = it.Key, it.Rule, now.clock, 0, 0
	}
	l.count(1, it.N, now.clock, f.term)
	if l.buying || old != nil && f.covers(old, old.left.Load(), it.N, now) {
		return
	}
	left := f.retire(l, old)
	// At most half of this instance's share of the balance, so that none is starved.
	size := min(2*l.demand, it.State.Balance.Whole/(2*f.Guard.FleetSize()))
	busy := l.calls >= hotCalls && size >= 2*max(it.N, 1)
	if busy || left > 0 {
		g := &grant{item: bucket.Item{Key: l.key, Rule: l.rule, N: size}, bought: now}
		l.buying = f.Guard.Go(func() {
			if f.giveBack(old, left); busy {
				f.buy(l, g)
			}
		}) && busy
	}
}

func (f *Front) buy(l *lease, g *grant) {
	op, items := bucket.Op{Kind: bucket.UpTo, Now: g.bought.op}, []bucket.Item{g.item}
	bought := f.Guard.Do(context.Background(), &op, items) == nil && op.Granted
	g.item = items[0]
	g.left.Store(g.item.N)

	l.mu.Lock()
	l.buying = false
	wanted := bought && l.key == g.item.Key && g.item.Source == bucket.FromRedis && !f.closing.Load()
	if wanted {
		g.stop = f.clock.AfterFunc(bucket.Duration(f.end(g).clock-f.clock.Now()), func() { f.release(l, g) })
		l.held.Store(g)
	}
	l.mu.Unlock()
	if bought && !wanted {
		f.giveBack(g, g.item.N)
	}
}

// retire ends a grant, if the locked lease holds it, and returns the tokens that were left.
func (f *Front) retire(l *lease, g *grant) (left int64) {
	if g == nil || !l.held.CompareAndSwap(g, nil) {
		return 0
	}
	g.stop()
	left = g.left.Swap(0)
	spent := g.item.N - left
	l.count(min(spent, 2*hotCalls), spent, f.clock.Now(), f.term)
	return left
}

// release ends a grant and returns what is left of it to Redis.
func (f *Front) release(l *lease, g *grant) {
	l.mu.Lock()
	left := f.retire(l, g)
	l.mu.Unlock()
	f.giveBack(g, left)
}

func (f *Front) giveBack(g *grant, left int64) {
	if left == 0 {
		return
	}
	it, now := g.item, moment{f.clock.Now(), max(g.latest.Load(), g.bought.op)}
	if it.N = left; !it.Rule.Own {
		now.op = now.clock
	}
	// After the term, returning what the bucket has earned back would exceed the bound.
	op := bucket.Op{Kind: bucket.Cancel, Now: now.op, Fade: !now.before(g.bought.add(f.term))}
	_ = f.other(context.Background(), &op, []bucket.Item{it}) // if Redis is away they are forfeit
}

// void drops the lease if op resets or pauses its key or changes the limit. Its tokens are forfeit.
func (f *Front) void(l *lease, op *bucket.Op, it *bucket.Item) {
	l.mu.Lock()
	defer l.mu.Unlock()
	paused := op.Kind == bucket.Adjust && it.Change.Ceiling.Whole < bucket.MaxDebt
	if l.key == it.Key && (op.Kind == bucket.Reset || paused || !l.rule.Same(it.Rule)) {
		f.retire(l, l.held.Load())
		l.key, l.calls = "", 0
	}
}
