package httplimit_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/httplimit"
	"github.com/tokenbucket/tokenbucket/limitertest"
)

func send(ctx context.Context, rt http.RoundTripper, url string, body io.Reader) error {
	r, _ := http.NewRequestWithContext(ctx, http.MethodPost, url, body)
	resp, err := (&http.Client{Transport: rt}).Do(r)
	if err != nil {
		return err
	}
	return resp.Body.Close()
}

func TestUpstreamPausesTheFleetOnce(t *testing.T) {
	const date = "Tue, 01 Jan 2030 00:00:00 GMT"
	for value, want := range map[string]time.Duration{
		"30": 30 * time.Second, "1.5": 1500 * time.Millisecond, "Tue, 01 Jan 2030 00:02:00 GMT": 2 * time.Minute,
		"99999999999999999999": 10 * time.Minute, "Wed, 01 Jan 2031 00:00:00 GMT": 10 * time.Minute,
		"": 0, "soon": 0, "-5": 0, "NaN": 0, "Mon, 01 Jan 2029 00:00:00 GMT": 0,
	} {
		var arrived, workers sync.WaitGroup
		arrived.Add(4)
		upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			arrived.Done()
			arrived.Wait()
			w.Header().Set("Date", date)
			w.Header().Set("Retry-After", value)
			w.WriteHeader(http.StatusTooManyRequests)
		}))
		env, limit := limitertest.New(t), tokenbucket.PerSecond(10)
		instances := []*tokenbucket.Limiter{env.Limiter, env.AddInstance()}
		for i := range 4 {
			workers.Go(func() {
				expect(t, "error", send(t.Context(), httplimit.Transport(instances[i%2], "api", limit, nil), upstream.URL, nil), nil)
			})
		}
		workers.Wait()
		upstream.Close()
		r, err := env.AddInstance().Peek(t.Context(), "api", limit)
		expect(t, "error", err, nil)
		expect(t, "pause for "+value, r.RetryAfter, want)
	}
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

type body struct {
	io.Reader
	closed bool
}

func (b *body) Close() error {
	b.closed = true
	return nil
}

func TestPauseCostsNoQuota(t *testing.T) {
	env, limit := limitertest.New(t), tokenbucket.PerDay(1000)
	rt := httplimit.Transport(env.Limiter, "api", limit, roundTripper(func(*http.Request) (*http.Response, error) {
		return &http.Response{StatusCode: http.StatusTooManyRequests, Header: http.Header{"Retry-After": {"1"}}}, nil
	}))
	expect(t, "error", send(t.Context(), rt, "http://127.0.0.1/", nil), nil)
	env.Advance(time.Second)
	r, err := env.AllowUpTo(t.Context(), "api", limit, 1000)
	expect(t, "error", err, nil)
	expect(t, "left after the pause", r.Taken, 999)
	expect(t, "keys in use", env.Stats().LocalKeys, 1)
}

func TestQueuedRequestsRespectAPause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, _ := tokenbucket.NewLocal()
		defer func() { _ = l.Close() }()
		start, sent := time.Now(), make(chan time.Duration, 4)
		rt := httplimit.Transport(l, "api", tokenbucket.PerSecond(1), roundTripper(func(*http.Request) (*http.Response, error) {
			sent <- time.Since(start)
			if len(sent) == 2 {
				return &http.Response{StatusCode: http.StatusTooManyRequests, Header: http.Header{"Retry-After": {"10"}}}, nil
			}
			return &http.Response{StatusCode: http.StatusOK}, nil
		}))
		var workers sync.WaitGroup
		for range 4 {
			workers.Go(func() { expect(t, "error", send(t.Context(), rt, "http://127.0.0.1/", nil), nil) })
		}
		workers.Wait()
		for _, second := range []time.Duration{0, 1, 11, 12} {
			expect(t, "sent at", <-sent, second*time.Second)
		}

		hurried, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		b := &body{Reader: strings.NewReader("x")}
		expect(t, "a hopeless request fails", errors.Is(send(hurried, rt, "http://127.0.0.1/", b), context.DeadlineExceeded), true)
		expect(t, "its body is closed", b.closed, true)
	})
}

type answer func(*http.Request) *http.Response

func (f answer) RoundTrip(r *http.Request) (*http.Response, error) { return f(r), nil }

func TestTransportForEachHost(t *testing.T) {
	upstream := answer(func(r *http.Request) *http.Response {
		if r.URL.Path == "/busy" {
			return &http.Response{StatusCode: http.StatusServiceUnavailable, Header: http.Header{"Retry-After": {"120"}}, Body: http.NoBody}
		}
		return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}
	})
	rt := httplimit.Transport(limitertest.New(t).Limiter, "crawl", hourly(2), upstream, httplimit.PerHost(), httplimit.MaxWait(time.Minute))
	for _, step := range []struct {
		url  string
		want error
	}{
		{"http://a.example/", nil}, {"https://A.example.:443/", nil}, {"http://a.example/", context.DeadlineExceeded},
		{"http://b.example/busy", nil}, {"http://b.example/", context.DeadlineExceeded}, {"http://b.example:8080/", nil},
	} {
		resp, err := rt.RoundTrip(httptest.NewRequest(http.MethodGet, step.url, nil))
		if expect(t, step.url, errors.Is(err, step.want), true); err == nil {
			_ = resp.Body.Close()
		}
	}
}
