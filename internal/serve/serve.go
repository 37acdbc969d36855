// Package serve answers rate-limit questions from proxies and from programs in other languages,
// over HTTP and over Envoy's gRPC protocol. Nothing that it offers can reset, grant or block.
package serve

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/adapter"
	"github.com/tokenbucket/tokenbucket/rules"
)

// What a caller may send. Envoy accepts 60 KB of headers, and several descriptors may repeat them.
const (
	maxMessage     = 1 << 20
	maxHeaders     = 64 << 10
	maxDescriptors = 64
	maxEntries     = 32
	maxStreams     = 1024            // on one connection
	patience       = 5 * time.Second // for a handshake, a whole request, or a request under way when the server stops
)

// Config is what [Run] needs.
type Config struct {
	Limiter *tokenbucket.Limiter
	Rules   *rules.Set
	Log     *slog.Logger

	HTTP, GRPC net.Listener // either may be nil
	TLS        *tls.Config  // nil for none

	Trusted    []netip.Prefix    // proxies that may come after the client in X-Forwarded-For
	Attributes map[string]string // the header in which /check finds each of the application's attributes
	Drain      time.Duration     // how long to go on answering once health checks fail
}

type server struct {
	Config
	health     *health.Server
	draining   atomic.Bool
	refusals   prometheus.Counter
	complaints *tokenbucket.Bucket
}

// Run serves until ctx ends or a listener fails. Then it drains, and closes the listeners.
func Run(ctx context.Context, c Config) error {
	s := &server{Config: c, health: health.NewServer()}
	s.refusals = prometheus.NewCounter(prometheus.CounterOpts{Name: "tokenbucket_refused_requests_total", Help: "Requests that the server refused as invalid."})
	s.complaints, _ = tokenbucket.NewBucket(tokenbucket.PerMinute(6)) // which is valid
	web, rpc := s.httpServer(), s.grpcServer()

	ended := make(chan error, 2)
	var running sync.WaitGroup
	defer running.Wait()
	if c.HTTP != nil {
		running.Go(func() { ended <- s.serveHTTP(web) })
	}
	if c.GRPC != nil {
		running.Go(func() { ended <- rpc.Serve(c.GRPC) })
	}
	defer s.stop(web, rpc)
	select {
	case err := <-ended:
		return err
	case <-ctx.Done():
	}
	s.Log.Info("draining", "for", c.Drain.String())
	s.draining.Store(true)
	s.health.Shutdown()
	time.Sleep(c.Drain) // load balancers go on sending for a while
	return nil
}

// stop lets the requests that are under way finish, and cuts off those that take too long.
func (s *server) stop(web *http.Server, rpc *grpc.Server) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	context.AfterFunc(ctx, rpc.Stop)
	var stopping sync.WaitGroup
	stopping.Go(rpc.GracefulStop)
	if web.Shutdown(ctx) != nil {
		_ = web.Close() // its listener is closed already
	}
	stopping.Wait()
}

// A refusal is a request that is wrong in itself. Its text quotes no value, which may be a secret.
type refusal string

func (r refusal) Error() string { return string(r) }

// A fault is who is to blame for an error.
type fault uint8

const (
	ours fault = iota
	callers
	nobodys // try later
)

// blame also counts and logs the error, since a proxy may let the request through and say nothing.
func (s *server) blame(ctx context.Context, err error) fault {
	if adapter.TryLater(ctx, err) {
		return nobodys
	}
	f, level, message := ours, slog.LevelError, "cannot decide a request"
	if _, refused := errors.AsType[refusal](err); refused || errors.Is(err, tokenbucket.ErrInvalid) {
		f, level, message = callers, slog.LevelWarn, "refused a request"
		s.refusals.Inc()
	}
	if s.complaints.Allow() {
		s.Log.Log(ctx, level, message, "error", err.Error())
	}
	return f
}
