package remote

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

const (
	headerSize = 11 // Redis's time and the size of the fleet
	stateSize  = 32
	tolerance  = 1000 // how far the script lets a time stray from Redis's clock
)

var (
	errDamaged = errors.New("tokenbucket: the key holds something other than a bucket, and was left as it is")
	errReply   = errors.New("malformed reply from the script")
)

func versionError(version string) error {
	if version == "" || version == "1" {
		return errDamaged
	}
	return fmt.Errorf("tokenbucket: the key holds a bucket in format version %s, which this release cannot read, and was left as it is", version)
}

// getInt reads a little-endian signed integer.
func getInt(s string) int64 {
	v := int64(int8(s[len(s)-1]))
	for i := len(s) - 2; i >= 0; i-- {
		v = v<<8 | int64(s[i])
	}
	return v
}

// decodeState reads the script's STATE format. An expiry of 0 stands for a missing key.
func decodeState(value string, rule *bucket.Rule) bucket.State {
	if value[27:stateSize] == "\x00\x00\x00\x00\x00" {
		return bucket.State{}
	}
	return bucket.State{
		Rule:    rule,
		Balance: bucket.Amount{Whole: getInt(value[:6]), Part: getInt(value[6:13])},
		Stamp:   getInt(value[13:20]),
		Due:     getInt(value[20:27]),
	}
}

// load reads the buckets as they were before the script ran, and returns Redis's time.
func (p *plan) load(reply string) (int64, error) {
	if len(reply) < headerSize {
		return 0, errReply
	}
	time, members, rest := getInt(reply[:7]), getInt(reply[7:headerSize]), reply[headerSize:]
	for _, k := range p.wire {
		if key := &p.keys[k]; key.rule != nil {
			if len(rest) < stateSize {
				return 0, errReply
			}
			key.state, rest = decodeState(rest, key.rule), rest[stateSize:]
		}
	}
	// Then a line for each key that is under another rule ("3=rule") or unreadable ("3!version").
	for note := range strings.Lines(rest) {
		at := strings.IndexAny(note, "=!")
		number, err := strconv.Atoi(note[:max(at, 0)])
		if err != nil || number < 1 || number > len(p.wire) {
			return 0, errReply
		}
		key, text := &p.keys[p.wire[number-1]], strings.TrimSpace(note[at+1:])
		if note[at] == '!' {
			key.err = versionError(text)
		} else if key.state.Rule, err = bucket.ParseRule(text); err != nil {
			return 0, errReply
		}
	}
	if members > 0 {
		p.store.OnFleet(members)
	}
	return time, nil
}

// replay derives each call's outcome by doing in Go, in order, what the script did.
// landed is when the reply arrived.
func (p *plan) replay(s *Shard, landed int64) error {
	time, err := p.load(p.cmd.Val())
	if err != nil {
		return err
	}
	if p.joins {
		p.store.joined.Store(true)
		p.wrote = true
	}
	// Redis read its clock before the reply arrived, so each sample is too low and the highest is
	// the best. Only a time that turns out to be ahead of Redis's shows that the clocks have moved.
	offset := s.offset.Load()
	if sample := time - landed; sample > offset || p.now > time {
		offset = sample
		s.offset.Store(offset)
	}
	now := p.now
	if now > time || now < time-tolerance {
		now = time
	}
	for k := range p.keys {
		if state := &p.keys[k].state; state.Stamp > time+tolerance && !state.Rule.Own {
			state.Stamp, state.Due = time, max(state.Due-(state.Stamp-time), 0)
		}
	}

	for _, c := range p.calls {
		if c.op.Kind != enrol {
			c.err = p.apply(c, now, offset)
		}
	}
	for k := range p.keys {
		if key := &p.keys[k]; key.rule != nil && key.err == nil {
			p.store.OnState(key.name, localize(key.state, offset))
		}
	}
	return nil
}

func (p *plan) apply(c *Call, now, offset int64) error {
	op := &c.op
	for i, k := range c.keys {
		if err := p.keys[k].err; err != nil {
			return err
		}
		c.items[i].State = p.keys[k].state
	}
	if !c.items[0].Rule.Own {
		op.Now = now
	}
	if err := op.Apply(c.items); err != nil {
		return err
	}
	for i, k := range c.keys {
		it := &c.items[i]
		if op.Kind != bucket.Peek {
			p.keys[k].state = it.State
			p.wrote = p.wrote || op.Granted && it.N > 0
		}
		it.State, it.Source, it.InRedis = localize(it.State, offset), bucket.FromRedis, true
	}
	return nil
}

// localize moves a state on the shared timeline from Redis's clock to the store's.
func localize(s bucket.State, offset int64) bucket.State {
	if s.Rule != nil && !s.Rule.Own {
		s.Stamp, s.Due = s.Stamp-offset, s.Due-offset
	}
	return s
}
