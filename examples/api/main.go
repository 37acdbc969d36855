// Command api is a small HTTP API with a limit for each tier, and metrics.
//
//	go run ./examples/api
//	curl -i 127.0.0.1:8080/hello
//	curl -i 127.0.0.1:8080/hello -H 'X-API-Key: demo-pro'
//	curl 127.0.0.1:8080/metrics
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"net/http"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/httplimit"
	"github.com/tokenbucket/tokenbucket/promlimit"
)

type account struct {
	name  string
	limit tokenbucket.Limit
}

// accounts stands for a database, by API key.
var accounts = map[string]account{
	"demo-free": {"free-account", tokenbucket.PerMinute(20)},
	"demo-pro":  {"pro-account", tokenbucket.PerSecond(50).WithCapacity(100)},
}

func accountOf(r *http.Request) account { return accounts[r.Header.Get("X-API-Key")] }

func routes(l *tokenbucket.Limiter) http.Handler {
	// A request with no known key has the zero account, so it gets the default limit, by IP.
	limited := httplimit.Middleware(l, tokenbucket.PerMinute(5), httplimit.StoreResult(),
		httplimit.KeyBy(func(r *http.Request) string { return accountOf(r).name }),
		httplimit.LimitBy(func(r *http.Request) tokenbucket.Limit { return accountOf(r).limit }))

	registry := prometheus.NewRegistry()
	registry.MustRegister(promlimit.NewCollector(l))

	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.Handle("GET /hello", limited(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		result, _ := httplimit.ResultFrom(r.Context())
		_, _ = fmt.Fprintf(w, "Hello. You have %d requests left, says %v.\n", result.Remaining, result.Source)
	})))
	return mux
}

func main() {
	listen := flag.String("listen", "127.0.0.1:8080", "the `address` to serve on")
	url := flag.String("redis", "", "use the Redis at this `URL` instead of an embedded one")
	flag.Parse()
	log.Fatal(run(*listen, *url))
}

func run(listen, url string) error {
	if url == "" {
		embedded, err := miniredis.Run()
		if err != nil {
			return err
		}
		embedded.ClockTTL(true)
		url = "redis://" + embedded.Addr()
	}
	options, err := redis.ParseURL(url)
	if err != nil {
		return errors.New("-redis must be a URL such as redis://127.0.0.1:6379") // err may quote a password
	}
	limiter, err := tokenbucket.New(redis.NewClient(options))
	if err != nil {
		return err
	}
	log.Printf("serving http://%s/hello and /metrics", listen)
	server := &http.Server{Addr: listen, Handler: routes(limiter), ReadHeaderTimeout: 10 * time.Second}
	return server.ListenAndServe()
}
