package httplimit_test

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/httplimit"
	"github.com/tokenbucket/tokenbucket/limitertest"
)

func TestHeadersOfAQuotaAndOfUnlimited(t *testing.T) {
	env := limitertest.New(t)
	env.Advance(23 * time.Hour)
	call := func(limit tokenbucket.Limit, want map[string]string) {
		t.Helper()
		w := httptest.NewRecorder()
		httplimit.Middleware(env.Limiter, limit, httplimit.IETFDraft10Headers())(http.NotFoundHandler()).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
		for name, value := range want {
			if got := w.Header().Get(name); got != value {
				t.Errorf("%v: %s is %q, want %q", limit, name, got, value)
			}
		}
	}
	daily := tokenbucket.Quota(100, tokenbucket.CalendarDay, nil)
	call(daily, map[string]string{
		"X-RateLimit-Limit": "100", "X-RateLimit-Remaining": "99", "X-RateLimit-Reset": "3600",
		"RateLimit-Policy": `"100/calendar day";q=100;w=86400`, "RateLimit": `"100/calendar day";r=99;t=3600`,
	})
	if _, err := env.Charge(t.Context(), "http|100/calendar day|192.0.2.1", daily, 150); err != nil {
		t.Fatal(err)
	}
	call(daily, map[string]string{"Retry-After": "3600", "X-RateLimit-Reset": "90000", "RateLimit": `"100/calendar day";r=0;t=3600`})
	call(tokenbucket.Unlimited, map[string]string{"X-RateLimit-Limit": "", "RateLimit": "", "Retry-After": ""})
}
