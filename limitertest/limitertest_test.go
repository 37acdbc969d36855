package limitertest_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/limitertest"
)

var limit = tokenbucket.PerMinute(6)

// takes checks how many tokens an instance can take, and who decides.
func takes(t *testing.T, l *tokenbucket.Limiter, want int64, source tokenbucket.Source) {
	t.Helper()
	if r, err := l.AllowUpTo(t.Context(), "k", limit, 100); err != nil || r.Taken != want || r.Source != source {
		t.Fatalf("%+v, %v; want %d from %v", r, err, want, source)
	}
}

func TestAdvance(t *testing.T) {
	env := limitertest.New(t)
	other := env.AddInstance()
	takes(t, env.Limiter, 6, tokenbucket.SourceRedis)
	done := make(chan error)
	go func() { done <- other.Wait(t.Context(), "k", limit) }()
	env.AwaitWaiters(1)
	env.Advance(10*time.Second - time.Microsecond)
	env.AwaitWaiters(1)
	env.Advance(time.Microsecond)
	if err := <-done; err != nil {
		t.Fatal(err)
	}
	env.Advance(20 * time.Second)
	takes(t, other, 2, tokenbucket.SourceRedis)

	env.Advance(time.Hour)
	if stored, _, err := env.Inspect(t.Context(), "k"); err != nil || stored != (tokenbucket.Limit{}) {
		t.Errorf("an hour later the key holds %v, %v", stored, err)
	}
}

func TestOneAdvanceReleasesAWholeQueue(t *testing.T) {
	env := limitertest.New(t)
	takes(t, env.Limiter, 6, tokenbucket.SourceRedis)
	done := make(chan error)
	for range 20 {
		go func() { done <- env.Wait(t.Context(), "k", limit) }()
	}
	env.AwaitWaiters(20)
	env.Advance(190 * time.Second)
	if n := env.Stats().Waiters; n != 1 {
		t.Fatalf("%d calls are still waiting, want 1", n)
	}
	env.Advance(10 * time.Second)
	for range 20 {
		if err := <-done; err != nil {
			t.Fatal(err)
		}
	}
}

func outage(t *testing.T) {
	env := limitertest.New(t)
	other := env.AddInstance()
	for range 3 {
		env.StopRedis()
		takes(t, env.Limiter, 3, tokenbucket.SourceFallback)
		for range 5 {
			takes(t, env.Limiter, 0, tokenbucket.SourceFallback)
		}
		env.RestoreRedis()
		takes(t, other, 3, tokenbucket.SourceRedis)
		takes(t, env.Limiter, 0, tokenbucket.SourceRedis)
		env.Advance(time.Hour)
	}
}

func TestOutage(t *testing.T) { outage(t) }

func TestInsideSynctest(t *testing.T) { synctest.Test(t, outage) }

func TestRefill(t *testing.T) {
	env := limitertest.New(t)
	limit := tokenbucket.PerMinute(1)

	_, _ = env.Allow(t.Context(), "k", limit)
	env.Advance(time.Minute)
	if r, _ := env.AddInstance().Allow(t.Context(), "k", limit); !r.Allowed {
		t.Error("a minute later the bucket is still empty")
	}
}
