package main

import (
	"context"
	"strings"
	"sync"
	"time"
	_ "time/tzdata"

	"github.com/go-redis/redis_rate/v10"
	"github.com/redis/go-redis/v9"
	"github.com/sethvargo/go-limiter/memorystore"
	"github.com/throttled/throttled/v2"
	goredisstore "github.com/throttled/throttled/v2/store/goredisstore.v9"
	"github.com/throttled/throttled/v2/store/memstore"
	"github.com/ulule/limiter/v3"
	ulule "github.com/ulule/limiter/v3/drivers/store/redis"
	"golang.org/x/time/rate"

	"github.com/tokenbucket/tokenbucket"
)

// A quota is a burst and one token every so often. Fixed-window peers get the burst for an hour.
type quota struct {
	burst int
	every time.Duration
}

func (q quota) limit() tokenbucket.Limit {
	return tokenbucket.Limit{Capacity: float64(q.burst), Rate: 1, Per: q.every}
}

func (q quota) monthly() tokenbucket.Limit {
	return tokenbucket.Quota(int64(q.burst), tokenbucket.CalendarMonth, must(time.LoadLocation("Europe/Berlin")))
}

// A decide makes one decision.
type decide func(ctx context.Context, key string) (allowed bool, err error)

// A contestant is a limiter with particular settings. open returns it and what closes it.
type contestant struct {
	name string
	open func(client redis.UniversalClient, q quota) (decide, func())
}

func nothing() {}

// isBucket reports whether a contestant is a token bucket, rather than a count in fixed windows.
func (c contestant) isBucket() bool {
	return !strings.HasPrefix(c.name, "ulule") && !strings.HasPrefix(c.name, "sethvargo") && !strings.HasPrefix(c.name, "go-chi") &&
		!strings.HasPrefix(c.name, "envoyproxy") && c.name != idleServer.name
}

func ours(name string, opts ...tokenbucket.Option) contestant {
	return contestant{name, func(client redis.UniversalClient, q quota) (decide, func()) {
		return allowOn(must(tokenbucket.New(client, opts...)), q.limit(), tokenbucket.SourceFallback)
	}}
}

// unlessFrom counts a decision from the unwanted source as an error, so that fallback cannot pass for speed.
func unlessFrom(unwanted, source tokenbucket.Source, err error) error {
	if source == unwanted {
		return errWrongSource
	}
	return err
}

func allowOn(l *tokenbucket.Limiter, limit tokenbucket.Limit, unwanted tokenbucket.Source) (decide, func()) {
	return func(ctx context.Context, key string) (bool, error) {
		r, err := l.Allow(ctx, key, limit)
		return r.Allowed, unlessFrom(unwanted, r.Source, err)
	}, func() { check(l.Close()) }
}

var (
	shared = ours("tokenbucket")
	leased = ours("tokenbucket, WithLease(1s)", tokenbucket.WithLease(time.Second))
	tagged = ours("tokenbucket, WithHashTags(3)", tokenbucket.WithHashTags(3))

	// Each key has a limit of its own.
	manyLimits = contestant{"tokenbucket, a limit for each key", func(client redis.UniversalClient, q quota) (decide, func()) {
		l, limit := must(tokenbucket.New(client)), q.limit()
		return func(ctx context.Context, key string) (bool, error) {
			r, err := l.Allow(ctx, key, limit.WithCapacity(limit.Capacity+float64(keyNumber(key))))
			return r.Allowed, unlessFrom(tokenbucket.SourceFallback, r.Source, err)
		}, func() { check(l.Close()) }
	}}

	monthly = contestant{"tokenbucket, a monthly quota", func(client redis.UniversalClient, q quota) (decide, func()) {
		return allowOn(must(tokenbucket.New(client)), q.monthly(), tokenbucket.SourceFallback)
	}}

	localMonthly = contestant{"tokenbucket NewLocal, a monthly quota", func(_ redis.UniversalClient, q quota) (decide, func()) {
		return allowOn(must(tokenbucket.NewLocal()), q.monthly(), tokenbucket.SourceFallback)
	}}

	local = contestant{"tokenbucket NewLocal", func(_ redis.UniversalClient, q quota) (decide, func()) {
		return allowOn(must(tokenbucket.NewLocal()), q.limit(), tokenbucket.SourceFallback)
	}}

	inFallback = contestant{"tokenbucket in fallback", func(client redis.UniversalClient, q quota) (decide, func()) {
		check(client.Close())
		l := must(tokenbucket.New(client, tokenbucket.WithFleetSize(3)))
		for !l.Stats().InFallback {
			must(l.Peek(context.Background(), "k", q.limit()))
		}
		return allowOn(l, q.limit(), tokenbucket.SourceRedis)
	}}

	oneBucket = contestant{"tokenbucket Bucket", func(_ redis.UniversalClient, q quota) (decide, func()) {
		b := must(tokenbucket.NewBucket(q.limit()))
		return func(context.Context, string) (bool, error) { return b.Allow(), nil }, nothing
	}}

	allowAll = contestant{"tokenbucket AllowAll", func(client redis.UniversalClient, q quota) (decide, func()) {
		l, limit := must(tokenbucket.New(client)), q.limit()
		return func(ctx context.Context, key string) (bool, error) {
			keys := threeKeys(key)
			rs, err := l.AllowAll(ctx,
				tokenbucket.Request{Key: keys[0], Limit: limit, N: 1},
				tokenbucket.Request{Key: keys[1], Limit: limit, N: 1},
				tokenbucket.Request{Key: keys[2], Limit: limit, N: 1})
			if err == nil && rs[0].Source != tokenbucket.SourceRedis {
				err = errWrongSource
			}
			return rs.Allowed(), err
		}, func() { check(l.Close()) }
	}}
)

// threeKeys stands for an address, a user, and a tenant that a hundred users share.
func threeKeys(key string) [3]string { return [3]string{key[1:], key, key[:len(key)-2]} }

// thrice makes a contestant decide three limits, one after another.
func thrice(c contestant) contestant {
	return contestant{c.name + ", three calls", func(client redis.UniversalClient, q quota) (decide, func()) {
		one, closeIt := c.open(client, q)
		return func(ctx context.Context, key string) (ok bool, err error) {
			for _, k := range threeKeys(key) {
				if ok, err = one(ctx, k); !ok {
					break
				}
			}
			return ok, err
		}, closeIt
	}}
}

// handedOver makes each of a contestant's calls on a worker, so that its caller could leave a hung server. It is for one caller.
func handedOver(c contestant) contestant {
	return contestant{c.name + " on another goroutine", func(client redis.UniversalClient, q quota) (decide, func()) {
		one, _ := c.open(client, q)
		keys, answers := make(chan string), make(chan bool, 1)
		go func() {
			for key := range keys {
				answers <- must(one(context.Background(), key))
			}
		}()
		return func(_ context.Context, key string) (bool, error) {
			keys <- key
			return <-answers, nil
		}, func() { close(keys) }
	}}
}

var (
	redisRate = contestant{"redis_rate", func(client redis.UniversalClient, q quota) (decide, func()) {
		l, limit := redis_rate.NewLimiter(client), redis_rate.Limit{Burst: q.burst, Rate: 1, Period: q.every}
		return func(ctx context.Context, key string) (bool, error) {
			r, err := l.Allow(ctx, key, limit)
			return err == nil && r.Allowed > 0, err
		}, nothing
	}}

	ululeLimiter = contestant{"ulule/limiter", func(client redis.UniversalClient, q quota) (decide, func()) {
		l := limiter.New(must(ulule.NewStore(client)), limiter.Rate{Limit: int64(q.burst), Period: time.Hour})
		return func(ctx context.Context, key string) (bool, error) {
			r, err := l.Get(ctx, key)
			return err == nil && !r.Reached, err
		}, nothing
	}}

	throttledRedis = contestant{"throttled", func(client redis.UniversalClient, q quota) (decide, func()) {
		return throttledOn(must(goredisstore.NewCtx(client, "th:")), q), nothing
	}}

	throttledMemory = contestant{"throttled", func(_ redis.UniversalClient, q quota) (decide, func()) {
		return throttledOn(must(memstore.NewCtx(0)), q), nothing // no bound, which spares it an LRU list
	}}

	sethvargo = contestant{"sethvargo/go-limiter", func(_ redis.UniversalClient, q quota) (decide, func()) {
		store := must(memorystore.New(&memorystore.Config{Tokens: uint64(q.burst), Interval: time.Hour}))
		return func(ctx context.Context, key string) (bool, error) {
			_, _, _, ok, err := store.Take(ctx, key)
			return ok, err
		}, func() { check(store.Close(context.Background())) }
	}}

	timeRate = contestant{"x/time/rate", func(_ redis.UniversalClient, q quota) (decide, func()) {
		l := rate.NewLimiter(rate.Every(q.every), q.burst)
		return func(context.Context, string) (bool, error) { return l.Allow(), nil }, nothing
	}}

	timeRateMap = contestant{"x/time/rate in a sync.Map", func(_ redis.UniversalClient, q quota) (decide, func()) {
		var limiters sync.Map
		return func(_ context.Context, key string) (bool, error) {
			l, ok := limiters.Load(key)
			if !ok {
				l, _ = limiters.LoadOrStore(key, rate.NewLimiter(rate.Every(q.every), q.burst))
			}
			return l.(*rate.Limiter).Allow(), nil
		}, nothing
	}}
)

func throttledOn(store throttled.GCRAStoreCtx, q quota) decide {
	l := must(throttled.NewGCRARateLimiterCtx(store, throttled.RateQuota{MaxRate: throttled.PerDuration(1, q.every), MaxBurst: q.burst - 1}))
	return func(ctx context.Context, key string) (bool, error) {
		limited, _, err := l.RateLimitCtx(ctx, key, 1)
		return err == nil && !limited, err
	}
}

// pipelined returns a contestant on go-redis's AutoPipeline, in both of its modes.
func pipelined(c contestant) []contestant {
	on := func(name string, opts *redis.AutoPipelineOptions) contestant {
		return contestant{c.name + " on " + name, func(client redis.UniversalClient, q quota) (decide, func()) {
			pipe := must(client.AutoPipelineWithOptions(opts))
			d, _ := c.open(pipe, q)
			return d, func() { check(pipe.Close()) }
		}}
	}
	return []contestant{
		on("AutoPipeline", redis.DefaultBlockingAutoPipelineOptions()),
		on("full-duplex AutoPipeline", &redis.AutoPipelineOptions{FullDuplex: true}),
	}
}
