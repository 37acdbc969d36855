package grpclimit

import (
	"context"
	"errors"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/adapter"
)

type client struct {
	adapter.Outbound
	key string
}

func newClient(l *tokenbucket.Limiter, key string, limit tokenbucket.Limit) *client {
	c := &client{adapter.Outbound{Limiter: l, Limit: limit}, key}
	if err := c.Check(key); err != nil {
		panic(err)
	}
	return c
}

// UnaryClientInterceptor waits for a token from key's bucket before each call, as [tokenbucket.Limiter.Wait]
// does. A ResourceExhausted with a RetryInfo pauses the key on every instance, for that long but at most
// ten minutes. That error is returned, not retried.
func UnaryClientInterceptor(l *tokenbucket.Limiter, key string, limit tokenbucket.Limit) grpc.UnaryClientInterceptor {
	c := newClient(l, key, limit)
	return func(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		if err := c.wait(ctx); err != nil {
			return err
		}
		return c.obey(ctx, invoke(ctx, method, req, reply, conn, opts...))
	}
}

// StreamClientInterceptor is [UnaryClientInterceptor] for the opening of streams.
func StreamClientInterceptor(l *tokenbucket.Limiter, key string, limit tokenbucket.Limit) grpc.StreamClientInterceptor {
	c := newClient(l, key, limit)
	return func(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
		if err := c.wait(ctx); err != nil {
			return nil, err
		}
		stream, err := open(ctx, desc, conn, method, opts...)
		if err != nil {
			return nil, c.obey(ctx, err)
		}
		return obeyingStream{stream, ctx, c}, nil
	}
}

type obeyingStream struct {
	grpc.ClientStream
	ctx    context.Context
	client *client
}

func (s obeyingStream) RecvMsg(m any) error { return s.client.obey(s.ctx, s.ClientStream.RecvMsg(m)) }

func (c *client) wait(ctx context.Context) error {
	switch err := c.Wait(ctx, c.key); {
	case err == nil:
		return nil
	case errors.Is(err, tokenbucket.ErrUnavailable), errors.Is(err, tokenbucket.ErrClosed):
		return status.Error(codes.Unavailable, err.Error())
	case errors.Is(err, tokenbucket.ErrExceedsCapacity):
		return status.Error(codes.ResourceExhausted, err.Error())
	default:
		return status.FromContextError(err).Err()
	}
}

// obey pauses the key if a call's error says to, and returns that error.
func (c *client) obey(ctx context.Context, err error) error {
	if status.Code(err) != codes.ResourceExhausted {
		return err
	}
	var delay time.Duration
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.RetryInfo); ok {
			delay = info.GetRetryDelay().AsDuration()
		}
	}
	c.BackOff(ctx, c.key, delay)
	return err
}
