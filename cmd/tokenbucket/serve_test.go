package main

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/alicebob/miniredis/v2"

	"github.com/tokenbucket/tokenbucket/internal/servers"
)

func rulesFile(t *testing.T, limit string) string {
	name := filepath.Join(t.TempDir(), "limits.yaml")
	check(t, os.WriteFile(name, []byte("rules:\n- name: all\n  by: [tenant]\n  limit: "+limit+"\n"), 0o600))
	return name
}

// A served is the serve command, while it runs.
type served struct {
	*testing.T
	addr   string
	log    *bufio.Scanner
	seen   string // of the log
	status chan int
	stop   func()
}

func startServing(t *testing.T, file string, args ...string) *served {
	reader, writer, err := os.Pipe() // which has a buffer
	check(t, err)
	ctx, stop := context.WithCancel(t.Context())
	s := &served{T: t, log: bufio.NewScanner(reader), status: make(chan int, 1), stop: stop}
	go func() {
		s.status <- run(ctx, append([]string{"serve", "--rules", file, "--http", ":0", "--drain", "0", "--json", "--attribute", "tenant=X-Tenant"}, args...), nil, writer, writer)
		_ = writer.Close()
	}()
	t.Cleanup(func() { _, _ = io.Copy(io.Discard, reader); _ = reader.Close() })
	var listening struct{ HTTP string }
	check(t, json.Unmarshal([]byte(s.await("listening")), &listening))
	s.addr = listening.HTTP
	return s
}

// await returns the next line of the log that has some text.
func (s *served) await(text string) string {
	s.Helper()
	for s.log.Scan() {
		if s.seen += s.log.Text() + "\n"; strings.Contains(s.log.Text(), text) {
			return s.log.Text()
		}
	}
	s.Fatalf("the log lacks %q:\n%s", text, s.seen)
	return ""
}

// expect checks the statuses of a tenant's next requests.
func (s *served) expect(statuses ...int) {
	s.Helper()
	for i, want := range statuses {
		request, _ := http.NewRequestWithContext(s.Context(), http.MethodGet, "http://"+s.addr+"/check", nil)
		request.Header.Set("X-Tenant", "acme")
		response, err := http.DefaultClient.Do(request)
		check(s, err)
		if _ = response.Body.Close(); response.StatusCode != want {
			s.Errorf("request %d: status %d, want %d", i+1, response.StatusCode, want)
		}
	}
}

func TestServeFromMemoryAndReload(t *testing.T) {
	t.Setenv("REDIS_URL", "")
	file := rulesFile(t, "2/h")
	s := startServing(t, file)
	if !strings.Contains(s.seen, "kept in memory") || !strings.HasPrefix(s.addr, "127.0.0.1:") {
		t.Errorf("want a note about memory, and loopback:\n%s", s.seen)
	}
	s.expect(200, 200, 429)
	check(t, os.Rename(rulesFile(t, "3/h"), file))
	s.await("reloaded")
	s.expect(200, 429)
	s.stop()
	if s.await("draining"); <-s.status != 0 {
		t.Error("it did not stop cleanly")
	}
}

func TestServersShareBucketsWithTheCommand(t *testing.T) {
	frozenRedis(t)
	file := rulesFile(t, "3/h")
	a, b := startServing(t, file), startServing(t, file)
	a.expect(200)
	b.expect(200)
	expect(t, "", 0, "all 3/h 1 1 rule|all|h|:acme", "explain", "--rules", file, "tenant=acme")
	a.expect(200, 429)
}

// away returns a server that has stopped, and the flag for it.
func away(t *testing.T) (*miniredis.Miniredis, string) {
	m := miniredis.RunT(t)
	defer m.Close()
	return m, "--redis=redis://:s3cret@" + m.Addr() + "?max_retries=-1"
}

func TestServeStartsWithoutRedis(t *testing.T) {
	t.Parallel()
	m, flag := away(t)
	file := rulesFile(t, "3/h")
	adaptive, closed := startServing(t, file, flag), startServing(t, file, flag, "--fallback", "Closed")
	adaptive.expect(200, 200, 200, 429)
	closed.expect(503)
	m.RequireAuth("s3cret")
	check(t, m.Restart())
	check(t, servers.Await(func() error {
		if !m.Exists("tb:rule|all|h|:acme") {
			return fmt.Errorf("the keys are only %q", m.Keys())
		}
		return nil
	}))
	if strings.Contains(adaptive.seen, "s3cret") {
		t.Error("the log has the password")
	}
}

func TestServeStopsIfRedisTurnsOutUnusable(t *testing.T) {
	servers.Require(t, servers.Binary())
	for config, want := range map[string]string{"cluster-enabled yes": "is a Cluster", "requirepass other": "NOAUTH"} {
		t.Run(config, func(t *testing.T) {
			t.Parallel()
			server, err := servers.Start(config)
			check(t, err)
			t.Cleanup(server.Close)
			server.Kill()
			s := startServing(t, rulesFile(t, "3/h"), "--redis=redis://"+server.Addr+"?max_retries=-1")
			check(t, server.Restart())
			if s.await(want); <-s.status != 2 {
				t.Error("want status 2")
			}
		})
	}
}

func TestServeRefusesWhatCannotWork(t *testing.T) {
	m, file := frozenRedis(t), rulesFile(t, "3/h")
	expect(t, "", 2, "serve needs --rules FILE", "serve")
	expect(t, "", 2, "line 4", "serve", "--rules", rulesFile(t, "3"))
	for flags, want := range map[string]string{
		"--redis redis://:wrong-s3cret@" + m.Addr(): "WRONGPASS",
		"--redis s3cret":                 "URL is not valid",
		"--fallback maybe":               "adaptive, closed, local, open, share",
		"--trusted 10/8":                 "--trusted",
		"--attribute ip=X-Me":            "--attribute",
		"--fleet-size -1":                "fleet size",
		"--tls-client-ca ca":             "both a certificate and its key",
		"--grpc http://a:1":              "--grpc wants an address",
		"--grpc " + m.Addr():             "address already in use",
		"--tls-key k --tls-cert " + file: "cannot load the TLS certificate",
	} {
		expect(t, "", 2, want, append([]string{"serve", "--rules", file, "--http", "0"}, strings.Fields(flags)...)...)
	}
	servers.Require(t, servers.Binary())
	server, err := servers.Start("user default on nopass ~* +@all -evalsha")
	check(t, err)
	t.Cleanup(server.Close)
	expect(t, "", 2, "NOPERM", "serve", "--rules", file, "--http", "0", "--redis", "redis://"+server.Addr)
}
