package remote

import (
	"cmp"
	"slices"
	"strings"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// A plan is one script call. It folds a crowd of calls into little work: equal takes from one key
// become one step with a count, and equal steps on different keys become one run.
type plan struct {
	calls []*call
	steps []step
	keys  []planKey
	index map[string]int32 // of keys, once there are too many to search
	order []int32          // the keys as the script gets them

	internal bool  // it holds no caller's calls
	now      int64 // the time that the script was told
	writer   planWriter
	almanacs []almanac
	payload  payload
	cmd      once
	states   []bucket.State // scratch space for one call
	reports  []*Report      // and for one reply
}

type step struct {
	*call
	times int64
}

type planKey struct {
	rule     *bucket.Rule // of its first step
	lastStep int32
	steps    int32
	place    int // in KEYS, from 1

	Report // all but its Key comes from the reply
	err    error
}

const searchable = 8

func (p *plan) reset() {
	if len(p.keys) > searchable {
		clear(p.index)
	}
	clear(p.calls)
	clear(p.steps)
	clear(p.keys)
	p.calls, p.steps, p.keys, p.order = p.calls[:0], p.steps[:0], p.keys[:0], p.order[:0]
}

// key returns the index of a target's key, adding it if it is new.
func (p *plan) key(t *bucket.Target) int32 {
	if len(p.keys) > searchable {
		if k, ok := p.index[t.Key]; ok {
			return k
		}
	} else {
		for k := range p.keys {
			if p.keys[k].Key == t.Key {
				return int32(k)
			}
		}
	}
	p.keys = append(p.keys, planKey{Report: Report{Key: t.Key}, rule: t.Rule})
	if len(p.keys) > searchable {
		if p.index == nil {
			p.index = map[string]int32{}
		}
		for k := len(p.index); k < len(p.keys); k++ {
			p.index[p.keys[k].Key] = int32(k)
		}
	}
	return int32(len(p.keys) - 1)
}

func (p *plan) add(c *call) {
	p.calls, c.keys = append(p.calls, c), c.keys[:0]
	for i := range c.asks {
		c.keys = append(c.keys, p.key(&c.asks[i].Target))
	}
	if key := &p.keys[c.keys[0]]; key.steps > 0 && c.single() && c.asks[0].MaxWait == 0 {
		if last := &p.steps[key.lastStep]; last.single() && alike(&last.asks[0], &c.asks[0]) {
			last.times++
			return
		}
	}
	for _, k := range c.keys {
		p.keys[k].lastStep = int32(len(p.steps))
		p.keys[k].steps++
	}
	p.steps = append(p.steps, step{c, 1})
}

// single reports whether the call takes tokens from one bucket for one caller.
func (c *call) single() bool {
	return c.verb == take && len(c.asks) == 1 && c.asks[0].N > 0 && c.asks[0].Ahead == 0
}

// alike reports whether two single asks differ in nothing but their keys, as far as the script can tell.
func alike(a, b *bucket.Ask) bool {
	return a.Rule == b.Rule && a.N == b.N && a.MaxWait == b.MaxWait && a.UpTo == b.UpTo && a.KeepLimit == b.KeepLimit &&
		(!a.Rule.Own || a.Now == b.Now && a.Strict == b.Strict)
}

// write packs the steps. now is the caller's time on the shared timeline.
func (p *plan) write(now int64) {
	// A plain step is alone on its key, so it can move: to the front, and next to others like it.
	plain := 0
	for i := len(p.steps) - 1; i >= 0; i-- {
		if s := p.steps[i]; s.single() && p.keys[s.keys[0]].steps == 1 {
			plain++
		} else {
			p.steps[i], p.steps[i+plain] = p.steps[i+plain], s
		}
	}
	runs, others := p.steps[:plain], p.steps[plain:]
	slices.SortFunc(runs, func(a, b step) int {
		x, y := &a.asks[0], &b.asks[0]
		if x.Rule != y.Rule {
			return strings.Compare(x.Rule.Name, y.Rule.Name)
		}
		return cmp.Or(cmp.Compare(x.N, y.N), cmp.Compare(a.times, b.times))
	})

	p.now = now
	p.writer.header(now)
	for i, s := range runs {
		last := p.place(s.keys[0])
		if i+1 == len(runs) || runs[i+1].times != s.times || !alike(&runs[i+1].asks[0], &s.asks[0]) {
			p.writer.run(last, &s.asks[0], s.times)
		}
	}
	for _, s := range others {
		p.writer.step(s.call, s.times, func(i int) int { return p.place(s.keys[i]) })
	}
}

// place gives a key its place in KEYS, unless it has one.
func (p *plan) place(k int32) int {
	key := &p.keys[k]
	if key.place == 0 {
		p.order = append(p.order, k)
		key.place = len(p.order)
	}
	return key.place
}

// command writes the plan, and makes its script call.
func (p *plan) command(shard *Shard, pr *progress, now int64) once {
	p.write(now)
	s := shard.store
	p.addAlmanacs(func() int64 { return s.Clock.Now() + shard.Epoch() })
	args := append(make([]any, 0, 4+len(p.order)+len(p.almanacs)), "evalsha", s.sha, len(p.order))
	// One allocation holds every prefixed key.
	size := len(p.order) * len(s.before(p.keys[0].Key))
	for _, k := range p.order {
		size += len(p.keys[k].Key)
	}
	var keys strings.Builder
	keys.Grow(size)
	for _, k := range p.order {
		start := keys.Len()
		keys.WriteString(s.before(p.keys[k].Key))
		keys.WriteString(p.keys[k].Key)
		args = append(args, keys.String()[start:])
	}
	p.payload = payload{plan: p, shard: shard, progress: pr}
	args = append(args, &p.payload)
	for i := range p.almanacs {
		args = append(args, p.almanacs[i].pack())
	}
	p.cmd = newCommand(args)
	return p.cmd
}
