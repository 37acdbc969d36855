package fallback

import (
	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/remote"
)

// A ledger is what Redis has to be told about a key. A key has one from its first local decision
// until Redis decides for it again.
type ledger struct {
	share  bucket.Share
	room   float32       // the most that its overdraft may grow to
	shard  *remote.Shard // whose failure the ledger stems from
	seen   bucket.State  // as Redis last reported it
	lapses int64         // the fleet member's, when the ledger was opened

	unsettled bool         // there is something to tell
	owed      float64      // tokens; negative for a refund
	settled   float64      // the part of those that callers have reported as used, rather than asked for
	largest   int64        // cost that was admitted
	paused    bool         // the share has a pause that Redis lacks
	doubtful  *bucket.Bill // what was sent and may have run
	doubtedAt int64
	period    int64 // of a quota
}

// openLedger returns the ledger of a locked entry, which is about to stand in for shard in a call that costs n.
func (g *Guard) openLedger(e *entry, shard *remote.Shard, t *bucket.Target, n int64) *ledger {
	l := e.Extra.ledger
	if l == nil {
		l = &ledger{shard: shard, seen: e.Load(), lapses: g.member.Lapses()}
		l.share, l.room = g.shareOf(e, t, n)
		e.Extra.ledger = l
		return l
	}
	if l.bank(e, t.Now); l.shard != shard && !l.inOutage() {
		l.shard = shard
	}
	return l
}

// inOutage reports whether other instances may still have something to tell Redis about the key.
func (l *ledger) inOutage() bool { return l.shard.Phase() != remote.Up }

func (l *ledger) isUnsettled() bool { return l.unsettled }

// outlastsRefill reports whether there will still be something to tell once the share is full.
func (l *ledger) outlastsRefill() bool { return l.owed < 0 || l.doubtful != nil }

func (l *ledger) price() float64 { return float64(max(l.share.Price, 1)) }

func (g *Guard) anyLedger(asks []bucket.Ask, test func(*ledger) bool) bool {
	for i := range asks {
		e := g.table.Lock(asks[i].Key)
		found := e.Extra.ledger != nil && test(e.Extra.ledger)
		g.table.Unlock(e)
		if found {
			return true
		}
	}
	return false
}

// follow puts seen under the share's limit. Once a quota's period is over, so is any refund to it.
func (l *ledger) follow(share *bucket.State) {
	if share.Rule.Calendar != nil && share.Period().Number != l.period {
		l.period, l.owed = share.Period().Number, max(l.owed, 0)
	}
	switch r := share.Rule; {
	case l.seen.Rule == nil:
		l.seen = bucket.State{Rule: r, Balance: r.Cap, Stamp: share.Stamp, Epoch: share.Epoch}
	case l.seen.Rule != r:
		l.seen = l.seen.At(share.Stamp).Under(r)
		l.seen.Epoch = share.Epoch
	}
}

// admit enters a take that the share has granted.
func (l *ledger) admit(o *bucket.Outcome) {
	l.owed, l.largest = l.owed+float64(o.Taken), max(l.largest, o.Taken)
	l.forgive(&o.State)
}

// settle enters a charge or a refund.
func (l *ledger) settle(tokens float64, share *bucket.State) {
	l.owed, l.settled = l.owed+tokens, l.settled+max(tokens, 0)
	l.forgive(share)
}

// forgive drops the part of the debt that the share has earned back.
func (l *ledger) forgive(share *bucket.State) {
	r := share.Rule
	missing := float64(r.Cap.Whole-share.Balance.Whole) + float64(r.Cap.Part-share.Balance.Part)/float64(r.Unit)
	if l.owed*l.price() > missing {
		l.owed = missing / l.price()
	}
	if l.settled > 0 {
		l.settled = min(l.settled, max(l.owed, 0))
	}
}

// doubt enters a bill that was sent and not answered. It is sent again, to be charged only if
// nothing has written to the bucket since. Of several, none has run unless the bucket has passed the first.
func (l *ledger) doubt(t bucket.Target, bill bucket.Bill, f *remote.Failure) {
	if !bill.Unless.Set {
		bill.Unless = bucket.Mark{Set: true, Stamp: f.SentAt, Whole: l.seen.Balance.Whole}
		if t.Rule.Own {
			bill.Unless.Stamp = t.Now
		}
	}
	if other := l.doubtful; other != nil {
		if other.Unless.Stamp <= bill.Unless.Stamp {
			bill.Unless = other.Unless
		}
		bill.Settled, bill.Floor = min(max(bill.Settled+other.Settled, -bucket.MaxDebt), bucket.MaxDebt), min(bill.Floor, other.Floor)
		bill.Admitted.Whole += other.Admitted.Whole
	}
	bill.Admitted.Part = 0 // the limit, and so the size of a part, may change meanwhile
	l.doubtful, l.doubtedAt = &bill, t.Now
}
