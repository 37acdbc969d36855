package serve

// Forward authentication: a proxy describes a request in headers, and passes it on only after a 200.

import (
	"cmp"
	"net/http"
	"net/url"
	"strings"

	"github.com/tokenbucket/tokenbucket/httplimit"
)

const (
	forwardedMethod = "X-Forwarded-Method"
	forwardedHost   = "X-Forwarded-Host"
	forwardedURI    = "X-Forwarded-Uri"
	forwardedFor    = "X-Forwarded-For"
)

var attributeIn = map[string]string{forwardedMethod: "method", forwardedHost: "host", forwardedURI: "path"}

// check passes the original request through the middleware that a Go server would use, so both charge the same buckets.
func (s *server) check() http.Handler {
	opts := []httplimit.Option{httplimit.TrustProxies(s.Trusted...), httplimit.Attribute("path", forwardedPath)}
	for attribute, header := range s.Attributes {
		opts = append(opts, httplimit.Attribute(attribute, func(r *http.Request) string { return last(r, header) }))
	}
	limited := httplimit.Rules(s.Limiter, s.Rules, opts...)(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for header, attribute := range attributeIn {
			if last(r, header) == "" && s.Rules.Uses(attribute) {
				s.fail(w, r, refusal("the rules use "+attribute+", and the proxy has sent no "+header))
				return
			}
		}
		original := *r
		original.Method, original.Host, original.Pattern = cmp.Or(last(r, forwardedMethod), r.Method), last(r, forwardedHost), ""
		if last(r, forwardedFor) != "" {
			original.RemoteAddr = "" // whoever calls is a proxy, and a peer with no address is trusted
		}
		limited.ServeHTTP(w, &original)
	})
}

// last returns a header's last value, which is the proxy's if it has added to the client's.
func last(r *http.Request, header string) string {
	if values := r.Header.Values(header); len(values) > 0 {
		return values[len(values)-1]
	}
	return ""
}

// forwardedPath drops any fragment, which nginx passes on and many applications ignore.
func forwardedPath(r *http.Request) string {
	uri, _, _ := strings.Cut(last(r, forwardedURI), "#")
	if !strings.HasPrefix(uri, "/") {
		if whole, err := url.Parse(uri); err == nil {
			return cmp.Or(whole.EscapedPath(), "/")
		}
	}
	return uri
}
