package serve_test

import (
	"fmt"
	"io"
	"math"
	"net/http"
	"slices"
	"strings"
	"testing"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	envoytype "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/tokenbucket/tokenbucket/internal/serve"
	"github.com/tokenbucket/tokenbucket/rules"
)

type request = rls.RateLimitRequest

// ask makes a request in the domain app, from descriptors such as "tenant=acme plan=pro".
func ask(descriptors ...string) *request {
	r := &request{Domain: "app"}
	for _, text := range descriptors {
		d := new(common.RateLimitDescriptor)
		for entry := range strings.FieldsSeq(text) {
			key, value, _ := strings.Cut(entry, "=")
			d.Entries = append(d.Entries, &common.RateLimitDescriptor_Entry{Key: key, Value: value})
		}
		r.Descriptors = append(r.Descriptors, d)
	}
	return r
}

// hits sets a request's hits_addend, and then those of its first descriptors.
func hits(r *request, all uint32, own ...uint64) *request {
	r.HitsAddend = all
	for i, n := range own {
		r.Descriptors[i].HitsAddend = wrapperspb.UInt64(n)
	}
	return r
}

func under(r *request, n uint32, unit envoytype.RateLimitUnit, multiplier *wrapperspb.UInt32Value) *request {
	r.Descriptors[0].Limit = &common.RateLimitDescriptor_RateLimitOverride{RequestsPerUnit: n, Unit: unit, UnitMultiplier: multiplier}
	return r
}

func toJSON(r *request) string { return string(must(protojson.Marshal(r))) }

func (r *rig) post(body string) answer {
	return r.do(http.MethodPost, "/json", strings.NewReader(body))
}

func (r *rig) call(request *request) (*rls.RateLimitResponse, error) {
	return rls.NewRateLimitServiceClient(r.conn).ShouldRateLimit(r.Context(), request)
}

// callInJSON is call through /json, and gives a 400 as gRPC would.
func (r *rig) callInJSON(request *request) (*rls.RateLimitResponse, error) {
	a, response := r.post(toJSON(request)), new(rls.RateLimitResponse)
	if a.status == 400 {
		return nil, status.Error(codes.InvalidArgument, a.body)
	}
	err := protojson.Unmarshal([]byte(a.body), response)
	equal(r, "status", a.status, map[string]int{"OK": 200, "OVER_LIMIT": 429}[response.OverallCode.String()])
	return response, err
}

// verdict returns the overall code, or the error's.
func (r *rig) verdict(descriptors ...string) string {
	response, err := r.call(ask(descriptors...))
	if err != nil {
		return status.Code(err).String()
	}
	return response.OverallCode.String()
}

// describe shows every field that the server sets.
func describe(response *rls.RateLimitResponse) string {
	parts := []string{response.OverallCode.String()}
	for _, h := range response.ResponseHeadersToAdd {
		parts[0] += fmt.Sprintf(", %s: %s", h.Key, h.Value)
	}
	for _, s := range response.Statuses {
		text := fmt.Sprint(s.Code, " ", s.LimitRemaining)
		if l := s.CurrentLimit; l != nil {
			text += fmt.Sprintf(" of %s %d/%s, full in %v", l.Name, l.RequestsPerUnit, strings.TrimPrefix(fmt.Sprint(l.UnitMultiplier.GetValue(), l.Unit), "0 "), s.DurationUntilReset.AsDuration())
		}
		parts = append(parts, text)
	}
	return strings.Join(parts, " | ")
}

type caller = func(*rig, *request) (*rls.RateLimitResponse, error)

var protocols = map[string]caller{"gRPC": (*rig).call, "JSON": (*rig).callInJSON}

func TestDescriptors(t *testing.T) {
	const minute, month = envoytype.RateLimitUnit_MINUTE, envoytype.RateLimitUnit_MONTH
	type step struct {
		request *request
		want    string
	}
	for name, steps := range map[string][]step{
		"all are charged or none": {
			{hits(ask("user=a"), 3), "OK | OK 0 of users 3/MINUTE, full in 1m0s"},
			{ask("user=b", "other=x", "user=a"), "OVER_LIMIT, Retry-After: 20 | OK 3 of users 3/MINUTE, full in 0s | OK 0 | OVER_LIMIT 0 of users 3/MINUTE, full in 1m0s"},
			{ask("user=b"), "OK | OK 2 of users 3/MINUTE, full in 20s"},
		},
		"a rule needs its by attributes": {
			{ask("path=/v1/x remote_address=192.0.2.1", "user=", "method=POST path=/login"), "OK | OK 0 | OK 0 | OK 0"},
			{&request{Domain: "other", Descriptors: ask("user=a").Descriptors}, "OK | OK 0"},
		},
		"addresses": {
			{ask("method=post path=/login?x remote_address=2001:db8::1"), "OK | OK 1 of login 2/15 MINUTE, full in 7m30s"},
			{ask("Method=POST Path=/login IP=2001:db8::2"), "OK | OK 0 of login 2/15 MINUTE, full in 15m0s"},
		},
		"hits": {
			{hits(ask("user=a", "user=b", "user=c"), 2, 0, 3), "OK | OK 3 of users 3/MINUTE, full in 0s | OK 0 of users 3/MINUTE, full in 1m0s | OK 1 of users 3/MINUTE, full in 40s"},
			{hits(ask("user=b"), 0, 0), "OK | OK 0 of users 3/MINUTE, full in 1m0s"},
			{hits(ask("path=/search header.X-API-KEY=k"), 3), "OK | OK 5 of search 20/MINUTE, full in 45s"},
			{hits(ask("path=/search header.x-api-key=k"), 0, math.MaxUint64), "OVER_LIMIT | OVER_LIMIT 5 of search 20/MINUTE, full in 45s"},
		},
		"one client in two descriptors": {
			{hits(ask("user=a", "user=a path=/"), 1, 2), "OK | OK 1 of users 3/MINUTE, full in 40s | OK 1 of users 3/MINUTE, full in 40s"},
			{ask("path=/v1/x tenant=t", "path=/v1/x tenant=t plan=pro"), "OK | OK 99 of api 100/MINUTE, full in 1s | OK 99 of api 100/MINUTE, full in 1s"},
		},
		"several limits, none, and an exemption": {
			{hits(ask("path=/v1/x tenant=t"), 8), "OK | OK 2 of api 10/SECOND, full in 1s"},
			{hits(ask("path=/v1/x tenant=t"), 8), "OVER_LIMIT, Retry-After: 2678400 | OVER_LIMIT 7 of api 15/MONTH, full in 744h0m0s"},
			{ask("path=/v1/x tenant=free"), "OK | OK 4294967295"},
			{ask("path=/healthz user=a", "user=b"), "OK | OK 0 | OK 2 of users 3/MINUTE, full in 20s"},
		},
		"a descriptor's own limit has a bucket of its own": {
			{ask("user=a"), "OK | OK 2 of users 3/MINUTE, full in 20s"},
			{under(ask("user=a"), 60, minute, wrapperspb.UInt32(2)), "OK | OK 59 of users 60/2 MINUTE, full in 2s"},
			{under(ask("user=a"), 9, month, nil), "OK | OK 8 of users 9/MONTH, full in 744h0m0s"},
			{under(ask("user=a"), 0, minute, nil), "OVER_LIMIT | OVER_LIMIT 0 of users 0/MINUTE, full in 0s"},
			{ask("user=a"), "OK | OK 1 of users 3/MINUTE, full in 40s"},
		},
	} {
		for protocol, call := range protocols {
			t.Run(name+" in "+protocol, func(t *testing.T) {
				r := start(t, serve.Config{})
				for i, s := range steps {
					response := must(call(r, s.request))
					equal(t, fmt.Sprint("step ", i+1), describe(response), s.want)
					equal(t, "the proto's own validation", response.ValidateAll(), nil)
				}
			})
		}
	}
}

func TestCurrentLimitIsInWholeNumbers(t *testing.T) {
	for limit, want := range map[string]string{
		"0.5/s": "30/MINUTE", "1/100ms": "10/SECOND", "7/90s": "7/90 SECOND", "10/s burst 50": "10/SECOND", "5/7d": "5/WEEK",
		"1000/30d": "1000/30 DAY", "9/calendar day in Europe/Berlin": "9/DAY", "1e12/h": "4294967295/HOUR",
	} {
		r := start(t, serve.Config{Rules: must(rules.Parse([]byte("rules:\n- name: r\n  limit: " + limit)))})
		contains(t, limit, describe(must(r.call(ask("a=b")))), " of r "+want+",")
	}
}

func TestBadRequestsChargeNothing(t *testing.T) {
	refund, many := ask("user=a", "user=a"), ask()
	refund.Descriptors[1].IsNegativeHits = true
	for i := range 33 {
		many.Descriptors = append(many.Descriptors, ask(fmt.Sprint("path=/v1/x tenant=", i)).Descriptors...)
	}
	r := start(t, serve.Config{})
	for want, request := range map[string]*request{
		"domain must not be empty":                  {Descriptors: ask("user=a").Descriptors},
		"1 to 64 descriptors, got 0":                ask(),
		"1 to 64 descriptors, got 65":               ask(slices.Repeat([]string{"user=a"}, 65)...),
		"descriptor 2: want 1 to 32 entries, got 0": ask("user=a", ""),
		"got 33":                  ask(strings.Repeat("user=a ", 33)),
		"entry 2 has no key":      ask("user=a =b"),
		`"user" has two values`:   ask("user=a user=b"),
		`"domain" has two values`: ask("user=a domain=b"),
		"not an IP address":       ask("user=a ip=nowhere"),
		"cannot grant":            refund,
		"limit needs a unit":      under(ask("user=a"), 1, 0, nil),
		"unit_multiplier is 0":    under(ask("user=a"), 1, envoytype.RateLimitUnit_DAY, wrapperspb.UInt32(0)),
		"too large":               under(ask("user=a"), 1, envoytype.RateLimitUnit_DAY, wrapperspb.UInt32(1e9)),
		"at most 64 limits may apply to a request, got": many,
	} {
		for protocol, call := range protocols {
			_, err := call(r, request)
			equal(t, protocol+" code", status.Code(err), codes.InvalidArgument)
			contains(t, protocol+" message", status.Convert(err).Message(), want)
		}
	}
	huge := "user=" + strings.Repeat("a", 1<<20)
	equal(t, "a huge message", r.verdict(huge), "ResourceExhausted")
	equal(t, "a huge body", r.post(toJSON(ask(huge))).status, 413)
	equal(t, "one of unknown length", r.do(http.MethodPost, "/json", io.MultiReader(strings.NewReader(toJSON(ask(huge))))).status, 413)
	contains(t, "a misspelt field", r.post(`{"domain":"app","descriptor":[]}`).body, `unknown field "descriptor"`)
	equal(t, "statuses", [3]int{r.post("{\"domain\": \"\xff\"}").status, r.post(`{"descriptors":[null]}`).status, r.get("/json").status}, [3]int{400, 400, 405})
	equal(t, "round trips", r.config.Limiter.Stats().BatchSize.Count, 0)
	equal(t, "lines logged", strings.Count(r.log.String(), "\n"), 6)
}

func TestJSONAsPeopleWriteIt(t *testing.T) {
	r := start(t, serve.Config{})
	const rest = `, "domain": "app",` + "\r\n" + `"descriptors": [{"entries": [{"key": "user", "value": "a"}]}]}` + "\r\n"
	equal(t, "headers", limitHeaders(r.post("\uFEFF"+`{"hits_addend": 2`+rest).header), "[3] [1] [40] []")
	equal(t, "headers", limitHeaders(r.post(`{"hitsAddend": "2"`+rest).header), "[3] [1] [40] [20]")
}
