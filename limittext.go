package tokenbucket

// Limits as text.

import (
	"cmp"
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/calendar"
)

const (
	maxLimitText = 200
	number       = `[+-]?(?:\d(?:[\d.,'’_ ]*[\d.])?|\.\d+)(?:e[+-]?\d+| ?(?:thousand|million|billion|[kmb]))?`
)

var (
	limitSyntax = regexp.MustCompile(`(?i)^(?P<count>` + number + `) ?` +
		`(?:[rq]p(?P<short>[smhd])|(?:r|reqs?|requests?|calls?|tokens?)? ?(?:/|per |every |each |an? ) ?(?P<period>.*?))` +
		`(?:,? (?:in (?P<zone>\S+)|(?P<utc>utc)))?` +
		`(?:(?: ?[,;(] ?| )(?P<burst>capacity|burst)(?: of)? ?[=:]? ?(?P<capacity>.*?) ?\)?)?$`)
	numberSyntax = regexp.MustCompile(`(?i)^` + number + `$`)
	numberParts  = regexp.MustCompile(`^([+-]?)(.*?)(e.*)? ?(thousand|million|billion|[kmb])?$`)
	digitGroups  = regexp.MustCompile(`^[1-9]\d{0,2}(?:[,'’_ ]\d{3})+(?:\.\d*)?$`)
	dotOrGroup   = regexp.MustCompile(`^[1-9]\d{0,2}\.\d{3}$`)
	calendarTerm = regexp.MustCompile(`^(?:1 ?)?(calendar )?(\pL+)$`)
	periodTerm   = regexp.MustCompile(`^ ?(\d+\.?\d*|\.\d+)? ?(\pL+)`)
	capitalM     = regexp.MustCompile(`^[\d. ]*M$`)
	zoneWord     = regexp.MustCompile(`[a-z]+`)
)

var powers = map[string]string{"k": "e3", "thousand": "e3", "m": "e6", "million": "e6", "b": "e9", "billion": "e9"}

var calendarUnits = map[calendar.Unit]string{calendar.Hour: "hour", calendar.Day: "day", calendar.Week: "week", calendar.Month: "month"}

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
	{7 * day, "week", "w", "wk weeks"},
}

var months = []string{"month", "months", "mo", "mon"}

// ParseLimit reads a limit such as "100/min", "100 per minute", "10rps", "1k/h", "5/15m" or "10/s burst 20",
// a [Quota] such as "100k/month" or "500/calendar day in Europe/Berlin", or "unlimited".
//
// Case and spacing do not matter, and "capacity" is the same as "burst". Without either, the capacity
// is the count, but at least 1. Text with two readings, such as "1.000/day" or "100/M", is refused.
// Errors match [ErrInvalid].
func ParseLimit(s string) (Limit, error) {
	if len(s) > maxLimitText {
		return Limit{}, bucket.Invalid(fmt.Sprintf("limit is longer than %d bytes", maxLimitText))
	}
	l, err := parseLimit(strings.Join(strings.Fields(s), " "))
	if err != nil {
		return Limit{}, bucket.Invalid(fmt.Sprintf("limit %q: %v", s, err))
	}
	if err := l.Validate(); err != nil {
		return Limit{}, err
	}
	return l, nil
}

func parseLimit(s string) (l Limit, err error) {
	m := limitSyntax.FindStringSubmatch(s)
	switch {
	case strings.EqualFold(s, "unlimited"):
		return Unlimited, nil
	case numberSyntax.MatchString(s):
		return l, fmt.Errorf("the period is missing: write %s/s or %[1]s/min", s)
	case m == nil:
		return l, errors.New("want a count and a period, such as 100/min or 10/s burst 20")
	}
	part := func(name string) string { return m[limitSyntax.SubexpIndex(name)] }
	count, err := parseNumber("count", part("count"))
	if err != nil {
		return l, err
	}
	if capitalM.MatchString(part("period")) {
		return l, errors.New("the period M could be a minute or a month: write min or month")
	}
	if l, err = overPeriod(count, strings.ToLower(part("period")+part("short")), part("zone")+part("utc")); err == nil && part("burst") != "" {
		l.Capacity, err = parseNumber("capacity", part("capacity"))
	}
	return l, err
}

// parseNumber reads "0.5", "1e6", "1,000" or "5M".
func parseNumber(what, text string) (float64, error) {
	m := numberParts.FindStringSubmatch(strings.ToLower(text))
	digits, power := m[2], m[3]+powers[m[4]]
	switch {
	case !numberSyntax.MatchString(text):
		return 0, fmt.Errorf("the %s %q is not a number", what, text)
	case dotOrGroup.MatchString(digits) && power == "":
		return 0, fmt.Errorf("%s could be %s or %s: write the first without the dot, or the second as %[1]s0",
			digits, strings.Replace(digits, ".", "", 1), strings.TrimRight(strings.TrimRight(digits, "0"), "."))
	case digitGroups.MatchString(digits):
		digits = strings.NewReplacer(",", "", "'", "", "’", "", "_", "", " ", "").Replace(digits)
	}
	x, err := strconv.ParseFloat(m[1]+digits+power, 64)
	if errors.Is(err, strconv.ErrSyntax) || strings.Contains(digits, "_") { // one that is out of range is for Validate
		return 0, errors.New("a comma or other separator in a number is ambiguous unless three digits follow each: write 1.5 or 1500")
	}
	return x, nil
}

// overPeriod returns a quota if the period is a month, is a calendar's or has a zone, and a plain limit otherwise.
func overPeriod(count float64, period, zone string) (Limit, error) {
	m := calendarTerm.FindStringSubmatch(period)
	if zone == "" && (m == nil || m[1] == "" && !slices.Contains(months, m[2])) {
		length, err := parsePeriod(period)
		return per(count, length), err
	}
	for unit := range calendarUnits {
		if m != nil && (unitLength(m[2]) == unit.Length() || unit == calendar.Month && slices.Contains(months, m[2])) {
			return quotaIn(count, unit, cmp.Or(zone, "UTC")), nil
		}
	}
	return Limit{}, fmt.Errorf("the period %q is not a calendar hour, day, week or month", period)
}

// quotaIn finds a zone whose name may be in the wrong case.
func quotaIn(count float64, unit calendar.Unit, zone string) (l Limit) {
	titled := zoneWord.ReplaceAllStringFunc(strings.ToLower(zone), func(word string) string { return strings.ToUpper(word[:1]) + word[1:] })
	for _, name := range []string{zone, titled, strings.ToUpper(zone), zone} {
		if l = quota(count, unit, name); l.kind.err == nil {
			break
		}
	}
	return l
}

// parsePeriod reads "min", "15 minutes" or "1h30m".
func parsePeriod(s string) (time.Duration, error) {
	total := new(big.Rat)
	for rest := s; rest != "" || s == ""; {
		m := periodTerm.FindStringSubmatch(rest)
		switch {
		case m == nil || m[1] == "" && rest != s:
			return 0, fmt.Errorf("the period %q is not a unit, or a number and a unit, such as min or 15m", s)
		case slices.Contains(months, m[2]):
			return 0, errors.New("a quota's period is one month: for a steady rate over several, count the days, as in 90d")
		case unitLength(m[2]) == 0:
			return 0, fmt.Errorf("unknown unit %q in the period: use s, min, h, day, week or month", m[2])
		}
		term := big.NewRat(1, 1)
		if m[1] != "" {
			term.SetString(m[1])
		}
		total.Add(total, term.Mul(term, big.NewRat(int64(unitLength(m[2])), 1)))
		rest = rest[len(m[0]):]
	}
	if !total.IsInt() || !total.Num().IsInt64() {
		return 0, fmt.Errorf("the period %q is not a whole number of nanoseconds below 292 years", s)
	}
	return time.Duration(total.Num().Int64()), nil
}

// unitLength returns 0 for an unknown unit.
func unitLength(name string) time.Duration {
	for _, u := range units {
		if name == u.alone || name == u.short || slices.Contains(strings.Fields(u.others), name) {
			return u.length
		}
	}
	return 0
}

// String returns the limit in a form that [ParseLimit] reads back, such as "5/15m capacity 2".
// For the zero Limit it is empty.
func (l Limit) String() string {
	switch l {
	case Limit{}:
		return ""
	case Unlimited:
		return "unlimited"
	}
	s := formatNumber(l.Rate) + "/" + l.periodText()
	if l.Capacity != max(l.Rate, 1) {
		s += " capacity " + formatNumber(l.Capacity)
	}
	return s
}

func (l Limit) periodText() (s string) {
	if c := l.calendar(); c != nil {
		if s = calendarUnits[c.Unit]; c.Unit != calendar.Month {
			s = "calendar " + s
		}
		if c.Zone != time.UTC {
			s += " in " + c.Zone.String()
		}
		return s
	}
	for _, u := range units {
		if l.Per == u.length {
			return u.alone
		}
		if l.Per%u.length == 0 {
			return strconv.FormatInt(int64(l.Per/u.length), 10) + u.short
		}
	}
	return s
}

func formatNumber(x float64) string {
	if !(x >= 1e-6 && x < 1e21) {
		return strconv.FormatFloat(x, 'g', -1, 64)
	}
	s := strconv.FormatFloat(x, 'f', -1, 64)
	if len(s) > 4 && s[len(s)-4] == '.' && dotOrGroup.MatchString(s) {
		s += "0"
	}
	return s
}

// MarshalText implements [encoding.TextMarshaler] with [Limit.String].
func (l Limit) MarshalText() ([]byte, error) {
	if l.kind != nil && l.kind.err != nil { // its text would be another limit's
		return nil, l.Validate()
	}
	return []byte(l.String()), nil
}

// UnmarshalText implements [encoding.TextUnmarshaler] with [ParseLimit], but empty text is the zero
// Limit. After an error l is unchanged.
func (l *Limit) UnmarshalText(text []byte) (err error) {
	var parsed Limit
	if len(text) > 0 {
		parsed, err = ParseLimit(string(text))
	}
	if err == nil {
		*l = parsed
	}
	return err
}
