package tokenbucket_test

// The stored format. testdata/version1.json is what the first release, da77b04, wrote to Redis 8
// for the histories below.

import (
	"encoding/hex"
	"encoding/json"
	"os"
	"strings"
	"testing"
	"time"

	tb "github.com/tokenbucket/tokenbucket"
)

func unhex(s string) string { return string(must(hex.DecodeString(strings.ReplaceAll(s, " ", "")))) }

// A storedBucket is a hash, and what the release that wrote it made of it.
type storedBucket struct {
	Field, Value string // in hexadecimal
	Limit        tb.Limit
	Tokens       float64
	Stamp        int64 // in microseconds
}

func version1(t *testing.T) (buckets map[string]storedBucket) {
	noError(t, json.Unmarshal(must(os.ReadFile("testdata/version1.json")), &buckets))
	return buckets
}

// histories are calls on the key "k". at moves the clock.
var histories = map[string]func(l *tb.Limiter, at func(time.Duration)){
	"a fraction": func(l *tb.Limiter, at func(time.Duration)) {
		at(700 * ms)
		must(l.AllowN(ctx, "k", tb.PerMinute(100), 57))
		at(sec)
		must(l.Allow(ctx, "k", tb.PerMinute(100)))
	},
	"a denial": func(l *tb.Limiter, at func(time.Duration)) {
		must(l.AllowN(ctx, "k", limit(2.5, 7, 13*sec), 2))
		at(333 * ms)
		must(l.AllowN(ctx, "k", limit(2.5, 7, 13*sec), 2))
	},
	"a queue": func(l *tb.Limiter, at func(time.Duration)) {
		at(time.Hour)
		for range 3 {
			must(l.Reserve(ctx, day, tb.Request{Key: "k", Limit: tb.PerHour(5), N: 4}))
		}
	},
	"a cancellation": func(l *tb.Limiter, at func(time.Duration)) {
		must(l.AllowN(ctx, "k", tb.PerHour(5), 5))
		r := must(l.Reserve(ctx, day, tb.Request{Key: "k", Limit: tb.PerHour(5), N: 4}))
		at(time.Minute)
		nothing(r.Cancel(ctx))
	},
	"a debt": func(l *tb.Limiter, at func(time.Duration)) {
		r := must(l.Reserve(ctx, 0, tb.Request{Key: "k", Limit: tb.PerDay(10_000), N: 4000}))
		at(9 * sec)
		nothing(r.Settle(ctx, 1e12))
	},
	"large numbers": func(l *tb.Limiter, at func(time.Duration)) {
		must(l.AllowN(ctx, "k", limit(1e12, 999_999_937, 7*day), 1e12))
		at(150 * year)
		must(l.AllowUpTo(ctx, "k", limit(1e12, 999_999_937, 7*day), 3))
	},
	"another rate": func(l *tb.Limiter, at func(time.Duration)) {
		must(l.AllowN(ctx, "k", limit(100, 1, sec), 100))
		at(5 * sec)
		must(l.Allow(ctx, "k", limit(100, 10, sec)))
	},
}

// stored returns the field and the value of the key "k".
func (e *env) stored() (field, value string) {
	hash := must(e.admin.HGetAll(ctx, e.prefix+"k").Result())
	equal(e, "fields", len(hash), 1)
	for field, value = range hash {
		break
	}
	return field, value
}

func TestVersion1OpensWhole(t *testing.T) {
	for name, b := range version1(t) {
		t.Run(name, func(t *testing.T) {
			own, backends := unhex(b.Field)[1] == 'c', everyRedis
			if !own {
				backends = []backend{onMiniredis} // whose clock can go back to when it was written
			}
			on(t, backends, func(e *env) {
				var l *tb.Limiter
				if e.at(time.Duration(b.Stamp) * us); own {
					l = e.instance()
				} else {
					e.mini.SetTime(time.UnixMicro(b.Stamp))
					l = e.plain(tb.FakeTime(e.clock))
				}
				noError(e, e.admin.HSet(ctx, e.prefix+"k", unhex(b.Field), unhex(b.Value)).Err())
				equal(e, "limit", storedLimit(e, l, "k"), b.Limit)
				equal(e, "tokens", tokens(l, "k", b.Limit), b.Tokens)
				r := must(l.Allow(ctx, "k", b.Limit))
				equal(e, "Allowed", r.Allowed, b.Tokens >= 1)
				equal(e, "Remaining", r.Remaining, max(int64(b.Tokens)-1, 0))
			})
		})
	}
}

// So instances of the first release can share these keys through a rolling deploy.
func TestVersion1IsStillWritten(t *testing.T) {
	withoutExpiry := func(value string) string { return hex.EncodeToString([]byte(value[:20] + value[25:])) }
	for name, history := range histories {
		t.Run(name, func(t *testing.T) {
			want := version1(t)[name]
			on(t, everyRedis, func(e *env) {
				history(e.instance(), e.at)
				field, value := e.stored()
				equal(e, "field", field, unhex(want.Field))
				equal(e, "value", withoutExpiry(value), withoutExpiry(unhex(want.Value)))
			})
		})
	}
}

func TestVersion2LastsOnlyWhileItIsNeeded(t *testing.T) {
	on(t, everyRedis, func(e *env) {
		l, lim := e.instance(), tb.PerMinute(100)
		version := func(when string, want byte) {
			e.Helper()
			field, _ := e.stored()
			equal(e, "version "+when, field[0], want)
		}
		histories["a fraction"](l, e.at)
		noError(e, l.Pause(ctx, "k", lim, 3*sec))
		field, value := e.stored() // the example in docs/redis.md
		equal(e, "field", field, unhex("02 63 64 00 01 c0cf24"))
		equal(e, "value, less its expiry", value[:20]+value[25:], unhex("2a0000000000 e0930400000000 40420f00000000 40420f00000000 c0c62d00000000 000000000000"))
		e.at(4 * sec)
		must(l.AllowN(ctx, "k", lim, 100))
		version("after a pause, though the call was denied", 1)

		must(l.Allow(ctx, "k", tb.PerMinute(50)))
		version("under a lower limit", 1)
		must(l.Allow(ctx, "k", tb.PerMinute(5)))
		version("with use set aside", 2)
		e.clock.Advance(2 * time.Minute)
		must(l.Allow(ctx, "k", tb.PerMinute(5)))
		version("once that is forgiven", 1)
	})
}

func TestStoredQuota(t *testing.T) {
	on(t, everyRedis, func(e *env) {
		must(e.plain().AllowAt(ctx, "k", tb.Quota(300, tb.CalendarMonth, berlin), 2, 40*day))
		field, value := e.stored()
		equal(e, "field", field, unhex("02 43 ac02 04")+"Europe/Berlin")
		equal(e, "value, less its expiry", value[:20]+value[25:], unhex("2a0100000000 00647101000000 0000a7a9240300")) // 298 tokens in month 23,641
	})
}
