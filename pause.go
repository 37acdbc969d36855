package tokenbucket

import (
	"context"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// Pause has the bucket grant nothing for the next d, as when a provider says to back off. The
// balance is kept, and goes on refilling. Pauses do not add up: the one that ends last stands.
// Calls in Wait obey it too, but a reservation that has been granted keeps its delay.
//
// The limit is used only if the key has no bucket yet.
func (l *Limiter) Pause(ctx context.Context, key string, limit Limit, d time.Duration) error {
	var a bucket.Ask
	if err := l.askNow(&a, key, limit, 0); err != nil {
		return err
	}
	if d < 0 {
		return bucket.Invalid("pause d must not be negative")
	}
	if err := l.ready(ctx); err != nil {
		return err
	}
	defer l.queues.Wake(key)
	_, err := l.amend(ctx, a.Target, bucket.Pause(bucket.Micros(d)))
	return err
}

// Resume ends the bucket's pause, if it has one, and keeps its balance. Like Reset, it needs Redis.
func (l *Limiter) Resume(ctx context.Context, key string) (err error) {
	if err = l.readyFor(ctx, key); err != nil {
		return err
	}
	defer l.queues.Wake(key)
	if l.local == nil {
		return l.redis.Resume(ctx, key)
	}
	_, err = l.local.Amend(bucket.Target{Key: key}, bucket.Resume{})
	return err
}

// PausedFor returns how much is left of the bucket's pause. Like Inspect, it needs Redis.
func (l *Limiter) PausedFor(ctx context.Context, key string) (time.Duration, error) {
	o, err := l.inspect(ctx, &bucket.Ask{}, key)
	return bucket.Duration(o.State.Pause), err
}
