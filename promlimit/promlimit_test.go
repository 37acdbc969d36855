package promlimit_test

import (
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/limitertest"
	"github.com/tokenbucket/tokenbucket/promlimit"
)

func TestScrape(t *testing.T) {
	env := limitertest.New(t)
	env.AddInstance()
	local, _ := tokenbucket.NewLocal()
	registry := prometheus.NewPedanticRegistry()
	for name, l := range map[string]*tokenbucket.Limiter{"a": env.Limiter, "b": local} {
		prometheus.WrapRegistererWith(prometheus.Labels{"limiter": name}, registry).MustRegister(promlimit.NewCollector(l))
	}
	for i := range 7 {
		if i == 3 {
			env.StopRedis()
		}
		if _, err := env.Allow(t.Context(), "secret", tokenbucket.PerMinute(2)); err != nil {
			t.Fatal(err)
		}
	}
	w := httptest.NewRecorder()
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
	for _, line := range []string{
		`decisions_total{limiter="a",outcome="allowed",source="redis"} 2`,
		`decisions_total{limiter="a",outcome="denied",source="redis"} 1`,
		`decisions_total{limiter="a",outcome="denied",source="fallback"} 4`,
		`decisions_total{limiter="b",outcome="error",source="none"} 0`,
		`redis_errors_total{limiter="a"} [3-9]`, `redis_latency_seconds_count{limiter="a"} [1-9]\d*`, `batch_size_bucket{limiter="a",le="1"} [1-9]\d*`,
		`fallback{limiter="a"} 1`, `fallback{limiter="b"} 0`, `fleet_size{limiter="a"} 2`, `local_keys{limiter="a"} 1`,
	} {
		if !regexp.MustCompile(`(?m)^tokenbucket_` + line + `$`).Match(w.Body.Bytes()) {
			t.Errorf("no %s in:\n%s", line, w.Body)
		}
	}
	if strings.Contains(w.Body.String(), "secret") {
		t.Error("a key is a label")
	}
}
