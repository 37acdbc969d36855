package tokenbucket

// The steps that a Limiter's verbs share: from arguments to an ask, and from there to the backend.

import (
	"context"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/clock"
)

// ask validates a call's arguments and fills them in.
func (l *Limiter) ask(a *bucket.Ask, key string, limit Limit, n int64, ownTimeline bool) (err error) {
	if err = bucket.ValidateKey(key); err != nil {
		return err
	}
	if a.Rule, err = l.rules.get(limit, ownTimeline); err != nil {
		return err
	}
	a.Key = key
	if a.N, err = bucket.Cost(n); a.Rule == bucket.Unlimited {
		a.N = n
	}
	return err
}

// askNow is ask for a call at the present time.
func (l *Limiter) askNow(a *bucket.Ask, key string, limit Limit, n int64) (err error) {
	if err = l.ask(a, key, limit, n, l.config.ownClock != nil); err == nil {
		err = l.stamp(&a.Target)
	}
	return err
}

// stamp puts a target at the present time.
func (l *Limiter) stamp(t *bucket.Target) (err error) {
	t.Now, err = l.now()
	setEpoch(t, l.config.clocks.Buckets)
	return err
}

// setEpoch tells a quota on the shared timeline what the wall clock says. Redis goes by its own.
func setEpoch(t *bucket.Target, c clock.Clock) {
	if t.Rule.Calendar != nil && !t.Rule.Own {
		t.Epoch = c.Epoch(t.Now)
	}
}

func (l *Limiter) now() (int64, error) {
	if l.config.ownClock != nil {
		return bucket.Time(l.config.ownClock())
	}
	return l.config.clocks.Buckets.Now(), nil
}

// ready returns the reason, if any, why a call cannot begin.
func (l *Limiter) ready(ctx context.Context) error {
	if l.closed.Load() {
		return ErrClosed
	}
	return ctx.Err()
}

// readyFor is ready for a call that has only a key.
func (l *Limiter) readyFor(ctx context.Context, key string) error {
	if err := bucket.ValidateKey(key); err != nil {
		return err
	}
	return l.ready(ctx)
}

func (l *Limiter) allowNow(ctx context.Context, r *Result, key string, limit Limit, n int64, upTo bool) error {
	var ask [1]bucket.Ask
	ask[0].UpTo, ask[0].Leasable = upTo, !upTo
	if err := l.askNow(&ask[0], key, limit, n); err != nil {
		return err
	}
	return l.allow(ctx, r, &ask, limit)
}

// allow decides a call on one bucket.
func (l *Limiter) allow(ctx context.Context, r *Result, ask *[1]bucket.Ask, limit Limit) error {
	if err := l.switches.check(ask[0].Key, limit, l.config.clocks.Buckets); err != nil {
		return err
	}
	d, err := l.decide(ctx, ask[:], make(bucket.Decision, 0, 1))
	if err == nil {
		r.set(&ask[0], &d[0])
	}
	l.observe(ctx, ask[0].Key, limit, r, err)
	return err
}

// decide runs a caller's asks, and counts the decision.
func (l *Limiter) decide(ctx context.Context, asks []bucket.Ask, into bucket.Decision) (d bucket.Decision, err error) {
	if err = l.ready(ctx); err == nil {
		d, err = l.take(ctx, asks, into)
	}
	l.counts.add(d, err)
	return d, err
}

func (l *Limiter) observe(ctx context.Context, key string, limit Limit, r *Result, err error) {
	if l.config.observe != nil {
		l.config.observe(ctx, Event{key, limit, *r, err})
	}
}

func (l *Limiter) take(ctx context.Context, asks []bucket.Ask, into bucket.Decision) (bucket.Decision, error) {
	for i := range asks {
		if asks[i].Rule == bucket.Unlimited {
			return l.takeSomeUnlimited(ctx, asks, into)
		}
	}
	return l.takeLimited(ctx, asks, into)
}

func (l *Limiter) takeLimited(ctx context.Context, asks []bucket.Ask, into bucket.Decision) (d bucket.Decision, err error) {
	if l.local != nil {
		d, err = l.local.Take(asks, into)
	} else {
		d, err = l.redis.Take(ctx, asks, into)
	}
	for i := range d {
		if d[i].NewLimit {
			l.switches.watch(asks[i].Key, l.config.clocks.Buckets.Now())
			l.queues.Wake(asks[i].Key)
		}
	}
	return d, err
}

func (l *Limiter) peek(ctx context.Context, a *bucket.Ask) (bucket.Outcome, error) {
	if err := l.ready(ctx); err != nil {
		return bucket.Outcome{}, err
	}
	switch {
	case a.Rule == bucket.Unlimited:
		return unlimited(0), nil
	case l.local != nil:
		return l.local.Peek(a)
	}
	return l.redis.Peek(ctx, a)
}

// inspect fills in an ask for one token under whatever limit the bucket has, and peeks.
func (l *Limiter) inspect(ctx context.Context, a *bucket.Ask, key string) (bucket.Outcome, error) {
	if err := bucket.ValidateKey(key); err != nil {
		return bucket.Outcome{}, err
	}
	a.Key, a.Now, a.N = key, l.config.clocks.Buckets.Now(), 1
	return l.peek(ctx, a)
}

// amend applies a change at the present time. It works until Close has finished, since waiters give back in it.
func (l *Limiter) amend(ctx context.Context, t bucket.Target, change bucket.Change) (o bucket.Outcome, err error) {
	switch err = l.stamp(&t); {
	case err != nil:
		return o, err
	case t.Rule == bucket.Unlimited:
		return unlimited(0), nil
	case l.local != nil:
		return l.local.Amend(t, change)
	}
	return l.redis.Amend(ctx, t, change)
}
