package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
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
		p.line("Requests too far out of order to decide in their turn: %d. Give logs oldest first.", r.Late)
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

func simulateLog(cmd *cobra.Command, limits []tokenbucket.Limit, file string) (report, error) {
	in := cmd.InOrStdin()
	switch {
	case file == "" && isTerminal(in):
		return nil, errors.New("simulate needs --at, --traffic, --log, or a log on standard input")
	case file != "" && file != "-":
		f, err := os.Open(file) //nolint:gosec // the user's own choice
		if err != nil {
			return nil, err
		}
		defer func() { _ = f.Close() }()
		in = f
	}
	progress := io.Discard
	if isTerminal(cmd.ErrOrStderr()) {
		progress = cmd.ErrOrStderr()
		defer func() { _, _ = fmt.Fprint(progress, "\r\x1b[K") }()
	}
	r := &replay{clients: map[string]*client{}, first: math.MaxInt64, last: math.MinInt64}
	for _, limit := range limits {
		rule := new(bucket.Compile(limit.Capacity, limit.Rate, limit.Per, true))
		r.rules, r.report.Limits = append(r.rules, rule), append(r.report.Limits, limitOutcome{Limit: limit})
	}
	if err := r.read(cmd.Context(), in, progress); err != nil {
		return nil, err
	}
	return r.finish()
}

func (r *replay) read(ctx context.Context, in io.Reader, progress io.Writer) error {
	lines := bufio.NewReaderSize(in, 1<<16)
	var parser logParser
	for number := 1; ; number++ {
		line, long, err := lines.ReadLine()
		if line = bytes.TrimSpace(bytes.TrimPrefix(line, []byte("\uFEFF"))); len(line) > 0 {
			if key, at, err := parser.parse(line); err == nil {
				r.add(key, at)
			} else if r.report.Skipped++; r.report.Skipped == 1 {
				r.report.FirstSkipped = fmt.Sprintf("line %d: %v", number, err) // not its text, which may hold secrets
			}
		}
		for long && err == nil && ctx.Err() == nil { // only a line's start matters
			_, long, err = lines.ReadLine()
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return err
		}
		if number%100_000 == 0 {
			_, _ = fmt.Fprintf(progress, "\r%d lines", number)
		}
	}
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
	switch {
	case out.Requests == 0 && out.Skipped == 0:
		return nil, errors.New("the log is empty")
	case out.Requests == 0:
		return nil, fmt.Errorf("no line is in common or combined log format, as uncompressed UTF-8; see %s", out.FirstSkipped)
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
