package calendar

import (
	"testing"
	"time"
	_ "time/tzdata"
)

func TestPeriods(t *testing.T) {
	micros := func(text string) int64 {
		when, err := time.Parse("2006-01-02 15:04", text)
		if err != nil {
			t.Fatal(err)
		}
		return when.UnixMicro()
	}
	for name, c := range map[string]struct {
		unit       Unit
		zone       string
		start, end string // in UTC
	}{
		"a leap February":                     {Month, "UTC", "2028-02-01 00:00", "2028-03-01 00:00"},
		"a century's February":                {Month, "UTC", "2100-02-01 00:00", "2100-03-01 00:00"},
		"a month that changes offset":         {Month, "Europe/Berlin", "2027-02-28 23:00", "2027-03-31 22:00"},
		"the epoch's month":                   {Month, "America/New_York", "1969-12-01 05:00", "1970-01-01 05:00"},
		"the epoch's week":                    {Week, "UTC", "1969-12-29 00:00", "1970-01-05 00:00"},
		"a short day":                         {Day, "Europe/Berlin", "2027-03-27 23:00", "2027-03-28 22:00"},
		"a long day":                          {Day, "Europe/Berlin", "2027-10-30 22:00", "2027-10-31 23:00"},
		"a day with no midnight":              {Day, "America/Sao_Paulo", "2017-10-15 03:00", "2017-10-16 02:00"},
		"a day with two":                      {Day, "America/Havana", "2019-11-03 04:00", "2019-11-04 05:00"},
		"a day that goes back into the last":  {Day, "America/St_Johns", "2009-11-01 02:30", "2009-11-02 03:30"},
		"the day before one that was skipped": {Day, "Pacific/Apia", "2011-12-29 10:00", "2011-12-30 10:00"},
		"a distant leap year's last":          {Day, "Europe/Berlin", "2096-12-30 23:00", "2096-12-31 23:00"},
		"the day after":                       {Day, "Europe/Berlin", "2096-12-31 23:00", "2097-01-01 23:00"},
		"an hour that comes again":            {Hour, "Europe/Berlin", "2027-10-31 01:00", "2027-10-31 02:00"},
		"an hour at a quarter past":           {Hour, "Asia/Kathmandu", "2027-01-01 00:15", "2027-01-01 01:15"},
	} {
		cal, err := For(c.unit, c.zone)
		if err != nil {
			t.Fatal(err)
		}
		start, end := micros(c.start), micros(c.end)
		for _, at := range []int64{start, start + 30*60e6, end - 1} {
			if p := cal.find(at); p.Start != start || p.End != end {
				t.Errorf("%s: %v to %v", name, time.UnixMicro(p.Start).UTC(), time.UnixMicro(p.End).UTC())
			}
		}
	}
}

func TestPeriodsFollowEachOther(t *testing.T) {
	for _, zone := range []string{"Australia/Lord_Howe", "America/Santiago", "Africa/Casablanca", "Pacific/Kiritimati"} {
		for unit := Hour; unit <= Month; unit++ {
			cal, _ := For(unit, zone)
			for p := cal.At(1.7e15); p.End < 1.76e15; {
				next := cal.At(p.End)
				if next.Start != p.End || next.Number != p.Number+1 || *cal.find(p.End - 1) != *p {
					t.Fatalf("%s, unit %d: %+v follows %+v", zone, unit, next, p)
				}
				p = next
			}
		}
	}
}
