package remote

// Only this file knows the bytes that go to the script and come back. script.lua opens with their layout.

import (
	_ "embed" // for struct.lua
	"encoding/binary"
	"errors"
	"fmt"
	"strings"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

//go:embed struct.lua
var structForMiniredis string

// The kinds of step, as script.lua numbers them.
const (
	stepTake = iota + 1
	stepPeek
	stepReset
	stepCharge
	stepPause
	stepCancel
	stepBill
	stepProbe
	stepResume
)

const (
	timeSize     = 7
	shortSize    = 25   // of a stored value that ends with its expiry
	longSize     = 32   // of one that goes on to Due
	latestFormat = 2    // the highest version of the stored format
	tolerance    = 1000 // how far the script lets a time stray from Redis's clock
)

var errReply = errors.New("malformed reply from the script")

// A planWriter builds the script's argument.
type planWriter struct{ buf []byte }

// int appends a little-endian signed integer.
func (w *planWriter) int(v int64, size int) {
	w.buf = binary.LittleEndian.AppendUint64(w.buf, uint64(v))[:len(w.buf)+size]
}

// The places in the header of the fields that are filled in as the plan grows.
const runsAt, hasTakesAt, hasAmendmentsAt = timeSize, timeSize + 2, timeSize + 3

var emptyPlan [timeSize + 4]byte

// header starts an empty plan.
func (w *planWriter) header(now int64) {
	w.buf = w.buf[:0]
	w.int(now, timeSize)
	w.int(0, 4)
}

// run appends an ask for every key after the previous run's, up to last.
func (w *planWriter) run(last int, a *bucket.Ask, times int64) {
	runs := w.buf[runsAt:]
	binary.LittleEndian.PutUint16(runs, binary.LittleEndian.Uint16(runs)+1)
	w.ask(last, a, times)
}

var noRule bucket.Rule

// field returns the name of a rule's hash field, while the bucket has no pause and nothing set aside.
func field(r *bucket.Rule) string { return string(version(r)) + r.Name }

func version(r *bucket.Rule) byte { return byte(1 + bit(r.Calendar != nil)) }

// pack returns an almanac as a script argument.
func (a *almanac) pack() []byte {
	w := planWriter{append([]byte{byte(len(a.calendar.Name))}, a.calendar.Name...)}
	for _, v := range [...]int64{a.period.Number, a.period.Start, int64(len(a.starts)), a.starts[len(a.starts)-1]} {
		w.int(v, 7)
	}
	for _, start := range a.starts {
		w.int(start, 7)
	}
	return w.buf
}

func (w *planWriter) target(key int, t *bucket.Target) {
	r, now := t.Rule, int64(-1)
	if r == nil {
		r = &noRule
	} else if r.Own {
		now = t.Now
	}
	w.int(int64(key), 2)
	w.buf = append(append(w.buf, byte(1+len(r.Name)), version(r)), r.Name...)
	w.int(r.Cap.Whole, 6)
	for _, v := range [...]int64{r.Cap.Part, r.Gain, r.Unit, now} {
		w.int(v, 7)
	}
}

// ask appends an ask that is made so many times.
func (w *planWriter) ask(key int, a *bucket.Ask, times int64) {
	cost := a.N
	if a.UpTo && a.N > 0 {
		cost, times = 1, times*a.N
	}
	w.target(key, &a.Target)
	w.int(cost, 6)
	w.int(min(times, bucket.MaxCapacity), 6)
	w.int(a.MaxWait, 7)
	w.int(a.Ahead, 6)
	w.int(bit(a.Strict), 1)
	w.int(bit(a.KeepLimit), 1)
}

// step appends a call that is made so many times. place gives the place of its i'th key in KEYS.
func (w *planWriter) step(c *call, times int64, place func(i int) int) {
	other := func(kind byte, numbers ...int64) {
		w.buf = append(w.buf, kind, byte(len(numbers)))
		w.target(place(0), &c.asks[0].Target)
		for _, v := range numbers {
			w.int(v, 7)
		}
	}
	switch c.verb {
	case take:
		w.buf[hasTakesAt] = 1
		w.buf = append(w.buf, stepTake, byte(len(c.asks)))
		for i := range c.asks {
			w.ask(place(i), &c.asks[i], times)
		}
	case peek:
		other(stepPeek)
	case reset:
		other(stepReset)
	case probe:
		other(stepProbe)
	case nothing:
		place(0)
	case amend:
		w.buf[hasAmendmentsAt] = 1
		switch c := c.change.(type) {
		case bucket.Charge:
			other(stepCharge, c.Tokens, c.TakenFor)
		case bucket.Pause:
			other(stepPause, int64(c))
		case bucket.Resume:
			other(stepResume)
		case bucket.Cancel:
			other(stepCancel, c.Tokens, c.Due, c.PrevDue, bit(c.LessEarned), c.Forfeit, c.TakenFor)
		case bucket.Bill:
			other(stepBill, c.IfLost.Whole, c.IfLost.Part, c.Admitted.Whole, c.Admitted.Part, c.Floor, c.Settled, c.Pause,
				bit(c.Unless.Set), c.Unless.Stamp, c.Unless.Whole)
		}
	}
}

func bit(b bool) int64 {
	if b {
		return 1
	}
	return 0
}

// A replyReader takes the script's reply apart. After a read past its end, err is set.
type replyReader struct {
	rest string
	err  error
}

func (r *replyReader) next(size int) string {
	if size > len(r.rest) {
		r.err, r.rest = errReply, strings.Repeat("\x00", size)
	}
	s := r.rest[:size]
	r.rest = r.rest[size:]
	return s
}

func (r *replyReader) time() int64 { return getInt(r.next(timeSize)) }

// state reads the next bucket, whose first step had the given rule. The error is about that key alone.
func (r *replyReader) state(likely *bucket.Rule) (bucket.State, error) {
	if value := r.next(shortSize); value[20:] != "\x00\x00\x00\x00\x00" { // it has an expiry, so it is not OTHER
		return decodeState(value, likely), nil
	}
	sizes := r.next(2)
	field, value := r.next(int(sizes[0])), r.next(int(sizes[1]))
	switch {
	case field == "" || r.err != nil:
		return bucket.State{}, nil
	case value == "" && field[0] > latestFormat && field[0] < ' ':
		return bucket.State{}, fmt.Errorf("%w: it is in format version %d", bucket.ErrDamaged, field[0])
	case value == "":
		return bucket.State{}, bucket.ErrDamaged
	case likely != nil && likely.Name == field[1:]:
		return decodeState(value, likely), nil
	}
	rule, err := bucket.ParseRule(strings.Clone(field[1:]))
	if err != nil {
		return bucket.State{}, fmt.Errorf("%w: its %w", bucket.ErrDamaged, err)
	}
	return decodeState(value, rule), nil
}

// decodeState reads a stored value of any version.
func decodeState(value string, rule *bucket.Rule) bucket.State {
	s := bucket.State{Rule: rule, Balance: bucket.Amount{Whole: getInt(value[:6]), Part: getInt(value[6:13])}, Stamp: getInt(value[13:20])}
	if rule.Calendar != nil { // the rest is the number of its period, which only the script needs
		s.Balance.Part %= rule.Unit
	}
	if s.Due = s.Stamp; len(value) > shortSize {
		s.Due = getInt(value[shortSize:longSize])
	}
	if len(value) > longSize {
		s.Pause, s.SetAside = getInt(value[longSize:longSize+7]), getInt(value[longSize+7:])
	}
	return s
}

// getInt reads a little-endian signed integer.
func getInt(s string) int64 {
	v := int64(int8(s[len(s)-1]))
	for i := len(s) - 2; i >= 0; i-- {
		v = v<<8 | int64(s[i])
	}
	return v
}
