package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket/tokenbucket"
)

const defaultURL = "redis://127.0.0.1:6379"

// dialAttempts replaces go-redis's five, which would hold a proxy's requests for 0.4 s before the fallback decides them.
const dialAttempts = 1

// The parsers' own errors quote parts of the URL, which may be the password.
var errURL = errors.New("the Redis URL is not valid: want redis://host:port or rediss://host:port, " +
	"with known options only, and any / ? # % or space in a password percent-encoded")

// A session is a client, and a limiter that neither falls back nor joins the fleet.
type session struct {
	*tokenbucket.Limiter
	client  redis.UniversalClient
	options []tokenbucket.Option
}

// open returns another limiter on the session's client.
func (s session) open(more ...tokenbucket.Option) (*tokenbucket.Limiter, error) {
	return tokenbucket.New(s.client, append(more, s.options...)...)
}

// redisURL is empty if the user has given none.
func (a *app) redisURL() string { return strings.TrimSpace(cmp.Or(a.url, os.Getenv("REDIS_URL"))) }

// connected runs f with a session.
func (a *app) connected(ctx context.Context, f func(session) error) error {
	if a.timeout <= 0 {
		return errors.New("--timeout must be positive")
	}
	client, err := a.dial(ctx, cmp.Or(a.redisURL(), defaultURL))
	if err != nil {
		return err
	}
	defer func() { _ = client.Close() }()
	s := session{client: client, options: []tokenbucket.Option{
		tokenbucket.WithPrefix(a.prefix), tokenbucket.WithHashTags(a.hashTags), tokenbucket.WithTimeout(a.timeout),
		tokenbucket.WithFallback(tokenbucket.FailClosed), tokenbucket.WithLogger(slog.New(slog.DiscardHandler)),
	}}
	if s.Limiter, err = s.open(); err != nil {
		return err
	}
	defer func() { _ = s.Close() }()
	return f(s)
}

// dial chooses the kind of client: Sentinel's if the URL has master_name, and a Cluster's if it
// has addr or the server says that it is part of one.
func (a *app) dial(ctx context.Context, raw string) (redis.UniversalClient, error) {
	u, err := url.Parse(raw)
	if err != nil || u.Fragment != "" || strings.Contains(raw, "@") && u.User == nil && u.Scheme != "unix" {
		return nil, errURL
	}
	switch query := u.Query(); {
	case query.Has("master_name"):
		opts, err := redis.ParseFailoverURL(raw)
		if err != nil {
			return nil, errURL
		}
		opts.ContextTimeoutEnabled, opts.DialerRetries = true, dialAttempts
		return redis.NewFailoverClient(opts), nil
	case !query.Has("addr"):
		client, err := singleClient(raw)
		if err != nil {
			return nil, err
		}
		clustered, err := a.isClustered(ctx, client)
		if err == nil && !clustered {
			return client, nil
		}
		if err = errors.Join(err, client.Close()); err != nil {
			return nil, fmt.Errorf("cannot use Redis at %s: %w", client.Options().Addr, err)
		}
	}
	opts, err := redis.ParseClusterURL(raw)
	if err != nil {
		return nil, errURL
	}
	opts.ContextTimeoutEnabled, opts.DialerRetries = true, dialAttempts
	return redis.NewClusterClient(opts), nil
}

func singleClient(raw string) (*redis.Client, error) {
	opts, err := redis.ParseURL(raw)
	if err != nil {
		return nil, errURL
	}
	opts.ContextTimeoutEnabled, opts.DialerRetries = true, dialAttempts
	return redis.NewClient(opts), nil
}

// isClustered asks with HELLO, which no ACL can forbid.
func (a *app) isClustered(ctx context.Context, client *redis.Client) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	hello := redis.NewMapStringInterfaceCmd(ctx, "hello", client.Options().Protocol)
	if err := client.Process(ctx, hello); err != nil && !redis.HasErrorPrefix(err, "unknown command") {
		return false, err
	}
	return hello.Val()["mode"] == "cluster", nil
}
