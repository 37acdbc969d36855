package serve_test

import (
	"context"
	"crypto/tls"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/serve"
	"github.com/tokenbucket/tokenbucket/internal/servers"
	"github.com/tokenbucket/tokenbucket/limitertest"
	"github.com/tokenbucket/tokenbucket/rules"
)

const file = `
rules:
  - {name: health, when: {path: /healthz}, exempt: true}
  - {name: login, when: {method: POST, path: /login}, by: [ip], limit: 2/15m}
  - {name: site, when: {host: shop.example}, by: [ip], limit: 3/h}
  - {name: search, when: {path: /search}, by: [header.x-api-key], cost: 5, limit: 20/min}
  - name: api
    when: {path: /v1/*}
    by: [tenant]
    limit: [10/s, 15/month]
    overrides:
      - {when: {tenant: free}, limit: unlimited}
      - {when: {plan: pro}, limit: 100/min}
  - {name: users, when: {domain: app}, by: [user], limit: 3/min}
  - {name: trial, when: {domain: app}, by: [user], limit: 1/h, observe: true}
`

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s = %v, want %v", what, got, want)
	}
}

func contains(t testing.TB, what, got, want string) {
	t.Helper()
	if !strings.Contains(got, want) {
		t.Errorf("%s lacks %q:\n%s", what, want, got)
	}
}

// A rig is a server and its clients, on a network in memory.
type rig struct {
	*testing.T
	config   serve.Config
	web, rpc *bufconn.Listener
	client   *http.Client
	base     string
	conn     *grpc.ClientConn
	log      lockedText
	stop     func() // returns once the server has
}

// relayed gives a server the deadlines of net.Pipe. One of bufconn's can fire after it has been
// cleared, and net/http then cancels the connection's next request.
type relayed struct{ net.Listener }

func (l relayed) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	server, relay := net.Pipe()
	forward := func(to, from net.Conn) { _, _ = io.Copy(to, from); _ = to.Close() }
	go forward(relay, conn)
	go forward(conn, relay)
	return server, nil
}

type lockedText struct {
	sync.Mutex
	text string
}

func (l *lockedText) Write(p []byte) (int, error) {
	l.Lock()
	defer l.Unlock()
	l.text += string(p)
	return len(p), nil
}

func (l *lockedText) String() string {
	l.Lock()
	defer l.Unlock()
	return l.text
}

// start fills in the rules, and a limiter on miniredis, unless c has them.
func start(t *testing.T, c serve.Config) *rig {
	r := &rig{T: t, web: bufconn.Listen(4 << 20), rpc: bufconn.Listen(4 << 20)}
	if c.Limiter == nil {
		c.Limiter = limitertest.New(t).Limiter
	}
	if c.Rules == nil {
		c.Rules = must(rules.Parse([]byte(file)))
	}
	c.HTTP, c.GRPC, c.Log = relayed{r.web}, r.rpc, slog.New(slog.NewTextHandler(&r.log, nil))
	r.config = c
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { equal(t, "Run", serve.Run(ctx, c), nil) })
	r.stop = func() { cancel(); running.Wait() }
	t.Cleanup(r.stop)
	r.connect(nil)
	return r
}

// startInBubble runs a test in fake time.
func startInBubble(t *testing.T, c serve.Config, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		c.Limiter = must(tokenbucket.NewLocal())
		defer c.Limiter.Close()
		r := start(t, c)
		defer r.stop()
		test(r)
	})
}

// connect replaces the clients.
func (r *rig) connect(secure *tls.Config) {
	creds := insecure.NewCredentials()
	if r.base = "http://127.0.0.1"; secure != nil {
		creds, r.base = credentials.NewTLS(secure), "https://127.0.0.1"
	}
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: secure,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return r.web.DialContext(ctx) }}}
	conn := must(grpc.NewClient("passthrough:///127.0.0.1", grpc.WithTransportCredentials(creds),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return r.rpc.DialContext(ctx) })))
	r.Cleanup(func() { client.CloseIdleConnections(); _ = conn.Close() })
	r.client, r.conn = client, conn
}

type answer struct {
	status int // 0 if there was no response
	header http.Header
	body   string
	closes bool
}

// do takes headers as "Name: value".
func (r *rig) do(method, path string, body io.Reader, headers ...string) answer {
	request := must(http.NewRequestWithContext(r.Context(), method, r.base+path, body))
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		request.Header.Add(name, value)
	}
	response, err := r.client.Do(request)
	if err != nil {
		return answer{body: err.Error()}
	}
	defer func() { _ = response.Body.Close() }()
	return answer{response.StatusCode, response.Header, string(must(io.ReadAll(response.Body))), response.Close}
}

func (r *rig) get(path string) answer { return r.do(http.MethodGet, path, nil) }

func (r *rig) health(service string) string {
	response, err := grpc_health_v1.NewHealthClient(r.conn).Check(r.Context(), &grpc_health_v1.HealthCheckRequest{Service: service})
	if err != nil {
		return status.Code(err).String()
	}
	return response.Status.String()
}

func TestOutage(t *testing.T) {
	for policy, want := range map[tokenbucket.Fallback][2]string{
		tokenbucket.FallbackAdaptive: {"OK", "OVER_LIMIT"}, tokenbucket.FailOpen: {"OK", "OK"}, tokenbucket.FailClosed: {"Unavailable", "Unavailable"},
	} {
		env := limitertest.New(t, tokenbucket.WithFallback(policy))
		r := start(t, serve.Config{Limiter: env.Limiter})
		env.StopRedis()
		for i := range 4 {
			equal(t, "verdict", r.verdict("user=a"), want[i/3])
		}
		equal(t, "/check", r.check("GET /v1/x", "192.0.2.1").status == 503, policy == tokenbucket.FailClosed)
		equal(t, "/json", r.post(`{"domain":"app","descriptors":[{"entries":[{"key":"user","value":"b"}]}]}`).status == 503, policy == tokenbucket.FailClosed)
		equal(t, "/healthz", r.get("/healthz").body, "ok, but Redis is away\n")
		equal(t, "gRPC health", r.health(""), "SERVING")
		contains(t, "/metrics", r.get("/metrics").body, "tokenbucket_fallback 1")
	}
}

func TestMetricsNameRulesAndNoClients(t *testing.T) {
	r := start(t, serve.Config{})
	for range 4 {
		r.verdict("user=s3cret")
	}
	r.verdict("ip=s3cret")
	metrics := r.get("/metrics").body
	for _, line := range []string{`{outcome="allowed",rule="users"} 3`, `{outcome="denied",rule="users"} 1`, `{outcome="would_deny",rule="trial"} 2`, "tokenbucket_refused_requests_total 1"} {
		contains(t, "/metrics", metrics, line)
	}
	contains(t, "the log", r.log.String(), "not an IP address")
	equal(t, "a value shows", strings.Contains(metrics+r.log.String(), "s3cret"), false)
}

func TestDraining(t *testing.T) {
	startInBubble(t, serve.Config{Drain: 2 * time.Second}, func(r *rig) {
		equal(r, "/healthz", r.get("/healthz").body, "ok\n")
		equal(r, "gRPC health", r.health("envoy.service.ratelimit.v3.RateLimitService"), "SERVING")
		var stopping sync.WaitGroup
		stopping.Go(r.stop)
		time.Sleep(time.Second)
		equal(r, "/healthz", r.get("/healthz").status, 503)
		equal(r, "gRPC health", r.health(""), "NOT_SERVING")
		equal(r, "verdict", r.verdict("user=a"), "OK")
		a := r.check("GET /", "192.0.2.1")
		equal(r, "/check passes and closes its connection", a.status == 200 && a.closes, true)

		body, rest := io.Pipe()
		time.AfterFunc(2*time.Second, func() {
			must(io.WriteString(rest, `{"domain":"app","descriptors":[{"entries":[{"key":"user","value":"a"}]}]}`))
			_ = rest.Close()
		})
		equal(r, "a request that was under way", r.do(http.MethodPost, "/json", body).status, 200)
		stopping.Wait()
		equal(r, "afterwards", r.get("/healthz").status, 0)
	})
}

func TestStoppingIsBounded(t *testing.T) {
	startInBubble(t, serve.Config{}, func(r *rig) {
		watch := must(grpc_health_v1.NewHealthClient(r.conn).Watch(r.Context(), &grpc_health_v1.HealthCheckRequest{}))
		must(watch.Recv())
		time.Sleep(time.Minute)
		began := time.Now()
		r.stop()
		equal(r, "the watch hears", must(watch.Recv()).Status.String(), "NOT_SERVING")
		equal(r, "time to stop", time.Since(began), 5*time.Second)
	})
}

func TestSlowClientsAreCutOff(t *testing.T) {
	raw := func(l *bufconn.Listener, text string) string {
		conn := must(l.Dial())
		must(io.WriteString(conn, text))
		reply, _ := io.ReadAll(conn)
		return string(reply)
	}
	for name, dawdle := range map[string]func(*rig){
		"HTTP headers": func(r *rig) { raw(r.web, "GET /check HTTP/1.1\r\n") },
		"HTTP body": func(r *rig) {
			contains(r, "reply", raw(r.web, "POST /json HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{"), "408 Request Timeout")
		},
		"gRPC handshake": func(r *rig) { raw(r.rpc, "PRI") },
		"gRPC message": func(r *rig) {
			stream := must(r.conn.NewStream(r.Context(), &grpc.StreamDesc{ClientStreams: true}, rls.RateLimitService_ShouldRateLimit_FullMethodName))
			equal(r, "code", status.Code(stream.RecvMsg(new(rls.RateLimitResponse))), codes.DeadlineExceeded)
		},
	} {
		startInBubble(t, serve.Config{}, func(r *rig) {
			began := time.Now()
			dawdle(r)
			equal(r, name+": patience", time.Since(began).Truncate(time.Second), 5*time.Second)
		})
	}
}

func TestTLS(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		server, client, stranger := filepath.Join(dir, "server"), filepath.Join(dir, "client"), filepath.Join(dir, "stranger")
		roots := must(servers.Certificate(server))
		must(servers.Certificate(client))
		must(servers.Certificate(stranger))
		l := must(tokenbucket.NewLocal())
		defer l.Close()
		r := start(t, serve.Config{Limiter: l, TLS: must(serve.LoadTLS(server, server, client, slog.New(slog.DiscardHandler)))})
		works := func(files ...string) bool {
			config := &tls.Config{RootCAs: roots}
			for _, file := range files {
				config.Certificates = append(config.Certificates, must(tls.LoadX509KeyPair(file, file)))
			}
			r.connect(config)
			overHTTP := r.get("/healthz").status == 200
			equal(t, "gRPC works as HTTP does", r.verdict("a=b") == "OK", overHTTP)
			return overHTTP
		}
		equal(t, "without TLS", r.get("/healthz").status != 200 && r.verdict("a=b") != "OK", true)
		equal(t, "with a certificate, another's and none", [3]bool{works(client), works(stranger), works()}, [3]bool{true, false, false})

		equal(t, "error", os.WriteFile(server, []byte("half"), 0o600), nil)
		time.Sleep(11 * time.Second)
		equal(t, "with a broken file", works(client), true)
		roots = must(servers.Certificate(server))
		time.Sleep(11 * time.Second)
		equal(t, "after a renewal", works(client), true)
	})
}
