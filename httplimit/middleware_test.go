package httplimit_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/httplimit"
	"github.com/tokenbucket/tokenbucket/limitertest"
)

var once = tokenbucket.PerHour(1)

// echo answers with the decision that it can see.
var echo = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
	result, ok := httplimit.ResultFrom(r.Context())
	_, _ = fmt.Fprint(w, ok, result.Allowed, result.Remaining)
})

// A call is a request: the peer's address, then lines such as "GET /a" or "Header: value".
type call []string

func (c call) to(h http.Handler) *httptest.ResponseRecorder {
	r := httptest.NewRequest(http.MethodGet, "/", nil)
	r.RemoteAddr = c[0]
	for _, line := range c[1:] {
		if path, ok := strings.CutPrefix(line, "GET "); ok {
			r.URL.Path = path
		} else if line == http.MethodOptions {
			r.Method = line
		} else if name, value, ok := strings.Cut(line, ": "); ok {
			r.Header.Add(name, value)
		}
	}
	w := httptest.NewRecorder()
	h.ServeHTTP(w, r)
	return w
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s = %v, want %v", what, got, want)
	}
}

func headers(w *httptest.ResponseRecorder, names ...string) string {
	var values []string
	for _, name := range names {
		values = append(values, strings.Join(w.Header().Values(name), ", "))
	}
	return fmt.Sprint(w.Code, " ", strings.Join(values, " / "))
}

func standard(w *httptest.ResponseRecorder) string {
	return headers(w, "X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset", "Retry-After")
}

func cost(r *http.Request) int64 {
	n, _ := strconv.ParseInt(r.Header.Get("Cost"), 10, 64)
	return n
}

func TestHeaders(t *testing.T) {
	env := limitertest.New(t)
	h := httplimit.Middleware(env.Limiter, tokenbucket.PerSecond(10).WithCapacity(20), httplimit.CostBy(cost))(echo)
	for _, step := range []struct{ cost, want string }{
		{"5", "200 20 / 15 / 1 / "}, {"15", "200 20 / 0 / 2 / "},
		{"8", "429 20 / 0 / 2 / 1"}, {"10", "429 20 / 0 / 2 / 1"}, {"15", "429 20 / 0 / 2 / 2"}, {"21", "429 20 / 0 / 2 / "},
	} {
		expect(t, "cost "+step.cost, standard(call{"192.0.2.1", "Cost: " + step.cost}.to(h)), step.want)
	}
}

func TestKeys(t *testing.T) {
	proxies := httplimit.TrustProxies(netip.MustParsePrefix("10.0.0.0/8"), netip.MustParsePrefix("::ffff:172.16.0.0/108"))
	user := httplimit.KeyBy(func(r *http.Request) string { return r.Header.Get("User") })
	const xff = "X-Forwarded-For: "
	// The calls in each group share a bucket, and no two groups do.
	for name, tc := range map[string]struct {
		opts   []httplimit.Option
		groups [][]call
	}{
		"address": {nil, [][]call{
			{{"192.0.2.1"}, {"192.0.2.1:5000"}, {"::ffff:192.0.2.1"}, {"64:ff9b::c000:201"}, {"[::ffff:192.0.2.1]:80"}, {"192.0.2.1:1", xff + "192.0.2.2"}},
			{{"192.0.2.2:5000"}, {"[64:ff9b::c000:202]:1"}, {"@", xff + "192.0.2.2"}},
			{{"2001:db8::1"}, {"[2001:db8::ffff:0:0:2]:443"}, {"[2001:DB8::3%eth0]:1"}, {"[2001:db8::4]"}},
			{{"2001:db8:0:1::1"}},
			{{"@"}, {""}},
		}},
		"proxies": {[]httplimit.Option{proxies}, [][]call{
			{
				{"203.0.113.7:1"}, {"10.0.0.1:1", xff + "198.51.100.9, 203.0.113.7:4000"}, {"172.16.0.1:1", xff + "203.0.113.7,10.1.1.1, "},
				{"[::ffff:10.0.0.1]:1", xff + "nonsense", xff + "203.0.113.7", xff + "10.2.2.2"},
				{"10.0.0.1:1", "X-Real-IP: 203.0.113.7"}, {"10.0.0.1:1", "X-Real-IP: 192.0.2.9", xff + "203.0.113.7"},
			},
			{{"198.51.100.9:1"}, {"198.51.100.9:1", xff + "203.0.113.7"}, {"198.51.100.9:1", xff + "10.0.0.1"}},
			{{"10.0.0.1:1"}, {"10.0.0.1:1", xff + "203.0.113.7, unknown"}, {"10.0.0.2:1", xff + "10.0.0.1"}},
		}},
		"a CDN's header": {[]httplimit.Option{proxies, httplimit.ClientHeader("cf-connecting-ip")}, [][]call{
			{{"203.0.113.7:1"}, {"10.0.0.1:1", "CF-Connecting-IP: 203.0.113.7", xff + "198.51.100.9"}},
			{{"198.51.100.9:1"}, {"198.51.100.9:1", "CF-Connecting-IP: 192.0.2.1"}},
			{{"10.0.0.1:1"}, {"10.0.0.1:1", xff + "192.0.2.1"}},
		}},
		"a credential": {[]httplimit.Option{httplimit.KeyByHeader("authorization")}, [][]call{
			{{"192.0.2.1", "Authorization: Bearer abc"}, {"192.0.2.2", "Authorization: bearer abc"}, {"192.0.2.3", "Authorization: Bearer  abc"}},
			{{"192.0.2.1", "Authorization: Bearer Abc"}},
		}},
		"header": {[]httplimit.Option{httplimit.KeyByHeader("x-api-key")}, [][]call{
			{{"192.0.2.1", "X-API-Key: a"}, {"192.0.2.2", "X-API-Key: a"}},
			{{"192.0.2.1"}, {"192.0.2.1", "X-API-Key: "}},
			{{"192.0.2.2"}},
			{{"192.0.2.1", "X-API-Key: 192.0.2.2"}},
			{{"192.0.2.1", "X-API-Key: " + strings.Repeat("a", 10_000)}},
		}},
		"route": {[]httplimit.Option{httplimit.KeyByRoute()}, [][]call{
			{{"192.0.2.1", "GET /items/1"}, {"192.0.2.2", "GET /items/2"}},
			{{"192.0.2.1", "GET /other"}},
		}},
		"function and route": {[]httplimit.Option{user, httplimit.KeyByRoute()}, [][]call{
			{{"192.0.2.1", "User: a", "GET /items/1"}, {"192.0.2.2", "User: a", "GET /items/2"}},
			{{"192.0.2.1", "User: a"}},
			{{"192.0.2.1"}},
			{{"192.0.2.2", "User: 192.0.2.1"}},
			{{"192.0.2.1", "User: a|:/"}},
			{{"192.0.2.1", "User: " + strings.Repeat("a", 10_000)}},
		}},
	} {
		t.Run(name, func(t *testing.T) {
			mux := http.NewServeMux()
			mux.Handle("/items/{id}", echo)
			mux.Handle("/", echo)
			h := httplimit.Middleware(limitertest.New(t).Limiter, once, tc.opts...)(mux)
			for _, group := range tc.groups {
				expect(t, fmt.Sprintf("first of %.40q", group[0]), group[0].to(h).Code, 200)
				for _, c := range group {
					expect(t, fmt.Sprintf("%.40q", c), c.to(h).Code, 429)
				}
			}
		})
	}
}

func TestSecretsAreHashed(t *testing.T) {
	var key string
	env := limitertest.New(t, tokenbucket.WithObserver(func(_ context.Context, e tokenbucket.Event) { key = e.Key }))
	call{"192.0.2.1", "Authorization: secret"}.to(httplimit.Middleware(env.Limiter, once, httplimit.KeyByHeader("Authorization"))(echo))
	expect(t, "key", key, "http|1/h|#2bb80d537b1da3e38bd30361aa855686")
}

func TestMiddlewaresDoNotShareByAccident(t *testing.T) {
	l, client := limitertest.New(t).Limiter, call{"192.0.2.1"}
	tier := func(n float64) httplimit.Option {
		return httplimit.LimitBy(func(*http.Request) tokenbucket.Limit { return tokenbucket.PerHour(n) })
	}
	for i, step := range []struct {
		limit tokenbucket.Limit
		opts  []httplimit.Option
		body  string
	}{
		{tokenbucket.PerHour(5), nil, "true true 4"},
		{tokenbucket.PerHour(9), nil, "true true 8"},
		{tokenbucket.PerHour(5), []httplimit.Option{tier(7)}, "true true 6"},
		{tokenbucket.PerHour(5), []httplimit.Option{httplimit.Named("login")}, "true true 4"},
		{tokenbucket.PerHour(9), []httplimit.Option{httplimit.Named("login")}, "true true 7"},
		{tokenbucket.PerHour(5), nil, "true true 3"},
	} {
		expect(t, fmt.Sprint("step ", i), client.to(httplimit.Middleware(l, step.limit, append(step.opts, httplimit.StoreResult())...)(echo)).Body.String(), step.body)
	}
}

func TestSeveralLimits(t *testing.T) {
	env := limitertest.New(t)
	h := httplimit.Middleware(env.Limiter, tokenbucket.PerMinute(2), httplimit.IETFDraft10Headers(),
		httplimit.Also(tokenbucket.PerHour(3), httplimit.KeyByRoute(), httplimit.Named("all")))(echo)
	a, b := call{"192.0.2.1"}, call{"192.0.2.2"}
	expect(t, "first", headers(a.to(h), "RateLimit-Policy", "RateLimit"), `200 "2/min";q=2;w=60, "all";q=3;w=3600 / "2/min";r=1;t=30, "all";r=2;t=1200`)
	a.to(h)
	env.Advance(10 * time.Second)
	expect(t, "denied by address", headers(a.to(h), "Retry-After", "RateLimit"), `429 20 / "2/min";r=0;t=20, "all";r=1;t=1190`)
	expect(t, "which charged nothing", standard(b.to(h)), "200 3 / 0 / 3590 / ")
	expect(t, "denied by route", standard(b.to(h)), "429 3 / 0 / 3590 / 1190")
}

func TestDenialOptions(t *testing.T) {
	teapot := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusTeapot) })
	for want, opt := range map[string]httplimit.Option{
		"418 3600 ":             httplimit.OnDenied(teapot),
		"429 3600 true false 0": httplimit.OnDenied(echo),
		"429 3600 ":             httplimit.OnDenied(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})),
		"200  true false 0":     httplimit.ObserveOnly(),
		"200  false false 0":    httplimit.Skip(func(r *http.Request) bool { return r.URL.Path == "/health" }),
	} {
		h := httplimit.Middleware(limitertest.New(t).Limiter, once, opt, httplimit.StoreResult())(echo)
		call{"192.0.2.1"}.to(h)
		w := call{"192.0.2.1", "GET /health"}.to(h)
		expect(t, "response", headers(w, "Retry-After")+" "+w.Body.String(), want)
	}
}

func TestErrors(t *testing.T) {
	log, env := captureLog(t), limitertest.New(t, tokenbucket.WithFallback(tokenbucket.FailClosed))
	answer := func(opts ...httplimit.Option) string {
		w := call{"192.0.2.1", "Cost: -1"}.to(httplimit.Middleware(env.Limiter, once, opts...)(echo))
		return fmt.Sprintf("%d %.11s", w.Code, w.Body)
	}
	hook := httplimit.OnError(func(w http.ResponseWriter, _ *http.Request, err error) { _, _ = fmt.Fprint(w, err) })
	expect(t, "an invalid cost", answer(httplimit.CostBy(cost)), "500 Internal Se")
	expect(t, "it is logged", strings.Contains(log.String(), "must not be negative"), true)
	expect(t, "with a hook", answer(httplimit.CostBy(cost), hook), "500 tokenbucket")
	env.StopRedis()
	expect(t, "Redis is away", answer(), "503 Service Una")
	expect(t, "with a hook", answer(hook), "503 tokenbucket")
	expect(t, "but only observed", answer(httplimit.ObserveOnly()), "200 false false")
}
