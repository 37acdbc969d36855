package fallback

import (
	"context"
	"errors"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/remote"
	"github.com/tokenbucket/tokenbucket/internal/settings"
)

// billsAtOnce leaves room in a shard's batches for the calls of users.
const billsAtOnce = 256

// A bill tells Redis about one key.
type bill struct {
	op    bucket.Op
	items [1]bucket.Item
	owed  float64
	call  *remote.Call
}

func (g *Guard) askToSettle() {
	select {
	case g.unsettled <- struct{}{}:
	default:
	}
}

func (g *Guard) settleWhenAsked() {
	for {
		select {
		case <-g.life.Done():
			return
		case <-g.unsettled:
			g.settle()
			g.pause(probeInterval)
		}
	}
}

// settle sends every unsettled ledger to its shard, unless that is Down.
func (g *Guard) settle() {
	g.settling <- struct{}{}
	defer func() { <-g.settling }()
	var bills []bill
	for e := range g.table.All {
		e.Visit(func() {
			if e.Extra != nil && e.Extra.unsettled && g.Store.Shard(e.Key()).Phase() != remote.Down {
				bills = append(bills, g.bill(e))
			}
		})
		if len(bills) == billsAtOnce {
			g.send(bills)
			bills = bills[:0]
		}
	}
	g.send(bills)
}

// bill closes a key's ledger.
func (g *Guard) bill(e *entry) bill {
	l, share, rule := e.Extra, e.State, e.State.Rule
	now := share.Stamp // the caller's timeline stands still between calls
	if !rule.Own {
		now = g.clock.Now()
	}
	share.Advance(rule, now)
	l.seen.Advance(rule, now)
	lag := probeInterval
	if now-share.Due >= grace.Microseconds() { // not in use
		lag = 0
	} else if g.moved(e.Key(), l.shard) {
		lag = movedLag
	}
	l.forgive(&share, g.scale(), lag)

	// The ceiling matters only if Redis has lost the key, as in a restart without persistence.
	change := bucket.Charge(0)
	change.Ceiling, change.Charge = l.seen.Balance, rule.Amount(min(max(l.owed, -bucket.MaxDebt), bucket.MaxDebt))
	if g.settings.Policy == settings.Local {
		// Every instance was meant to have the whole limit, so what they spent is not a debt.
		change.Floor = max(min(share.Balance.Whole, 0), change.Floor)
	}
	b := bill{op: bucket.Op{Kind: bucket.Adjust, Now: now}, items: [1]bucket.Item{{Key: e.Key(), Rule: rule, Change: change}}, owed: l.owed}
	l.owed, l.unsettled = 0, false
	return b
}

func (g *Guard) send(bills []bill) {
	for i := range bills {
		b := &bills[i]
		b.call = g.Store.Shard(b.items[0].Key).Start(&b.op, b.items[:])
	}
	for i := range bills {
		b := &bills[i]
		if f, ok := errors.AsType[*remote.Failure](b.call.Wait(context.Background(), &b.op, b.items[:])); ok {
			g.reopen(b, f.MayHaveRun)
		}
	}
}

// reopen puts back a bill that Redis did not confirm.
func (g *Guard) reopen(b *bill, mayHaveRun bool) {
	it := &b.items[0]
	e := g.table.Lock(it.Key)
	defer g.table.Unlock(e)
	if e.State.Rule == nil {
		return
	}
	if e.Extra == nil {
		e.Extra = &ledger{seen: e.State, shard: g.Store.Shard(it.Key)}
	}
	l := e.Extra
	if !mayHaveRun {
		l.owed += b.owed
	} else if b.owed > 0 && l.seen.Rule.Same(it.Rule) {
		l.seen.Adjust(it.Change, 1)
	}
	l.unsettled, e.Pinned = true, l.owed < 0
	g.askToSettle()
}
