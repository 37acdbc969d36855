package httplimit_test

// Options and middlewares together.

import (
	"bufio"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/httplimit"
	"github.com/tokenbucket/tokenbucket/limitertest"
	"github.com/tokenbucket/tokenbucket/rules"
)

var hourly = tokenbucket.PerHour

// passed counts how many of n such calls get a 200.
func (c call) passed(n int, h http.Handler) (count int) {
	for range n {
		if c.to(h).Code == http.StatusOK {
			count++
		}
	}
	return count
}

func skipPath(path string) httplimit.Option {
	return httplimit.Skip(func(r *http.Request) bool { return r.URL.Path == path })
}

func TestOptionsInsideAlsoStayThere(t *testing.T) {
	for name, c := range map[string]struct {
		opts []httplimit.Option
		want [3]int // of 6 calls to each of /a, /b and /c
	}{
		"ObserveOnly":         {[]httplimit.Option{httplimit.Also(once, httplimit.ObserveOnly())}, [3]int{3, 3, 3}},
		"Skip":                {[]httplimit.Option{httplimit.Also(once, skipPath("/a"), skipPath("/b"))}, [3]int{3, 3, 1}},
		"two Skips around it": {[]httplimit.Option{skipPath("/a"), httplimit.Also(once), skipPath("/b")}, [3]int{6, 6, 1}},
		"ObserveOnly outside": {[]httplimit.Option{httplimit.Also(once), httplimit.ObserveOnly()}, [3]int{6, 6, 6}},
	} {
		h := httplimit.Middleware(limitertest.New(t).Limiter, hourly(3), c.opts...)(echo)
		for i, path := range []string{"/a", "/b", "/c"} {
			expect(t, name+" on "+path, call{fmt.Sprint("192.0.2.", i), "GET " + path}.passed(6, h), c.want[i])
		}
	}
}

func TestStackedMiddlewares(t *testing.T) {
	l := limitertest.New(t).Limiter
	limit := func(n float64, opts ...httplimit.Option) func(http.Handler) http.Handler {
		return httplimit.Middleware(l, hourly(n), opts...)
	}
	hidingTheWriter := func(next http.Handler) http.Handler { return http.TimeoutHandler(next, 1<<50, "") }
	ten, client := limit(10), call{"192.0.2.1"}
	expect(t, "under two equal limits", client.passed(15, ten(hidingTheWriter(limit(10)(ten(echo))))), 10)
	expect(t, "under an observed and an enforced one", client.passed(15, limit(5, httplimit.ObserveOnly())(limit(5)(echo))), 5)
	client.passed(6, limit(6, httplimit.ObserveOnly())(echo))
	expect(t, "after an observed one elsewhere", client.passed(15, limit(6)(echo)), 6)

	upstream := httptest.NewServer(httplimit.Middleware(limitertest.New(t).Limiter, hourly(3))(echo))
	defer upstream.Close()
	target, _ := url.Parse(upstream.URL)
	proxy := httputil.NewSingleHostReverseProxy(target)
	for i, step := range []struct {
		h    http.Handler
		want string
	}{
		{limit(2)(limit(100)(echo)), "200 2 / 1 / 1800 / "}, {limit(100)(limit(2)(echo)), "200 2 / 1 / 1800 / "},
		{limit(2)(limit(100)(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))), "200 2 / 1 / 1800 / "},
		{limit(2)(proxy), "200 2 / 1 / 1800 / "}, {limit(100)(proxy), "200 3 / 1 / 2400 / "}, {limit(100)(proxy), "200 3 / 0 / 3600 / "},
		{limit(1)(proxy), "429 3 / 0 / 3600 / 1200"},
	} {
		expect(t, fmt.Sprint("step ", i), standard(call{fmt.Sprint("198.51.100.", i)}.to(step.h)), step.want)
	}
}

func TestUnknownRouteGivesNoNewBuckets(t *testing.T) {
	mux := http.NewServeMux()
	mux.Handle("/users/{id}", echo)
	mux.Handle("/dirs/{id}/", echo) // to which /dirs/1 is redirected
	wrapped := http.HandlerFunc(mux.ServeHTTP)
	for name, c := range map[string]struct {
		next http.Handler
		path string
		opt  httplimit.Option
		want int
	}{
		"a wrapped ServeMux": {wrapped, "/users/%d", httplimit.KeyByRoute(), 3},
		"redirects":          {mux, "/dirs/%d", httplimit.KeyByRoute(), 3},
		"no such page":       {mux, "/%d", httplimit.KeyByRoute(), 3},
		"by path":            {wrapped, "/users/%d", httplimit.KeyByPath(), 50},
		"one path respelled": {echo, "/%d/../a", httplimit.KeyByPath(), 3},
	} {
		h, served := httplimit.Middleware(limitertest.New(t).Limiter, hourly(3), c.opt)(c.next), 0
		for i := range 50 {
			if (call{"192.0.2.1", "GET " + fmt.Sprintf(c.path, i)}).to(h).Code != http.StatusTooManyRequests {
				served++
			}
		}
		expect(t, name, served, c.want)
	}
}

func TestPreflightsHaveABucketOfTheirOwn(t *testing.T) {
	h := httplimit.Middleware(limitertest.New(t).Limiter, hourly(10))(echo)
	preflight := call{"192.0.2.1", "OPTIONS", "Origin: https://example.org", "Access-Control-Request-Method: PUT"}
	for range 10 {
		expect(t, "a preflight and its call", preflight.passed(1, h)+call{"192.0.2.1"}.passed(1, h), 2)
	}
	expect(t, "further preflights", preflight.passed(5, h), 0)
}

func captureLog(t *testing.T) *strings.Builder {
	log, old := new(strings.Builder), slog.Default()
	t.Cleanup(func() { slog.SetDefault(old) })
	slog.SetDefault(slog.New(slog.NewTextHandler(log, nil)))
	return log
}

func TestUntrustedProxyIsLoggedOnce(t *testing.T) {
	log, h := captureLog(t), httplimit.Middleware(limitertest.New(t).Limiter, once)(echo)
	call{"192.0.2.1:1", "X-Forwarded-For: 203.0.113.7"}.passed(30, h)
	call{"10.0.0.1:1"}.passed(30, h)
	expect(t, "the log", log.String(), "")
	call{"10.0.0.1:1", "X-Real-IP: 203.0.113.7"}.passed(30, h)
	expect(t, "warnings", strings.Count(log.String(), "TrustProxies"), 1)
}

func TestRuleSet(t *testing.T) {
	set, err := rules.Parse([]byte(`rules:
  - {name: health, when: {path: /healthz}, exempt: true}
  - {name: tenant, when: {method: get, host: example.com}, by: [tenant, route], limit: [2/h, 9/day]}
  - {name: slip, when: {tenat: acme}, limit: 1/h}`))
	expect(t, "error", err, nil)
	mux, log := http.NewServeMux(), captureLog(t)
	mux.Handle("/{page}", echo)
	h := httplimit.Rules(limitertest.New(t).Limiter, set, httplimit.IETFDraft10Headers(),
		httplimit.Attribute("tenant", func(r *http.Request) string { return r.Header.Get("Tenant") }),
		httplimit.OnDenied(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.WriteString(w, rules.FromContext(r.Context()).DeniedBy)
		})))(mux)
	expect(t, "exempt", standard(call{"192.0.2.1", "GET /healthz"}.to(h)), "200  /  /  / ")
	expect(t, "policies", headers(call{"192.0.2.1", "GET /a", "Tenant: acme"}.to(h), "RateLimit-Policy"), `200 "tenant/h";q=2;w=3600, "tenant/day";q=9;w=86400`)
	expect(t, "passed", call{"192.0.2.2", "GET /b", "Tenant: acme"}.passed(3, h), 1)
	w := call{"192.0.2.3", "GET /c", "Tenant: acme"}.to(h)
	expect(t, "denial", standard(w)+" "+w.Body.String(), "429 2 / 0 / 3600 / 1800 tenant")
	expect(t, "warnings of the misspelt attribute", strings.Count(log.String(), "tenat"), 1)
}

func TestHopelessConfigurationFailsAtOnce(t *testing.T) {
	l := limitertest.New(t).Limiter
	set, _ := rules.New()
	for want, construct := range map[string]func(){
		"capacity must be": func() { httplimit.Middleware(l, tokenbucket.Limit{}) },
		"period must be":   func() { httplimit.Middleware(l, once, httplimit.Also(tokenbucket.Limit{Capacity: 1})) },
		"a name must":      func() { httplimit.Middleware(l, once, httplimit.Named("a\r\nb")) },
		"its own name": func() {
			httplimit.Middleware(l, once, httplimit.Named("a"), httplimit.Also(hourly(2), httplimit.Named("a")))
		},
		"the limiter":       func() { httplimit.Middleware(nil, once) },
		"the rules":         func() { httplimit.Rules(l, nil) },
		"CostBy must not":   func() { httplimit.Middleware(l, once, httplimit.CostBy(nil)) },
		"say it in a rule":  func() { httplimit.Rules(l, set, httplimit.KeyByIP()) },
		"key must be 1 to ": func() { httplimit.Transport(l, "", once, nil) },
	} {
		func() {
			defer func() {
				if got := fmt.Sprint(recover()); !strings.Contains(got, want) {
					t.Errorf("panic = %s, want it to say %s", got, want)
				}
			}()
			construct()
		}()
	}
}

func TestHandlersKeepTheirWritersAbilities(t *testing.T) {
	server := httptest.NewServer(httplimit.Middleware(limitertest.New(t).Limiter, hourly(9))(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/hijack" {
			conn, _, _ := w.(http.Hijacker).Hijack()
			_, _ = io.WriteString(conn, "HTTP/1.0 200 OK\r\n\r\nline\n")
			_ = conn.Close()
			return
		}
		_, _ = io.Copy(w, io.LimitReader(strings.NewReader("line\n"), 5))
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	})))
	defer server.Close()
	for _, path := range []string{"/hijack", "/stream"} {
		resp, err := server.Client().Get(server.URL + path)
		if err != nil {
			t.Fatal(err)
		}
		line, _ := bufio.NewReader(resp.Body).ReadString('\n')
		expect(t, path, line, "line\n")
		_ = resp.Body.Close()
	}
}
