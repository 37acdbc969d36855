// Package calendar numbers the hours, days, weeks or months of a time zone. Times are microseconds
// since the Unix epoch.
package calendar

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// A Unit is the length of a period. Its value is stored in Redis.
type Unit uint8

// The units. A week starts on Monday.
const (
	Hour Unit = iota + 1
	Day
	Week
	Month
)

const (
	hour, day = 3600, 24 * 3600
	// Periods are counted from 0001-01-01, which was a Monday, so that every number is positive.
	yearOne     = -62135596800
	maxZoneName = 50 // keeps a bucket's hash in Redis's compact encoding
)

// Length returns how long a period usually is, or 0 if the unit is not one.
func (u Unit) Length() time.Duration {
	return map[Unit]time.Duration{Hour: hour, Day: day, Week: 7 * day, Month: 30 * day}[u] * time.Second
}

// A Calendar is the periods of one unit in one zone. There is only one of each, so pointers compare.
type Calendar struct {
	Unit   Unit
	Zone   *time.Location
	Name   string // the unit's byte, then the zone's name
	Length int64  // the unit's

	latest atomic.Pointer[Period]
}

// A Period is one of a calendar's. It includes its start and not its end.
type Period struct{ Number, Start, End int64 }

var calendars sync.Map // by name

// For returns the calendar of a unit in a zone of the IANA database.
func For(unit Unit, zone string) (*Calendar, error) {
	name := string([]byte{byte(unit)}) + zone
	if c, ok := calendars.Load(name); ok {
		return c.(*Calendar), nil
	}
	if unit.Length() == 0 {
		return nil, errors.New("period must be a calendar hour, day, week or month")
	}
	location, err := time.LoadLocation(zone)
	if err != nil || zone == "" || zone == "Local" || len(zone) > maxZoneName { // Local differs between instances
		return nil, fmt.Errorf("zone %.60q is not a name such as Europe/Berlin in this machine's time zone database, which importing time/tzdata supplies", zone)
	}
	c, _ := calendars.LoadOrStore(name, &Calendar{Unit: unit, Zone: location, Name: name, Length: unit.Length().Microseconds()})
	return c.(*Calendar), nil
}

// At returns the period that holds a time.
func (c *Calendar) At(t int64) *Period {
	if p := c.latest.Load(); p != nil && p.Start <= t && t < p.End {
		return p
	}
	return c.find(t)
}

func (c *Calendar) find(t int64) *Period {
	when := time.UnixMicro(t).In(c.Zone)
	n := (when.Unix() + c.offset(when) - yearOne) / (c.Length / 1e6)
	if c.Unit == Month {
		n = int64(when.Year())*12 + int64(when.Month()) - 1
	}
	p := &Period{n, c.Start(n), c.Start(n + 1)}
	for p.End <= t { // the clocks have gone back, to before a start that has already come
		p.Number, p.Start, p.End = p.Number+1, p.End, c.Start(p.Number+2)
	}
	c.latest.Store(p)
	return p
}

// Start returns when a period starts: the first moment at which the zone's clocks have reached it.
// time.Date would not do, since a midnight may be skipped or come twice.
func (c *Calendar) Start(number int64) int64 {
	onClocks := yearOne + number*(c.Length/1e6)
	if c.Unit == Month {
		onClocks = time.Date(0, time.Month(number+1), 1, 0, 0, 0, 0, time.UTC).Unix()
	}
	for from := time.Unix(onClocks-day, 0).In(c.Zone); ; {
		t := max(onClocks-c.offset(from), from.Unix())
		_, change := from.ZoneBounds()
		if !change.IsZero() && !change.After(from) { // as it is on the last day of a distant leap year
			change = from.Add(time.Hour)
		}
		if change.IsZero() || t < change.Unix() {
			return t * 1e6
		}
		from = change
	}
}

// offset returns how many seconds the zone is ahead of UTC. An hour that comes twice is two hours, so for those only the minutes count.
func (c *Calendar) offset(t time.Time) int64 {
	_, offset := t.Zone()
	if c.Unit == Hour {
		offset = (offset%hour + hour) % hour
	}
	return int64(offset)
}
