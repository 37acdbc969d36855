package httplimit_test

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/httplimit"
	"github.com/tokenbucket/tokenbucket/internal/servers"
	"github.com/tokenbucket/tokenbucket/limitertest"
)

// twoInstances serves one limit of 3 an hour from two limiters.
func twoInstances(t *testing.T, opts ...httplimit.Option) (addrs [2]string) {
	env := limitertest.New(t)
	for i, l := range []*tokenbucket.Limiter{env.Limiter, env.AddInstance()} {
		server := httptest.NewServer(httplimit.Middleware(l, tokenbucket.PerHour(3), opts...)(echo))
		t.Cleanup(server.Close)
		addrs[i] = server.Listener.Addr().String()
	}
	return addrs
}

// get makes a request from a loopback address, claiming to forward another, and returns the status.
func get(t *testing.T, from, addr, claim string) int {
	t.Helper()
	dialer := &net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(from)}}
	client := &http.Client{Transport: &http.Transport{DialContext: dialer.DialContext, DisableKeepAlives: true}}
	r, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+addr, nil)
	r.Header.Set("X-Forwarded-For", claim)
	resp, err := client.Do(r)
	if err != nil {
		t.Fatal(err)
	}
	_ = resp.Body.Close()
	return resp.StatusCode
}

func TestInstancesShareALimit(t *testing.T) {
	addrs := twoInstances(t)
	for i, want := range []int{200, 200, 200, 429, 429} {
		expect(t, "status", get(t, "127.0.0.1", addrs[i%2], fmt.Sprint("192.0.2.", i)), want)
	}
}

const nginxConfig = `daemon off; master_process off; pid nginx.pid; events {}
http {
	access_log off;
	client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
	upstream api { server %s; server %s; }
	server {
		listen %s;
		location / { proxy_pass http://api; proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for; }
	}
}`

func TestBehindNginx(t *testing.T) {
	servers.Require(t, "nginx")
	probe, err := net.Listen("tcp", "127.0.0.2:0")
	if err != nil {
		t.Skip("this machine has only one loopback address")
	}
	_ = probe.Close()
	addrs := twoInstances(t, httplimit.TrustProxies(netip.MustParsePrefix("127.0.0.1/32")))
	port, err := servers.FreePort()
	expect(t, "error", err, nil)
	dir, front := t.TempDir(), "127.0.0.1:"+port
	expect(t, "error", os.WriteFile(filepath.Join(dir, "nginx.conf"), fmt.Appendf(nil, nginxConfig, addrs[0], addrs[1], front), 0o600), nil)
	nginx := exec.CommandContext(t.Context(), "nginx", "-p", dir, "-c", "nginx.conf", "-e", "stderr")
	nginx.Stderr = t.Output()
	expect(t, "error", nginx.Start(), nil)
	t.Cleanup(func() { _ = nginx.Wait() })
	expect(t, "error", servers.AwaitListener(front), nil)

	for i, want := range []int{200, 200, 200, 429} {
		expect(t, "a client that forges the header", get(t, "127.0.0.2", front, fmt.Sprint("192.0.2.", i)), want)
	}
	expect(t, "the same client, bypassing nginx", get(t, "127.0.0.2", addrs[0], "192.0.2.9"), 429)
	expect(t, "another client", get(t, "127.0.0.3", front, "127.0.0.2"), 200)
}
