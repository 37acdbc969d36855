package serve

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"time"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/tokenbucket/tokenbucket/internal/adapter"
	"github.com/tokenbucket/tokenbucket/promlimit"
	"github.com/tokenbucket/tokenbucket/rules"
)

// idleTime is longer than proxies keep an idle connection, so that they are the ones to close it.
const idleTime = 3 * time.Minute

func (s *server) httpServer() *http.Server {
	registry := prometheus.NewRegistry()
	registry.MustRegister(promlimit.NewCollector(s.Limiter), s.refusals,
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	mux := http.NewServeMux()
	mux.Handle("/check", s.check())
	mux.HandleFunc("POST /json", s.json)
	mux.HandleFunc("GET /healthz", s.healthz)
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	return &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if s.draining.Load() { // closing an idle connection could race with its next request
				w.Header().Set("Connection", "close")
			}
			mux.ServeHTTP(w, r)
		}),
		TLSConfig: s.TLS.Clone(), MaxHeaderBytes: maxHeaders,
		ReadTimeout: patience, WriteTimeout: 2 * patience, IdleTimeout: idleTime,
		ErrorLog: slog.NewLogLogger(s.Log.Handler(), slog.LevelWarn),
	}
}

func (s *server) serveHTTP(web *http.Server) error {
	if s.TLS != nil {
		return web.ServeTLS(s.HTTP, "", "")
	}
	return web.Serve(s.HTTP)
}

// healthz passes in an outage of Redis, which every server shares and no restart would cure.
func (s *server) healthz(w http.ResponseWriter, _ *http.Request) {
	switch {
	case s.draining.Load():
		http.Error(w, "draining", http.StatusServiceUnavailable)
	case s.Limiter.Stats().InFallback:
		_, _ = io.WriteString(w, "ok, but Redis is away\n")
	default:
		_, _ = io.WriteString(w, "ok\n")
	}
}

// json is the gRPC call, with both messages in protobuf's JSON form.
func (s *server) json(w http.ResponseWriter, r *http.Request) {
	var request rls.RateLimitRequest
	if !s.readJSON(w, r, &request) {
		return
	}
	var d rules.Decision
	response, err := s.decide(r.Context(), &request, &d)
	var body []byte
	if err == nil {
		body, err = protojson.Marshal(response)
	}
	if err != nil {
		s.fail(w, r, err)
		return
	}
	adapter.SetHeaders(w.Header(), new([3]string), &d)
	if w.Header().Set("Content-Type", "application/json"); !d.Allowed {
		w.WriteHeader(http.StatusTooManyRequests)
	}
	_, _ = w.Write(append(body, '\n'))
}

// readJSON reports false if it has refused the request.
func (s *server) readJSON(w http.ResponseWriter, r *http.Request, into *rls.RateLimitRequest) bool {
	var body []byte
	var err error
	if r.ContentLength <= maxMessage {
		body, err = io.ReadAll(http.MaxBytesReader(w, r.Body, maxMessage))
	}
	if err == nil {
		err = protojson.Unmarshal(bytes.TrimPrefix(body, []byte("\uFEFF")), into)
	}
	_, tooLarge := errors.AsType[*http.MaxBytesError](err)
	switch slow, _ := errors.AsType[net.Error](err); {
	case err == nil:
		return true
	case tooLarge || r.ContentLength > maxMessage:
		http.Error(w, fmt.Sprintf("the body is over %d bytes", maxMessage), http.StatusRequestEntityTooLarge)
	case slow != nil && slow.Timeout():
		http.Error(w, fmt.Sprintf("the request took over %v to arrive", patience), http.StatusRequestTimeout)
	default: // not logged, since it may quote the body
		http.Error(w, "the body is not a RateLimitRequest in JSON: "+err.Error(), http.StatusBadRequest)
	}
	s.refusals.Inc()
	return false
}

func (s *server) fail(w http.ResponseWriter, r *http.Request, err error) {
	switch s.blame(r.Context(), err) {
	case callers:
		http.Error(w, err.Error(), http.StatusBadRequest)
	case nobodys:
		http.Error(w, "rate limiter unavailable", http.StatusServiceUnavailable)
	case ours:
		http.Error(w, "rate limiter failed", http.StatusInternalServerError)
	}
}
