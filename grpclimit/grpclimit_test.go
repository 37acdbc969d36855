package grpclimit_test

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	pb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection"
	reflectpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/grpclimit"
	"github.com/tokenbucket/tokenbucket/internal/servers"
	"github.com/tokenbucket/tokenbucket/limitertest"
	"github.com/tokenbucket/tokenbucket/rules"
)

// listen serves health checks and reflection, whose stream has messages in both directions.
func listen(t *testing.T, network, addr string, opts ...grpc.ServerOption) string {
	listener, err := net.Listen(network, addr)
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer(opts...)
	pb.RegisterHealthServer(server, health.NewServer())
	reflection.Register(server)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return listener.Addr().String()
}

func dial(t *testing.T, addr string, opts ...grpc.DialOption) *grpc.ClientConn {
	conn, err := grpc.NewClient("passthrough:///"+addr, append(opts, grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func limited(l *tokenbucket.Limiter, limit tokenbucket.Limit, opts ...grpclimit.Option) []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.ChainUnaryInterceptor(grpclimit.UnaryServerInterceptor(l, limit, opts...)),
		grpc.ChainStreamInterceptor(grpclimit.StreamServerInterceptor(l, limit, opts...)),
	}
}

func serveWith(t *testing.T, opts ...grpc.ServerOption) pb.HealthClient {
	return pb.NewHealthClient(dial(t, listen(t, "tcp", "127.0.0.1:0", opts...)))
}

func serve(t *testing.T, l *tokenbucket.Limiter, limit tokenbucket.Limit, opts ...grpclimit.Option) pb.HealthClient {
	return serveWith(t, limited(l, limit, opts...)...)
}

func unary(ctx context.Context, c pb.HealthClient) error {
	_, err := c.Check(ctx, &pb.HealthCheckRequest{})
	return err
}

func stream(ctx context.Context, c pb.HealthClient) error {
	s, err := c.Watch(ctx, &pb.HealthCheckRequest{})
	if err == nil {
		_, err = s.Recv()
	}
	return err
}

// expect compares a status's code, and any delay in it, with text.
func expect(t *testing.T, err error, want string) {
	t.Helper()
	got := status.Code(err).String()
	for _, detail := range status.Convert(err).Details() {
		got += fmt.Sprint(" ", detail.(*errdetails.RetryInfo).GetRetryDelay().AsDuration())
	}
	if got != want {
		t.Errorf("status = %s, want %s", got, want)
	}
}

func TestInstancesShareALimit(t *testing.T) {
	env, limit, ctx := limitertest.New(t), tokenbucket.PerMinute(2), t.Context()
	a, b := serve(t, env.Limiter, limit), serve(t, env.AddInstance(), limit)
	expect(t, unary(ctx, a), "OK")
	expect(t, stream(ctx, b), "OK")
	expect(t, stream(ctx, a), "ResourceExhausted 30s")
	env.Advance(20 * time.Second)
	expect(t, unary(ctx, b), "ResourceExhausted 10s")
	expect(t, unary(ctx, serve(t, env.Limiter, tokenbucket.PerMinute(3))), "OK")
	expect(t, unary(ctx, serve(t, env.Limiter, limit.WithCapacity(0.5))), "ResourceExhausted")
}

func TestOptions(t *testing.T) {
	var keys strings.Builder
	env := limitertest.New(t, tokenbucket.WithObserver(func(_ context.Context, e tokenbucket.Event) { keys.WriteString(e.Key + "\n") }))
	limit, ctx := tokenbucket.PerHour(1), t.Context()
	byKey := serve(t, env.Limiter, limit, grpclimit.KeyByMetadata("API-Key"),
		grpclimit.Skip(func(_ context.Context, method string) bool { return method == pb.Health_Watch_FullMethodName }))
	expect(t, unary(metadata.AppendToOutgoingContext(ctx, "api-key", "secret"), byKey), "OK")
	expect(t, unary(ctx, byKey), "OK")
	expect(t, stream(ctx, byKey), "OK")
	expect(t, unary(ctx, serve(t, env.Limiter, limit,
		grpclimit.KeyBy(func(_ context.Context, method string) string { return method }),
		grpclimit.LimitBy(func(context.Context, string) tokenbucket.Limit { return tokenbucket.PerDay(5) }))), "OK")
	if want := "grpc|1/h|#2bb80d537b1da3e38bd30361aa855686\ngrpc|1/h|127.0.0.1\ngrpc|5/day|:/grpc.health.v1.Health/Check\n"; keys.String() != want {
		t.Errorf("keys:\n%swant:\n%s", keys.String(), want)
	}
}

func TestErrors(t *testing.T) {
	env := limitertest.New(t, tokenbucket.WithFallback(tokenbucket.FailClosed))
	expect(t, unary(t.Context(), serve(t, env.Limiter, tokenbucket.Limit{}, grpclimit.LimitBy(func(context.Context, string) tokenbucket.Limit { return tokenbucket.Limit{} }))), "Internal")
	env.StopRedis()
	c := serve(t, env.Limiter, tokenbucket.PerHour(1))
	expect(t, unary(t.Context(), c), "Unavailable")
	expect(t, stream(t.Context(), c), "Unavailable")
}

func TestSeveralLimitsCostsAndObserving(t *testing.T) {
	l, ctx, hourly := limitertest.New(t).Limiter, t.Context(), tokenbucket.PerHour
	c := serveWith(t, append(limited(l, hourly(3)), limited(l, hourly(3), // stacked, so the first limit is charged once
		grpclimit.Also(hourly(1), grpclimit.ObserveOnly()),
		grpclimit.Also(hourly(10), grpclimit.Named("weight"), grpclimit.CostBy(func(context.Context, string) int64 { return 5 }),
			grpclimit.Skip(func(_ context.Context, method string) bool { return method == pb.Health_Watch_FullMethodName })))...)...)
	expect(t, stream(ctx, c), "OK")
	expect(t, unary(ctx, c), "OK")
	expect(t, unary(ctx, c), "OK")
	expect(t, unary(ctx, c), "ResourceExhausted 20m0s")
	if r, _ := l.Peek(ctx, "grpc|weight|127.0.0.1", hourly(10)); r.Remaining != 0 {
		t.Errorf("%d tokens are left under the name", r.Remaining)
	}
}

func TestPushbackTrailer(t *testing.T) {
	for limit, want := range map[tokenbucket.Limit]string{{Capacity: 1, Rate: 3, Per: time.Second}: "334", {Capacity: 0.5, Rate: 1, Per: time.Second}: "-1"} {
		c, trailer := serve(t, limitertest.New(t).Limiter, limit), metadata.MD{}
		for range 2 {
			_, _ = c.Check(t.Context(), &pb.HealthCheckRequest{}, grpc.Trailer(&trailer))
		}
		if got := strings.Join(trailer.Get("grpc-retry-pushback-ms"), ","); got != want {
			t.Errorf("pushback = %s, want %s", got, want)
		}
	}
}

func TestRuleSet(t *testing.T) {
	set, err := rules.Parse([]byte(`rules: [{name: checks, when: {path: /grpc.health.v1.Health/*, header.X-Plan: free, host: 127.0.0.1}, by: [tenant], limit: 2/h}]`))
	if err != nil {
		t.Fatal(err)
	}
	c := serveWith(t, grpclimit.Rules(limitertest.New(t).Limiter, set, grpclimit.Attribute("tenant", func(ctx context.Context, _ string) string {
		return metadata.ValueFromIncomingContext(ctx, "tenant")[0]
	}))...)
	as := func(tenant, plan string) context.Context {
		return metadata.AppendToOutgoingContext(t.Context(), "tenant", tenant, "x-plan", plan)
	}
	expect(t, unary(as("a", "free"), c), "OK")
	expect(t, stream(as("a", "free"), c), "OK")
	expect(t, unary(as("a", "free"), c), "ResourceExhausted 30m0s")
	if got := status.Convert(stream(as("a", "free"), c)).Message(); got != "rate limit exceeded: checks" {
		t.Errorf("the message %q does not name the rule", got)
	}
	expect(t, unary(as("a", "pro"), c), "OK")
	expect(t, unary(as("b", "free"), c), "OK")
}

func TestStreamMessages(t *testing.T) {
	l, limit := limitertest.New(t).Limiter, tokenbucket.PerMinute(2)
	addr := listen(t, "tcp", "127.0.0.1:0", append(limited(l, limit), grpc.ChainStreamInterceptor(grpclimit.MessageInterceptor(l, limit)))...)
	s, err := reflectpb.NewServerReflectionClient(dial(t, addr)).ServerReflectionInfo(t.Context())
	expect(t, err, "OK")
	for _, want := range []string{"OK", "OK", "ResourceExhausted 30s"} {
		expect(t, s.Send(&reflectpb.ServerReflectionRequest{MessageRequest: &reflectpb.ServerReflectionRequest_ListServices{}}), "OK")
		_, err = s.Recv()
		expect(t, err, want)
	}
}

func TestClientsWaitAndObey(t *testing.T) {
	for _, call := range []func(context.Context, pb.HealthClient) error{unary, stream} {
		env, ctx := limitertest.New(t), t.Context()
		addr := listen(t, "tcp", "127.0.0.1:0", limited(limitertest.New(t).Limiter, tokenbucket.PerMinute(2))...)
		c := pb.NewHealthClient(dial(t, addr,
			grpc.WithUnaryInterceptor(grpclimit.UnaryClientInterceptor(env.Limiter, "out", tokenbucket.PerMinute(6).WithCapacity(1))),
			grpc.WithStreamInterceptor(grpclimit.StreamClientInterceptor(env.Limiter, "out", tokenbucket.PerMinute(6).WithCapacity(1)))))
		expect(t, call(ctx, c), "OK")
		hurried, cancel := context.WithTimeout(ctx, 5*time.Second)
		expect(t, call(hurried, c), "DeadlineExceeded")
		cancel()
		for _, want := range []string{"OK", "ResourceExhausted 30s"} {
			done := make(chan error)
			go func() { done <- call(ctx, c) }()
			env.AwaitWaiters(1)
			env.Advance(10 * time.Second)
			expect(t, <-done, want)
		}
		if paused, _ := env.PausedFor(ctx, "out"); paused != 30*time.Second {
			t.Errorf("paused for %v", paused)
		}
	}
}

func TestFiveClientsBehindNginxAreFive(t *testing.T) {
	loopback := grpclimit.TrustProxies(netip.MustParsePrefix("127.0.0.1/32"))
	for directive, opts := range map[string][]grpclimit.Option{
		"X-Forwarded-For $proxy_add_x_forwarded_for": {loopback},
		"X-Real-IP $remote_addr":                     {loopback, grpclimit.ClientHeader("x-real-ip")},
	} {
		for network, addr := range map[string]string{"tcp": "127.0.0.1:0", "unix": filepath.Join(t.TempDir(), "s")} {
			upstream := listen(t, network, addr, limited(limitertest.New(t).Limiter, tokenbucket.PerHour(1), opts...)...)
			if network == "unix" {
				upstream = "unix:" + upstream
			}
			front := servers.Nginx(t, "http2", fmt.Sprintf("location / { grpc_pass %s; grpc_set_header %s; }", upstream, directive))
			for client := range byte(5) {
				from := &net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2+client)}}
				c := pb.NewHealthClient(dial(t, front, grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
					return from.DialContext(ctx, "tcp", addr)
				})))
				expect(t, unary(t.Context(), c), "OK")
				expect(t, unary(metadata.AppendToOutgoingContext(t.Context(), "x-forwarded-for", "192.0.2.1"), c), "ResourceExhausted 1h0m0s")
			}
		}
	}
}
