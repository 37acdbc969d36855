// Package httplimit limits the requests that a net/http server accepts and a client sends.
package httplimit

import (
	"cmp"
	"context"
	"net/http"
	"strings"
	"sync"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/adapter"
	"github.com/tokenbucket/tokenbucket/internal/keys"
	"github.com/tokenbucket/tokenbucket/internal/tally"
	"github.com/tokenbucket/tokenbucket/rules"
)

type middleware struct {
	adapter.Core[*request]
	route       func(*http.Request) string
	denied      http.Handler
	failed      func(http.ResponseWriter, *http.Request, error)
	draft10     bool
	storeResult bool
	tally       *tally.Tally
}

// Middleware charges each request to a bucket, by default its client IP's, and answers 429 when
// that is empty. Responses carry X-RateLimit-Limit, -Remaining and -Reset, and a 429 Retry-After.
//
// When the limiter is unavailable or closed the answer is 503. Any other error is logged to
// [log/slog.Default] and answered with 500. It panics if every request would fail, as under an invalid limit.
func Middleware(l *tokenbucket.Limiter, limit tokenbucket.Limit, opts ...Option) func(http.Handler) http.Handler {
	m := &middleware{}
	m.Scheme, m.Limiter = "http", l
	Also(limit, opts...)(m)
	return m.finish()
}

// Rules is [Middleware] for a rule set. The options that choose a key, a limit, a cost or a name are not for it.
func Rules(l *tokenbucket.Limiter, set *rules.Set, opts ...Option) func(http.Handler) http.Handler {
	m := &middleware{}
	m.Scheme, m.Limiter, m.Set = "http", l, set
	m.apply(opts)
	return m.finish()
}

func (m *middleware) apply(opts []Option) {
	for _, opt := range opts {
		m.Need(opt != nil, "a list of options")
		opt(m)
	}
}

func (m *middleware) finish() func(http.Handler) http.Handler {
	if m.Finish(""); m.denied == nil {
		m.denied = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { refuse(w, http.StatusTooManyRequests) })
	}
	m.tally = tally.Of(m.Limiter)
	m.tally.Mounts.Add(1)
	return func(next http.Handler) http.Handler {
		m.tally.Mounts.Add(1)
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { m.serve(w, r, next) })
	}
}

// requests holds those whose decision no handler has been given.
var requests = sync.Pool{New: func() any { return new(request) }}

func (m *middleware) serve(w http.ResponseWriter, r *http.Request, next http.Handler) {
	req := requests.Get().(*request)
	req.Request, req.middleware, req.next = r, m, next
	if m.Skips(req) {
		req.release()
		next.ServeHTTP(w, r)
		return
	}
	preflight := r.Method == http.MethodOptions && r.Header.Get("Origin") != "" && r.Header.Get("Access-Control-Request-Method") != ""
	peer, _ := keys.ParseAddr(r.RemoteAddr)
	d := &req.decision
	if err := m.Decide(r.Context(), &rules.Request{IP: m.Client(peer, req), Attributes: req, Preflight: preflight}, d); err != nil {
		m.fail(w, r, err)
		return
	}
	out := newResponse(w, d)
	if m.draft10 {
		addDraft10Headers(w.Header(), d)
	}
	if !d.Allowed {
		next, out.status = m.denied, http.StatusTooManyRequests
	}
	// Copying the request is dear. A middleware that is alone on its limiter has no inner one to tell.
	if m.storeResult || m.tally.Mounts.Load() > 2 {
		serveWith(d, next, out, r)
	} else {
		req.release()
		next.ServeHTTP(out, r)
	}
	out.finish()
}

// serveWith gives a handler the decision in its context.
func serveWith(d *rules.Decision, h http.Handler, w http.ResponseWriter, r *http.Request) {
	inner := r.WithContext(rules.NewContext(r.Context(), d))
	defer func() { // outer middlewares log the one, and the server removes the other's files
		if inner.Pattern != r.Pattern || inner.MultipartForm != r.MultipartForm {
			r.Pattern, r.MultipartForm = inner.Pattern, inner.MultipartForm
		}
	}()
	h.ServeHTTP(w, inner)
}

func (m *middleware) fail(w http.ResponseWriter, r *http.Request, err error) {
	status := http.StatusInternalServerError
	if m.Unavailable(r.Context(), err) {
		status = http.StatusServiceUnavailable
	}
	if m.failed == nil {
		refuse(w, status)
		return
	}
	out := &response{ResponseWriter: w, status: status}
	m.failed(out, r, err)
	out.finish()
}

func refuse(w http.ResponseWriter, status int) { http.Error(w, http.StatusText(status), status) }

// A request is an HTTP request as rules see it.
type request struct {
	*http.Request
	middleware *middleware
	next       http.Handler
	decision   rules.Decision
}

func (r *request) release() {
	r.Request = nil
	requests.Put(r)
}

func (r *request) Header(name string) []string { return r.Request.Header[name] }

func (r *request) Attribute(name string) string {
	if f := r.middleware.Defined(name); f != nil {
		return f(r)
	}
	switch name {
	case "method":
		return r.Method
	case "host", "header.Host": // net/http moves this one out of the headers
		return r.Host
	case "path":
		return r.URL.EscapedPath()
	case "route":
		route, _ := r.route()
		return route
	}
	if header, ok := strings.CutPrefix(name, "header."); ok {
		return r.Request.Header.Get(header)
	}
	return r.middleware.Unknown(name)
}

// route returns the request's route, and whether a router has had its say.
func (r *request) route() (route string, routed bool) {
	if r.middleware.route != nil {
		route = r.middleware.route(r.Request)
		return route, route != ""
	}
	if mux, ok := r.next.(*http.ServeMux); ok {
		_, route = mux.Handler(r.Request)
		return route, true
	}
	return r.Pattern, r.Pattern != ""
}

// ResultFrom returns the middleware's decision on the request that ctx belongs to. Of several limits
// it is the one that the headers describe, or else an observed one. It reports false if no limit applied.
// It needs [StoreResult], [ObserveOnly] or [OnDenied] among the options, and so does
// [rules.FromContext], which returns the whole decision with the rule that denied.
func ResultFrom(ctx context.Context) (tokenbucket.Result, bool) {
	if d := rules.FromContext(ctx); d != nil {
		if c := cmp.Or(d.Tightest(), d.TightestObserved()); c != nil {
			return c.Result, true
		}
	}
	return tokenbucket.Result{}, false
}
