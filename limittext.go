package tokenbucket

import (
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

const (
	maxLimitText = 200
	number       = `[+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?`
)

var (
	limitSyntax = regexp.MustCompile(`^(` + number + `) ?(?:r|reqs?|requests?|calls?|tokens?)? ?(?:/|per |every ) ?(.*?)` +
		`(?:(?: ?[,;] ?| )(capacity|burst) ?[=:]? ?(.*))?$`)
	numberSyntax = regexp.MustCompile(`^` + number + `$`)
	periodTerm   = regexp.MustCompile(`^ ?(\d+\.?\d*|\.\d+)? ?(\pL+)`)
	digitGroups  = regexp.MustCompile(`\d[,'_ ]\d`)
)

// units are in the order in which String tries them. It writes "5/min" but "5/15m".
var units = []struct {
	length               time.Duration
	alone, short, others string
}{
	{day, "day", "d", "days"},
	{time.Hour, "h", "h", "hr hrs hour hours"},
	{time.Minute, "min", "m", "mins minute minutes"},
	{time.Second, "s", "s", "sec secs second seconds"},
	{time.Millisecond, "ms", "ms", "millisecond milliseconds"},
	{time.Microsecond, "us", "us", "µs μs microsecond microseconds"},
	{time.Nanosecond, "ns", "ns", "nanosecond nanoseconds"},
	{7 * day, "week", "w", "weeks"},
}

// ParseLimit reads a limit such as "100/min", "100 per minute", "100r/m", "0.5/s", "5/15m" or
// "10/s burst 20". Case and spacing do not matter, and "capacity" is the same as "burst". Without
// either, the capacity is the count, but at least 1. Errors match [ErrInvalid].
func ParseLimit(s string) (Limit, error) {
	if len(s) > maxLimitText {
		return Limit{}, bucket.Invalid(fmt.Sprintf("limit is longer than %d bytes", maxLimitText))
	}
	l, err := parseLimit(strings.ToLower(strings.Join(strings.Fields(s), " ")))
	if err != nil {
		return Limit{}, bucket.Invalid(fmt.Sprintf("limit %q: %v", s, err))
	}
	if err := l.Validate(); err != nil {
		return Limit{}, err
	}
	return l, nil
}

func parseLimit(s string) (Limit, error) {
	m := limitSyntax.FindStringSubmatch(s)
	switch {
	case digitGroups.MatchString(s):
		return Limit{}, errors.New("a comma or other separator in a number is ambiguous: write 1.5 or 1500")
	case numberSyntax.MatchString(s):
		return Limit{}, fmt.Errorf("the period is missing: write %s/s or %[1]s/min", s)
	case m == nil:
		return Limit{}, errors.New("want a count and a period, such as 100/min or 10/s burst 20")
	}
	period, err := parsePeriod(m[2])
	if err != nil {
		return Limit{}, err
	}
	// The syntax is already checked, and a number out of range becomes one that Validate refuses.
	rate, _ := strconv.ParseFloat(m[1], 64)
	l := per(rate, period)
	if m[3] != "" {
		if !numberSyntax.MatchString(m[4]) {
			return Limit{}, fmt.Errorf("the capacity %q is not a number", m[4])
		}
		l.Capacity, _ = strconv.ParseFloat(m[4], 64)
	}
	return l, nil
}

// parsePeriod reads "min", "15 minutes" or "1h30m".
func parsePeriod(s string) (time.Duration, error) {
	total := new(big.Rat)
	for rest := s; rest != "" || s == ""; {
		m := periodTerm.FindStringSubmatch(rest)
		if m == nil || m[1] == "" && rest != s {
			return 0, fmt.Errorf("the period %q is not a unit, or a number and a unit, such as min or 15m", s)
		}
		length, ok := unitLength(m[2])
		if !ok {
			return 0, fmt.Errorf("unknown unit %q in the period: use s, min, h, day or week, or 30d for a month", m[2])
		}
		term := big.NewRat(1, 1)
		if m[1] != "" {
			term.SetString(m[1])
		}
		total.Add(total, term.Mul(term, big.NewRat(int64(length), 1)))
		rest = rest[len(m[0]):]
	}
	if !total.IsInt() || !total.Num().IsInt64() {
		return 0, fmt.Errorf("the period %q is not a whole number of nanoseconds below 292 years", s)
	}
	return time.Duration(total.Num().Int64()), nil
}

func unitLength(name string) (time.Duration, bool) {
	for _, u := range units {
		if name == u.alone || name == u.short || slices.Contains(strings.Fields(u.others), name) {
			return u.length, true
		}
	}
	return 0, false
}

// String returns the limit in a form that [ParseLimit] reads back, such as "5/15m capacity 2".
func (l Limit) String() string {
	s := formatNumber(l.Rate) + "/"
	for _, u := range units {
		if l.Per == u.length {
			s += u.alone
			break
		}
		if l.Per%u.length == 0 {
			s += strconv.FormatInt(int64(l.Per/u.length), 10) + u.short
			break
		}
	}
	if l != per(l.Rate, l.Per) {
		s += " capacity " + formatNumber(l.Capacity)
	}
	return s
}

func formatNumber(x float64) string {
	if x >= 1e-6 && x < 1e21 {
		return strconv.FormatFloat(x, 'f', -1, 64)
	}
	return strconv.FormatFloat(x, 'g', -1, 64)
}

// MarshalText implements [encoding.TextMarshaler] with [Limit.String].
func (l Limit) MarshalText() ([]byte, error) { return []byte(l.String()), nil }

// UnmarshalText implements [encoding.TextUnmarshaler] with [ParseLimit]. After an error l is unchanged.
func (l *Limit) UnmarshalText(text []byte) error {
	parsed, err := ParseLimit(string(text))
	if err == nil {
		*l = parsed
	}
	return err
}
