package fallback

import (
	"context"
	"sync"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/remote"
)

// billsAtOnce leaves room in a shard's batches for the calls of users.
const billsAtOnce = 256

// askToSettle has the ledgers sent shortly. If the shard is Down, its recovery will send them.
func (g *Guard) askToSettle(shard *remote.Shard) {
	if shard.Phase() != remote.Down && !g.settleSoon.Swap(true) {
		g.Tasks.After(probeInterval, func() {
			g.settleSoon.Store(false)
			g.settle()
		})
	}
}

// settle sends every unsettled ledger to its shard, unless that is Down.
func (g *Guard) settle() {
	g.settling <- struct{}{}
	defer func() { <-g.settling }()
	keys := make(chan string)
	var senders sync.WaitGroup
	for i, key := range g.table.Keys(func(e *entry) bool { return e.Extra != nil && e.Extra.unsettled }) {
		if i < billsAtOnce {
			senders.Go(func() {
				for key := range keys {
					g.settleKey(key)
				}
			})
		}
		keys <- key
	}
	close(keys)
	senders.Wait()
}

func (g *Guard) settleKey(key string) {
	shard := g.Store.Shard(key)
	if shard.Phase() == remote.Down {
		return
	}
	if t, bill, ok := g.closeLedger(key); ok {
		_, err := shard.Amend(context.Background(), t, bill)
		if how, failed := failure(err); failed {
			g.reopenLedger(shard, t, bill, how)
		}
	}
}

// closeLedger marks a key's ledger settled, and returns its bill, if it had one.
func (g *Guard) closeLedger(key string) (t bucket.Target, bill bucket.Bill, ok bool) {
	e := g.table.Lock(key)
	defer g.table.Unlock(e)
	l, share := e.Extra, e.Load()
	if l == nil || !l.unsettled {
		return t, bill, false
	}
	if !share.Rule.Own { // the caller's timeline stands still between calls
		share = share.At(g.config.Clock.Now())
	}
	lag := probeInterval
	if share.Stamp-share.Due >= grace.Microseconds() { // not in use
		lag = 0
	} else if g.moved(key, l.shard) {
		lag = movedLag
	}
	l.follow(&share)
	l.forgive(&share, g.scale(), lag)

	owed := share.Rule.Amount(min(max(l.owed, -bucket.MaxDebt), bucket.MaxDebt))
	bill = bucket.Bill{Ceiling: l.seen.At(share.Stamp).Balance, Owed: owed, Floor: -bucket.MaxDebt}
	if g.enforces() && !g.config.Divide {
		// Every instance was meant to have the whole limit, so what they spent is not a debt.
		bill.Floor = max(min(share.Balance.Whole, 0), bill.Floor)
	}
	if l.paused {
		bill.Pause = share.Pause
	}
	l.owed, l.paused, l.unsettled = 0, false, false
	return bucket.Target{Key: key, Rule: share.Rule, Now: share.Stamp}, bill, true
}

// reopenLedger puts back a bill that Redis did not confirm.
func (g *Guard) reopenLedger(shard *remote.Shard, t bucket.Target, bill bucket.Bill, how billing) {
	e := g.table.Lock(t.Key)
	defer g.table.Unlock(e)
	if e.Load().Rule == nil {
		return
	}
	l := openLedger(e, shard)
	if tokens := t.Rule.Float(bill.Owed); how == owed {
		l.owed += tokens
	} else if tokens > 0 && l.seen.Rule.Same(t.Rule) {
		l.lowerCeiling(t.Now, bill)
	}
	l.unsettled, l.paused, e.Pinned = true, l.paused || bill.Pause > 0, l.owed < 0
	g.askToSettle(shard)
}
