package fallback

// Telling Redis what was decided without it.

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/remote"
)

const (
	billsAtOnce = 256 // leaves room in a shard's batches for the calls of users
	closeTime   = 2 * time.Second
)

// askToSettle has the ledgers sent shortly. If the shard is Down, its recovery will send them.
func (g *Guard) askToSettle(shard *remote.Shard) {
	if shard.Phase() != remote.Down && !g.settleSoon.Swap(true) {
		g.Tasks.After(probeInterval, func() {
			g.settleSoon.Store(false)
			g.settle(g.Tasks.Context)
		})
	}
}

// settle sends every unsettled ledger to its shard, unless that is Down.
func (g *Guard) settle(ctx context.Context) {
	g.settling <- struct{}{}
	defer func() { <-g.settling }()
	keys := g.debtors(func(e *entry) bool { return e.Extra.ledger.unsettled })
	present := len(keys) > 0 && g.Store.OneServer() && g.member.Renew(ctx)
	forEach(ctx, keys, func(key string) { g.settleKey(ctx, key, present) })
}

// debtors returns the keys whose ledgers pass a test. First come those whose debts take longest to refill.
func (g *Guard) debtors(test func(*entry) bool) (keys []string) {
	type debtor struct {
		key  string
		debt float64
	}
	var debtors []debtor
	g.table.Each(func(e *entry) {
		if l, r := e.Extra.ledger, e.Rule(); l != nil && test(e) {
			debtors = append(debtors, debtor{e.Key(), max(l.owed, -l.owed) * r.PerToken()})
		}
	})
	slices.SortFunc(debtors, func(a, b debtor) int { return cmp.Compare(b.debt, a.debt) })
	for _, d := range debtors {
		keys = append(keys, d.key)
	}
	return keys
}

// forEach works through keys in order, several at once, until ctx ends.
func forEach(ctx context.Context, keys []string, f func(key string)) {
	var next atomic.Int64
	var senders sync.WaitGroup
	for range min(len(keys), billsAtOnce) {
		senders.Go(func() {
			for i := next.Add(1) - 1; i < int64(len(keys)) && ctx.Err() == nil; i = next.Add(1) - 1 {
				f(keys[i])
			}
		})
	}
	senders.Wait()
}

func (g *Guard) settleKey(ctx context.Context, key string, present bool) {
	shard := g.Store.Shard(key)
	if shard.Phase() == remote.Down {
		return
	}
	t, bills := g.closeLedger(key, present)
	for _, bill := range bills {
		_, err := shard.Amend(ctx, t, bill)
		if f := failure(err); f != nil {
			g.reopenLedger(shard, t, bill, f)
		}
	}
}

// mayBeLost reports whether Redis may have lost a key since its ledger was opened. That the key is
// missing does not show it, since a reset deletes it too. present is whether this instance has just
// found its own entry in the fleet, on the only server.
func (g *Guard) mayBeLost(l *ledger, present bool) bool {
	return g.Store.OneServer() && g.member.Lapses() > l.lapses || !present && l.inOutage()
}

// closeLedger marks a key's ledger settled, and returns its bills.
func (g *Guard) closeLedger(key string, present bool) (t bucket.Target, bills []bucket.Bill) {
	e := g.table.Lock(key)
	defer g.table.Unlock(e)
	l, share := e.Extra.ledger, g.shareNow(e)
	if l == nil || !l.unsettled {
		return t, nil
	}
	l.follow(&share)
	l.forgive(&share)
	r := share.Rule
	settled := int64(min(l.settled, bucket.MaxDebt))
	bill := bucket.Bill{IfLost: r.Cap, Settled: settled, Admitted: r.Amount(min(max(l.owed-float64(settled), -bucket.MaxDebt), bucket.MaxDebt))}
	if g.mayBeLost(l, present) {
		bill.IfLost = l.seen.At(share.Stamp).Balance
	}
	if l.paused {
		bill.Pause = share.Pause
	}
	// Shares can admit far more than the limit between them, on credit. The dearest call that they
	// admitted then waits no longer than the bucket takes to fill.
	if bill.Floor = min(l.largest-r.Cap.Whole, 0); !g.divides() {
		// Every instance was meant to have the whole limit, so only what it has booked ahead is a debt.
		bill.Floor = min(share.Balance.Whole, 0)
	}

	if d := l.doubtful; d != nil {
		// Had the charge run, the key would be there until it had refilled.
		charged := bucket.State{Rule: r, Balance: r.Sub(r.Cap, bucket.Amount{Whole: max(d.Settled, 0)}), Stamp: l.doubtedAt, Epoch: share.Epoch}
		if d.IfLost, d.Pause = charged.At(share.Stamp).Balance, 0; bill.IfLost.Less(d.IfLost) {
			d.IfLost = bill.IfLost
		}
		bills = append(bills, *d)
	}
	if bill != (bucket.Bill{IfLost: r.Cap, Floor: bill.Floor}) {
		bills = append(bills, bill)
	}
	l.owed, l.settled, l.paused, l.doubtful, l.unsettled, e.Pinned = 0, 0, false, nil, false, false
	if !g.enforces() { // no report will come to end the ledger
		e.Store(&bucket.State{}, false)
	}
	return bucket.Target{Key: key, Rule: r, Now: share.Stamp, Epoch: share.Epoch}, bills
}

// shareNow returns a locked entry's state, refilled. The caller's timeline stands still between calls.
func (g *Guard) shareNow(e *entry) bucket.State {
	share := e.Load()
	if share.Rule != nil && !share.Rule.Own {
		share.Refill(g.config.Clock.Now())
	}
	return share
}

// reopenLedger puts back a bill that Redis did not confirm.
func (g *Guard) reopenLedger(shard *remote.Shard, t bucket.Target, bill bucket.Bill, f *remote.Failure) {
	e := g.table.Lock(t.Key)
	defer g.table.Unlock(e)
	l := g.openLedger(e, shard, &t, 1)
	if e.Rule() == nil { // it was dropped meanwhile
		if _, err := e.Amend(t, bill); err != nil {
			return
		}
	}
	if f.MayHaveRun || bill.Unless.Set {
		l.doubt(t, bill, f)
	} else {
		l.owed, l.settled = l.owed+t.Rule.Float(bill.Admitted)+float64(bill.Settled), l.settled+float64(bill.Settled)
	}
	l.unsettled, l.paused = true, l.paused || bill.Pause > 0
	e.Pinned = l.outlastsRefill()
	g.askToSettle(shard)
}

// trim takes back what a shard's buckets have earned in a grace, but leaves them no emptier than this
// instance's shares. Instances return at different times, and the late ones spend that same refill.
func (g *Guard) trim(shard *remote.Shard, grace time.Duration) {
	keys := g.debtors(func(e *entry) bool {
		share, l := g.shareNow(e), e.Extra.ledger
		return l.shard == shard && !share.Rule.Own && share.Balance.Whole < share.Rule.Cap.Whole/2 && share.Rule.Earned(grace.Microseconds()).Whole > 0
	})
	forEach(g.Tasks.Context, keys, func(key string) {
		e := g.table.Lock(key)
		share := g.shareNow(e)
		if g.table.Unlock(e); share.Rule != nil {
			bill := bucket.Bill{IfLost: share.Rule.Cap, Admitted: share.Rule.Earned(grace.Microseconds()), Floor: max(share.Balance.Whole, 0)}
			_, _ = g.Store.Shard(key).Amend(g.Tasks.Context, bucket.Target{Key: key, Rule: share.Rule}, bill) // if Redis has failed again, the shares go on
		}
	})
}
