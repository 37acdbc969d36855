package main

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync"
	"time"

	"github.com/go-chi/httprate"
	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/httplimit"
	"github.com/tokenbucket/tokenbucket/rules"
)

var (
	middleware = contestant{"tokenbucket httplimit", func(_ redis.UniversalClient, q quota) (decide, func()) {
		l := must(tokenbucket.NewLocal())
		return through(httplimit.Middleware(l, q.limit())), func() { check(l.Close()) }
	}}

	httpRate = contestant{"go-chi/httprate", func(_ redis.UniversalClient, q quota) (decide, func()) {
		return through(httprate.LimitByIP(q.burst, time.Hour)), nothing //nolint:staticcheck // its key is the peer's address, as ours is
	}}
)

// underRules is the middleware with so many rules and overrides. One rule matches each request, and the last of its overrides.
func underRules(count, overrides int) contestant {
	return contestant{fmt.Sprintf("tokenbucket httplimit, %d rules and %d overrides", count, overrides), func(_ redis.UniversalClient, q quota) (decide, func()) {
		limits := []tokenbucket.Limit{q.limit()}
		api := rules.Rule{Name: "api", When: rules.Match{"path": {"/v1/*"}}, By: []string{"ip"}, Limits: []tokenbucket.Limit{tokenbucket.PerSecond(1)}}
		for i := range overrides {
			api.Overrides = append(api.Overrides, rules.Override{When: rules.Match{"tenant": {keyName(i)}}, Limits: limits})
		}
		var list []rules.Rule
		for i := range count - 1 {
			path := fmt.Sprintf("/service%d/items%s", i, []string{"", "/*"}[i%2])
			list = append(list, rules.Rule{Name: fmt.Sprint("r", i), When: rules.Match{"method": {"GET"}, "path": {path}}, By: api.By, Limits: limits})
		}
		l, tenant := must(tokenbucket.NewLocal()), keyName(overrides-1)
		mount := httplimit.Rules(l, must(rules.New(append(list, api)...)), httplimit.Attribute("tenant", func(*http.Request) string { return tenant }))
		return through(mount), func() { check(l.Close()) }
	}}
}

// An exchange is a request and a response writer that keeps only the headers and the status.
type exchange struct {
	request *http.Request
	header  http.Header
	status  int
}

func (e *exchange) Header() http.Header         { return e.header }
func (e *exchange) Write(p []byte) (int, error) { return len(p), nil }
func (e *exchange) WriteHeader(status int)      { e.status = status }

// through calls a middleware directly, from one address for each key.
func through(wrap func(http.Handler) http.Handler) decide {
	handler := wrap(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusOK) }))
	addrs := make([]string, 1<<16)
	for i := range addrs {
		addrs[i] = fmt.Sprintf("198.18.%d.%d:50000", i>>8, i&255)
	}
	exchanges := sync.Pool{New: func() any {
		return &exchange{request: httptest.NewRequest(http.MethodGet, "/v1/customers/42/invoices", nil), header: http.Header{}}
	}}
	return func(_ context.Context, key string) (bool, error) {
		e := exchanges.Get().(*exchange)
		defer exchanges.Put(e)
		clear(e.header)
		e.request.RemoteAddr = addrs[must(strconv.Atoi(key[len("user:"):]))]
		handler.ServeHTTP(e, e.request)
		return e.status == http.StatusOK, nil
	}
}
