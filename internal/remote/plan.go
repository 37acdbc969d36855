package remote

import (
	"cmp"
	"encoding/binary"
	"slices"
	"strings"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// The kinds and modes of step, as script.lua numbers them.
const (
	stepTake = iota + 1
	stepFirst
	stepCheck
	stepCommit
	stepAdjust
	stepCancel
	stepPeek
	stepReset
	stepProbe
	stepCount
	stepJoin

	modeStrict = 1
	modeFade   = 2
)

// sharedNow is a step's time on the shared timeline: whatever the plan's is.
const sharedNow = -1

// A step is one instruction to the script, less the key. script.lua says what n to c mean for each kind.
type step struct {
	kind, mode             int64
	rule                   *bucket.Rule
	now, n, nPart, a, b, c int64
}

// A plan is one script call. It folds a crowd of calls into few steps: equal takes from one key
// become one step with a count, and equal steps on different keys one step with a range.
type plan struct {
	store *Store
	calls []*Call
	keys  []planKey
	index map[string]int32 // of keys, once there are too many to search
	steps []planStep
	wire  []int32 // the keys in the script's order
	names []string
	now   int64 // the time that the script was told
	joins bool
	wrote bool
	cmd   once

	buf []byte
}

type planKey struct {
	name   string
	rule   *bucket.Rule // of its first step; nil if it is not a bucket
	last   int32        // its last step, or -1
	number int64        // its place in KEYS, from 1
	steps  int32

	state  bucket.State // from the reply on
	denied bool
	err    error
}

type planStep struct {
	step
	key int32
}

const searchable = 8

func (p *plan) reset(s *Store) {
	if len(p.keys) > searchable {
		clear(p.index)
	}
	clear(p.calls)
	clear(p.keys)
	p.store, p.joins, p.wrote = s, false, false
	p.calls, p.keys, p.steps, p.wire, p.names = p.calls[:0], p.keys[:0], p.steps[:0], p.wire[:0], p.names[:0]
}

// key returns the place of a key, adding it if it is new.
func (p *plan) key(name string, rule *bucket.Rule) int32 {
	if len(p.keys) > searchable {
		if k, ok := p.index[name]; ok {
			return k
		}
	} else {
		for k := range p.keys {
			if p.keys[k].name == name {
				return int32(k)
			}
		}
	}
	p.keys = append(p.keys, planKey{name: name, rule: rule, last: -1})
	if len(p.keys) > searchable {
		if p.index == nil {
			p.index = map[string]int32{}
		}
		for k := len(p.index); k < len(p.keys); k++ {
			p.index[p.keys[k].name] = int32(k)
		}
	}
	return int32(len(p.keys) - 1)
}

func (p *plan) push(k int32, s step) {
	key := &p.keys[k]
	if s.kind == stepTake && key.last >= 0 {
		last := &p.steps[key.last]
		if last.kind == stepTake && last.mode == s.mode && last.rule == s.rule && last.now == s.now && last.n == s.n {
			last.a += s.a
			return
		}
	}
	key.last, key.steps = int32(len(p.steps)), key.steps+1
	p.steps = append(p.steps, planStep{s, k})
}

// add appends the steps that do in Redis what the call's op does in Apply.
func (p *plan) add(c *Call) {
	p.calls, c.keys = append(p.calls, c), c.keys[:0]
	op := &c.op
	if op.Kind == enrol {
		p.chore(stepJoin, FleetKey, c.items[0].N)
		return
	}
	for i := range c.items {
		it := &c.items[i]
		c.keys = append(c.keys, p.key(it.Key, it.Rule))
		s := stepFor(op, it)
		if s.kind == stepTake && op.Kind == bucket.Take && !op.Plain(c.items) {
			s.kind, s.a, s.b = stepFirst+min(int64(i), 1), op.MaxWait, op.Hold
		}
		p.push(c.keys[i], s)
	}
	if op.Kind == bucket.Take && !op.Plain(c.items) {
		for i := range c.items {
			s := stepFor(op, &c.items[i])
			s.kind = stepCommit
			p.push(c.keys[i], s)
		}
	}
}

func stepFor(op *bucket.Op, it *bucket.Item) step {
	s := step{rule: it.Rule, now: sharedNow, n: it.N}
	if it.Rule.Own {
		s.now = op.Now
	}
	if op.Strict {
		s.mode = modeStrict
	}
	switch op.Kind {
	case bucket.Take:
		s.kind, s.a = stepTake, 1
	case bucket.UpTo:
		s.kind, s.n, s.a = stepTake, 1, it.N
	case bucket.Adjust:
		c := it.Change
		s.kind, s.n, s.nPart, s.a, s.b, s.c = stepAdjust, c.Charge.Whole, c.Charge.Part, c.Ceiling.Whole, c.Ceiling.Part, c.Floor
	case bucket.Cancel:
		r := it.Receipt
		s.kind, s.a, s.b, s.c, s.nPart = stepCancel, r.Due, r.Prev, r.Held.Whole, r.Held.Part
		if op.Fade {
			s.mode = modeFade
		}
	case bucket.Peek:
		s.kind = stepPeek
	case bucket.Reset:
		s.kind = stepReset
	}
	return s
}

var noRule = new(bucket.Rule)

// chore appends a step that is not about a bucket.
func (p *plan) chore(kind int64, key string, n int64) {
	p.joins = p.joins || kind == stepJoin
	p.push(p.key(key, nil), step{kind: kind, rule: noRule, n: n})
}

// countFleet has the reply bring the size of the fleet, so that an instance that is in use
// always knows it. Its first call also makes it a member.
func (p *plan) countFleet() {
	switch {
	case !p.store.Member || p.joins:
	case p.store.joined.Load():
		p.chore(stepCount, FleetKey, 0)
	default:
		p.chore(stepJoin, FleetKey, membership.Microseconds())
	}
}

// rank orders the steps: those alone on their key first, so that equal ones can be neighbours,
// then the rest as they came, then the chores, whose keys have no place in the reply.
func (p *plan) rank(s *planStep) int {
	switch {
	case s.kind >= stepProbe:
		return 2
	case s.kind == stepTake && p.keys[s.key].steps == 1:
		return 0
	}
	return 1
}

// finish builds the command. now is the caller's time on the shared timeline.
func (p *plan) finish(now int64, flag *writeFlag) {
	p.now = now
	// Sorting small integers is several times faster than sorting steps.
	var few [4]uint64
	order := slices.Grow(few[:0], len(p.steps))
	for i := range p.steps {
		s := &p.steps[i]
		key := uint64(p.rank(s)) << 62
		if key == 0 {
			key = uint64(p.name(s))<<48 | uint64(s.n&0xffff)<<32 | uint64(s.a&0xffff)<<16
		}
		order = append(order, key|uint64(i))
	}
	slices.SortFunc(order, cmp.Compare)

	p.buf = putInt(p.buf[:0], now, 7)
	for len(order) > 0 {
		i := int32(order[0] & 0xffff)
		s := &p.steps[i]
		first, n := p.number(s.key), 1
		for order[0]>>62 == 0 && n < len(order) && order[n]>>62 == 0 && p.steps[order[n]&0xffff].step == s.step {
			p.number(p.steps[order[n]&0xffff].key)
			n++
		}
		p.encode(s, first, first+int64(n)-1, p.keys[s.key].last == i)
		order = order[n:]
	}
	p.cmd = newCommand(p.args(flag))
}

// encode appends a step in the script's STEP format.
func (p *plan) encode(s *planStep, first, last int64, final bool) {
	head := [...]byte{byte(s.kind), 0, byte(s.mode)}
	if final {
		head[1] = 1
	}
	b := p.buf
	b = append(b, head[:]...)
	for _, v := range [...]int64{first, last, p.name(s) + 2} {
		b = putInt(b, v, 2)
	}
	r := s.rule
	b = putInt(b, r.Cap.Whole, 6)
	for _, v := range [...]int64{r.Cap.Part, r.Gain, r.Unit, s.now, s.n, s.nPart, s.a, s.b, s.c} {
		b = putInt(b, v, 7)
	}
	p.buf = b
}

func putInt(b []byte, v int64, size int) []byte {
	return binary.LittleEndian.AppendUint64(b, uint64(v))[:len(b)+size]
}

// number gives a key its place in KEYS, unless it has one.
func (p *plan) number(k int32) int64 {
	key := &p.keys[k]
	if key.number == 0 {
		p.wire = append(p.wire, k)
		key.number = int64(len(p.wire))
	}
	return key.number
}

// name returns the place of a step's name among the names, adding it if it is new.
func (p *plan) name(s *planStep) int64 {
	name := s.rule.Name
	switch s.kind {
	case stepProbe, stepCount:
		return 0
	case stepJoin:
		name = p.store.member
	}
	i := slices.Index(p.names, name)
	if i < 0 {
		i, p.names = len(p.names), append(p.names, name)
	}
	return int64(i)
}

func (p *plan) args(flag *writeFlag) []any {
	args := make([]any, 0, 4+len(p.wire)+len(p.names))
	args = append(args, "evalsha", p.store.sha, len(p.wire))
	// One allocation holds every prefixed key.
	size := len(p.wire) * len(p.store.Prefix)
	for _, k := range p.wire {
		size += len(p.keys[k].name)
	}
	var keys strings.Builder
	keys.Grow(size)
	for _, k := range p.wire {
		start := keys.Len()
		keys.WriteString(p.store.Prefix)
		keys.WriteString(p.keys[k].name)
		args = append(args, keys.String()[start:])
	}
	args = append(args, &payload{p.buf, flag})
	for _, name := range p.names {
		args = append(args, name)
	}
	return args
}
