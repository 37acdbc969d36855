// Package grpclimit limits the calls that a gRPC server accepts and a client makes.
//
// A denial is ResourceExhausted, with a RetryInfo detail unless no retry can succeed, and with the
// trailer grpc-retry-pushback-ms. A limiter that is unavailable or closed is Unavailable. Any other
// error is logged to [log/slog.Default] and is Internal. The constructors panic if every call would
// fail, as under an invalid limit.
package grpclimit

import (
	"context"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/adapter"
	"github.com/tokenbucket/tokenbucket/internal/keys"
	"github.com/tokenbucket/tokenbucket/rules"
)

const pushbackTrailer = "grpc-retry-pushback-ms"

type interceptor struct {
	adapter.Core[*call]
	namesRule bool // in a denial
}

func newInterceptor(l *tokenbucket.Limiter, label string, opt Option) *interceptor {
	i := &interceptor{}
	i.Scheme, i.Limiter = "grpc", l
	opt(i)
	i.Finish(label)
	return i
}

// UnaryServerInterceptor charges one token for each call, by default to the bucket of the peer's
// IP address, or its /64 for IPv6. Interceptors share buckets only if their limits are equal.
func UnaryServerInterceptor(l *tokenbucket.Limiter, limit tokenbucket.Limit, opts ...Option) grpc.UnaryServerInterceptor {
	return newInterceptor(l, "", Also(limit, opts...)).unary
}

// StreamServerInterceptor is [UnaryServerInterceptor] for streams. It charges for opening one, not for its messages.
func StreamServerInterceptor(l *tokenbucket.Limiter, limit tokenbucket.Limit, opts ...Option) grpc.StreamServerInterceptor {
	return newInterceptor(l, "", Also(limit, opts...)).stream
}

// MessageInterceptor charges for each message that a stream receives, on buckets of its own.
// A message that is denied is dropped, and RecvMsg returns the denial.
func MessageInterceptor(l *tokenbucket.Limiter, limit tokenbucket.Limit, opts ...Option) grpc.StreamServerInterceptor {
	i := newInterceptor(l, " messages", Also(limit, opts...))
	return func(srv any, stream grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) error {
		return next(srv, &limitedStream{stream, i, info.FullMethod})
	}
}

// Rules returns the options that put a server's calls, and the opening of its streams, under a rule set.
// A call's path and route are its full method name, its method is POST, and its headers are its metadata.
// The options that choose a key, a limit, a cost or a name are not for it.
func Rules(l *tokenbucket.Limiter, set *rules.Set, opts ...Option) []grpc.ServerOption {
	i := newInterceptor(l, "", func(i *interceptor) { i.Set, i.namesRule = set, true; i.apply(opts) })
	return []grpc.ServerOption{grpc.ChainUnaryInterceptor(i.unary), grpc.ChainStreamInterceptor(i.stream)}
}

func (i *interceptor) unary(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	ctx, err := i.admit(ctx, info.FullMethod)
	if err != nil {
		return nil, err
	}
	return next(ctx, req)
}

func (i *interceptor) stream(srv any, stream grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) error {
	ctx, err := i.admit(stream.Context(), info.FullMethod)
	if err != nil {
		return err
	}
	return next(srv, admittedStream{stream, ctx})
}

type admittedStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s admittedStream) Context() context.Context { return s.ctx }

type limitedStream struct {
	grpc.ServerStream
	interceptor *interceptor
	method      string
}

// RecvMsg charges after it has received, so that the end of a stream costs nothing.
func (s *limitedStream) RecvMsg(m any) error {
	if err := s.ServerStream.RecvMsg(m); err != nil {
		return err
	}
	_, err := s.interceptor.admit(s.Context(), s.method)
	return err
}

// admit returns the context for the handler, which carries the decision.
func (i *interceptor) admit(ctx context.Context, method string) (context.Context, error) {
	c := &call{ctx: ctx, method: method, interceptor: i}
	if i.Skips(c) {
		return ctx, nil
	}
	d := &c.decision
	err := i.Decide(ctx, &rules.Request{IP: i.Client(peerOf(ctx), c), Attributes: c}, d)
	switch {
	case err == nil && d.Allowed:
		return rules.NewContext(ctx, d), nil
	case err == nil:
		return ctx, i.denial(ctx, d)
	case ctx.Err() != nil:
		return ctx, status.FromContextError(ctx.Err()).Err()
	case i.Unavailable(ctx, err):
		return ctx, status.Error(codes.Unavailable, "rate limiter unavailable")
	}
	return ctx, status.Error(codes.Internal, "rate limiter failed")
}

func peerOf(ctx context.Context) netip.Addr {
	p, ok := peer.FromContext(ctx)
	if !ok || p.Addr == nil {
		return netip.Addr{}
	}
	if tcp, ok := p.Addr.(*net.TCPAddr); ok {
		return tcp.AddrPort().Addr().Unmap().WithZone("")
	}
	addr, _ := keys.ParseAddr(p.Addr.String())
	return addr
}

// denial tells the client when to retry in two ways, since grpc-go's own retries read only the trailer.
func (i *interceptor) denial(ctx context.Context, d *rules.Decision) error {
	message := "rate limit exceeded"
	if i.namesRule {
		message += ": " + d.DeniedBy
	}
	s, pushback := status.New(codes.ResourceExhausted, message), int64(-1)
	if retryAfter := d.Tightest().Result.RetryAfter; retryAfter != tokenbucket.Never {
		pushback = (retryAfter - 1).Milliseconds() + 1
		if detailed, err := s.WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(retryAfter)}); err == nil {
			s = detailed
		}
	}
	_ = grpc.SetTrailer(ctx, metadata.Pairs(pushbackTrailer, strconv.FormatInt(pushback, 10))) // it fails only outside a server
	return s.Err()
}

// A call is a gRPC call as rules see it.
type call struct {
	ctx         context.Context
	method      string
	interceptor *interceptor
	decision    rules.Decision
}

func (c *call) Header(name string) []string { return metadata.ValueFromIncomingContext(c.ctx, name) }

func (c *call) Attribute(name string) string {
	if f := c.interceptor.Defined(name); f != nil {
		return f(c)
	}
	header, isHeader := strings.CutPrefix(name, "header.")
	switch {
	case name == "method":
		return "POST"
	case name == "path" || name == "route":
		return c.method
	case name == "host" || header == "Host":
		header = ":authority"
	case !isHeader:
		return c.interceptor.Unknown(name)
	}
	if values := c.Header(header); len(values) > 0 {
		return values[0]
	}
	return ""
}
