// Command api is a small HTTP API with metrics, whose limits are in limits.yaml. Edit that while it runs.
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
	"github.com/tokenbucket/tokenbucket/rules"
)

// An account is a tenant and its plan.
type account struct{ tenant, plan string }

// accounts stands for a database, by API key. A request with no known key has no tenant, so it is limited by IP.
var accounts = map[string]account{"demo-free": {"hobbyist", "free"}, "demo-pro": {"acme", "pro"}}

func accountOf(r *http.Request) account { return accounts[r.Header.Get("X-API-Key")] }

func routes(l *tokenbucket.Limiter, set *rules.Set) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(promlimit.NewCollector(l))

	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /hello", func(w http.ResponseWriter, r *http.Request) {
		result, _ := httplimit.ResultFrom(r.Context())
		_, _ = fmt.Fprintf(w, "Hello. You have %d requests left, says %v.\n", result.Remaining, result.Source)
	})
	return httplimit.Rules(l, set, httplimit.StoreResult(),
		httplimit.Attribute("tenant", func(r *http.Request) string { return accountOf(r).tenant }),
		httplimit.Attribute("plan", func(r *http.Request) string { return accountOf(r).plan }))(mux)
}

func main() {
	listen := flag.String("listen", "127.0.0.1:8080", "the `address` to serve on")
	url := flag.String("redis", "", "use the Redis at this `URL` instead of an embedded one")
	file := flag.String("rules", "examples/api/limits.yaml", "the rules `file`")
	flag.Parse()
	log.Fatal(run(*listen, *url, *file))
}

func run(listen, url, file string) error {
	set, err := rules.Watch(file, nil)
	if err != nil {
		return err
	}
	defer set.Close()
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
	server := &http.Server{Addr: listen, Handler: routes(limiter, set), ReadHeaderTimeout: 10 * time.Second}
	return server.ListenAndServe()
}
