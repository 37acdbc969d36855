package grpclimit_test

import (
	"context"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	pb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/grpclimit"
	"github.com/tokenbucket/tokenbucket/limitertest"
)

func serve(t *testing.T, l *tokenbucket.Limiter, limit tokenbucket.Limit, opts ...grpclimit.Option) pb.HealthClient {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer(
		grpc.UnaryInterceptor(grpclimit.UnaryServerInterceptor(l, limit, opts...)),
		grpc.StreamInterceptor(grpclimit.StreamServerInterceptor(l, limit, opts...)))
	pb.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	conn, err := grpc.NewClient("passthrough:///"+listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return pb.NewHealthClient(conn)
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
	expect(t, unary(t.Context(), serve(t, env.Limiter, tokenbucket.Limit{})), "Internal")
	env.StopRedis()
	c := serve(t, env.Limiter, tokenbucket.PerHour(1))
	expect(t, unary(t.Context(), c), "Unavailable")
	expect(t, stream(t.Context(), c), "Unavailable")
}
