// Command bench measures tokenbucket and its peers in one process, on Redis servers that it starts
// on loopback, and prints Markdown. docs/performance.md explains the method.
package main

import (
	"bytes"
	"flag"
	"log/slog"
	"os"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"time"

	"github.com/redis/go-redis/v9/logging"
)

func main() {
	only := flag.String("only", "", "run only the work whose name matches this `regexp`; the last are Open loop, Script time and Memory")
	who := flag.String("who", "", "run only tokenbucket and the peers whose name matches this `regexp`")
	rounds := flag.Int("rounds", 5, "runs of each contestant")
	length := flag.Duration("time", 300*time.Millisecond, "length of a run")
	chart := flag.String("chart", "", "draw the ratios in this SVG `file`")
	profile := flag.String("cpuprofile", "", "write a CPU profile to this `file`")
	soak := flag.Duration("soak", 0, "instead, use ever-new keys for this long and print the memory: the server's with -only Server")
	ratelimit := flag.String("ratelimit", "", "compare the server with the envoyproxy/ratelimit in this `binary`")
	proxy := flag.String("proxy", "", "used by the benchmark itself: delay requests to this loopback `address`")
	idle := flag.String("idle", "", "used by the benchmark itself: allow every request on these two loopback `ports`")
	flag.Parse()
	switch {
	case *proxy != "":
		serveProxy(*proxy)
		return
	case *idle != "":
		serveIdle(*idle)
		return
	}
	logging.Disable()
	slog.SetDefault(slog.New(slog.DiscardHandler))
	wanted, peer := must(regexp.Compile(*only)), must(regexp.Compile(*who))
	out, r := os.Stdout, newRig()
	defer r.close()
	if *profile != "" {
		check(pprof.StartCPUProfile(must(os.Create(*profile))))
		defer pprof.StopCPUProfile()
	}
	if *soak > 0 {
		if *only == "Server" {
			r.soakServer(out, *soak)
		} else {
			r.soak(out, *soak)
		}
		return
	}

	printf(out, "%s, %d cores, Redis %s, medians of %d runs of %v\n\n", runtime.Version(), runtime.NumCPU(), infoText(r.single, "redis_version"), *rounds, *length)
	peers := func(all []contestant) []contestant {
		return versus(all[0], slices.DeleteFunc(slices.Clone(all[1:]), func(c contestant) bool { return c.name != shared.name && !peer.MatchString(c.name) }))
	}
	*rounds = max(*rounds, 1)
	var results []result
	for _, s := range append(scenarios(), serverScenarios(*ratelimit)...) {
		if s.contestants = peers(s.contestants); wanted.MatchString(s.name) {
			w := s.workload()
			if s.ceiling {
				s.contestants = append(s.contestants, ceiling(s, w))
			}
			results = append(results, interleave(s, *rounds, func(c contestant) sample { return r.measure(s, w, c, *length) }))
			results[len(results)-1].printDetail(out)
		}
	}
	printSummary(out, results)
	if wanted.MatchString("Open loop") {
		r.openLoop(out, peers, *rounds, *length)
	}
	if wanted.MatchString("Script time") {
		r.scriptTime(out, *rounds, *length)
	}
	if wanted.MatchString("Memory") {
		r.memoryPerKey(out)
	}
	if *chart != "" {
		var svg bytes.Buffer
		drawChart(&svg, results)
		check(os.WriteFile(*chart, svg.Bytes(), 0o600))
	}
}

// check panics, so that deferred calls stop the servers.
func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}
