// Command fleet drives one limit from several instances at once, and prints what each admitted
// beside the most that the limit permits. Midway it stops its embedded Redis, then brings it back.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"sync"
	"sync/atomic"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"

	"github.com/tokenbucket/tokenbucket"
)

var (
	url       = flag.String("redis", "", "use the Redis at this `URL`, with no outage, instead of an embedded one")
	instances = flag.Int("instances", 3, "how many instances share the limit")
	seconds   = flag.Int("seconds", 9, "how long to run")
	limit     tokenbucket.Limit
)

func main() {
	flag.TextVar(&limit, "limit", tokenbucket.PerSecond(30), "the shared `limit`")
	flag.Parse()
	logging.Disable() // go-redis logs every failed dial
	log.SetFlags(0)
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

// An instance stands for one process of a service.
type instance struct {
	limiter  *tokenbucket.Limiter
	admitted atomic.Int64
}

func run() error {
	if *instances < 1 {
		return errors.New("-instances must be at least 1")
	}
	var embedded *miniredis.Miniredis
	if *url == "" {
		embedded = miniredis.NewMiniRedis()
		if err := embedded.Start(); err != nil {
			return err
		}
		defer embedded.Close()
		*url = "redis://" + embedded.Addr()
	}
	options, err := redis.ParseURL(*url)
	if err != nil {
		return errors.New("-redis must be a URL such as redis://127.0.0.1:6379") // err may quote a password
	}
	fleet := make([]instance, *instances)
	for i := range fleet {
		client := redis.NewClient(options)
		defer func() { _ = client.Close() }()
		if fleet[i].limiter, err = tokenbucket.New(client, tokenbucket.WithPrefix("fleet-example:")); err != nil {
			return err
		}
		defer func() { _ = fleet[i].limiter.Close() }()
	}
	if err := fleet[0].limiter.Reset(context.Background(), "api"); err != nil {
		return err
	}

	ctx, stop := context.WithCancel(context.Background())
	var callers sync.WaitGroup
	defer callers.Wait()
	defer stop()
	start := time.Now()
	for i := range fleet {
		callers.Go(func() { fleet[i].callEagerly(ctx) })
	}

	fmt.Printf("%d instances share %v, and each asks for far more.\n\n", len(fleet), limit)
	fmt.Printf("second  decided by  %-*s  total  so far  limit permits\n", max(5*len(fleet), 13), "each admitted")
	var soFar int64
	for second := 1; second <= *seconds; second++ {
		time.Sleep(time.Until(start.Add(time.Duration(second) * time.Second)))
		soFar = printRow(fleet, second, soFar, time.Since(start))
		switch {
		case embedded == nil || *seconds < 3:
		case second == *seconds/3:
			fmt.Println("Stopping Redis.")
			embedded.Close()
		case second == *seconds*2/3:
			fmt.Println("Starting Redis.")
			if err := embedded.Restart(); err != nil {
				return err
			}
		}
	}
	return nil
}

func (in *instance) callEagerly(ctx context.Context) {
	for ; ctx.Err() == nil; time.Sleep(5 * time.Millisecond) {
		if r, err := in.limiter.Allow(ctx, "api", limit); err == nil {
			in.admitted.Add(r.Taken)
		} else if ctx.Err() == nil {
			log.Print(err)
		}
	}
}

func printRow(fleet []instance, second int, soFar int64, elapsed time.Duration) int64 {
	each, total, source := "", int64(0), "redis"
	for i := range fleet {
		n := fleet[i].admitted.Swap(0)
		each, total = each+fmt.Sprintf("%-5d", n), total+n
		if fleet[i].limiter.Stats().InFallback {
			source = "fallback"
		}
	}
	permitted := limit.Capacity + limit.Rate*elapsed.Seconds()/limit.Per.Seconds()
	fmt.Printf("%6d  %-10s  %-13s  %5d  %6d  %13d\n", second, source, each, total, soFar+total, int64(permitted))
	return soFar + total
}
