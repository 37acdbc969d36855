package fallback

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/remote"
)

// A group is those asks of a call that one script call can hold.
type group struct {
	name   string
	asks   []bucket.Ask
	places []int // of its asks in the call

	decision bucket.Decision
	err      error
}

// split groups asks by a name for their keys. It returns nil if they all have the same.
func split(asks []bucket.Ask, name func(key string) string) (groups []*group) {
	together := true
	for i := 1; i < len(asks) && together; i++ {
		together = name(asks[i].Key) == name(asks[i-1].Key)
	}
	for i := 0; i < len(asks) && !together; i++ {
		name := name(asks[i].Key)
		j := slices.IndexFunc(groups, func(gr *group) bool { return gr.name == name })
		if j < 0 {
			j, groups = len(groups), append(groups, &group{name: name})
		}
		groups[j].asks, groups[j].places = append(groups[j].asks, asks[i]), append(groups[j].places, i)
	}
	return groups
}

// spreadFurther is spread for asks that Redis has turned out not to take together.
func (g *Guard) spreadFurther(ctx context.Context, asks []bucket.Ask) (bucket.Decision, error) {
	groups := split(asks, g.Store.Group) // the store may know better now
	if groups == nil {
		groups = split(asks, func(key string) string { return key })
	}
	return g.spread(ctx, groups)
}

// spread charges the groups side by side, and gives back if any refuses. Other callers may be
// denied meanwhile, but none gets too much.
func (g *Guard) spread(ctx context.Context, groups []*group) (bucket.Decision, error) {
	var wg sync.WaitGroup
	for _, gr := range groups {
		wg.Go(func() {
			if gr.decision, gr.err = g.takeGroup(ctx, gr.asks, nil); errors.Is(gr.err, remote.ErrSplit) {
				gr.decision, gr.err = g.spreadFurther(ctx, gr.asks)
			}
		})
	}
	wg.Wait()

	var err error
	granted, size := true, 0
	for _, gr := range groups {
		err, granted = cmp.Or(err, gr.err), granted && gr.decision.Granted()
		size += len(gr.asks)
	}
	for _, gr := range groups {
		for i := range gr.decision {
			if o := &gr.decision[i]; o.Taken > 0 && (err != nil || !granted) {
				wg.Go(func() { *o = g.giveBack(ctx, gr.asks[i].Target, *o) })
			}
		}
	}
	if wg.Wait(); err != nil {
		return nil, err
	}
	d := make(bucket.Decision, size)
	for _, gr := range groups {
		for i, place := range gr.places {
			d[place] = gr.decision[i]
		}
	}
	return d, nil
}

// giveBack cancels a take, and returns its outcome with nothing taken.
func (g *Guard) giveBack(ctx context.Context, t bucket.Target, o bucket.Outcome) bucket.Outcome {
	if after, err := g.Amend(ctx, t, o.Cancel()); err == nil && after.State.Rule != nil {
		o.State = after.State
	}
	o.Taken = 0
	return o
}
