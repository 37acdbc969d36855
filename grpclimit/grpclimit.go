// Package grpclimit limits the calls that a gRPC server accepts.
//
// A denial is ResourceExhausted with a RetryInfo detail, unless no retry can succeed. A limiter
// that is unavailable or closed is Unavailable. Any other error, such as an invalid limit, is
// logged to [slog.Default] and is Internal.
package grpclimit

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/keys"
)

type interceptor struct {
	limiter *tokenbucket.Limiter
	limit   tokenbucket.Limit
	text    string // of limit
	keyBy   func(ctx context.Context, method string) string
	encode  func(key []byte, text string) []byte
	limitBy func(ctx context.Context, method string) tokenbucket.Limit
	skip    func(ctx context.Context, method string) bool
}

// An Option configures an interceptor. Functions receive the full method name.
type Option func(*interceptor)

// KeyBy keys by any text, which is readable in Redis. A call for which it is empty is keyed by IP.
func KeyBy(f func(ctx context.Context, method string) string) Option {
	return func(i *interceptor) { i.keyBy, i.encode = f, keys.AppendText }
}

// KeyByMetadata keys by a hash of a metadata value, such as an API key. A call without it is keyed
// by IP. A client can invent values, so authenticate first.
func KeyByMetadata(name string) Option {
	return func(i *interceptor) {
		i.encode = keys.AppendSecret
		i.keyBy = func(ctx context.Context, _ string) string {
			if values := metadata.ValueFromIncomingContext(ctx, name); len(values) > 0 {
				return values[0]
			}
			return ""
		}
	}
}

// LimitBy chooses each call's limit. The zero Limit stands for the default one.
func LimitBy(f func(ctx context.Context, method string) tokenbucket.Limit) Option {
	return func(i *interceptor) { i.limitBy = f }
}

// Skip passes calls for which f is true without a charge.
func Skip(f func(ctx context.Context, method string) bool) Option {
	return func(i *interceptor) { i.skip = f }
}

// UnaryServerInterceptor charges one token for each call, by default to the bucket of the peer's
// IP address, or its /64 for IPv6. Interceptors share buckets only if their limits are equal.
func UnaryServerInterceptor(l *tokenbucket.Limiter, limit tokenbucket.Limit, opts ...Option) grpc.UnaryServerInterceptor {
	i := newInterceptor(l, limit, opts)
	return func(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		if err := i.admit(ctx, info.FullMethod); err != nil {
			return nil, err
		}
		return next(ctx, req)
	}
}

// StreamServerInterceptor is [UnaryServerInterceptor] for streams. It charges for opening one, not for its messages.
func StreamServerInterceptor(l *tokenbucket.Limiter, limit tokenbucket.Limit, opts ...Option) grpc.StreamServerInterceptor {
	i := newInterceptor(l, limit, opts)
	return func(srv any, stream grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) error {
		if err := i.admit(stream.Context(), info.FullMethod); err != nil {
			return err
		}
		return next(srv, stream)
	}
}

func newInterceptor(l *tokenbucket.Limiter, limit tokenbucket.Limit, opts []Option) *interceptor {
	i := &interceptor{limiter: l, limit: limit, text: limit.String()}
	for _, opt := range opts {
		opt(i)
	}
	return i
}

func (i *interceptor) admit(ctx context.Context, method string) error {
	if i.skip != nil && i.skip(ctx, method) {
		return nil
	}
	limit, text := i.limit, i.text
	if i.limitBy != nil {
		if l := i.limitBy(ctx, method); l != (tokenbucket.Limit{}) && l != limit {
			limit, text = l, l.String()
		}
	}
	r, err := i.limiter.Allow(ctx, i.key(ctx, method, text), limit)
	switch {
	case err == nil && r.Allowed:
		return nil
	case err == nil:
		return denial(r)
	case ctx.Err() != nil:
		return status.FromContextError(ctx.Err()).Err()
	case errors.Is(err, tokenbucket.ErrUnavailable), errors.Is(err, tokenbucket.ErrClosed):
		return status.Error(codes.Unavailable, "rate limiter unavailable")
	}
	slog.ErrorContext(ctx, "grpclimit: cannot limit a call", "error", err)
	return status.Error(codes.Internal, "rate limiter failed")
}

func (i *interceptor) key(ctx context.Context, method, limit string) string {
	key := append(append(append(make([]byte, 0, 96), "grpc"+keys.Separator...), limit...), keys.Separator...)
	if i.keyBy != nil {
		if text := i.keyBy(ctx, method); text != "" {
			return string(i.encode(key, text))
		}
	}
	var addr netip.Addr
	if p, ok := peer.FromContext(ctx); ok && p.Addr != nil {
		addr, _ = keys.ParseAddr(p.Addr.String())
	}
	return string(keys.AppendAddr(key, addr))
}

func denial(r tokenbucket.Result) error {
	s := status.New(codes.ResourceExhausted, "rate limit exceeded")
	if r.RetryAfter != tokenbucket.Never {
		if detailed, err := s.WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(r.RetryAfter)}); err == nil {
			s = detailed
		}
	}
	return s.Err()
}
