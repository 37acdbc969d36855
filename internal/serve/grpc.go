package serve

import (
	"context"
	"time"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/tap"

	"github.com/tokenbucket/tokenbucket/rules"
)

func (s *server) grpcServer() *grpc.Server {
	opts := []grpc.ServerOption{
		grpc.MaxRecvMsgSize(maxMessage), grpc.MaxHeaderListSize(maxHeaders), grpc.MaxConcurrentStreams(maxStreams),
		grpc.ConnectionTimeout(patience), grpc.InTapHandle(withDeadline),
		grpc.NumStreamWorkers(256), // whose stacks have already grown; further calls get new goroutines
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: time.Minute}),
		// The default would hang up on a proxy that pings more often than every five minutes.
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}),
	}
	if s.TLS != nil {
		opts = append(opts, grpc.Creds(credentials.NewTLS(s.TLS)))
	}
	rpc := grpc.NewServer(opts...)
	rls.RegisterRateLimitServiceServer(rpc, s)
	grpc_health_v1.RegisterHealthServer(rpc, s.health)
	s.health.SetServingStatus(rls.RateLimitService_ServiceDesc.ServiceName, grpc_health_v1.HealthCheckResponse_SERVING)
	return rpc
}

// withDeadline ends a call whose message never arrives. An interceptor runs only after it has.
func withDeadline(ctx context.Context, call *tap.Info) (context.Context, error) {
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) <= patience || call.FullMethodName == grpc_health_v1.Health_Watch_FullMethodName {
		return ctx, nil
	}
	ctx, cancel := context.WithTimeout(ctx, patience) //nolint:gosec // gRPC cancels the parent when the call ends
	_ = cancel
	return ctx, nil
}

// ShouldRateLimit implements Envoy's rate limit service.
func (s *server) ShouldRateLimit(ctx context.Context, request *rls.RateLimitRequest) (*rls.RateLimitResponse, error) {
	response, err := s.decide(ctx, request, new(rules.Decision))
	switch {
	case err == nil:
		return response, nil
	case ctx.Err() != nil:
		return nil, status.FromContextError(ctx.Err()).Err()
	}
	switch s.blame(ctx, err) {
	case callers:
		return nil, status.Error(codes.InvalidArgument, err.Error())
	case nobodys:
		return nil, status.Error(codes.Unavailable, "rate limiter unavailable")
	default:
		return nil, status.Error(codes.Internal, "rate limiter failed")
	}
}
