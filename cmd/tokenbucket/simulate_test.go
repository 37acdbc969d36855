package main

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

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
	for text, log := range map[string]string{
		"damaged gzip": "\x1f\x8b\x08", "not with gzip": "BZh91AY&SY", "UTF-16": "\xff\xfe1\x009\x002\x00",
		"carriage return":   "192.0.2.1 - -" + stamp + "\r192.0.2.1 - -" + stamp,
		"its time":          `192.0.2.1 - - [2027-01-01] "GET /"`,
		"no IP address":     "\x1b[2J - -" + stamp + "\nweb-1 | - - -" + stamp + "\nJan  2 10:00:00 host nginx: unix: - -" + stamp,
		"several addresses": "192.0.2.1, 10.0.0.1 - -" + stamp + "\n192.0.2.1 10.0.0.1 - -" + stamp + "\n192.0.2.1 - 10.0.0.1 - x" + stamp,
		"W3C":               "#Software: Microsoft IIS\n2027-01-02 10:00:00 10.0.0.1 GET / - 80 - 192.0.2.1",
		"AWS":               `https 2027-01-02T10:00:00.000000Z app/lb/1 192.0.2.1:2817 10.0.0.1:80 0.0 0.0 0.0 200 200 34 366 "GET https://x/ HTTP/1.1"`,
		"HAProxy":           `Jan  2 10:00:00 lb haproxy[1]: 192.0.2.1:33317 [02/Jan/2027:10:00:00.655] in static/srv1 10/0/30/69/109 200 2750 - - ---- 1/1/1/1/0 0/0 "GET / HTTP/1.1"`,
		"Envoy":             `[2027-01-02T10:00:00.310Z] "GET / HTTP/2" 204 - 154 0 226 100 "192.0.2.1"`,
		"error log":         "2027/01/02 10:00:00 [error] 7#7: *1 open() failed, client: 192.0.2.1, server: x",
		"a table":           "time,ip,method,path",
		"name=value":        "at=info method=GET path=/ fwd=192.0.2.1",
		"one object to":     "[\n  {\n",
		"cut short":         `{"remote_addr":"192.0.2.1","ti`,
		`"who", "token": if it is a request, name the right one with --client-field`: `{"who":"192.0.2.1","token":"s3cret"}`,
		"--time-field": `{"remote_addr":"192.0.2.1"}`,
	} {
		expect(t, log, 2, text, "simulate", "--limit", "1/s")
	}
	for text, log := range map[string]string{
		"no X-Forwarded-For after": "10.0.0.1 - -" + stamp, "does not end in": "10.0.0.1 - -" + stamp + ` "-" "curl" "unknown"`,
		"--forwarded-field": `{"remote_addr":"10.0.0.1","msec":"1798884000.1"}`,
	} {
		expect(t, log, 2, text, "simulate", "--limit", "1/s", "--forwarded")
	}
}

const (
	stamp   = ` [02/Jan/2027:10:00:00 +0000] "GET / HTTP/1.1" 200 5`
	common  = "192.0.2.1 - -" + stamp
	caddy   = `{"level":"info","ts":1798884000.0,"logger":"http.log.access","msg":"handled request","request":{"remote_ip":"%s","remote_port":"41342","proto":"HTTP/2.0","method":"GET","host":"example.org","uri":"/a[1] \"","headers":{"User-Agent":["curl/8.5.0"],"Accept":["*/*"]%s}},"status":200,"resp_headers":{"Server":["Caddy"]}}`
	traefik = `{"ClientAddr":"10.0.0.1:5000","ClientHost":"%s","DownstreamStatus":200,"RequestPath":"/","StartUTC":"2027-01-02T10:00:00.000000001Z","time":"2027-01-02T10:00:09Z"}`
)

func TestEachLineIsKeyedByItsClient(t *testing.T) {
	for flags, lines := range map[string][]string{
		"": {
			"web-1  | " + common, "Jan  2 10:00:00 host nginx: " + common, "example.org:443 " + common, "10.0.0.1:443 " + common,
			"Jan  2 10:00:00 10.0.0.9 nginx[12]: " + common, "<190>1 2027-01-02T10:00:00Z host nginx - - - " + common,
			"2027-01-02T10:00:00.1Z stdout F " + common, "[pod/web-1/nginx] " + common, "\x1b[36mproxy |\x1b[0m example.org " + common,
			"192.0.2.1 example.org jan" + stamp, "192.0.2.1 - [192.0.2.1] - -" + stamp, `192.0.2.1 - {"a [b` + stamp, common + ` "-" "curl" "10.0.0.1"`,
			`192.0.2.1 - - [2027-01-02T11:00:00+01:00] "GET /"`, fmt.Sprintf(`{"log":%q,"stream":"stdout","time":"2027-01-02T10:00:09Z"}`, common+"\n"),
			fmt.Sprintf(caddy, "192.0.2.1", ""), "caddy-1  | " + fmt.Sprintf(caddy, "192.0.2.1", ""), fmt.Sprintf(traefik, "192.0.2.1"),
			`{"time_local":"02/Jan/2027:10:00:00 +0000","remote_addr":"192.0.2.1"}`, `{ "@timestamp": 1798884000000, "remote_addr": "192.0.2.1" }`,
		},
		"--forwarded": {
			"10.0.0.1 - -" + stamp + ` "-" "a \"b\"" "198.51.100.9, 192.0.2.1"`, common + ` "-" "curl" "-"`, "198.51.100.9, 192.0.2.1 - -" + stamp,
			fmt.Sprintf(caddy, "10.0.0.1", `,"X-Forwarded-For":["198.51.100.9","192.0.2.1"]`), fmt.Sprintf(traefik, "198.51.100.9, 192.0.2.1"),
			`{"msec":"1798884000.000","remote_addr":"unix:","http_x_forwarded_for":"192.0.2.1"}`,
		},
		"--trusted 10.0.0.0/8,203.0.113.7":        {"10.0.0.1 - -" + stamp + ` "-" "curl" "198.51.100.9, 192.0.2.1, 203.0.113.7, 10.1.1.1"`},
		"--client-field who.ip --time-field when": {`{"who":{"ip":"192.0.2.1"},"when":1798884000}`, `{"who.ip":"192.0.2.1:80","when":"1798884000"}`},
		"--forwarded-field cf":                    {`{"remote_addr":"10.0.0.1","cf":"192.0.2.1","ts":1798884000}`},
	} {
		for _, line := range lines {
			args := append([]string{"simulate", "--limit", "1/s", "--json"}, strings.Fields(flags)...)
			expect(t, line+"\n"+line, 0, `[{"client":"192.0.2.1","requests":2,"denied":[1]}]`, args...)
			if flags == "" {
				expect(t, line+"\n"+common, 0, `"requests":2,"clients":1,"span":0,`, args...)
			}
		}
	}
	expect(t, strings.Repeat(`{"user":"acme\u001b","ts":1798884000}`+"\n", 2), 0, `"acme\x1b" 2 1`, "simulate", "--limit", "1/s", "--client-field", "user")
}

func TestSeveralFilesAreMerged(t *testing.T) {
	args := []string{"simulate", "--limit", "1/s", "--limit", "5/calendar hour", "--limit", "unlimited", "--json", "--log"}
	lines := strings.SplitAfter(busyLog(300_000, 3), "\n")
	for i, part := range [][]string{lines[200_000:], lines[:100_000], lines[100_000:200_000], nil} {
		data := []byte(strings.Join(part, ""))
		if i == 1 {
			var packed bytes.Buffer
			w, _ := gzip.NewWriterLevel(&packed, gzip.BestSpeed)
			_, _ = w.Write(data)
			check(t, w.Close())
			data = packed.Bytes()
			expect(t, string(data[:len(data)/2]), 2, "unexpected EOF", "simulate", "--limit", "1/s")
		}
		args = append(args, filepath.Join(t.TempDir(), "access.log"))
		check(t, os.WriteFile(args[len(args)-1], data, 0o600))
	}
	// The log starts three seconds before an hour does.
	expect(t, "", 0, `"late":0,"limits":[{"limit":"1/s","denied":299091,"clients_denied":3},`+
		`{"limit":"5/calendar hour","denied":299970,"clients_denied":3},{"limit":"unlimited","denied":0,`, args...)
	expect(t, "#Version: 1.0", 2, "no line of the log", append(args, "-")...)
}

func TestSimulateLog(t *testing.T) {
	const want = `Requests: 9. Clients: 3. Time: 5s.
		Lines skipped: 1. The first is line 8: it is text without: client - user [02/Jan/2006:15:04:05 -0700] "request".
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
	for name, write := range map[string]func() string{
		"1,000 clients":     func() string { return busyLog(1_000_000, 1000) },
		"a million clients": func() string { return busyLog(1_000_000, 1_000_000) },
		"Caddy": func() string {
			var log strings.Builder
			for i := range 1_000_000 {
				fmt.Fprintf(&log, strings.Replace(caddy, "1798884000.0", fmt.Sprint(1798884000+i/1000, ".", i%1000), 1)+"\n", fmt.Sprint("10.0.", i%4, ".", i%250), "")
			}
			return log.String()
		},
	} {
		b.Run(name, func(b *testing.B) {
			log := write()
			for b.Loop() {
				if run(b.Context(), []string{"simulate", "--limit", "10/min", "--limit", "5/s"}, strings.NewReader(log), io.Discard, os.Stderr) != 0 {
					b.Fatal("the command failed")
				}
			}
		})
	}
}
