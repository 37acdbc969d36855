package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/calendar"
)

const (
	// disorder is how many lines out of place a request may be and still be decided in its turn.
	disorder      = 1 << 16
	clientsListed = 10
)

type logReport struct {
	Requests     int            `json:"requests"`
	Clients      int            `json:"clients"`
	Span         seconds        `json:"span"`
	Skipped      int            `json:"skipped"`
	FirstSkipped string         `json:"first_skipped,omitempty"`
	Late         int            `json:"late"`
	Limits       []limitOutcome `json:"limits"`
	MostDenied   []clientCounts `json:"most_denied"`
}

type limitOutcome struct {
	Limit         tokenbucket.Limit `json:"limit"`
	Denied        int               `json:"denied"`
	ClientsDenied int               `json:"clients_denied"`
}

type clientCounts struct {
	Client   string `json:"client"`
	Requests int    `json:"requests"`
	Denied   []int  `json:"denied"` // by limit
}

func (r *logReport) print(p *printer) {
	p.line("Requests: %d. Clients: %d. Time: %v.", r.Requests, r.Clients, r.Span)
	if r.Skipped > 0 {
		p.line("Lines skipped: %d. The first is %s.", r.Skipped, r.FirstSkipped)
	}
	if r.Late > 0 {
		p.line("Requests too far out of order to decide in their turn: %d. Pass each file by name, rather than joined.", r.Late)
	}
	p.line("\nLIMIT\tDENIED\tSHARE\tCLIENTS AFFECTED")
	header := "\nCLIENT\tREQUESTS"
	for _, l := range r.Limits {
		p.line("%v\t%d\t%s\t%d", l.Limit, l.Denied, percent(l.Denied, r.Requests), l.ClientsDenied)
		header += fmt.Sprint("\tDENIED BY ", l.Limit)
	}
	if len(r.MostDenied) > 0 {
		p.line("%s", header)
	}
	for _, c := range r.MostDenied {
		cells := ""
		for _, n := range c.Denied {
			cells += fmt.Sprintf("\t%d (%s)", n, percent(n, c.Requests))
		}
		p.line("%s\t%d%s", c.Client, c.Requests, cells)
	}
}

// A replay holds a bucket for each client and limit. It uses the library's arithmetic directly,
// since a Limiter could evict buckets and the clients have to be tracked here anyway.
type replay struct {
	report      logReport
	rules       []*bucket.Rule
	clients     map[string]*client
	pending     []request
	first, last int64
	progress    io.Writer
}

type client struct {
	requests int
	limits   []clientLimit
}

type clientLimit struct {
	state  bucket.State
	denied int
}

type request struct {
	at     int64
	client *client
}

func isTerminal(stream any) bool {
	f, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(f.Fd()))
}

func simulateLog(cmd *cobra.Command, limits []tokenbucket.Limit, names []string, flags logFlags) (report, error) {
	if len(names) == 0 {
		if names = []string{"-"}; isTerminal(cmd.InOrStdin()) {
			return nil, errors.New("simulate needs --at, --traffic, --log, or a log on standard input")
		}
	}
	var files []*logFile
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		f, closeIt, err := openLog(name, cmd.InOrStdin(), flags)
		if err != nil {
			return nil, err
		}
		defer closeIt()
		files = append(files, f)
	}
	r := &replay{clients: map[string]*client{}, first: math.MaxInt64, last: math.MinInt64, progress: io.Discard}
	if isTerminal(cmd.ErrOrStderr()) {
		r.progress = cmd.ErrOrStderr()
		defer func() { _, _ = fmt.Fprint(r.progress, "\r\x1b[K") }()
	}
	for _, limit := range limits {
		r.rules, r.report.Limits = append(r.rules, compile(limit)), append(r.report.Limits, limitOutcome{Limit: limit})
	}
	if err := merge(cmd.Context(), files, r.add); err != nil {
		return nil, err
	}
	for _, f := range files {
		if err := f.check(); err != nil {
			return nil, err
		}
		if r.report.Skipped == 0 && f.skipped > 0 {
			if r.report.FirstSkipped = f.firstSkipped; len(files) > 1 {
				r.report.FirstSkipped = f.title() + ", " + f.firstSkipped
			}
		}
		r.report.Skipped += f.skipped
	}
	return r.finish()
}

// compile returns a valid limit's rule, on a timeline that starts at the Unix epoch.
func compile(limit tokenbucket.Limit) *bucket.Rule {
	if limit == tokenbucket.Unlimited { // which no log can exhaust
		limit = tokenbucket.PerSecond(bucket.MaxCapacity)
	}
	if period, zone := limit.Calendar(); period != 0 {
		c, _ := calendar.For(calendar.Unit(period), zone.String()) // it has been found once
		return new(bucket.CompileQuota(int64(limit.Capacity), c, true))
	}
	return new(bucket.Compile(limit.Capacity, limit.Rate, limit.Per, true))
}

func (r *replay) add(key []byte, at int64) {
	c := r.clients[string(key)]
	if c == nil {
		c = &client{limits: make([]clientLimit, len(r.rules))}
		r.clients[string(key)] = c
	}
	r.first, r.last = min(r.first, at), max(r.last, at)
	if r.pending = append(r.pending, request{at, c}); len(r.pending) == 2*disorder {
		r.decide(disorder)
		_, _ = fmt.Fprintf(r.progress, "\r%d requests", r.report.Requests)
	}
}

// decide decides the n earliest requests.
func (r *replay) decide(n int) {
	slices.SortFunc(r.pending, func(a, b request) int { return cmp.Compare(a.at, b.at) })
	for _, req := range r.pending[:n] {
		c := req.client
		if c.requests++; c.requests > 1 && req.at < c.limits[0].state.Stamp {
			r.report.Late++
		}
		for i, rule := range r.rules {
			l := &c.limits[i]
			ask := bucket.Ask{Target: bucket.Target{Rule: rule, Now: req.at}, N: 1}
			d, _ := bucket.Take([]bucket.State{l.state}, []bucket.Ask{ask}, make(bucket.Decision, 0, 1)) // under one rule it cannot fail
			if l.state = d[0].State; !d[0].Allowed {
				l.denied++
			}
		}
	}
	r.report.Requests += n
	r.pending = slices.Delete(r.pending, 0, n)
}

func (r *replay) finish() (report, error) {
	r.decide(len(r.pending))
	out := &r.report
	if out.Requests == 0 {
		return nil, errors.New("the log is empty")
	}
	out.Clients, out.Span = len(r.clients), seconds(time.UnixMicro(r.last).Sub(time.UnixMicro(r.first)))
	out.MostDenied = []clientCounts{}
	for key, c := range r.clients {
		if !slices.ContainsFunc(c.limits, func(l clientLimit) bool { return l.denied > 0 }) {
			continue
		}
		counts := clientCounts{Client: key, Requests: c.requests}
		for i, l := range c.limits {
			out.Limits[i].Denied += l.denied
			out.Limits[i].ClientsDenied += min(l.denied, 1)
			counts.Denied = append(counts.Denied, l.denied)
		}
		out.MostDenied = append(out.MostDenied, counts)
	}
	slices.SortFunc(out.MostDenied, func(a, b clientCounts) int {
		return cmp.Or(cmp.Compare(slices.Max(b.Denied), slices.Max(a.Denied)), strings.Compare(a.Client, b.Client))
	})
	out.MostDenied = out.MostDenied[:min(len(out.MostDenied), clientsListed)]
	return out, nil
}
