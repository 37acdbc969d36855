package tokenbucket_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket/tokenbucket"
)

func ExampleNew() {
	server, err := miniredis.Run() // stands for your Redis
	if err != nil {
		panic(err)
	}
	defer server.Close()
	client := redis.NewClient(&redis.Options{Addr: server.Addr()})
	defer client.Close()

	limiter, err := tokenbucket.New(client)
	if err != nil {
		panic(err)
	}
	defer limiter.Close()

	for range 3 {
		r, err := limiter.Allow(context.Background(), "user:42", tokenbucket.PerHour(2))
		fmt.Println(r.Allowed, r.Remaining, r.RetryAfter.Round(time.Minute), err)
	}
	// Output:
	// true 1 0s <nil>
	// true 0 0s <nil>
	// false 0 30m0s <nil>
}

func ExampleBucket_AllowAt() {
	bucket, _ := tokenbucket.NewBucket(tokenbucket.PerSecond(1))
	for _, now := range []time.Duration{0, 500 * time.Millisecond, time.Second} {
		r, _ := bucket.AllowAt(1, now)
		fmt.Println(now, r.Allowed, r.Tokens)
	}
	// Output:
	// 0s true 0
	// 500ms false 0.5
	// 1s true 0
}

func ExampleParseLimit() {
	fmt.Println(tokenbucket.ParseLimit("5 per 15 minutes, burst 2"))
	_, err := tokenbucket.ParseLimit("100")
	fmt.Println(err)
	// Output:
	// 5/15m capacity 2 <nil>
	// tokenbucket: invalid argument: limit "100": the period is missing: write 100/s or 100/min
}

// A plan's limit for each user, under one for the whole tenant.
func Example_tiers() {
	ctx := context.Background()
	limiter, _ := tokenbucket.NewLocal()
	defer limiter.Close()

	plans := map[string]tokenbucket.Limit{"free": tokenbucket.PerHour(2), "pro": tokenbucket.PerHour(1000)}
	for range 3 {
		results, err := limiter.AllowAll(ctx,
			tokenbucket.Request{Key: "{acme}user:42", Limit: plans["free"], N: 1},
			tokenbucket.Request{Key: "{acme}all", Limit: tokenbucket.PerDay(5000), N: 1})
		if err != nil {
			log.Print(err)
			return
		}
		fmt.Println("allowed:", results.Allowed(), "tenant has:", results[1].Remaining)
	}
	// Output:
	// allowed: true tenant has: 4999
	// allowed: true tenant has: 4998
	// allowed: false tenant has: 4998
}

// An LLM gateway holds a customer to requests and tokens a minute and to a monthly budget. It
// charges an estimate, and a worker settles what the model really used.
func Example_llmGateway() {
	ctx := context.Background()
	limiter, _ := tokenbucket.NewLocal(tokenbucket.WithClock(func() time.Duration { return 0 })) // so that the output is exact
	defer limiter.Close()
	type usage struct {
		customer       string
		estimate, used int64
	}
	toWorker := make(chan usage, 3) // stands for your queue

	requests, tokens := tokenbucket.PerMinute(60), tokenbucket.PerMinute(10_000)
	budget := tokenbucket.Quota(1_000_000, tokenbucket.CalendarMonth, time.UTC)
	serve := func(ctx context.Context, customer string, estimate int64, stream func() (used int64, err error)) error {
		results, err := limiter.AllowAll(ctx,
			tokenbucket.Request{Key: "{" + customer + "}requests", Limit: requests, N: 1},
			tokenbucket.Request{Key: "{" + customer + "}tokens", Limit: tokens, N: estimate},
			tokenbucket.Request{Key: "{" + customer + "}budget", Limit: budget, N: estimate})
		if err != nil {
			return err
		}
		if !results.Allowed() {
			return fmt.Errorf("retry in %v", results.RetryAfter())
		}
		used, err := stream() // what was generated counts, even if the client has hung up
		toWorker <- usage{customer, estimate, used}
		return err
	}

	settle := func(u usage) error {
		correct, n := limiter.Charge, u.used-u.estimate
		if n < 0 {
			correct, n = limiter.Refund, -n
		}
		_, tokensErr := correct(ctx, "{"+u.customer+"}tokens", tokens, n)
		_, budgetErr := correct(ctx, "{"+u.customer+"}budget", budget, n)
		return errors.Join(tokensErr, budgetErr)
	}

	request, hangUp := context.WithCancel(ctx)
	fmt.Println(serve(request, "acme", 4000, func() (int64, error) { hangUp(); return 1200, request.Err() }))
	fmt.Println(serve(ctx, "acme", 4000, func() (int64, error) { return 6500, nil }))
	fmt.Println(serve(ctx, "acme", 4000, nil))
	fmt.Println(settle(<-toWorker), settle(<-toWorker))
	left, _ := limiter.Peek(ctx, "{acme}budget", budget)
	fmt.Println(left.Remaining, "left for", left.ResetAfter)
	// Output:
	// context canceled
	// <nil>
	// retry in 12s
	// <nil> <nil>
	// 992300 left for 744h0m0s
}

// Count only failed logins. Charging first stops parallel guesses from all passing the check.
func Example_loginGuard() {
	ctx := context.Background()
	limiter, _ := tokenbucket.NewLocal()
	defer limiter.Close()

	failures := tokenbucket.Limit{Capacity: 2, Rate: 2, Per: 15 * time.Minute}
	login := func(user string, passwordIsRight func() bool) string {
		r, err := limiter.Reserve(ctx, 0, tokenbucket.Request{Key: "login:" + user, Limit: failures, N: 1})
		if err != nil || !r.OK() {
			return "try later"
		}
		if !passwordIsRight() {
			return "wrong" // the token stays spent
		}
		if err := r.Settle(ctx, 0); err != nil {
			log.Print(err)
		}
		return "welcome"
	}
	for _, right := range []bool{true, true, true, false, false, true} {
		fmt.Print(login("alice", func() bool { return right }), "; ")
	}
	// Output: welcome; welcome; welcome; wrong; wrong; try later;
}

// Workers on any number of instances share a third party's quota, in turn.
func Example_workers() {
	ctx := context.Background()
	limiter, _ := tokenbucket.NewLocal()
	defer limiter.Close()

	quota := tokenbucket.PerSecond(500).WithCapacity(3)
	for queued := int64(5); queued > 0; {
		// As large a batch as the quota allows now, or else one job as soon as it is our turn.
		r, err := limiter.AllowUpTo(ctx, "geocoder", quota, queued)
		if err == nil && !r.Allowed {
			r.Taken, err = 1, limiter.Wait(ctx, "geocoder", quota)
		}
		if err != nil {
			return
		}
		for range r.Taken {
			fmt.Print("sent; ")
			queued--
		}
	}
	// Output: sent; sent; sent; sent; sent;
}
