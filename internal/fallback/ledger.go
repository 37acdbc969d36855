package fallback

import (
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/remote"
)

// A ledger is what Redis has to be told about a key. A key has one from its first local decision
// until Redis decides for it again.
type ledger struct {
	seen      bucket.State  // Redis cannot rightly hold more than this, refilled
	owed      float64       // tokens; negative for a refund
	paused    bool          // the share has a pause that Redis lacks
	unsettled bool          // there is something to tell
	shard     *remote.Shard // whose failure the ledger stems from
}

// openLedger returns the ledger of a locked entry, which is about to stand in for shard.
func openLedger(e *entry, shard *remote.Shard) *ledger {
	if e.Extra == nil {
		e.Extra = &ledger{seen: e.Load(), shard: shard}
	} else if l := e.Extra; l.shard != shard && !l.inOutage() {
		l.shard = shard
	}
	return e.Extra
}

// inOutage reports whether other instances may still have something to tell Redis about the key.
func (l *ledger) inOutage() bool { return l.shard.Phase() != remote.Up }

func (l *ledger) isUnsettled() bool { return l.unsettled }

func (g *Guard) anyLedger(asks []bucket.Ask, test func(*ledger) bool) bool {
	for i := range asks {
		e := g.table.Lock(asks[i].Key)
		found := e.Extra != nil && test(e.Extra)
		g.table.Unlock(e)
		if found {
			return true
		}
	}
	return false
}

// follow puts seen under the share's limit.
func (l *ledger) follow(share *bucket.State) {
	switch r := share.Rule; {
	case l.seen.Rule == nil:
		l.seen = bucket.State{Rule: r, Balance: r.Cap, Stamp: share.Stamp}
	case l.seen.Rule != r:
		l.seen = l.seen.At(share.Stamp).Under(r)
	}
}

// owe enters tokens that the share was charged.
func (l *ledger) owe(tokens float64, o *bucket.Outcome) {
	l.owed += tokens
	l.forgive(&o.State, o.Scale, movedLag) // the most that the bill may need
}

// forgive drops the part of the debt that the share has earned back.
//
// Instances return up to lag apart. Meanwhile Redis refills, and the late ones spend that same
// refill from their shares. So a share forgives that much later.
func (l *ledger) forgive(share *bucket.State, scale int64, lag time.Duration) {
	r := share.Rule
	parts := float64(r.Cap.Part - share.Balance.Part)
	if scale > 1 && !r.Own {
		parts += float64(lag.Microseconds()) * float64(r.Gain)
	}
	missing := float64(r.Cap.Whole-share.Balance.Whole) + parts/float64(r.Unit)
	if l.owed*float64(scale) > missing {
		l.owed = missing / float64(scale)
	}
}

// lowerCeiling enters a charge that Redis may or may not have had. As a ceiling on the balance it
// takes nothing more if the charge did run.
func (l *ledger) lowerCeiling(now int64, charge bucket.Change) {
	if o, err := bucket.Amend(l.seen, bucket.Target{Rule: l.seen.Rule, Now: now}, charge); err == nil {
		l.seen = o.State
	}
}
