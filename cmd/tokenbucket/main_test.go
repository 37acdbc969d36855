package main

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/servers"
)

func TestMain(m *testing.M) {
	logging.Disable()
	os.Exit(m.Run())
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// expect runs the command, and checks its status and that its output has some text, whatever the spacing.
func expect(t *testing.T, stdin string, status int, text string, args ...string) {
	t.Helper()
	var out strings.Builder
	got := run(t.Context(), args, strings.NewReader(stdin), &out, &out)
	squeeze := func(s string) string { return strings.Join(strings.Fields(s), " ") }
	if got != status || !strings.Contains(squeeze(out.String()), squeeze(text)) {
		t.Errorf("%q: status %d and\n%swant %d and\n%s", args, got, out.String(), status, text)
	}
	if strings.Contains(out.String(), "s3cret") || strings.Contains(out.String(), "\x1b") {
		t.Errorf("%q printed a password or a control character: %q", args, out.String())
	}
}

// frozenRedis makes a miniredis whose clock stands still the default.
func frozenRedis(t *testing.T) *miniredis.Miniredis {
	m := miniredis.RunT(t)
	m.SetTime(time.Now())
	m.RequireAuth("s3cret")
	t.Setenv("REDIS_URL", "redis://:s3cret@"+m.Addr())
	return m
}

func TestTakeInspectReset(t *testing.T) {
	m := frozenRedis(t)
	expect(t, "", 0, "admitted, 1 left", "take", "k", "--limit", "3/min", "-n", "2")
	expect(t, "", 1, "denied, retry in 20s", "take", "k", "--limit", "3/min", "-n", "2")
	expect(t, "", 1, `{"allowed":false,"remaining":1,"retry_after":null,"waited":0}`, "take", "k", "--limit", "3/min", "-n", "4", "--wait", "--json")
	expect(t, "", 0, `{"allowed":true,"remaining":0,"retry_after":0,"waited":0}`, "take", "k", "--limit", "3/min", "--json")
	expect(t, "", 0, "key k limit 3/min tokens 0 next token in 20s full in 1m0s", "inspect", "k")
	expect(t, "", 0, `{"key":"k","exists":true,"limit":"3/min","tokens":0,"retry_after":20,"full_after":60}`, "inspect", "k", "--json")
	expect(t, "", 1, "k has no bucket", "reset", "k", "--prefix", "other:")
	expect(t, "", 0, "k is full again", "reset", "k")
	expect(t, "", 1, "k has no bucket", "inspect", "k")
	if keys := m.Keys(); len(keys) != 0 {
		t.Errorf("the command left %q, or joined the fleet", keys)
	}
	expect(t, "", 0, "admitted, 0 left", "take", "quick", "--limit", "1/ms", "--wait")
	expect(t, "", 0, "admitted after", "take", "quick", "--limit", "1/ms", "--wait")
}

func TestKeyAsRedisShowsIt(t *testing.T) {
	m := frozenRedis(t)
	for _, tags := range []string{"0", "3"} {
		for _, key := range []string{"user:1", "tb:odd", "nul\x00"} {
			expect(t, "", 0, "admitted", "take", key, "--limit", "3/month", "--hash-tags", tags)
			name := m.Keys()[0]
			for _, typed := range []string{key, name, fmt.Sprintf("%q", name)} {
				expect(t, "", 0, "limit 3/month tokens 2", "inspect", typed, "--hash-tags", tags)
			}
			expect(t, "", 0, "is full again", "reset", name, "--hash-tags", tags)
			expect(t, "", 1, `"exists":false`, "inspect", name, "--hash-tags", tags, "--json")
		}
	}
}

func TestBlockAndGrant(t *testing.T) {
	m := frozenRedis(t)
	expect(t, "", 0, "new is blocked for 168h0m0s. It had no bucket", "block", "tb:new", "--for", "7d")
	expect(t, "", 0, `{"key":"new","exists":true,"retry_after":604800,"full_after":0,"blocked_for":604800}`, "inspect", "new", "--json")
	expect(t, "", 0, "admitted, 2 left", "take", "k", "--limit", "10/h", "-n", "8")
	expect(t, "", 0, "k is blocked for 1h0m0s", "block", "k", "--for", "1h")
	expect(t, "", 0, "Blocked: 2. TOKENS LIMIT FULL IN BLOCKED FOR KEY  - - - 168h0m0s new  2 10/h 48m0s 1h0m0s k", "top")
	for _, limit := range []string{"5/s", "100k/month"} {
		expect(t, "", 1, "denied, retry in 168h0m0s", "take", "new", "--limit", limit)
	}
	expect(t, "", 0, "k was given 3 tokens, and has 5. It is still blocked", "grant", "k", "3")
	expect(t, "", 0, "k is no longer blocked", "unblock", "k")
	expect(t, "", 0, "k was not blocked", "unblock", "k")
	expect(t, "", 0, "admitted, 4 left", "take", "k", "--limit", "10/h")
	expect(t, "", 0, "k was given 6 tokens, and is full with 10", "grant", "k", "100")
	expect(t, "", 0, "no longer blocked", "unblock", "new")
	expect(t, "", 0, "admitted, 99999 left", "take", "new", "--limit", "100k/month")

	expect(t, "", 0, "is blocked", "block", "typo", "--for", "1h")
	expect(t, "", 0, "no longer blocked", "unblock", "typo")
	for _, args := range [][]string{{"inspect", "typo"}, {"unblock", "typo"}, {"grant", "typo", "5"}} {
		expect(t, "", 1, "typo has no bucket", args...)
	}

	fill(t, redis.NewClient(&redis.Options{Addr: m.Addr(), Password: "s3cret"}), "tb:") // on the callers' own timeline
	expect(t, "", 0, "is blocked for 1m0s", "block", "ключ", "--for", "1 minute")
	expect(t, "", 0, "and has 3", "grant", "ключ", "2")
}

// A block is a pause, and a grant a refund, so they reach an instance as those do.
func TestBlockReachesALease(t *testing.T) {
	m := frozenRedis(t)
	client := redis.NewClient(&redis.Options{Addr: m.Addr(), Password: "s3cret"})
	l, err := tokenbucket.New(client, tokenbucket.WithLease(50*time.Millisecond), tokenbucket.WithTimeout(time.Minute))
	check(t, err)
	t.Cleanup(func() { _, _ = l.Close(), client.Close() })
	await := func(allowed bool, source tokenbucket.Source) {
		check(t, servers.Await(func() error {
			if r, err := l.Allow(t.Context(), "k", tokenbucket.PerDay(1e9)); r.Allowed != allowed || r.Source != source {
				return errors.Join(fmt.Errorf("%+v", r), err)
			}
			return nil
		}))
	}
	await(true, tokenbucket.SourceLease)
	expect(t, "", 0, "is blocked", "block", "k", "--for", "1h")
	await(false, tokenbucket.SourceRedis)
	expect(t, "", 0, "no longer", "unblock", "k")
	await(true, tokenbucket.SourceLease)
}

func TestErrors(t *testing.T) {
	m := frozenRedis(t)
	check(t, m.Set("tb:text", "x"))
	port, err := servers.FreePort()
	check(t, err)
	for text, args := range map[string][]string{
		"needs a limit":         {"take", "k"},
		"period is missing":     {"take", "k", "--limit", "100"},
		"quotes around":         {"take", "k", "--limit", "10/s", "burst", "20"},
		"must not be negative":  {"take", "k", "--limit", "1/s", "-n", "-1"},
		"key must be":           {"inspect", ""},
		"left as it is":         {"reset", "text"},
		"connection refused":    {"take", "k", "--limit", "1/s", "--redis", "redis://:s3cret@127.0.0.1:" + port},
		"WRONGPASS":             {"inspect", "k", "--redis", "redis://:not-s3cret@" + m.Addr()},
		"percent-encoded":       {"top", "--redis", "redis://user:s3cret/x@" + m.Addr()},
		"want redis://host":     {"top", "--redis", m.Addr()},
		"unknown command":       {"redis://:s3cret@" + m.Addr()},
		"unknown flag":          {"top", "--\x1b[2J"},
		"--timeout must be":     {"top", "--timeout", "0"},
		"such as --for 30m":     {"block", "k"},
		"needs a length":        {"block", "k", "--for", "-1h"},
		"plain digits":          {"grant", "k", "1.000"},
		"-n must be at least 1": {"top", "-n", "0"},
	} {
		expect(t, "", 2, text, args...)
	}
	m.SetError("LOADING")
	expect(t, "", 2, "LOADING", "take", "k", "--limit", "1/s")
}

// fill uses some buckets from an instance that stays in the fleet.
func fill(t *testing.T, client redis.UniversalClient, prefix string) {
	l, err := tokenbucket.New(client, tokenbucket.WithPrefix(prefix), tokenbucket.WithTimeout(time.Minute))
	check(t, err)
	t.Cleanup(func() { _, _ = l.Close(), client.Close() })
	costs := map[string]int64{"evil\x1b[2J\n": 10, "ключ": 9}
	for i := range 40 {
		costs[fmt.Sprint("user:", i)] = 1
	}
	for key, n := range costs {
		_, err := l.AllowAt(t.Context(), key, tokenbucket.PerDay(10), n, 0)
		check(t, err)
	}
	check(t, servers.Await(func() error {
		if client.Exists(t.Context(), prefix).Val() == 0 {
			return errors.New("the instance has not joined")
		}
		return nil
	}))
}

const topTwo = `TOKENS LIMIT FULL IN KEY  0 10/day 24h0m0s "evil\x1b[2J\n"  1 10/day 21h36m0s ключ`

func TestTop(t *testing.T) {
	m := frozenRedis(t)
	for _, prefix := range []string{"a[*]:", "a*:"} {
		fill(t, redis.NewClient(&redis.Options{Addr: m.Addr(), Password: "s3cret"}), prefix)
	}
	check(t, m.Set("a[*]:text", "x"))
	expect(t, "", 0, "Instances: 1. Buckets: 42. Keys under the prefix that are not readable buckets: 1. "+topTwo, "top", "-n", "2", "--prefix", "a[*]:")
	for pattern, found := range map[string]int{"USER:1": 11, "user:?": 10, "*:1": 1, "a*:user:39": 1, "[2J": 1, "КЛЮ": 1, `\*`: 0} {
		expect(t, "", 0, fmt.Sprintf("Buckets: %d.", found), "top", pattern, "--prefix", "a*:")
	}
	expect(t, "", 0, `{"fleet_size":0,"buckets":0,"unreadable":0,"emptiest":[]}`, "top", "--json")
}

func TestHashTags(t *testing.T) {
	frozenRedis(t)
	for _, key := range []string{"plain", "{own}tag", "={}"} {
		expect(t, "", 0, "admitted, 4 left", "take", key, "--limit", "5/h", "--hash-tags", "3")
	}
	expect(t, "", 0, "Buckets: 3. TOKENS LIMIT FULL IN KEY 4 5/h 12m0s ={} 4 5/h 12m0s plain 4 5/h 12m0s {own}tag", "top", "--hash-tags", "3")
}

func TestClusterAndSentinel(t *testing.T) {
	servers.Require(t, servers.Binary())
	cluster, err := servers.StartCluster()
	check(t, err)
	t.Cleanup(cluster.Close)
	master, err := servers.Start()
	check(t, err)
	t.Cleanup(master.Close)
	sentinel, err := master.StartSentinel("m")
	check(t, err)
	t.Cleanup(sentinel.Close)

	addrs := cluster.Addrs()
	fill(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: addrs}), "tb:")
	fill(t, redis.NewClient(&redis.Options{Addr: master.Addr}), "tb:")
	for _, url := range []string{addrs[0], addrs[0] + "?addr=" + addrs[1], sentinel.Addr + "?master_name=m"} {
		expect(t, "", 0, "Instances: 1. Buckets: 42. "+topTwo, "top", "-n", "2", "--redis", "redis://"+url)
	}
}

func TestTLS(t *testing.T) {
	web := httptest.NewTLSServer(nil) // for its certificate
	defer web.Close()
	m, err := miniredis.RunTLS(&tls.Config{Certificates: web.TLS.Certificates, MinVersion: tls.VersionTLS12})
	check(t, err)
	defer m.Close()
	expect(t, "", 2, "certificate", "take", "k", "--limit", "1/s", "--redis", "rediss://"+m.Addr())
	expect(t, "", 0, "admitted", "take", "k", "--limit", "1/s", "--redis", "rediss://"+m.Addr()+"?skip_verify=true")
}

func TestCompletion(t *testing.T) {
	expect(t, "", 0, "bash completion", "completion", "bash")
	expect(t, "", 0, "--limit", "__complete", "take", "--l")
}
