package main

// The most that any limiter could do which keeps buckets in hashes, on Redis's clock.

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
)

// leastScript reads and writes each key, gives a new one an expiry, and does no arithmetic.
var leastScript = redis.NewScript(`
local call, reply = redis.call, {}
local micros = call('TIME')[2] + 0
for k, key in ipairs(KEYS) do
  local value = call('HGET', key, 'f')
  reply[k] = value or '0123456789012345678901234'
  call('HSET', key, 'f', struct.pack('<i6i7i7i5', struct.unpack('<i6', reply[k]) - 1, k, micros, 1))
  if not value then call('EXPIRE', key, '60') end
end
return table.concat(reply)`)

const ceilingName = "the ceiling: no arithmetic, and perfect batches"

// ceilingBatch is how many decisions each call of the ceiling stands for: one for every caller of
// an instance, or as many as still leave Redis a second batch to work on.
func (s shape) ceilingBatch() int { return min(s.each, 64) }

// ceiling runs leastScript on a batch of the workload's keys at a time, with no callers to gather or wake.
func ceiling(s scenario, w workload) contestant {
	var next atomic.Int64
	return contestant{ceilingName, func(client redis.UniversalClient, _ quota) (decide, func()) {
		check(leastScript.Load(context.Background(), client).Err())
		return func(ctx context.Context, _ string) (bool, error) {
			n := s.ceilingBatch()
			first := int(next.Add(int64(n))) % (len(w.order) - n)
			keys := slices.Compact(slices.Sorted(slices.Values(w.order[first : first+n])))
			if s.site != cluster {
				return true, leastScript.EvalSha(ctx, client, keys).Err()
			}
			pipe := client.Pipeline()
			for _, key := range keys {
				leastScript.EvalSha(ctx, pipe, []string{key})
			}
			_, err := pipe.Exec(ctx)
			return true, err
		}, nothing
	}}
}
