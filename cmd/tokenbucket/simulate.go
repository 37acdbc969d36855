package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/keys"
)

const (
	maxCalls   = 100_000_000
	maxWindows = 1000
	barWidth   = 40
)

func (a *app) simulate() *cobra.Command {
	var limitTexts []string
	var at, traffic, rulesFile string
	var logFiles, trusted []string
	var log logFlags
	var length, window time.Duration
	cmd := &cobra.Command{
		Use:   "simulate (--limit LIMIT | --rules FILE) [--at TIMES | --traffic RATE | --log FILE...]",
		Short: "Try limits on made-up or recorded traffic, without Redis",
		Long: `Try limits on made-up or recorded traffic, without Redis and without waiting.

A log is a web server's access log: in common or combined format, or JSON from Caddy, Traefik or nginx,
and perhaps gzipped. Several are merged in order of time. It is keyed by client address, as the HTTP
middleware does. Without --at, --traffic or --log, one is read from standard input.`,
		Example: `  tokenbucket simulate --limit "1/s burst 2" --at 0,0,0,0.5,1,1
  tokenbucket simulate --limit "20/s burst 100" --traffic 50/s --for 10s
  tokenbucket simulate --limit 60/min --limit 300/min --log access.log
  tokenbucket simulate --limit 60/min --forwarded --log /var/log/nginx/access.log*
  tokenbucket simulate --rules limits.yaml --log access.log`,
		RunE: func(cmd *cobra.Command, moreFiles []string) error {
			limits, err := parseLimits(limitTexts)
			if err != nil && rulesFile == "" {
				return err
			}
			given := cmd.Flags().Changed
			log.forwarded = log.forwarded || given("trusted") || given("forwarded-field")
			if log.trusted, err = parseRanges(trusted); err != nil {
				return err
			}
			var r report
			switch {
			case len(moreFiles) > 0 && !given("log"):
				err = fmt.Errorf("unexpected %q: put --log before files, and quotes around any value with spaces", moreFiles[0])
			case given("traffic"):
				r, err = simulateTraffic(cmd.Context(), limits, traffic, length, window)
			case given("for"), given("window"):
				err = errors.New("--for and --window go with --traffic")
			case given("at"):
				r, err = simulateCalls(limits, at)
			case rulesFile != "":
				r, err = simulateRules(cmd, rulesFile, append(logFiles, moreFiles...), log)
			default:
				r, err = simulateLog(cmd, limits, append(logFiles, moreFiles...), log)
			}
			if err != nil {
				return err
			}
			return a.emit(r)
		},
	}
	flags := cmd.Flags()
	flags.StringArrayVar(&limitTexts, "limit", nil, "a `limit`, such as 100/min; repeat it to compare several")
	flags.StringVar(&at, "at", "", "make a call at each of these `times`: seconds or durations, with commas between")
	flags.StringVar(&traffic, "traffic", "", "make evenly spaced calls at this `rate`, such as 50/s")
	flags.DurationVar(&length, "for", 10*time.Second, "how long the traffic lasts")
	flags.DurationVar(&window, "window", 0, "the time that each bar covers (default: enough for about 20 bars)")
	flags.StringArrayVar(&logFiles, "log", nil, "replay this access log `file` and any that follow, or - for standard input")
	flags.BoolVar(&log.forwarded, "forwarded", false, "key by the last address in X-Forwarded-For, for a server behind a proxy")
	flags.StringSliceVar(&trusted, "trusted", nil, "`ranges` of further proxies to pass over in X-Forwarded-For, such as 10.0.0.0/8")
	flags.StringVar(&log.clientField, "client-field", "", "the `name` of the client's field in JSON, such as request.user")
	flags.StringVar(&log.timeField, "time-field", "", "the `name` of the time's field in JSON")
	flags.StringVar(&log.forwardedField, "forwarded-field", "", "the `name` of X-Forwarded-For's field in JSON")
	flags.StringVar(&rulesFile, "rules", "", "replay the log under this rules `file`")
	cmd.MarkFlagsMutuallyExclusive("limit", "rules")
	for _, name := range []string{"rules", "log", "forwarded", "trusted", "client-field", "time-field", "forwarded-field"} {
		cmd.MarkFlagsMutuallyExclusive("at", "traffic", name)
	}
	return cmd
}

func parseRanges(texts []string) (ranges []netip.Prefix, err error) {
	for _, text := range texts {
		p, err := keys.ParseRange(text)
		if err != nil {
			return nil, fmt.Errorf("--trusted: %w", err)
		}
		ranges = append(ranges, p)
	}
	return ranges, nil
}

func parseLimits(texts []string) ([]tokenbucket.Limit, error) {
	if len(texts) == 0 {
		return nil, errors.New("simulate needs a limit, such as --limit 100/min")
	}
	limits := make([]tokenbucket.Limit, len(texts))
	for i, text := range texts {
		var err error
		if limits[i], err = tokenbucket.ParseLimit(text); err != nil {
			return nil, err
		}
	}
	return limits, nil
}

// perLimit is a report with a part for each limit.
type perLimit[R report] []R

func (rs perLimit[R]) print(p *printer) {
	for i, r := range rs {
		if i > 0 {
			p.line("")
		}
		r.print(p)
	}
}

// eachLimit runs a simulation on a new bucket for each limit.
func eachLimit[R report](limits []tokenbucket.Limit, simulate func(tokenbucket.Limit, *tokenbucket.Bucket) (R, error)) (report, error) {
	rs := make(perLimit[R], len(limits))
	for i, limit := range limits {
		b, err := tokenbucket.NewBucket(limit)
		if err == nil {
			rs[i], err = simulate(limit, b)
		}
		if err != nil {
			return nil, err
		}
	}
	return rs, nil
}

type callsReport struct {
	Limit tokenbucket.Limit `json:"limit"`
	Calls []call            `json:"calls"`
}

type call struct {
	Time    seconds `json:"time"`
	Allowed bool    `json:"allowed"`
	Tokens  float64 `json:"tokens"`
}

func (r callsReport) print(p *printer) {
	p.line("%v\nTIME\tDECISION\tTOKENS", r.Limit)
	for _, c := range r.Calls {
		p.line("%v\t%s\t%s", time.Duration(c.Time), map[bool]string{true: "admitted", false: "denied"}[c.Allowed], tokensText(c.Tokens))
	}
}

func simulateCalls(limits []tokenbucket.Limit, list string) (report, error) {
	var times []time.Duration
	for _, text := range strings.Fields(strings.ReplaceAll(list, ",", " ")) {
		t, err := time.ParseDuration(text)
		if err != nil {
			t, err = time.ParseDuration(text + "s")
		}
		switch {
		case err != nil || t < 0:
			return nil, fmt.Errorf("--at: %q is not a time such as 0.5 or 250ms", text)
		case len(times) > 0 && t < times[len(times)-1]:
			return nil, fmt.Errorf("--at: %v comes after %v, but times must not decrease", t, times[len(times)-1])
		}
		times = append(times, t)
	}
	if len(times) == 0 {
		return nil, errors.New("--at needs times, such as 0,0.5,1")
	}
	return eachLimit(limits, func(limit tokenbucket.Limit, b *tokenbucket.Bucket) (callsReport, error) {
		r := callsReport{Limit: limit}
		for _, t := range times {
			result, err := b.AllowAt(1, t)
			if err != nil {
				return r, err
			}
			r.Calls = append(r.Calls, call{seconds(t), result.Allowed, result.Tokens})
		}
		return r, nil
	})
}

type trafficReport struct {
	Limit    tokenbucket.Limit `json:"limit"`
	Admitted int               `json:"admitted"`
	Denied   int               `json:"denied"`
	Windows  []window          `json:"windows"`
}

type window struct {
	Start    seconds `json:"start"`
	Admitted int     `json:"admitted"`
	Denied   int     `json:"denied"`
}

func (r trafficReport) print(p *printer) {
	most := barWidth
	for _, w := range r.Windows {
		most = max(most, w.Admitted+w.Denied)
	}
	width := func(n int) int { return (n*barWidth + most - 1) / most }
	p.line("%v admits %d and denies %d (%s)\nFROM\tADMITTED █\tDENIED ░\t", r.Limit, r.Admitted, r.Denied, percent(r.Denied, r.Admitted+r.Denied))
	for _, w := range r.Windows {
		bar := strings.Repeat("█", width(w.Admitted)) + strings.Repeat("░", width(w.Admitted+w.Denied)-width(w.Admitted))
		p.line("%v\t%d\t%d\t%s", time.Duration(w.Start), w.Admitted, w.Denied, bar)
	}
}

func percent(part, whole int) string {
	share := 100 * float64(part) / float64(max(whole, 1))
	if part > 0 && share < 0.1 {
		return "<0.1%"
	}
	return strconv.FormatFloat(share, 'f', 1, 64) + "%"
}

// roundWindow returns the shortest round time that divides length into at most 20 bars.
func roundWindow(length time.Duration) time.Duration {
	for _, unit := range []time.Duration{time.Second, time.Minute, time.Hour} {
		for _, n := range []time.Duration{1, 2, 5, 10, 30} {
			if n*unit*20 >= length {
				return n * unit
			}
		}
	}
	return (length / 20).Truncate(time.Hour)
}

func simulateTraffic(ctx context.Context, limits []tokenbucket.Limit, text string, length, each time.Duration) (report, error) {
	traffic, err := tokenbucket.ParseLimit(text)
	if err != nil {
		return nil, fmt.Errorf("--traffic: %s", strings.TrimPrefix(err.Error(), "tokenbucket: "))
	}
	if each == 0 {
		each = roundWindow(length)
	}
	switch {
	case traffic.Capacity != max(traffic.Rate, 1) || traffic == tokenbucket.Unlimited:
		return nil, errors.New("--traffic is a steady rate, so it takes no burst")
	case length <= 0 || each < 0:
		return nil, errors.New("--for and --window must be positive")
	case (length-1)/each >= maxWindows:
		return nil, fmt.Errorf("--window gives more than %d bars", maxWindows)
	case traffic.Rate*length.Seconds()/traffic.Per.Seconds() > maxCalls:
		return nil, fmt.Errorf("that is more than %d calls: shorten --for", maxCalls)
	}
	return eachLimit(limits, func(limit tokenbucket.Limit, b *tokenbucket.Bucket) (trafficReport, error) {
		r := trafficReport{Limit: limit, Windows: make([]window, (length-1)/each+1)}
		for i := range r.Windows {
			r.Windows[i].Start = seconds(time.Duration(i) * each)
		}
		for i := 0.0; ctx.Err() == nil; i++ {
			t := math.Round(i * float64(traffic.Per) / traffic.Rate)
			if t >= float64(length) {
				break
			}
			result, err := b.AllowAt(1, time.Duration(t))
			if err != nil {
				return r, err
			}
			if w := &r.Windows[time.Duration(t)/each]; result.Allowed {
				w.Admitted, r.Admitted = w.Admitted+1, r.Admitted+1
			} else {
				w.Denied, r.Denied = w.Denied+1, r.Denied+1
			}
		}
		return r, ctx.Err()
	})
}
