package tokenbucket_test

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"
	"time"

	tb "github.com/tokenbucket/tokenbucket"
)

var spellings = map[tb.Limit][]string{ // String gives the first
	tb.PerMinute(100): {
		"100/min", "100/m", "100 / Minute", "100 per minute", "100r/m", "100/60s", " 100/MIN\r\n", "100\u00a0per\u00a0min",
		"100 requests per minute", "100 req/min", "1e2/1m", "100 every 60 seconds", "100/min burst 100", "100/minutes", "100 a minute", "100rpm", "100 RPM",
	},
	limit(1, 0.5, sec):                     {"0.5/s", ".5/sec"},
	limit(5, 5, 15*time.Minute):            {"5/15m", "5 per 15 minutes", "5/0.25h"},
	limit(2, 5, 15*time.Minute):            {"5/15m capacity 2"},
	limit(7, 7, 90*time.Minute):            {"7/90m", "7/1h30m", "7/1h 30m", "7/1.5 hours"},
	tb.PerDay(1000):                        {"1000/day", "1000/d", "1000/24h", "1,000/day", "1 000/day", "1'000 a day", "1k/day", "1K per day", "0.001M/d"},
	limit(1, 1, 7*day):                     {"1/7d", "1/week"},
	tb.PerHour(1e6):                        {"1000000/h", "1M/h", "1,000,000 an hour", "1 million/h", "1000k/h"},
	limit(3, 3, 1500*us):                   {"3/1500us", "3/1.5ms", "3/1500µs"},
	limit(0.5, 1, sec):                     {"1/s capacity 0.5"},
	tb.PerSecond(10).WithCapacity(20):      {"10/s capacity 20", "10/s burst 20", "10/s, capacity=20", "10/s; Burst: 20", "10/s,burst=20", "10/1s, burst 20", "10 req/s (burst 20)", "10rps burst 20"},
	tb.PerSecond(10):                       {"10/s", "10rps", "10 qps", "10 req/s (burst 10)"},
	tb.PerSecond(1.125):                    {"1.1250/s", "0.001125k/s"},
	tb.Unlimited:                           {"unlimited", " Unlimited\n"},
	tb.Quota(5e6, tb.CalendarMonth, nil):   {"5000000/month", "5M/month", "5m/mo", "5M tokens a month", "5M per calendar month", "5M/month UTC", "5M/Month in utc"},
	tb.Quota(500, tb.CalendarDay, berlin):  {"500/calendar day in Europe/Berlin", "500 per day in europe/berlin", "500/CALENDAR DAY IN EUROPE/BERLIN"},
	tb.Quota(2, tb.CalendarWeek, time.UTC): {"2/calendar week", "2/week in UTC"},
	tb.Quota(2, tb.CalendarHour, nil):      {"2/calendar hour", "2/calendar h"},
}

func TestLimitText(t *testing.T) {
	for want, texts := range spellings {
		equal(t, "String", want.String(), texts[0])
		for _, text := range texts {
			if got, err := tb.ParseLimit(text); got != want {
				t.Errorf("ParseLimit(%q) = %v, %v; want %v", text, got, err, want)
			}
		}
	}
}

func TestLimitTextErrorsNameTheCause(t *testing.T) {
	for text, cause := range map[string]string{
		"100": "period is missing", "1,5/s": "comma", "1,00/day": "comma", "0,500/s": "comma", "1.000.000/day": "separator", "10/s burst 1,5": "comma",
		"": "count and a period", "fast": "count and a period", "NaN/s": "count and a period", "10x/s": "count and a period",
		"100/": "period", "100/60": "period", "5/3 months": "90d", "5/min s": "period", "1/999999d": "292 years", "1/0s": "period must be positive",
		"0/s": "rate", "-1/s": "rate", "1e999/s": "must be", "10/s burst": "capacity", "10/s burst s": "capacity", "10/s burst 0": "capacity",
		"1.000/day": "1000 or 1:", "5/s burst 2.500": "2500 or 2.5:", "100/M": "a minute or a month", "100/15M": "a minute or a month",
		"5/calendar minute": "calendar hour", "5/2d in UTC": "calendar hour", "5/month in Mars/Olympus": "Mars/Olympus", "5/month in ../../etc": "zone",
		"0.5/month": "whole number", "5/month burst 2": "second limit",
		"10/s\x1b[2J": `\x1b`, strings.Repeat("1", 1000): "longer than",
	} {
		if _, err := tb.ParseLimit(text); !errors.Is(err, tb.ErrInvalid) || !strings.Contains(err.Error(), cause) {
			t.Errorf("ParseLimit(%q) = %v, want it to mention %q", text, err, cause)
		}
	}
}

func TestLimitInJSON(t *testing.T) {
	var tiers map[string]tb.Limit
	noError(t, json.Unmarshal([]byte(`{"free": "100 per minute"}`), &tiers))
	equal(t, "JSON", string(must(json.Marshal(tiers))), `{"free":"100/min"}`)
	for _, want := range []tb.Limit{{}, tb.Unlimited, tb.Quota(5, tb.CalendarDay, berlin)} {
		got := tb.PerSecond(1)
		noError(t, json.Unmarshal(must(json.Marshal(want)), &got))
		equal(t, "after a round trip", got, want)
	}
	l := tiers["free"]
	isError(t, l.UnmarshalText([]byte("100")), tb.ErrInvalid)
	equal(t, "after an error", l, tb.PerMinute(100))
}

func FuzzParseLimit(f *testing.F) {
	for _, texts := range spellings {
		for _, text := range texts {
			f.Add(text)
		}
	}
	f.Fuzz(func(t *testing.T, text string) {
		l, err := tb.ParseLimit(text)
		if err != nil {
			isError(t, err, tb.ErrInvalid)
			return
		}
		equal(t, "read back", must(tb.ParseLimit(l.String())), l)
		equal(t, "first call allowed", must(tb.NewBucket(l)).Allow(), l.Capacity >= 1)
	})
}
