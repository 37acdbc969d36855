// Package proxies tests the configurations beside it against the real programs.
package proxies

import (
	"bufio"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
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

// limitServer serves limits.yaml until the test ends, and returns its address.
func limitServer(t *testing.T, l *tokenbucket.Limiter) string {
	c := serve.Config{Limiter: l, Rules: must(rules.Load("limits.yaml")), Log: slog.New(slog.NewTextHandler(t.Output(), nil)), HTTP: must(net.Listen("tcp", "127.0.0.1:0"))}
	var running sync.WaitGroup
	running.Go(func() { _ = serve.Run(t.Context(), c) })
	t.Cleanup(running.Wait)
	return c.HTTP.Addr().String()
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
		w.Run("traefik", "--entrypoints.web.address="+w.Addr, "--providers.file.filename=routes.yml", "--global.checknewversion=false", "--global.sendanonymoususage=false")
	},
}

func runNginx(w servers.Web, config string) {
	w.Write("snippets/nginx-limit.conf", string(must(os.ReadFile("nginx-limit.conf"))))
	w.RunNginx("client_max_body_size 8m;\n" + config)
}

// startProxy returns the address of a proxy, in front of an application that reads each request.
func startProxy(t *testing.T, file string) string {
	app := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if must(io.Copy(io.Discard, r.Body)) != r.ContentLength || r.URL.Path == "/forbidden" {
			w.WriteHeader(http.StatusForbidden)
		}
		must(io.WriteString(w, "hello\n"))
	}))
	t.Cleanup(app.Close)
	env, w := limitertest.New(t), servers.NewWeb(t)
	a, b := limitServer(t, env.Limiter), limitServer(t, env.AddInstance())
	proxies[file](w, strings.NewReplacer(
		"127.0.0.1:8080", a, "limiter-a:8080", a, "limiter-b:8080", b,
		"listen 8000", "listen "+w.Addr, ":8000 {", strings.TrimPrefix(w.Addr, "127.0.0.1")+" {",
		"listen 127.0.0.1:3000", "listen "+servers.NewWeb(t).Addr, "127.0.0.1:3000", app.Listener.Addr().String(),
	).Replace(string(must(os.ReadFile(file)))))
	if err := servers.Await(func() error { // Traefik listens before it has read its routes
		if status, _, _ := send("127.0.0.1", w.Addr, "GET /healthz", ""); status != 200 {
			return fmt.Errorf("status %d", status)
		}
		return nil
	}); err != nil {
		t.Fatal(err)
	}
	return w.Addr
}

func TestProxies(t *testing.T) {
	for file := range proxies {
		t.Run(file, func(t *testing.T) {
			t.Parallel()
			addr := startProxy(t, file)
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
