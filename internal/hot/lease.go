package hot

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// busyCalls is how many calls within about a term make a key worth a lease.
const busyCalls = 3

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
	target   bucket.Target
	purchase bucket.Outcome
	bought   moment
	end      moment // when it stops being spent
	stop     func() bool

	_      [64]byte // keeps the writes below off the cache lines above
	left   atomic.Int64
	latest atomic.Int64 // the time of the last call, on the caller's timeline
}

func (g *grant) covers(left, n int64, now moment) bool {
	return left > 0 && left >= n && now.before(g.end)
}

// spend grants an ask if the lease covers it. Otherwise it returns nil.
func (f *Front) spend(l *lease, a *bucket.Ask, now moment, into bucket.Decision) bucket.Decision {
	g := l.held.Load()
	if g == nil || g.target.Key != a.Key || !g.target.Rule.Same(a.Rule) {
		return nil
	}
	if a.Rule.Own {
		g.latest.Store(now.bucket)
	}
	for left := g.left.Load(); g.covers(left, a.N, now); left = g.left.Load() {
		if g.left.CompareAndSwap(left, left-a.N) {
			into = append(into, bucket.Outcome{})
			o := &into[0]
			o.State, o.Taken, o.Allowed, o.Leased = g.purchase.State, a.N, true, true
			o.State.Balance.Whole += left - a.N
			return into
		}
	}
	return nil
}

// count adds to the measure of recent demand, which halves every term.
func (l *lease) count(calls, tokens, now, term int64) {
	if halvings := (now - l.since) / term; halvings > 0 {
		l.since, l.calls, l.demand = now, l.calls>>halvings, l.demand>>halvings
	}
	l.calls, l.demand = l.calls+calls, min(l.demand+tokens, bucket.MaxCapacity)
}

// admitted counts a call that Redis admitted, and buys a grant if the key is busy.
func (f *Front) admitted(l *lease, a *bucket.Ask, state *bucket.State, now moment) {
	l.mu.Lock()
	defer l.mu.Unlock()
	old := l.held.Load()
	if l.key != a.Key || !l.rule.Same(a.Rule) {
		// The slot goes to the key with most of its calls.
		if l.calls = max(l.calls-1, 0); l.buying || old != nil || l.calls > 0 && now.clock-l.since < 2*f.term {
			return
		}
		l.key, l.rule, l.since, l.calls, l.demand = a.Key, a.Rule, now.clock, 0, 0
	}
	l.count(1, a.N, now.clock, f.term)
	if l.buying || old != nil && old.covers(old.left.Load(), a.N, now) {
		return
	}
	left := f.retire(l, old)
	// At most half of this instance's share of the balance, so that none is starved.
	size := min(2*l.demand, state.Balance.Whole/(2*f.FleetSize()))
	busy := l.calls >= busyCalls && size >= 2*max(a.N, 1)
	if busy || left > 0 {
		g := &grant{target: a.Target, bought: now}
		l.buying = f.Tasks.Go(func() {
			if f.giveBack(old, left); busy {
				f.buy(l, g, size)
			}
		}) && busy
	}
}

func (f *Front) buy(l *lease, g *grant, size int64) {
	d, err := f.Guard.Take(context.Background(), []bucket.Ask{{Target: g.target, N: size, UpTo: true, KeepLimit: true}}, nil)
	if err == nil {
		g.purchase = d[0]
	}
	p := &g.purchase
	g.left.Store(p.Taken)

	l.mu.Lock()
	l.buying = false
	wanted := p.Taken > 0 && !p.Fallback && p.State.Rule.Same(g.target.Rule) && l.key == g.target.Key && !f.closing.Load()
	if wanted {
		life := f.term * 3 / 4
		if s := &p.State; s.Rule.Calendar != nil { // the tokens are this period's
			life = min(life, s.Period().End-s.Stamp-s.Epoch)
		}
		g.end = g.bought.add(life)
		g.stop = f.clock.At(g.end.clock, func() { f.release(l, g) })
		l.held.Store(g)
	}
	l.mu.Unlock()
	if !wanted {
		f.giveBack(g, p.Taken)
	}
}

// retire ends a grant, if the locked lease holds it, and returns the tokens that were left.
func (f *Front) retire(l *lease, g *grant) (left int64) {
	if g == nil || !l.held.CompareAndSwap(g, nil) {
		return 0
	}
	g.stop()
	left = g.left.Swap(0)
	spent := g.purchase.Taken - left
	l.count(min(spent, 64), spent, f.clock.Now(), f.term)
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
	t, now := g.target, moment{f.clock.Now(), max(g.latest.Load(), g.bought.bucket)}
	if !t.Rule.Own {
		now.bucket = now.clock
	}
	cancel := g.purchase.Cancel()
	// After the term, returning what the bucket has earned back would exceed the bound.
	t.Now, cancel.Tokens, cancel.LessEarned = now.bucket, left, !now.before(g.bought.add(f.term))
	_, _ = f.Amend(context.Background(), t, cancel) // if Redis is away they are forfeit
}

// endLease returns a key's lease, unless it is under the given rule, and stops a purchase that is under way.
func (f *Front) endLease(key string, unless *bucket.Rule) {
	l := &f.leases[f.hash(key)%leaseSlots]
	l.mu.Lock()
	g, ends := l.held.Load(), l.key == key && (unless == nil || !l.rule.Same(unless))
	if ends {
		l.key, l.calls = "", 0
	}
	l.mu.Unlock()
	if ends {
		f.release(l, g)
	}
}
