package httplimit_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/httplimit"
)

func ExampleMiddleware() {
	limiter, _ := tokenbucket.NewLocal()
	defer limiter.Close()
	mux := http.NewServeMux()

	handler := httplimit.Middleware(limiter, tokenbucket.PerMinute(100),
		httplimit.KeyByHeader("X-API-Key"),
		httplimit.Also(tokenbucket.PerMinute(1000), httplimit.KeyByIP()),
		httplimit.TrustProxies(netip.MustParsePrefix("10.0.0.0/8")),
	)(mux)

	w := httptest.NewRecorder()
	handler.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
	fmt.Println(w.Header().Get("X-RateLimit-Remaining"))
	// Output: 99
}

func ExampleTransport() {
	limiter, _ := tokenbucket.NewLocal()
	defer limiter.Close()
	upstream := httptest.NewServer(http.NotFoundHandler())
	defer upstream.Close()

	client := &http.Client{
		Transport: httplimit.Transport(limiter, "geocoder", tokenbucket.PerSecond(50), nil),
	}

	if resp, err := client.Get(upstream.URL); err == nil {
		defer resp.Body.Close()
		fmt.Println(resp.Status)
	}
	// Output: 404 Not Found
}
