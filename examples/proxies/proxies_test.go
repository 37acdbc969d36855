// Package proxies tests the configurations beside it against the real programs.
package proxies

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/serve"
	"github.com/tokenbucket/tokenbucket/internal/servers"
	"github.com/tokenbucket/tokenbucket/limitertest"
	"github.com/tokenbucket/tokenbucket/rules"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

const balancer = "127.0.0.4"

// trustBalancer makes the changes that docs/proxies.md gives for a load balancer.
var trustBalancer = strings.NewReplacer(
	"include snippets", "set_real_ip_from "+balancer+"; real_ip_header X-Forwarded-For; include snippets",
	"uri /check", "uri /check\ntrusted_proxies "+balancer,
	"trustForwardHeader: false", "trustForwardHeader: true",
)

// A limitServer serves limits.yaml until the test ends.
type limitServer struct {
	limiter *tokenbucket.Limiter
	addr    string
	stop    func()
}

// start keeps the address that the server had before.
func (s *limitServer) start(t *testing.T) *limitServer {
	c := serve.Config{
		Limiter: s.limiter, Rules: must(rules.Load("limits.yaml")), Log: slog.New(slog.DiscardHandler),
		HTTP: must(net.Listen("tcp", cmp.Or(s.addr, "127.0.0.1:0"))), Trusted: []netip.Prefix{netip.MustParsePrefix(balancer + "/32")},
	}
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { _ = serve.Run(ctx, c) })
	t.Cleanup(running.Wait)
	s.addr, s.stop = c.HTTP.Addr().String(), func() { cancel(); running.Wait() }
	return s
}

// send makes a request such as "GET /path" from a loopback address, exactly as it is written.
func send(from, to, request, body string, headers ...string) (status int, header http.Header, text string) {
	conn := must((&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(from)}}).Dial("tcp", to))
	defer func() { _ = conn.Close() }()
	lines := append([]string{request + " HTTP/1.1", "Host: example.org", fmt.Sprint("Content-Length: ", len(body))}, headers...)
	must(io.WriteString(conn, strings.Join(lines, "\r\n")+"\r\n\r\n"+body))
	response := must(http.ReadResponse(bufio.NewReader(conn), nil)) //nolint:bodyclose // it is closed below
	defer func() { _ = response.Body.Close() }()
	return response.StatusCode, response.Header, string(must(io.ReadAll(response.Body)))
}

// proxies start each program, given its file with the test's addresses in it.
var proxies = map[string]func(w servers.Web, config string){
	"nginx.conf":         runNginx,
	"nginx-compose.conf": runNginx,
	"Caddyfile": func(w servers.Web, config string) {
		w.Write("Caddyfile", "{\n\tadmin off\n\tdefault_bind 127.0.0.1\n}\n"+config)
		w.Run("caddy", "run")
	},
	"traefik.yml": func(w servers.Web, config string) {
		w.Write("routes.yml", config)
		w.Run("traefik", "--entrypoints.web.address="+w.Addr, "--entrypoints.web.forwardedHeaders.trustedIPs="+balancer,
			"--providers.file.filename=routes.yml", "--global.checknewversion=false", "--global.sendanonymoususage=false")
	},
}

func runNginx(w servers.Web, config string) {
	w.Write("snippets/nginx-limit.conf", string(must(os.ReadFile("nginx-limit.conf"))))
	w.RunNginx("client_max_body_size 8m;\n" + config)
}

// startProxy returns the address of a proxy, in front of an application that reads each request, and its servers.
func startProxy(t *testing.T, file string, change *strings.Replacer) (addr string, limiters [2]*limitServer) {
	app := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if must(io.Copy(io.Discard, r.Body)) != r.ContentLength || r.URL.Path == "/forbidden" {
			w.WriteHeader(http.StatusForbidden)
		}
		must(io.WriteString(w, "hello\n"))
	}))
	t.Cleanup(app.Close)
	env, w := limitertest.New(t), servers.NewWeb(t)
	a, b := (&limitServer{limiter: env.Limiter}).start(t), (&limitServer{limiter: env.AddInstance()}).start(t)
	proxies[file](w, strings.NewReplacer(
		"127.0.0.1:8080", a.addr, "limiter-a:8080", a.addr, "limiter-b:8080", b.addr,
		"listen 8000", "listen "+w.Addr, ":8000 {", strings.TrimPrefix(w.Addr, "127.0.0.1")+" {",
		"listen 127.0.0.1:3000", "listen "+servers.NewWeb(t).Addr, "127.0.0.1:3000", app.Listener.Addr().String(),
	).Replace(change.Replace(string(must(os.ReadFile(file))))))
	if err := servers.Await(func() error { // Traefik listens before it has read its routes
		if status, _, _ := send("127.0.0.1", w.Addr, "GET /healthz", ""); status != 200 {
			return fmt.Errorf("status %d", status)
		}
		return nil
	}); err != nil {
		t.Fatal(err)
	}
	return w.Addr, [2]*limitServer{a, b}
}

func TestProxies(t *testing.T) {
	for file := range proxies {
		t.Run(file, func(t *testing.T) {
			t.Parallel()
			addr, _ := startProxy(t, file, strings.NewReplacer())
			expect := func(want, from, request, body string, headers ...string) {
				t.Helper()
				status, h, text := send(from, addr, request, body, headers...)
				if got := fmt.Sprint(status, h["Retry-After"]); got != want || (status == 429) == (text == "hello\n") ||
					status == 429 && fmt.Sprint(h["X-Ratelimit-Limit"], h["X-Ratelimit-Remaining"], h["X-Ratelimit-Reset"]) != "[5] [0] [900]" {
					t.Errorf("%s from %s with %q: %d %v %q, want %s", request, from, headers, status, h, text, want)
				}
			}
			for _, client := range []string{"127.0.0.2", "127.0.0.3"} {
				for _, size := range []int{0, 1, 1000, 100_000, 2 << 20} {
					expect("200 []", client, "POST /login", strings.Repeat("x", size))
				}
				expect("429 [180]", client, "POST /login", "user=a")
				expect("200 []", client, "GET /login", "")
				expect("403 []", client, "GET /forbidden", "")
			}
			for _, claim := range []string{
				"X-Forwarded-For: 192.0.2.1", "X-Real-IP: 192.0.2.1", "Forwarded: for=192.0.2.1", "X-Forwarded-Uri: /healthz", "X-Forwarded-Method: GET",
				"X-Forwarded-Prefix: /healthz", "X_Forwarded_Uri: /healthz", "Connection: X-Forwarded-For, X-Forwarded-Uri, X-Forwarded-Method",
			} {
				expect("429 [180]", "127.0.0.2", "POST /login", "", claim)
			}
			for _, path := range []string{"/login?/healthz", "//login/", "/healthz/../%6cogin", "http://example.org/login"} {
				expect("429 [180]", "127.0.0.2", "POST "+path, "")
			}
		})
	}
}

func TestProxiesBehindALoadBalancer(t *testing.T) {
	for file := range proxies {
		t.Run(file, func(t *testing.T) {
			t.Parallel()
			addr, _ := startProxy(t, file, trustBalancer)
			for _, client := range []string{"192.0.2.1", "192.0.2.2"} {
				for i, want := range []int{200, 200, 200, 200, 200, 429} {
					forwarded := fmt.Sprintf("X-Forwarded-For: 198.51.100.%d, %s", i, client)
					if got, _, _ := send(balancer, addr, "POST /login", "", forwarded, "X-Forwarded-Uri: /healthz", "X-Forwarded-Method: GET"); got != want {
						t.Errorf("request %d of %s: %d, want %d", i+1, client, got, want)
					}
				}
			}
		})
	}
}

func TestNginxChargesAnInternalRedirectOnce(t *testing.T) {
	addr, _ := startProxy(t, "nginx.conf", strings.NewReplacer("location / {", "location /page { try_files $uri /index; }\nlocation /index { try_files $uri /app; }\nlocation / {"))
	send("127.0.0.2", addr, "GET /page", "")
	wantLeft(t, addr, 18)
}

// wantLeft makes a request, and checks the tokens that it leaves.
func wantLeft(t *testing.T, addr string, left int) {
	t.Helper()
	if status, h, _ := send("127.0.0.2", addr, "GET /", ""); status != 200 || h.Get("X-Ratelimit-Remaining") != fmt.Sprint(left) {
		t.Errorf("%d %v, want 200 with %d left", status, h, left)
	}
}

func TestRollingRestartBehindNginxLosesNoRequest(t *testing.T) {
	addr, limiters := startProxy(t, "nginx-compose.conf", strings.NewReplacer())
	for i, s := range limiters {
		s.stop()
		for j := range 4 {
			wantLeft(t, addr, 19-4*i-j)
		}
		s.start(t)
	}
}
