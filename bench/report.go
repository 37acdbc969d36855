package main

import (
	"fmt"
	"html"
	"io"
	"slices"
	"strconv"
)

// A result is a scenario, and each contestant's runs and their median.
type result struct {
	scenario
	runs    [][]sample
	medians []sample
}

// best returns the peer with the most decisions a second among those that pass a test, or 0 if none does.
func (r result) best(among func(contestant) bool) (best int) {
	for i := 1; i < len(r.medians); i++ {
		if c := r.contestants[i]; c.name != ceilingName && among(c) && (best == 0 || r.medians[i].perSecond > r.medians[best].perSecond) {
			best = i
		}
	}
	return best
}

func anyone(contestant) bool { return true }

// ratios returns the ratio of our figure to a peer's in each round, sorted. A machine's
// speed can change between rounds, so a ratio of medians could compare different machines.
func (r result) ratios(peer int, figure func(sample) float64) []float64 {
	return r.ratiosOf(0, peer, figure)
}

func (r result) ratiosOf(contestant, peer int, figure func(sample) float64) (ratios []float64) {
	for round, run := range r.runs[contestant] {
		ratios = append(ratios, figure(run)/figure(r.runs[peer][round]))
	}
	slices.Sort(ratios)
	return ratios
}

func perSecond(s sample) float64 { return s.perSecond }
func p50(s sample) float64       { return s.p50 }
func p99(s sample) float64       { return s.p99 }

func (r result) ratio() float64 { return middle(r.ratios(r.best(anyone), perSecond)) }

// spread prints the median ratio and the range.
func (r result) spread(peer int, figure func(sample) float64) string {
	ratios := r.ratios(peer, figure)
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
	printf(w, "| Work | Decisions/s | Fastest peer | Against it | Against the fastest token bucket | The ceiling against the fastest peer | Target |\n|---|--:|---|--:|--:|--:|---|\n")
	for _, r := range results {
		if r.best(anyone) == 0 {
			continue
		}
		us, best, againstBucket, most, target := r.medians[0], r.best(anyone), "", "", ""
		if bucket := r.best(contestant.isBucket); bucket > 0 {
			againstBucket = short(middle(r.ratios(bucket, perSecond))) + "x"
		}
		if r.ceiling {
			most = short(middle(r.ratiosOf(len(r.runs)-1, best, perSecond))) + "x"
		}
		if r.target > 0 {
			target = fmt.Sprintf("%gx: %s", r.target, verdict(r.ratio() >= r.target && !us.wrong))
		}
		printf(w, "| %s | %s | %s | %s | %s | %s | %s |\n", r.name, short(us.perSecond), r.contestants[best].name, r.spread(best, perSecond), againstBucket, most, target)
	}
	printf(w, "\n")
}

// drawChart draws the ratio of decisions a second for each kind of work on Redis that has a target.
func drawChart(w io.Writer, results []result) {
	const left, row, top, perUnit = 270.0, 22, 40, 60
	x := func(ratio float64) float64 { return left + perUnit*min(ratio, 7) }
	bars := slices.DeleteFunc(slices.Clone(results), func(r result) bool {
		return len(r.medians) < 2 || r.target < 1 || !slices.ContainsFunc(r.contestants, func(c contestant) bool { return c.name == redisRate.name })
	})
	bottom := top + row*len(bars)
	printf(w, `<svg xmlns="http://www.w3.org/2000/svg" width="750" height="%d" font-family="sans-serif" font-size="13">`+"\n", bottom+30)
	printf(w, `<rect width="100%%" height="100%%" fill="white"/>`+"\n")
	printf(w, `<text x="12" y="22" font-weight="bold">Decisions a second, as a multiple of the fastest peer's (instances x callers)</text>`+"\n")
	for ratio := 1.0; ratio <= 7; ratio++ {
		printf(w, `<path d="M%.0f %dV%d" stroke="#ddd"/><text x="%.0f" y="%d" text-anchor="middle" fill="#555">%gx</text>`+"\n", x(ratio), top, bottom, x(ratio), bottom+18, ratio)
	}
	for i, r := range bars {
		y, end := top+row*i, x(r.ratio())
		printf(w, `<text x="%.0f" y="%d" text-anchor="end">%s</text>`, left-10, y+15, html.EscapeString(r.name))
		printf(w, `<path d="M%.0f %dH%.0f" stroke="#2b6cb0" stroke-width="14"/>`, left, y+11, end)
		printf(w, `<text x="%.0f" y="%d">%.1fx</text>`+"\n", end+8, y+15, r.ratio())
	}
	printf(w, "</svg>\n")
}
