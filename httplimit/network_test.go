package httplimit_test

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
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

// behindNginx starts nginx with a location for each way of passing requests on, and returns its address.
func behindNginx(t *testing.T, locations map[string]string) string {
	var config string
	for path, directives := range locations {
		config += fmt.Sprintf("location %s { %s }\n", path, directives)
	}
	return servers.Nginx(t, "", config)
}

func TestFiveClientsBehindNginxAreFive(t *testing.T) {
	loopback := httplimit.TrustProxies(netip.MustParsePrefix("127.0.0.1/32"))
	const forwardedFor, realIP = "proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;", "proxy_set_header X-Real-IP $remote_addr;"
	overSocket := func(opts ...httplimit.Option) string {
		listener, err := net.Listen("unix", filepath.Join(t.TempDir(), "s"))
		expect(t, "error", err, nil)
		server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: httplimit.Middleware(limitertest.New(t).Limiter, hourly(3), opts...)(echo)}}
		server.Start()
		t.Cleanup(server.Close)
		return "proxy_pass http://unix:" + listener.Addr().String() + ";"
	}
	overTCP := func(opts ...httplimit.Option) string { return "proxy_pass http://" + twoInstances(t, opts...)[0] + ";" }
	locations := map[string]string{
		"/a": overTCP(loopback) + forwardedFor,
		"/b": overTCP(loopback, httplimit.ClientHeader("X-Real-IP")) + realIP,
		"/c": overTCP(loopback) + realIP + `proxy_set_header X-Forwarded-For "";`,
		"/d": overSocket() + forwardedFor,
		"/e": overSocket(httplimit.ClientHeader("X-Real-IP")) + realIP,
	}
	front := behindNginx(t, locations)
	for path := range locations {
		for client := range 5 {
			for i, want := range []int{200, 200, 200, 429} { // each time it forges another address
				expect(t, fmt.Sprint("client ", client, " at ", path), get(t, fmt.Sprint("127.0.0.", client+2), front+path, fmt.Sprint("192.0.2.", i)), want)
			}
		}
	}
}
