// Package routers_test shows the middleware under chi, gin and echo. It is a module of its own, so that users do not depend on them.
package routers_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"
	"github.com/labstack/echo/v4"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/httplimit"
)

var limit = tokenbucket.PerHour(3)

func underChi(limiter *tokenbucket.Limiter) http.Handler {
	router := chi.NewRouter()
	route := func(r *http.Request) string { return router.Find(chi.NewRouteContext(), r.Method, r.URL.Path) }
	router.Use(httplimit.Middleware(limiter, limit, httplimit.KeyByRoute(), httplimit.RouteBy(route)))

	router.Get("/users/{id}", func(http.ResponseWriter, *http.Request) {})
	router.Get("/items/{id}", func(http.ResponseWriter, *http.Request) {})
	return router
}

func underGin(limiter *tokenbucket.Limiter) http.Handler {
	gin.SetMode(gin.ReleaseMode)
	router := gin.New()
	limited := httplimit.Middleware(limiter, limit, httplimit.KeyByRoute())
	router.Use(func(c *gin.Context) {
		c.Request.Pattern = c.FullPath()
		next := func(_ http.ResponseWriter, r *http.Request) { c.Request = r; c.Next() }
		limited(http.HandlerFunc(next)).ServeHTTP(c.Writer, c.Request)
		c.Abort() // the rest have run, or must not
	})

	router.GET("/users/:id", func(*gin.Context) {})
	router.GET("/items/:id", func(*gin.Context) {})
	return router
}

func underEcho(limiter *tokenbucket.Limiter) http.Handler {
	router := echo.New()
	router.Use(func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c echo.Context) error { c.Request().Pattern = c.Path(); return next(c) }
	})
	router.Use(echo.WrapMiddleware(httplimit.Middleware(limiter, limit, httplimit.KeyByRoute())))

	router.GET("/users/:id", func(c echo.Context) error { return c.NoContent(http.StatusOK) })
	router.GET("/items/:id", func(c echo.Context) error { return c.NoContent(http.StatusOK) })
	return router
}

func TestEachRouteHasOneBucket(t *testing.T) {
	for name, under := range map[string]func(*tokenbucket.Limiter) http.Handler{"chi": underChi, "gin": underGin, "echo": underEcho} {
		limiter, _ := tokenbucket.NewLocal()
		h := under(limiter)
		for path, status := range map[string]int{"/users/": http.StatusOK, "/items/": http.StatusOK, "/missing/": http.StatusNotFound} {
			statuses := map[int]int{}
			for i := range 50 {
				w := httptest.NewRecorder()
				h.ServeHTTP(w, httptest.NewRequest(http.MethodGet, fmt.Sprint(path, i), nil))
				if statuses[w.Code]++; w.Header().Get("X-RateLimit-Limit") != "3" {
					t.Errorf("%s: headers %v", name, w.Header())
				}
			}
			if statuses[status] != 3 || statuses[http.StatusTooManyRequests] != 47 {
				t.Errorf("%s: statuses of %s are %v", name, path, statuses)
			}
		}
	}
}

func TestManualShowsThisCode(t *testing.T) {
	squeeze := func(b []byte) string { return strings.Join(strings.Fields(string(b)), " ") }
	page, _ := os.ReadFile("../../docs/routers.md")
	source, _ := os.ReadFile("routers_test.go")
	blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllSubmatch(page, -1)
	for _, block := range blocks {
		if !strings.Contains(squeeze(source), squeeze(block[1])) {
			t.Errorf("this is in no test:\n%s", block[1])
		}
	}
	if len(blocks) != 3 {
		t.Errorf("the page shows %d routers", len(blocks))
	}
}
