package serve_test

import (
	"cmp"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"

	"github.com/tokenbucket/tokenbucket/httplimit"
	"github.com/tokenbucket/tokenbucket/internal/serve"
	"github.com/tokenbucket/tokenbucket/limitertest"
	"github.com/tokenbucket/tokenbucket/rules"
)

// check asks about a request such as "GET /path".
func (r *rig) check(request, client string, headers ...string) answer {
	method, uri, _ := strings.Cut(request, " ")
	return r.do(http.MethodGet, "/check", nil,
		append([]string{"X-Forwarded-Method: " + method, "X-Forwarded-Uri: " + uri, "X-Forwarded-Host: example.org", "X-Forwarded-For: " + client}, headers...)...)
}

func limitHeaders(h http.Header) string {
	return fmt.Sprint(h["X-Ratelimit-Limit"], h["X-Ratelimit-Remaining"], h["X-Ratelimit-Reset"], h["Retry-After"])
}

func TestCheck(t *testing.T) {
	r := start(t, serve.Config{Trusted: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}})
	for _, step := range []struct{ request, client, header, want string }{
		{"POST /login", "192.0.2.1", "", "200 [2] [1] [450] []"},
		{"post /a/..//%6cogin/?next=/x", "198.51.100.9, 192.0.2.1", "", "200 [2] [0] [900] []"},
		{"POST /login#x", "192.0.2.1, 10.1.1.1", "", "429 [2] [0] [900] [450]"},
		{"POST http://example.org/login", "::ffff:192.0.2.1", "X-Real-IP: 192.0.2.9", "429 [2] [0] [900] [450]"},
		{"POST /healthz", "192.0.2.1", "X-Forwarded-Uri: /login", "429 [2] [0] [900] [450]"},
		{"POST /login", "192.0.2.2", "", "200 [2] [1] [450] []"},
		{"GET /login", "192.0.2.1", "", "200 [] [] [] []"},
		{"GET /", "192.0.2.1", "X-Forwarded-Host: Shop.Example:443", "200 [3] [2] [1200] []"},
		{"GET /healthz", "192.0.2.1", "X-Forwarded-Host: shop.example", "200 [] [] [] []"},
		{"GET /search", "192.0.2.1", "X-Api-Key: k", "200 [20] [15] [15] []"},
		{"GET /search", "192.0.2.2", "X-Api-Key: k", "200 [20] [10] [30] []"},
	} {
		a := r.check(step.request, step.client, cmp.Or(step.header, "Accept: */*"))
		equal(t, fmt.Sprint(step), fmt.Sprint(a.status, " ", limitHeaders(a.header)), step.want)
	}
	preflight := r.check("OPTIONS /search", "192.0.2.1", "X-Api-Key: k", "Origin: https://a", "Access-Control-Request-Method: GET")
	equal(t, "a preflight's own bucket", preflight.header.Get("X-Ratelimit-Remaining"), "15")
	equal(t, "large headers", r.check("GET /", "192.0.2.1", "Cookie: "+strings.Repeat("a", 80_000)).status, 431)
}

func TestCheckNeedsOnlyTheHeadersThatRulesUse(t *testing.T) {
	a := start(t, serve.Config{}).do(http.MethodGet, "/check", nil, "X-Forwarded-Method: GET", "X-Forwarded-Host: a")
	equal(t, "answer", fmt.Sprint(a.status, " ", a.body), "400 the rules use path, and the proxy has sent no X-Forwarded-Uri\n")
	r := start(t, serve.Config{Rules: must(rules.Parse([]byte("rules: [{name: all, by: [ip], limit: 1/h}]")))})
	equal(t, "statuses", [2]int{r.get("/check").status, r.get("/check").status}, [2]int{200, 429})
}

func TestEveryWayInSharesBuckets(t *testing.T) {
	env := limitertest.New(t)
	r := start(t, serve.Config{Limiter: env.Limiter, Attributes: map[string]string{"tenant": "x-tenant"}})
	tenant := httplimit.Attribute("tenant", func(*http.Request) string { return "acme" })
	inGo := httplimit.Rules(env.AddInstance(), r.config.Rules, tenant)(http.NotFoundHandler())

	for path, left := range map[string][4]string{"/v1/x": {"9", "8", "7", "6"}, "/search": {"15", "10", "5", "0"}} {
		request, recorder := httptest.NewRequest(http.MethodGet, path, nil), httptest.NewRecorder()
		request.Header.Set("X-Api-Key", "k")
		inGo.ServeHTTP(recorder, request)
		entries := "path=" + path + " tenant=acme header.x-api-key=k"
		equal(t, "tokens left after Go, /check, /json and gRPC", [4]string{
			recorder.Header().Get("X-Ratelimit-Remaining"),
			r.check("GET "+path, "192.0.2.1", "X-Tenant: acme", "X-Api-Key: k").header.Get("X-Ratelimit-Remaining"),
			r.post(toJSON(ask(entries))).header.Get("X-Ratelimit-Remaining"),
			fmt.Sprint(must(r.call(ask(entries))).Statuses[0].LimitRemaining),
		}, left)
	}
}
