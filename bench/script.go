package main

import (
	"context"
	"io"
	"regexp"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"
)

// leastScript does what any script must that keeps buckets in hashes on Redis's clock, and no arithmetic.
var leastScript = redis.NewScript(`
local now, reply = redis.call('TIME'), {}
for k, key in ipairs(KEYS) do
  reply[k] = redis.call('HGET', key, 'f') or '0123456789012345678901234'
  redis.call('HSET', key, 'f', struct.pack('<i6i7i7i5', struct.unpack('<i6', reply[k]) - 1, 0, 0, 1))
end
return table.concat(reply)`)

// floor runs leastScript on so many keys at once.
func floor(all []string, n int) contestant {
	return contestant{"no arithmetic: TIME, HGET and HSET", func(client redis.UniversalClient, _ quota) (decide, func()) {
		return func(ctx context.Context, key string) (bool, error) {
			first := keyNumber(key) % (len(all) - n)
			return true, leastScript.Run(ctx, client, all[first:first+n]).Err()
		}, nothing
	}}
}

var scriptStats = regexp.MustCompile(`cmdstat_evalsha:calls=\d+,usec=(\d+)`)

// scriptTime prints how long Redis spends inside script calls for each decision on a known key.
func (r *rig) scriptTime(out io.Writer, rounds int, length time.Duration) {
	w, ctx := scenario{keys: 1000}.workload(), context.Background()
	cpu := func(s sample) float64 { return s.redisCPU }
	printf(out, "| Redis's time in scripts for each decision | Callers | µs | Ours against it | Target |\n|---|--:|--:|--:|---|\n")
	for _, callers := range []int{1, 32} {
		least := floor(w.keys, callers)
		s := scenario{shape: shape{1, callers}, contestants: []contestant{shared, redisRate, least}}
		res := interleave(s, rounds, func(c contestant) sample {
			fleet, closeAll := r.open(c, loopback, s.shape, s.quota())
			defer closeAll()
			for range 5 {
				useEach(fleet[0], w.keys)
			}
			check(r.single.Admin.ConfigResetStat(ctx).Err())
			t, _ := drive(fleet, callers, w.order, length, 16)
			if c.name == least.name {
				t.decided *= callers
			}
			stats := scriptStats.FindStringSubmatch(must(r.single.Admin.Info(ctx, "commandstats").Result()))
			return sample{redisCPU: must(strconv.ParseFloat(stats[1], 64)) / float64(t.decided)}
		})
		for i, c := range s.contestants {
			target := ""
			if i == 1 && callers == 1 {
				target = "at most 0.75x: " + verdict(middle(res.ratios(i, cpu)) <= 0.75)
			}
			printf(out, "| %s | %d | %s | %s | %s |\n", c.name, callers, short(res.medians[i].redisCPU), res.spread(i, cpu), target)
		}
	}
	printf(out, "\n")
}
