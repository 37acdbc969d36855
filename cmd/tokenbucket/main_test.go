package main

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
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
	expect(t, "", 0, "k has no bucket", "reset", "k", "--prefix", "other:")
	expect(t, "", 0, "k is full again", "reset", "k")
	expect(t, "", 0, "k has no bucket", "inspect", "k")
	if keys := m.Keys(); len(keys) != 0 {
		t.Errorf("the command left %q, or joined the fleet", keys)
	}
	expect(t, "", 0, "admitted, 0 left", "take", "quick", "--limit", "1/ms", "--wait")
	expect(t, "", 0, "admitted after", "take", "quick", "--limit", "1/ms", "--wait")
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

func TestSimulateCalls(t *testing.T) {
	const table = "TIME DECISION TOKENS  0s admitted 1  0s admitted 0  0s denied 0  500ms denied 0.5  1s admitted 0  1s denied 0"
	for _, times := range []string{"0,0,0,0.5,1,1", "0, 0, 0s, 500ms, 1.0, 1s,"} {
		expect(t, "", 0, table, "simulate", "--limit", "1/s burst 2", "--at", times)
	}
	expect(t, "", 0, `[{"limit":"1/s","calls":[{"time":0.25,"allowed":true,"tokens":0}]}]`, "simulate", "--limit", "1/s", "--at", ".25", "--json")
}

func TestSimulateTraffic(t *testing.T) {
	expect(t, "", 0, "60/min admits 179 and denies 61 (25.4%) FROM ADMITTED █ DENIED ░  0s 119 1 "+strings.Repeat("█", 40)+" 1m0s 60 60 "+strings.Repeat("█", 20)+strings.Repeat("░", 20),
		"simulate", "--limit", "60/min", "--traffic", "2/s", "--for", "2m", "--window", "1m")
	expect(t, "", 0, "3/s capacity 2 admits 30 and denies 0", "simulate", "--limit", "1/h", "--limit", "3/s burst 2", "--traffic", "3/s")
}

func TestSimulateErrors(t *testing.T) {
	for text, args := range map[string][]string{
		"must not decrease": {"--at", "0,5,1"}, "not a time": {"--at", "soon"}, "needs times": {"--at", ""},
		"more than 100000000 calls": {"--traffic", "1e9/s"}, "more than 1000 bars": {"--traffic", "1/s", "--window", "1ms"},
		"no burst": {"--traffic", "1/s burst 5"}, "--traffic: invalid": {"--traffic", "50"}, "go with --traffic": {"--for", "1s"},
		"none of the others": {"--at", "0", "--log", "x"}, "no such file": {"--log", "testdata/missing"}, "the log is empty": {},
	} {
		expect(t, "", 2, text, append([]string{"simulate", "--limit", "1/s"}, args...)...)
	}
	const stamp = ` [01/Jan/2027:10:00:00 +0000] "GET / HTTP/1.1" 200 1`
	for text, log := range map[string]string{
		"uncompressed":    "\x1f\x8b\x08",
		"another field":   "example.com:80 192.0.2.1 - -" + stamp,
		"carriage return": "192.0.2.1 - -" + stamp + "\r192.0.2.1 - -" + stamp,
		"its time":        `192.0.2.1 - - [2027-01-01] "GET /"`,
		"first field":     "\x1b[2J - -" + stamp,
	} {
		expect(t, log, 2, text, "simulate", "--limit", "1/s")
	}
}

func TestSimulateLog(t *testing.T) {
	const want = `Requests: 9. Clients: 3. Time: 5s.
		Lines skipped: 1. The first is line 8: it does not start with: client - user [02/Jan/2006:15:04:05 -0700] "request".
		LIMIT DENIED SHARE CLIENTS AFFECTED
		1/s    3     33.3% 2
		1/min  6     66.7% 3
		CLIENT              REQUESTS DENIED BY 1/s DENIED BY 1/min
		192.0.2.1           4        1 (25.0%)     3 (75.0%)
		2001:db8::/64       3        2 (66.7%)     2 (66.7%)
		crawler.example.com 2        0 (0.0%)      1 (50.0%)`
	args := []string{"simulate", "--limit", "1/s", "--limit", "1/min"}
	expect(t, "", 0, want, append(args, "--log", "testdata/access.log")...)
	data, err := os.ReadFile("testdata/access.log")
	check(t, err)
	log := string(data)
	for _, variant := range []string{
		"\uFEFF" + strings.ReplaceAll(log, "\n", "\r\n") + "\r\n",
		strings.TrimSpace(log),
		strings.Replace(log, "curl", strings.Repeat("x", 200_000), 1),
	} {
		expect(t, variant, 0, want, args...)
	}
}

// busyLog returns a log of a thousand lines a second, each up to three seconds late.
func busyLog(lines, clients int) string {
	var log strings.Builder
	for i := range lines {
		c, at := i*7919%clients, time.Unix(int64(1_800_000_000+i/1000-i%4), 0).UTC()
		fmt.Fprintf(&log, "10.%d.%d.%d - - [%s] \"GET /items/%d HTTP/1.1\" 200 512 \"-\" \"Mozilla/5.0 (X11; Linux x86_64)\"\n", c>>16, c>>8&255, c&255, at.Format(logTimeLayout), i)
	}
	return log.String()
}

func TestLongLogIsDecidedInOrder(t *testing.T) {
	log := busyLog(300_000, 3)
	// Each client is busy through 303 distinct seconds.
	expect(t, log, 0, `"late":0,"limits":[{"limit":"1/s","denied":299091,`, "simulate", "--limit", "1/s", "--json")
	expect(t, log+log, 0, "too far out of order", "simulate", "--limit", "1/s")
}

func BenchmarkMillionLogLines(b *testing.B) {
	for _, clients := range []int{1000, 1_000_000} {
		b.Run(fmt.Sprint(clients, " clients"), func(b *testing.B) {
			log := busyLog(1_000_000, clients)
			for b.Loop() {
				if run(b.Context(), []string{"simulate", "--limit", "10/min", "--limit", "5/s"}, strings.NewReader(log), io.Discard, os.Stderr) != 0 {
					b.Fatal("the command failed")
				}
			}
		})
	}
}
