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
// It is atomic on a single server, and on Cluster and Ring for keys with one hash tag. Other keys
// are charged side by side and given back on a denial, which never admits too much but may
// briefly deny other callers.
func (l *Limiter) AllowAll(ctx context.Context, reqs ...Request) (Results, error) {
	var few [4]bucket.Item
	items, err := l.merge(reqs, few[:0])
	if err != nil {
		return nil, err
	}
	var op bucket.Op
	if err := l.doNow(ctx, &op, items); err != nil {
		return nil, err
	}
	return results(&op, items, reqs), nil
}

// merge validates requests and appends one item for each key.
func (l *Limiter) merge(reqs []Request, items []bucket.Item) ([]bucket.Item, error) {
	if len(reqs) == 0 || len(reqs) > maxRequests {
		return nil, bucket.Invalid(fmt.Sprintf("requests must number 1 to %d, got %d", maxRequests, len(reqs)))
	}
	items = slices.Grow(items, len(reqs))
	for i, req := range reqs {
		var it bucket.Item
		if err := l.prepare(&it, req.Key, req.Limit, req.N, l.ownClock()); err != nil {
			return nil, fmt.Errorf("%w (request %d)", err, i)
		}
		switch j := indexOf(items, req.Key); {
		case j < 0:
			items = append(items, it)
		case items[j].Rule.Same(it.Rule):
			items[j].N = min(items[j].N+it.N, bucket.MaxCapacity+1)
		default:
			return nil, bucket.Invalid(fmt.Sprintf("key of request %d appears earlier with another limit: use two keys, one for each limit", i))
		}
	}
	return items, nil
}

func indexOf(items []bucket.Item, key string) int {
	for i := range items { // slices.IndexFunc would copy each item
		if items[i].Key == key {
			return i
		}
	}
	return -1
}

// results describes each request by its key's item.
func results(op *bucket.Op, items []bucket.Item, reqs []Request) Results {
	rs := make(Results, len(reqs))
	for i, req := range reqs {
		j := i
		if len(items) < len(reqs) {
			j = indexOf(items, req.Key)
		}
		rs[i].set(op, &items[j])
		rs[i].Taken = min(rs[i].Taken, req.N)
	}
	return rs
}
