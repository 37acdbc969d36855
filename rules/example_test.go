package rules_test

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"google.golang.org/grpc"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/grpclimit"
	"github.com/tokenbucket/tokenbucket/httplimit"
	"github.com/tokenbucket/tokenbucket/rules"
)

func ExampleWatch() {
	limiter, _ := tokenbucket.NewLocal()
	defer limiter.Close()
	mux, path := http.NewServeMux(), "testdata/limits.yaml"
	tenantOf := func(*http.Request) string { return "shop" }

	set, err := rules.Watch(path, nil)
	if err != nil {
		log.Print(err)
		return
	}
	defer set.Close()
	handler := httplimit.Rules(limiter, set, httplimit.Attribute("tenant", tenantOf))(mux)
	server := grpc.NewServer(grpclimit.Rules(limiter, set)...)

	server.Stop()
	w := httptest.NewRecorder()
	handler.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/v1/items", nil))
	fmt.Println(w.Header().Get("X-RateLimit-Remaining"))
	// Output: 9
}

func ExampleNew() {
	set, err := rules.New(rules.Rule{
		Name: "login", When: rules.Match{"path": {"/login"}}, By: []string{"ip"},
		Limits: []tokenbucket.Limit{tokenbucket.PerMinute(5)},
	})
	fmt.Println(set.Names(), err)
	// Output: [login] <nil>
}
