package tokenbucket

import (
	"context"
	"fmt"
	"slices"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

const maxRequests = 64

// A Request asks one bucket for N tokens. N has no default: 0 costs nothing.
type Request struct {
	Key   string
	Limit Limit
	N     int64
}

// AllowAll charges 1 to 64 requests, or none of them if any limit denies. Requests for one key add
// their costs, and must have the same limit.
//
// It is atomic on a single server, and on Cluster, Ring and proxies for keys with one hash tag. Other
// keys are charged side by side and given back on a denial, which never admits too much but may
// briefly deny other callers.
func (l *Limiter) AllowAll(ctx context.Context, reqs ...Request) (Results, error) {
	asks, err := l.merge(reqs, make([]bucket.Ask, 0, 3))
	if err != nil {
		return nil, err
	}
	d, err := l.decide(ctx, asks, make(bucket.Decision, 0, 3))
	return l.results(ctx, reqs, asks, d, err), err
}

// merge validates requests and appends one ask for each key, at the present time.
func (l *Limiter) merge(reqs []Request, asks []bucket.Ask) ([]bucket.Ask, error) {
	if len(reqs) == 0 || len(reqs) > maxRequests {
		return nil, bucket.Invalid(fmt.Sprintf("requests must number 1 to %d, got %d", maxRequests, len(reqs)))
	}
	now, err := l.now()
	if err != nil {
		return nil, err
	}
	asks = slices.Grow(asks, len(reqs))
	for i := range reqs {
		req := &reqs[i]
		j := indexOf(asks, req.Key)
		asks = append(asks, bucket.Ask{})
		a := &asks[len(asks)-1]
		a.Now = now
		err := l.ask(a, req.Key, req.Limit, req.N, l.config.ownClock != nil)
		switch {
		case err != nil:
		case j < 0:
			setEpoch(&a.Target, l.config.clocks.Buckets)
			err = l.switches.check(req.Key, req.Limit, l.config.clocks.Buckets)
		case asks[j].Rule.Same(a.Rule):
			asks[j].N, asks = asks[j].N+min(a.N, max(bucket.MaxCapacity+1-asks[j].N, 0)), asks[:len(asks)-1]
		default:
			err = bucket.Invalid("key appears earlier with another limit: use two keys, one for each limit")
		}
		if err != nil {
			return nil, fmt.Errorf("%w (request %d)", err, i)
		}
	}
	return asks, nil
}

func indexOf(asks []bucket.Ask, key string) int {
	for i := range asks { // slices.IndexFunc would copy each ask
		// Keys tend to differ at their ends, and one byte is much cheaper to compare than a string.
		if k := asks[i].Key; len(k) == len(key) && k[len(k)-1] == key[len(k)-1] && k == key {
			return i
		}
	}
	return -1
}

// results describes each request by its key's outcome, and tells the observer of each key.
func (l *Limiter) results(ctx context.Context, reqs []Request, asks []bucket.Ask, d bucket.Decision, err error) Results {
	rs, keys := make(Results, len(reqs)), 0
	for i := range reqs {
		req, j := &reqs[i], i
		if len(asks) < len(reqs) {
			j = indexOf(asks, req.Key)
		}
		if err == nil {
			rs[i].set(&asks[j], &d[j])
		}
		if j == keys { // its key's first request
			l.observe(ctx, req.Key, req.Limit, &rs[i], err)
			keys++
		}
		rs[i].Taken = min(rs[i].Taken, req.N)
	}
	if err != nil {
		return nil
	}
	return rs
}
