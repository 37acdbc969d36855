// Package testrig gives the tests of internal packages a fallback.Guard on an in-memory Redis, in time that they move.
package testrig

import (
	"context"
	"log/slog"
	"net"
	"os"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/clock"
	"github.com/tokenbucket/tokenbucket/internal/fallback"
	"github.com/tokenbucket/tokenbucket/internal/remote"
)

// A Rig is one Redis, and a clock for it and its guards.
type Rig struct {
	*testing.T
	Redis *miniredis.Miniredis
	Clock *clock.Manual
}

// New returns a Rig that the test cleans up.
func New(t *testing.T) *Rig {
	r := &Rig{T: t, Redis: miniredis.NewMiniRedis()}
	t.Cleanup(r.Redis.Close)
	r.Clock = clock.NewManual(func(now time.Duration) { r.Redis.SetTime(time.Unix(2e9, 0).Add(now)) })
	r.Clock.Advance(0)
	return r
}

// Guard returns another instance, which takes an equal share in an outage. The caller closes it.
func (r *Rig) Guard() *fallback.Guard {
	script, err := os.ReadFile("../../script.lua")
	r.Check(err)
	dial := func(context.Context, string, string) (net.Conn, error) { return r.Redis.Dial() }
	client := redis.NewClient(&redis.Options{Addr: "127.0.0.1:0", MaxRetries: -1, Dialer: dial})
	r.Cleanup(func() { _ = client.Close() })
	return fallback.New(fallback.Config{
		Config:     remote.Config{Client: client, Script: string(script), Prefix: "p:", Timeout: time.Minute, Clock: r.Clock},
		Background: r.Clock, Logger: slog.New(slog.DiscardHandler), MaxKeys: 1000, Policy: fallback.Equal,
	})
}

// A Taker is a Guard, or what stands before one.
type Taker interface {
	Take(context.Context, []bucket.Ask, bucket.Decision) (bucket.Decision, error)
}

// Take asks for n tokens now, as Limiter.AllowN does.
func (r *Rig) Take(from Taker, key string, rule *bucket.Rule, n int64) bucket.Outcome {
	r.Helper()
	ask := bucket.Ask{Target: bucket.Target{Key: key, Rule: rule, Now: r.Clock.Now()}, N: n, Leasable: true}
	d, err := from.Take(r.Context(), []bucket.Ask{ask}, nil)
	r.Check(err)
	return d[0]
}

// WantLeft requires a bucket in Redis to hold so many whole tokens.
func (r *Rig) WantLeft(g *fallback.Guard, key string, want int64) {
	r.Helper()
	o, err := g.Store.Shard(key).Peek(r.Context(), bucket.Ask{Target: bucket.Target{Key: key}})
	if r.Check(err); o.State.Balance.Whole != want {
		r.Fatalf("Redis has %d tokens for %s, want %d", o.State.Balance.Whole, key, want)
	}
}

// Check ends the test if there is an error.
func (r *Rig) Check(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}
