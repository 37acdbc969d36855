package main

// Replaying a log under limits for each client.

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/internal/calendar"
)

const clientsListed = 10

type logReport struct {
	logSummary
	Limits     []limitOutcome `json:"limits"`
	MostDenied []clientCounts `json:"most_denied"`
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
	r.printProblems(p)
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
	report  logReport
	rules   []*bucket.Rule
	clients map[string]*client
}

type client struct {
	requests int
	limits   []clientLimit
}

type clientLimit struct {
	state  bucket.State
	denied int
}

func simulateLog(cmd *cobra.Command, limits []tokenbucket.Limit, names []string, flags logFlags) (_ report, err error) {
	r := &replay{clients: map[string]*client{}}
	for _, limit := range limits {
		r.rules, r.report.Limits = append(r.rules, compile(limit)), append(r.report.Limits, limitOutcome{Limit: limit})
	}
	if r.report.logSummary, err = replayLogs(cmd, names, flags, r.clientOf, r.decide); err != nil {
		return nil, err
	}
	return r.finish(), nil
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

func (r *replay) clientOf(f *logFile) *client {
	c := r.clients[string(f.key)]
	if c == nil {
		c = &client{limits: make([]clientLimit, len(r.rules))}
		r.clients[string(f.key)] = c
	}
	return c
}

func (r *replay) decide(c *client, at int64) (late bool) {
	c.requests, late = c.requests+1, at < c.limits[0].state.Stamp
	for i, rule := range r.rules {
		l := &c.limits[i]
		ask := bucket.Ask{Target: bucket.Target{Rule: rule, Now: at}, N: 1}
		d, _ := bucket.Take([]bucket.State{l.state}, []bucket.Ask{ask}, make(bucket.Decision, 0, 1)) // under one rule it cannot fail
		if l.state = d[0].State; !d[0].Allowed {
			l.denied++
		}
	}
	return late
}

func (r *replay) finish() report {
	out := &r.report
	out.Clients = len(r.clients)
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
	return out
}
