package tokenbucket_test

// One address in front of several shards.

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/redis/go-redis/v9"

	tb "github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/servers"
)

// A reply is an error as a server would send it.
type reply string

func (r reply) Error() string { return string(r) }

func (reply) RedisError() {}

// withoutHello keeps a client from sending HELLO, on which twemproxy closes the connection.
type withoutHello struct{ hook }

func (withoutHello) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		if cmd.Name() == "hello" {
			return reply("ERR unknown command 'hello'")
		}
		return next(ctx, cmd)
	}
}

func behindTwemproxy(t *testing.T, setting string, shards ...*servers.Redis) *env {
	servers.Require(t, servers.Twemproxy)
	proxy := started(t, func() (*servers.Proxy, error) { return servers.StartProxy(setting, shards...) })
	return openOn(t, func() redis.UniversalClient {
		c := redis.NewClient(&redis.Options{Addr: proxy.Addr, Protocol: 2, DisableIdentity: true})
		c.AddHook(withoutHello{func(_ []redis.Cmder, next func() error) error { return next() }})
		return c
	})
}

func TestTwemproxy(t *testing.T) {
	t.Parallel()
	shards := []*servers.Redis{startRedis(t), startRedis(t), startRedis(t), startRedis(t)}
	for _, setting := range []string{"", `hash_tag: "{}"`} {
		e := behindTwemproxy(t, setting, shards...)
		ls, lim := []*tb.Limiter{e.plain(), e.plain()}, tb.PerDay(20)
		key := func(i int) string { return []string{"", "{tag}"}[i%2] + fmt.Sprint(i%200) }
		var taken atomic.Int64
		together(100, func(caller int) {
			for i := range 100 {
				reqs := []tb.Request{{Key: key(caller*7 + i), Limit: lim, N: 1}, {Key: key(caller*7 + i + 2), Limit: lim}}[:1+caller%2]
				rs := must(ls[i%2].AllowAll(ctx, reqs...))
				if taken.Add(rs[0].Taken); rs[0].Source != tb.SourceRedis {
					t.Errorf("decided by %v", rs[0].Source)
				}
			}
		})
		equal(t, "admitted", taken.Load(), 4000)
		eventually(t, "heartbeats get through", func() bool { return ls[0].Stats().FleetSize == 2 })
		stored := 0
		for _, shard := range shards {
			stored += len(must(shard.Admin.Keys(ctx, e.prefix+"?*").Result()))
		}
		equal(t, "buckets on all shards", stored, 200)

		before := ls[0].Stats().BatchSize.Sum
		must(ls[0].AllowAll(ctx, tb.Request{Key: "{t}a", Limit: lim, N: 1}, tb.Request{Key: "{t}b", Limit: lim, N: 1}))
		equal(t, "one call holds keys with one tag", ls[0].Stats().BatchSize.Sum-before == 1, setting != "")
	}
}

func TestProxyThatGivesUpChargesNothingTwice(t *testing.T) {
	t.Parallel()
	server := startRedis(t)
	e := behindTwemproxy(t, "timeout: 200", server)
	l, direct, lim := e.plain(), e.on(clientsOf(server.Addr)()), tb.PerDay(100)
	must(l.Allow(ctx, "k", lim))
	noError(t, server.Signal("STOP"))
	equal(t, "Source", must(l.AllowN(ctx, "k", lim, 10)).Source, tb.SourceFallback)
	noError(t, server.Signal("CONT"))
	eventually(t, "the script runs", func() bool { return tokens(direct, "k", lim) < 90 })
	noError(t, l.Close())
	equal(t, "left", must(direct.Peek(ctx, "k", lim)).Remaining, 89)
}

// Hosted services refuse keys of several shards, each in its own words.
func TestPlainClientOnShardedService(t *testing.T) {
	node := startRedis(t, "cluster-enabled yes")
	noError(t, node.Admin.ClusterAddSlotsRange(ctx, 0, 16383).Err())
	eventually(t, "the cluster is up", func() bool { return strings.Contains(node.Admin.ClusterInfo(ctx).Val(), "state:ok") })
	for _, words := range []reply{"CROSSSLOT Keys in request don't hash to the same slot", "ERR 'EVAL' command keys must in same slot"} {
		e := openOn(t, clientsOf(node.Addr))
		reworded := e.hooked(func(cmds []redis.Cmder, next func() error) error {
			err := next()
			if redis.HasErrorPrefix(err, "CROSSSLOT") {
				cmds[0].SetErr(words)
				return words
			}
			return err
		})
		l, lim := e.on(reworded, tb.WithClock(e.clock.Elapsed)), limit(10, 1, sec)
		rs := must(l.AllowAll(ctx, tb.Request{Key: "a", Limit: lim, N: 1}, tb.Request{Key: "b", Limit: lim, N: 2}))
		equal(t, "result", rs[1], tb.Result{Allowed: true, Taken: 2, Remaining: 8, Tokens: 8, ResetAfter: 2 * sec, Source: tb.SourceRedis})
		allByRedis(e, l, 200)
	}
}

func TestProxyThatGainsShards(t *testing.T) {
	inBubble(t, func(b bubble) {
		var sharded atomic.Bool
		l := b.on(b.hooked(func(cmds []redis.Cmder, next func() error) error {
			if sharded.Load() && cmds[0].Args()[2].(int) > 1 {
				return reply("ERR keys on several shards")
			}
			return next()
		}))
		allByRedis(b.env, l, 100)
		sharded.Store(true)
		for range 3 { // the calls that find it out are lost to the fallback
			together(20, func(i int) { must(l.Allow(ctx, fmt.Sprint(i), tb.PerSecond(1))) })
			b.restore(l)
		}
		together(20, func(i int) {
			if r := must(l.Allow(ctx, fmt.Sprint(i), tb.PerSecond(1))); r.Source != tb.SourceRedis {
				b.Errorf("decided by %v", r.Source)
			}
		})
	})
}
