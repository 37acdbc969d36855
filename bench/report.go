package main

import (
	"fmt"
	"html"
	"io"
	"math"
	"slices"
	"strconv"
)

// A result is a scenario, and each contestant's runs and their median.
type result struct {
	scenario
	runs    [][]sample
	medians []sample
}

// best returns the peer with the most decisions a second.
func (r result) best() int {
	best := 1
	for i := 2; i < len(r.medians); i++ {
		if r.medians[i].perSecond > r.medians[best].perSecond {
			best = i
		}
	}
	return best
}

// ratios returns the ratio of our figure to the best peer's in each round, sorted. A machine's
// speed can change between rounds, so a ratio of medians could compare different machines.
func (r result) ratios(figure func(sample) float64) (ratios []float64) {
	for round, ours := range r.runs[0] {
		ratios = append(ratios, figure(ours)/figure(r.runs[r.best()][round]))
	}
	slices.Sort(ratios)
	return ratios
}

func perSecond(s sample) float64 { return s.perSecond }
func p50(s sample) float64       { return s.p50 }
func p99(s sample) float64       { return s.p99 }

func (r result) ratio() float64 { return middle(r.ratios(perSecond)) }

// spread prints the median ratio and the range.
func (r result) spread(figure func(sample) float64) string {
	ratios := r.ratios(figure)
	return fmt.Sprintf("%sx (%s–%s)", short(middle(ratios)), short(ratios[0]), short(ratios[len(ratios)-1]))
}

// short prints three significant digits.
func short(x float64) string {
	for _, u := range []struct {
		size   float64
		suffix string
	}{{1e6, "M"}, {1e3, "k"}} {
		if x >= u.size {
			return short(x/u.size) + u.suffix
		}
	}
	return strconv.FormatFloat(must(strconv.ParseFloat(fmt.Sprintf("%.3g", x), 64)), 'f', -1, 64)
}

func verdict(met bool) string {
	if met {
		return "met"
	}
	return "**missed**"
}

func (r result) printDetail(w io.Writer) {
	printf(w, "| %s | Decisions/s | p50 µs | p99 µs | Redis CPU µs | Allocations | Admitted |\n|---|--:|--:|--:|--:|--:|---|\n", r.name)
	for i, m := range r.medians {
		admitted := "right"
		if m.wrong {
			admitted = "**wrong**"
		}
		if m.failed > 0 {
			admitted += fmt.Sprintf("; %.2g%% errors", 100*m.failed)
		}
		printf(w, "| %s | %s | %s | %s | %.3f | %.1f | %s |\n", r.contestants[i].name, short(m.perSecond), short(m.p50), short(m.p99), m.redisCPU, m.allocs, admitted)
	}
	printf(w, "\n")
}

func printSummary(w io.Writer, results []result) {
	printf(w, "| Work | Decisions/s | Compared with | Its decisions/s | Ratio | Target |\n|---|--:|---|--:|--:|---|\n")
	for _, r := range results {
		if r.byLatency {
			continue
		}
		us, peer, target := r.medians[0], r.medians[r.best()], ""
		if r.target > 0 {
			target = fmt.Sprintf("%gx: %s", r.target, verdict(r.ratio() >= r.target && !us.wrong))
		}
		if r.drained {
			target += fmt.Sprintf("; 1/100 of the Redis CPU: %s (1/%.0f)", verdict(us.redisCPU*100 <= peer.redisCPU), peer.redisCPU/us.redisCPU)
		}
		printf(w, "| %s | %s | %s | %s | %s | %s |\n", r.name, short(us.perSecond), r.contestants[r.best()].name, short(peer.perSecond), r.spread(perSecond), target)
	}
	printf(w, "\n| Against redis_rate | Ratio of decisions/s | p50 µs | Ratio | p99 µs | Ratio | Latency target |\n|---|--:|--:|--:|--:|--:|---|\n")
	for _, r := range results {
		if us := r.medians[0]; r.byLatency {
			met := max(middle(r.ratios(p50)), middle(r.ratios(p99))) <= r.target
			printf(w, "| %s | %s | %s | %s | %s | %s | at most %gx: %s |\n",
				r.name, r.spread(perSecond), short(us.p50), r.spread(p50), short(us.p99), r.spread(p99), r.target, verdict(met))
		}
	}
	printf(w, "\n")
}

// drawChart draws each ratio of decisions a second as a bar on a log scale, with a tick at its target.
func drawChart(w io.Writer, results []result) {
	const left, row, top = 200.0, 26, 56
	x := func(ratio float64) float64 { return left + 55*math.Log2(ratio) }
	var bars []result
	for _, r := range results {
		if !r.byLatency && r.target > 1 {
			bars = append(bars, r)
		}
	}
	bottom := top + row*len(bars)
	printf(w, `<svg xmlns="http://www.w3.org/2000/svg" width="700" height="%d" font-family="sans-serif" font-size="13">`+"\n", bottom+30)
	printf(w, `<rect width="100%%" height="100%%" fill="white"/>`+"\n")
	printf(w, `<text x="12" y="22" font-weight="bold">Decisions a second, as a multiple of the best peer's</text>`+"\n")
	printf(w, `<text x="12" y="40" fill="#555">The black tick is the target. Orange bars fall short of it.</text>`+"\n")
	for ratio := 1.0; ratio <= 256; ratio *= 2 {
		printf(w, `<path d="M%.0f %dV%d" stroke="#ddd"/><text x="%.0f" y="%d" text-anchor="middle" fill="#555">%gx</text>`+"\n", x(ratio), top, bottom, x(ratio), bottom+18, ratio)
	}
	for i, r := range bars {
		y, end, colour := top+row*i, x(r.ratio()), "#2b6cb0"
		if r.ratio() < r.target {
			colour = "#dd6b20"
		}
		printf(w, `<text x="%.0f" y="%d" text-anchor="end">%s</text>`, left-10, y+17, html.EscapeString(r.name))
		printf(w, `<path d="M%.0f %dH%.0f" stroke="%s" stroke-width="16"/><path d="M%.0f %dv22" stroke="black" stroke-width="2"/>`, left, y+13, end, colour, x(r.target), y+2)
		printf(w, `<text x="%.0f" y="%d">%.1fx</text>`+"\n", max(end, x(r.target))+8, y+17, r.ratio())
	}
	printf(w, "</svg>\n")
}
