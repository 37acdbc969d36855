package main

import (
	"context"
	"io"
	"regexp"
	"strconv"
	"time"
)

var scriptStats = regexp.MustCompile(`cmdstat_evalsha:calls=\d+,usec=(\d+)`)

// scriptTime prints how long Redis spends inside script calls for each decision on a known key.
func (r *rig) scriptTime(out io.Writer, rounds int, length time.Duration) {
	w, ctx := scenario{keys: 1000}.workload(), context.Background()
	cpu := func(s sample) float64 { return s.redisCPU }
	printf(out, "| Redis's time in scripts for each decision | Callers | µs | Ours against it | Target |\n|---|--:|--:|--:|---|\n")
	for _, callers := range []int{1, 32} {
		s := scenario{shape: shape{1, callers}}
		s.contestants = []contestant{shared, redisRate, ceiling(s, w)}
		res := interleave(s, rounds, func(c contestant) sample {
			fleet, closeAll := r.open(c, loopback, s.shape, s.quota())
			defer closeAll()
			for range 5 {
				useEach(fleet[0], w.keys)
			}
			check(r.single.Admin.ConfigResetStat(ctx).Err())
			t, _ := drive(fleet, callers, w.order, length, 16)
			if c.name == ceilingName {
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
