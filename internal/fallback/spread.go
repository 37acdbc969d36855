package fallback

import (
	"context"
	"slices"
	"sync"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// maxRounds bounds the attempts to make the groups of a waiting call agree on its time.
const maxRounds = 4

// A group is the items of an op that one script call can hold.
type group struct {
	name    string
	inRedis bool
	places  []int
	items   []bucket.Item
	op      bucket.Op
	err     error
}

func (gr *group) charged() bool { return gr.err == nil && gr.op.Granted }

// split divides items into groups, or one to a group if apart is set. It returns nil for a single group.
func (g *Guard) split(op *bucket.Op, items []bucket.Item, apart bool) []*group {
	classify := func(it *bucket.Item) (name string, inRedis bool) {
		if name = it.Key; !apart {
			name = g.Store.Group(it.Key)
		}
		return name, op.Kind == bucket.Cancel && it.InRedis
	}
	first, firstInRedis := classify(&items[0])
	together := true
	for i := 1; i < len(items) && together; i++ {
		name, inRedis := classify(&items[i])
		together = name == first && inRedis == firstInRedis
	}
	if together {
		return nil
	}
	var groups []*group
	for i := range items {
		name, inRedis := classify(&items[i])
		j := slices.IndexFunc(groups, func(gr *group) bool { return gr.name == name && gr.inRedis == inRedis })
		if j < 0 {
			j, groups = len(groups), append(groups, &group{name: name, inRedis: inRedis})
		}
		groups[j].places, groups[j].items = append(groups[j].places, i), append(groups[j].items, items[i])
	}
	return groups
}

// spread runs an op whose items cannot go in one script call. It charges the groups side by side
// and gives back if any refuses, so other callers may be denied meanwhile but none gets too much.
func (g *Guard) spread(ctx context.Context, op *bucket.Op, items []bucket.Item, groups []*group) error {
	g.each(ctx, *op, groups)
	err := combine(op, groups)
	if op.Kind == bucket.Take {
		// A group that is ready early has to be charged as of the time when the call proceeds.
		for round := 1; err == nil && op.Granted; round++ {
			early := slices.DeleteFunc(slices.Clone(groups), func(gr *group) bool { return gr.op.Delay == op.Delay })
			if len(early) == 0 {
				break
			}
			if round == maxRounds {
				it := &early[0].items[0]
				op.Granted, it.Denied, it.Wait = false, true, op.Delay
				break
			}
			g.giveBack(ctx, op.Now, early)
			again := *op
			again.Hold = op.Delay
			g.each(ctx, again, early)
			err = combine(op, groups)
		}
		if err != nil || !op.Granted {
			g.giveBack(ctx, op.Now, groups)
		}
	}
	for _, gr := range groups {
		for j, i := range gr.places {
			items[i] = gr.items[j]
		}
	}
	return err
}

// each runs an op on every group at once.
func (g *Guard) each(ctx context.Context, op bucket.Op, groups []*group) {
	var wg sync.WaitGroup
	for _, gr := range groups {
		gr.op = op
		wg.Go(func() { gr.err = g.Do(ctx, &gr.op, gr.items) })
	}
	wg.Wait()
}

func combine(op *bucket.Op, groups []*group) error {
	op.Granted, op.Delay = true, 0
	for _, gr := range groups {
		if gr.err != nil {
			return gr.err
		}
		op.Granted, op.Delay = op.Granted && gr.op.Granted, max(op.Delay, gr.op.Delay)
	}
	return nil
}

// giveBack cancels the groups that were charged. A caller whose context has ended does not wait for it.
func (g *Guard) giveBack(ctx context.Context, now int64, groups []*group) {
	charged := slices.DeleteFunc(slices.Clone(groups), func(gr *group) bool { return !gr.charged() })
	g.each(ctx, bucket.Op{Kind: bucket.Cancel, Now: now}, charged)
}
