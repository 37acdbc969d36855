package remote

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

const (
	headerSize = 11   // Redis's time and the size of the fleet
	shortSize  = 25   // of a stored value without Due
	noteSize   = 4    // before a note's field and value
	tolerance  = 1000 // how far the script lets a time stray from Redis's clock
)

var (
	errDamaged = errors.New("tokenbucket: the key holds something other than a bucket, and was left as it is")
	errReply   = errors.New("malformed reply from the script")
)

// unreadable explains a key that the script refused, by the first byte of its field.
func unreadable(field string) error {
	if field == "" || field[0] <= bucket.FormatVersion || field[0] >= ' ' {
		return errDamaged
	}
	return fmt.Errorf("tokenbucket: the key holds a bucket in format version %d, which this release cannot read, and was left as it is", field[0])
}

// getInt reads a little-endian signed integer.
func getInt(s string) int64 {
	v := int64(int8(s[len(s)-1]))
	for i := len(s) - 2; i >= 0; i-- {
		v = v<<8 | int64(s[i])
	}
	return v
}

// decodeState reads a stored value. An expiry of 0 stands for a missing key.
func decodeState(value string, rule *bucket.Rule) bucket.State {
	if value[20:shortSize] == "\x00\x00\x00\x00\x00" {
		return bucket.State{}
	}
	s := bucket.State{Rule: rule, Balance: bucket.Amount{Whole: getInt(value[:6]), Part: getInt(value[6:13])}, Stamp: getInt(value[13:20])}
	if s.Due = s.Stamp; len(value) > shortSize {
		s.Due = getInt(value[shortSize:])
	}
	return s
}

// load reads the buckets as they were before the script ran, and returns Redis's time.
func (p *plan) load(reply string) (int64, error) {
	if len(reply) < headerSize {
		return 0, errReply
	}
	time, members, rest := getInt(reply[:7]), getInt(reply[7:headerSize]), reply[headerSize:]
	for _, k := range p.wire {
		if key := &p.keys[k]; key.rule != nil {
			if len(rest) < shortSize {
				return 0, errReply
			}
			key.state, rest = decodeState(rest[:shortSize], key.rule), rest[shortSize:]
		}
	}
	// Then a note for each key that is under another rule, has a long value, or has no readable one.
	for len(rest) >= noteSize {
		number, fieldEnd := int(getInt(rest[:2])), noteSize+int(rest[2])
		end := fieldEnd + int(rest[3])
		if number < 1 || number > len(p.wire) || end > len(rest) {
			return 0, errReply
		}
		key, field, value := &p.keys[p.wire[number-1]], rest[noteSize:fieldEnd], rest[fieldEnd:end]
		switch rest = rest[end:]; {
		case value == "":
			key.err = unreadable(field)
		case field == key.rule.Name:
			key.state = decodeState(value, key.rule)
		default:
			key.state = decodeState(value, bucket.ParseRule(strings.Clone(field)))
		}
	}
	if members > 0 {
		p.store.OnFleet(members)
		if p.joins {
			p.store.joined.Store(true)
			p.wrote = true
		}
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
		switch c.op.Kind {
		case enrol:
		case bucket.Take:
			c.err = p.apply(&c.op, c.items, c.keys, now, offset)
		default: // the script takes each item on its own
			for i := range c.items {
				c.err = cmp.Or(c.err, p.apply(&c.op, c.items[i:i+1], c.keys[i:i+1], now, offset))
			}
		}
	}
	for k := range p.keys {
		if key := &p.keys[k]; key.rule != nil && key.err == nil {
			p.store.OnState(key.name, localize(key.state, offset), key.denied)
		}
	}
	return nil
}

func (p *plan) apply(op *bucket.Op, items []bucket.Item, keys []int32, now, offset int64) error {
	for i, k := range keys {
		if err := p.keys[k].err; err != nil {
			return err
		}
		items[i].State = p.keys[k].state
	}
	if !items[0].Rule.Own {
		op.Now = now
	}
	if err := op.Apply(items); err != nil {
		return err
	}
	for i, k := range keys {
		it := &items[i]
		if op.Kind != bucket.Peek {
			p.keys[k].state, p.keys[k].denied = it.State, p.keys[k].denied || it.Denied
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
