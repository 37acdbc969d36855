// Package httplimit limits the requests that a net/http server accepts and a client sends.
package httplimit

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"net/netip"
	"strconv"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/keys"
)

type middleware struct {
	limiter     *tokenbucket.Limiter
	rules       []*rule
	trusted     []netip.Prefix
	skip        func(*http.Request) bool
	denied      http.Handler
	observeOnly bool
	storeResult bool
	draft10     bool
	err         error // in the options
}

// A rule is one limit and how it applies to a request.
type rule struct {
	limit   tokenbucket.Limit
	text    string // of limit
	name    string
	place   string // tells it from the middleware's other unnamed rules
	parts   []part
	limitBy func(*http.Request) tokenbucket.Limit
	costBy  func(*http.Request) int64
}

// Middleware charges each request to a bucket, by default its client IP's, and answers 429 when
// that is empty. Responses carry X-RateLimit-Limit, -Remaining and -Reset, and a 429 Retry-After.
//
// When the limiter is unavailable or closed the answer is 503. Any other error, such as an
// invalid limit, is logged to [slog.Default] and answered with 500.
func Middleware(l *tokenbucket.Limiter, limit tokenbucket.Limit, opts ...Option) func(http.Handler) http.Handler {
	m := &middleware{limiter: l}
	m.add(limit, opts)
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { m.serve(w, r, next) })
	}
}

func (m *middleware) add(limit tokenbucket.Limit, opts []Option) {
	ru := &rule{limit: limit, text: limit.String()}
	if n := len(m.rules); n > 0 {
		ru.place = " #" + strconv.Itoa(n+1)
	}
	m.rules = append(m.rules, ru)
	for _, opt := range opts {
		opt(m, ru)
	}
	if len(ru.parts) == 0 {
		KeyByIP()(m, ru)
	}
}

func (m *middleware) serve(w http.ResponseWriter, r *http.Request, next http.Handler) {
	if m.skip != nil && m.skip(r) {
		next.ServeHTTP(w, r)
		return
	}
	var few [4]tokenbucket.Request
	reqs := few[:0]
	for _, ru := range m.rules {
		reqs = append(reqs, m.request(ru, r, next))
	}
	var one [1]tokenbucket.Result
	results, err := tokenbucket.Results(one[:]), m.err
	switch {
	case err != nil:
	case len(reqs) == 1:
		results[0], err = m.limiter.AllowN(r.Context(), reqs[0].Key, reqs[0].Limit, reqs[0].N)
	default:
		results, err = m.limiter.AllowAll(r.Context(), reqs...)
	}
	if err != nil {
		m.fail(w, r, next, err)
		return
	}

	i := tightest(results)
	if m.storeResult {
		r = r.WithContext(context.WithValue(r.Context(), resultKey{}, results[i]))
	}
	if !m.observeOnly && reqs[i].Limit != tokenbucket.Unlimited {
		setHeaders(w.Header(), reqs[i].Limit, results[i])
		if m.draft10 {
			m.setDraft10Headers(w.Header(), reqs, results)
		}
	}
	switch {
	case results[i].Allowed || m.observeOnly:
		next.ServeHTTP(w, r)
	case m.denied != nil:
		m.denied.ServeHTTP(w, r)
	default:
		refuse(w, http.StatusTooManyRequests)
	}
}

func (m *middleware) fail(w http.ResponseWriter, r *http.Request, next http.Handler, err error) {
	status := http.StatusServiceUnavailable
	if r.Context().Err() == nil && !errors.Is(err, tokenbucket.ErrUnavailable) && !errors.Is(err, tokenbucket.ErrClosed) {
		status = http.StatusInternalServerError
		slog.ErrorContext(r.Context(), "httplimit: cannot limit a request", "error", err)
	}
	if m.observeOnly {
		next.ServeHTTP(w, r)
	} else {
		refuse(w, status)
	}
}

func refuse(w http.ResponseWriter, status int) { http.Error(w, http.StatusText(status), status) }

// label names a rule's buckets under a limit.
func (ru *rule) label(limit tokenbucket.Limit) string {
	switch {
	case ru.name != "":
		return ru.name
	case limit == ru.limit:
		return ru.text + ru.place
	}
	return limit.String() + ru.place
}

func (m *middleware) request(ru *rule, r *http.Request, next http.Handler) tokenbucket.Request {
	req := tokenbucket.Request{Limit: ru.limit, N: 1}
	if ru.limitBy != nil {
		if limit := ru.limitBy(r); limit != (tokenbucket.Limit{}) {
			req.Limit = limit
		}
	}
	if ru.costBy != nil {
		req.N = ru.costBy(r)
	}
	key := append(append(make([]byte, 0, 96), "http"+keys.Separator...), ru.label(req.Limit)...)
	for _, p := range ru.parts {
		key = append(key, keys.Separator...)
		switch text := p.text(r, next); {
		case text == "":
			key = keys.AppendAddr(key, m.client(r))
		case p.secret:
			key = keys.AppendSecret(key, text)
		default:
			key = keys.AppendText(key, text)
		}
	}
	req.Key = string(key)
	return req
}

// client returns the nearest address that is not a trusted proxy's. Where the chain ends or is
// unreadable before that, it is the last proxy.
func (m *middleware) client(r *http.Request) netip.Addr {
	addr, _ := keys.ParseAddr(r.RemoteAddr)
	if keys.Within(addr, m.trusted) {
		addr, _ = keys.Forwarded(addr, r.Header["X-Forwarded-For"], m.trusted)
	}
	return addr
}

// tightest returns the result that matters most to the client: the longest wait, or else the fewest tokens.
func tightest(results tokenbucket.Results) int {
	best := 0
	for i, r := range results {
		if b := results[best]; r.RetryAfter > b.RetryAfter || r.RetryAfter == b.RetryAfter && r.Remaining < b.Remaining {
			best = i
		}
	}
	return best
}

type resultKey struct{}

// ResultFrom returns the middleware's decision on the request that ctx belongs to. Of several
// limits it is the one that the headers describe. It reports false for a request that was
// skipped, and unless [StoreResult], [ObserveOnly] or [OnDenied] is among the options.
func ResultFrom(ctx context.Context) (tokenbucket.Result, bool) {
	r, ok := ctx.Value(resultKey{}).(tokenbucket.Result)
	return r, ok
}
