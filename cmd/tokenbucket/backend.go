package main

// The server's limiter. Unlike the other commands' it falls back, and can start while Redis is away.

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/remote"
)

var errLateCluster = errors.New("the Redis that was away at the start is a Cluster: start again, and add ?addr=HOST:PORT to its URL so that this cannot recur")

// A backend is a limiter, and its client unless buckets are in memory.
type backend struct {
	*tokenbucket.Limiter
	client  redis.UniversalClient
	assumed *redis.Client // that client, if Redis was away and so was taken to be one server
}

// open fails if Redis refuses this client, since then it could decide no call.
func (f *serveFlags) open(ctx context.Context, log *slog.Logger) (b backend, err error) {
	options, err := f.options(log)
	if err != nil {
		return b, err
	}
	if f.redisURL() == "" {
		log.Warn("no --redis or REDIS_URL: buckets are kept in memory, are not shared, and start full after a restart")
		b.Limiter, err = tokenbucket.NewLocal(options...)
		return b, err
	}
	if b.client, err = f.dial(ctx, f.redisURL()); isAway(err) {
		log.Warn("starting without Redis", "error", safe(err.Error()))
		b.assumed, err = singleClient(f.redisURL())
		b.client = b.assumed
	}
	if err != nil {
		return b, err
	}
	if b.Limiter, err = tokenbucket.New(b.client, options...); err != nil {
		return b, errors.Join(err, b.client.Close())
	}
	if b.assumed == nil {
		if _, err := b.Peek(ctx, "rule|", tokenbucket.PerSecond(1)); remote.IsRefusal(err) {
			b.close()
			return b, err
		}
	}
	return b, nil
}

func isAway(err error) bool { return err != nil && !errors.Is(err, errURL) && !remote.IsRefusal(err) }

// confirm waits for a Redis that was away at the start, and returns why it cannot be used, if it cannot.
func (f *serveFlags) confirm(ctx context.Context, b backend) error {
	for b.assumed != nil {
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(time.Second):
		}
		switch clustered, err := f.isClustered(ctx, b.assumed); {
		case clustered:
			return errLateCluster
		case !isAway(err):
			return err
		}
	}
	return nil
}

func (b backend) close() {
	_ = b.Close() // it never fails
	if b.client != nil {
		_ = b.client.Close() // nothing is left to send
	}
}
