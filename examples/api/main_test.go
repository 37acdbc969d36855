package main

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/tokenbucket/tokenbucket/limitertest"
	"github.com/tokenbucket/tokenbucket/rules"
)

func TestTiers(t *testing.T) {
	set, err := rules.Load("limits.yaml")
	if err != nil {
		t.Fatal(err)
	}
	api := routes(limitertest.New(t).Limiter, set)
	for _, step := range []struct{ path, key, want string }{
		{"/hello", "", "4 requests left"},
		{"/hello", "invented", "3 requests left"},
		{"/hello", "demo-free", "19 requests left"},
		{"/hello", "demo-pro", "99 requests left"},
		{"/metrics", "", `tokenbucket_rule_decisions_total{outcome="allowed",rule="api"} 4`},
	} {
		r, w := httptest.NewRequest(http.MethodGet, step.path, nil), httptest.NewRecorder()
		r.Header.Set("X-API-Key", step.key)
		if api.ServeHTTP(w, r); !strings.Contains(w.Body.String(), step.want) {
			t.Errorf("%s with key %q: %s", step.path, step.key, w.Body)
		}
	}
}
