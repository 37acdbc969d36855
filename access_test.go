package tokenbucket_test

// Credentials, certificates and ACLs, on real servers.

import (
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	tb "github.com/tokenbucket/tokenbucket"
)

// documented returns the part of docs/redis.md that a pattern captures.
func documented(pattern string) string {
	return string(regexp.MustCompile(pattern).FindSubmatch(must(os.ReadFile("docs/redis.md")))[1])
}

func documentedUser() string {
	return "user limiter on >pw " + documented(`ACL SETUSER limiter on >\S+ (.*)`)
}

// asUser opens an env whose clients log in, and whose keys have the default prefix.
func asUser(t *testing.T, options redis.Options) *env {
	e := openOn(t, func() redis.UniversalClient {
		options := options
		options.Username, options.DialerRetries = "limiter", 1
		return redis.NewClient(&options)
	})
	e.prefix = "tb:"
	return e
}

func TestDocumentedACL(t *testing.T) {
	t.Parallel()
	server := startRedis(t, documentedUser())
	d := startDrill(asUser(t, redis.Options{Addr: server.Addr, Password: "pw"}), "k")
	l := d.instances[0]
	noError(t, server.Admin.ScriptFlush(ctx).Err())
	for _, lim := range []tb.Limit{tb.PerSecond(1), tb.PerDay(5)} {
		equal(t, "Source", must(l.Allow(ctx, "other", lim)).Source, tb.SourceRedis)
	}
	noError(t, l.Reset(ctx, "other"))
	equal(t, "RedisErrors", l.Stats().RedisErrors, 0)

	noError(t, server.Admin.Do(ctx, "acl", "setuser", "limiter", "off").Err())
	noError(t, server.Admin.Do(ctx, "client", "kill", "user", "limiter").Err())
	d.outage()
	noError(t, server.Admin.Do(ctx, "acl", "setuser", "limiter", "on").Err())
	d.finish(0)
}

func TestRefusedFromTheStart(t *testing.T) {
	t.Parallel()
	for cause, c := range map[string]struct {
		config   string
		password string
		distrust bool
	}{
		"WRONGPASS":            {documentedUser(), "hunter2", false},
		"evalsha":              {documentedUser() + " -evalsha", "pw", false},
		"script":               {documentedUser() + " -hset", "pw", false},
		"unknown authority":    {documentedUser(), "pw", true},
		"certificate required": {documentedUser() + "\ntls-auth-clients yes", "pw", false},
	} {
		t.Run(cause, func(t *testing.T) {
			server := startSecure(t, c.config)
			if c.distrust {
				server.Trust = &tls.Config{}
			}
			e := asUser(t, redis.Options{Addr: server.TLSAddr, TLSConfig: server.Trust, Password: c.password})
			for _, policy := range []tb.Fallback{tb.FallbackAdaptive, tb.FailOpen} {
				l := e.plain(tb.WithFallback(policy))
				for i := range 10 {
					_, err := l.AllowAll(ctx, []tb.Request{{Key: "a", Limit: tb.PerHour(3), N: 1}, {Key: "b", Limit: tb.PerHour(3)}}[:1+int(policy)%2]...)
					if msg := fmt.Sprint(err); !errors.Is(err, tb.ErrUnavailable) || !strings.Contains(msg, cause) || strings.Contains(msg, "hunter2") {
						t.Fatalf("call %d: error = %v", i, err)
					}
				}
				isError(t, l.Pause(ctx, "k", tb.PerHour(3), sec), tb.ErrUnavailable)
			}
		})
	}
}

func TestRefusalEndsWhenItIsMended(t *testing.T) {
	t.Parallel()
	server := startRedis(t, documentedUser()+" -hset")
	l := asUser(t, redis.Options{Addr: server.Addr, Password: "pw"}).plain()
	bySource := func(want tb.Source) func() bool {
		return func() bool { r, _ := l.Allow(ctx, "k", tb.PerSecond(1e6)); return r.Source == want }
	}
	eventually(t, "it stops calling", func() bool { return bySource(0)() && l.Stats().InFallback })
	noError(t, server.Admin.Do(ctx, "acl", "setuser", "limiter", "+hset").Err())
	eventually(t, "Redis decides", bySource(tb.SourceRedis))
	noError(t, server.Admin.Do(ctx, "acl", "setuser", "limiter", "-evalsha").Err())
	equal(t, "the fallback decides after Redis has worked", bySource(tb.SourceFallback)(), true)
}

func TestACLThatLacksOneCommand(t *testing.T) {
	t.Parallel()
	server := startRedis(t, documentedUser())
	lim, raised := tb.PerDay(100), tb.PerDay(101)
	for _, command := range regexp.MustCompile(`\+(\w+)`).FindAllStringSubmatch(documentedUser(), -1) {
		t.Run(command[1], func(t *testing.T) {
			noError(t, server.Admin.FlushAll(ctx).Err())
			e := asUser(t, redis.Options{Addr: server.Addr, Password: "pw"})
			l := e.plain()
			must(l.AllowAll(ctx, tb.Request{Key: "0", Limit: lim, N: 1}, tb.Request{Key: "1", Limit: lim, N: 1}))
			noError(t, server.Admin.Do(ctx, "acl", "setuser", "limiter", "-"+command[1]).Err())
			noError(t, server.Admin.Del(ctx, "tb:").Err())
			late := e.plain()
			together(6, func(i int) {
				for call := range 4 {
					_, _ = []*tb.Limiter{l, late}[i/4].AllowN(ctx, fmt.Sprint(i), []tb.Limit{lim, raised}[call/2], 3)
				}
			})
			noError(t, errors.Join(l.Close(), late.Close(), server.Admin.Do(ctx, "acl", "setuser", "limiter", command[0]).Err()))

			after := e.plain(tb.WithFallback(tb.FailClosed))
			for i := range 6 {
				between(t, "tokens used", 101-tokens(after, fmt.Sprint(i), raised), 0, 13)
			}
			for _, key := range must(server.Admin.Keys(ctx, "*").Result()) {
				if server.Admin.TTL(ctx, key).Val() == -1 {
					t.Errorf("%q has no expiry", key)
				}
			}
		})
	}
}

func TestHeartbeatLeavesNoKeyWithoutExpiry(t *testing.T) {
	t.Parallel()
	server := startRedis(t, documentedUser())
	asUser(t, redis.Options{Addr: server.Addr, Password: "pw"}).plain()
	eventually(t, "it has joined", func() bool { return server.Admin.TTL(ctx, "tb:").Val() > 0 })
	noError(t, server.Admin.Do(ctx, "acl", "setuser", "limiter", "-expire").Err())
	noError(t, server.Admin.Del(ctx, "tb:").Err())
	eventually(t, "two heartbeats are refused", func() bool {
		refusals := must(server.Admin.ACLLog(ctx, 1).Result())
		return len(refusals) == 1 && refusals[0].Count >= 2
	})
	equal(t, "keys", server.Admin.DBSize(ctx).Val(), 0)
}

func TestForbiddenKeyFailsOnlyItsCallers(t *testing.T) {
	t.Parallel()
	for _, keys := range []string{"~tb:[^s]*", "~tb:ok*"} { // the second forbids the library's own keys too
		server := startRedis(t, documentedUser()+" resetkeys "+keys)
		l, lim := asUser(t, redis.Options{Addr: server.Addr, Password: "pw"}).plain(), limit(1000, 1, time.Hour)
		var refused atomic.Int64
		together(40, func(i int) {
			for range 10 {
				r, err := l.Allow(ctx, []string{"ok", "secret"}[i%2], lim)
				if errors.Is(err, tb.ErrUnavailable) && strings.Contains(err.Error(), "NOPERM") && !strings.Contains(err.Error(), "secret") && i%2 == 1 {
					refused.Add(1)
				} else if r.Source != tb.SourceRedis {
					t.Errorf("%+v, %v", r, err)
				}
			}
		})
		equal(t, "refused", refused.Load(), 200)
		equal(t, "left", must(l.Peek(ctx, "ok", lim)).Remaining, 800)
		equal(t, "RedisErrors", l.Stats().RedisErrors, 0)
	}
}
