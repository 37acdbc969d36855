package main

// Replaying a log under a rules file.

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/bucket"
	"github.com/tokenbucket/tokenbucket/rules"
)

type rulesReport struct {
	logSummary
	Denied  int            `json:"denied"`
	Rules   []*ruleOutcome `json:"rules"`
	Lacking []string       `json:"lacking,omitempty"` // attributes that rules use and no line had
}

type ruleOutcome struct {
	Rule          string `json:"rule"`
	Observe       bool   `json:"observe,omitempty"`
	Exempt        bool   `json:"exempt,omitempty"`
	Matched       int    `json:"matched"`
	Denied        int    `json:"denied"`
	BucketsDenied int    `json:"buckets_denied"`
}

func (r *rulesReport) print(p *printer) {
	p.line("Requests: %d. Denied: %d (%s). Time: %v.", r.Requests, r.Denied, percent(r.Denied, r.Requests), r.Span)
	r.printProblems(p)
	if len(r.Lacking) > 0 {
		p.line("No line has %s. A rule that matches on that never applied, and one that is keyed by it was keyed by address.", strings.Join(r.Lacking, " or "))
	}
	p.line("\nRULE\tMATCHED\tDENIED\tSHARE\tBUCKETS AFFECTED")
	for _, o := range r.Rules {
		name := o.Rule
		if o.Observe {
			name += " (observed)"
		}
		if o.Exempt {
			name += " (exempt)"
		}
		p.line("%s\t%d\t%d\t%s\t%d", name, o.Matched, o.Denied, percent(o.Denied, o.Matched), o.BucketsDenied)
	}
}

// A rulesReplay holds a bucket for each key, as a replay does for each client.
type rulesReplay struct {
	report   rulesReport
	outcomes map[string]*ruleOutcome
	compiled map[tokenbucket.Limit]*bucket.Rule
	buckets  map[string]*clientLimit
	had      map[string]bool // whether any line had an attribute that was asked for
	line     *logParser
}

// Attribute implements rules.Attributes for the present line.
func (r *rulesReplay) Attribute(name string) string {
	value := r.line.attribute(name)
	r.had[name] = r.had[name] || value != ""
	return value
}

func simulateRules(cmd *cobra.Command, file string, names []string, flags logFlags) (report, error) {
	set, err := rules.Load(file)
	if err != nil {
		return nil, err
	}
	r := &rulesReplay{
		outcomes: map[string]*ruleOutcome{}, compiled: map[tokenbucket.Limit]*bucket.Rule{},
		buckets: map[string]*clientLimit{}, had: map[string]bool{},
	}
	for _, name := range set.Names() {
		r.outcomes[name] = &ruleOutcome{Rule: name}
		r.report.Rules = append(r.report.Rules, r.outcomes[name])
	}
	r.report.logSummary, err = replayLogs(cmd, names, flags, func(f *logFile) []rules.Charge {
		r.line = &f.parser
		charges, exemptBy := set.Charges(rules.Request{IP: f.parser.addr, Attributes: r, Time: time.UnixMicro(f.at)})
		if o := r.outcomes[exemptBy]; o != nil {
			o.Exempt, o.Matched = true, o.Matched+1
		}
		return charges
	}, r.decide)
	maps.DeleteFunc(r.had, func(_ string, had bool) bool { return had })
	r.report.Lacking = slices.Sorted(maps.Keys(r.had))
	return &r.report, err
}

// decide charges a request as rules.Set.Decide does, and reports whether it came too late for its turn.
func (r *rulesReplay) decide(charges []rules.Charge, at int64) (late bool) {
	var groups [][]rules.Charge // the enforced charges, and then each observed rule's
	groups = append(groups, slices.DeleteFunc(slices.Clone(charges), func(c rules.Charge) bool { return c.Observe }))
	for i, c := range charges {
		o, first := r.outcomes[c.Rule], i == 0 || c.Rule != charges[i-1].Rule
		if first {
			o.Matched, o.Observe = o.Matched+1, c.Observe
		}
		if first && c.Observe {
			groups = append(groups, nil)
		}
		if c.Observe {
			groups[len(groups)-1] = append(groups[len(groups)-1], c)
		}
	}
	granted, late := r.take(groups[0], at)
	if !granted {
		r.report.Denied++
		return late
	}
	for _, observed := range groups[1:] {
		r.take(observed, at)
	}
	return late
}

func (r *rulesReplay) take(charges []rules.Charge, at int64) (granted, late bool) {
	charges = slices.DeleteFunc(charges, func(c rules.Charge) bool { return c.Limit == tokenbucket.Unlimited })
	states, asks, buckets := make([]bucket.State, 0, 4), make([]bucket.Ask, 0, 4), make([]*clientLimit, 0, 4)
	for _, c := range charges {
		b, rule := r.buckets[c.Key], r.compiled[c.Limit]
		if b == nil {
			b = new(clientLimit)
			r.buckets[c.Key] = b
		}
		if rule == nil {
			rule = compile(c.Limit)
			r.compiled[c.Limit] = rule
		}
		late = late || at < b.state.Stamp
		states, asks, buckets = append(states, b.state), append(asks, bucket.Ask{Target: bucket.Target{Rule: rule, Now: at}, N: c.N}), append(buckets, b)
	}
	d, _ := bucket.Take(states, asks, make(bucket.Decision, 0, 4)) // on one timeline it cannot fail
	var counted string
	for i, b := range buckets {
		if b.state = d[i].State; d[i].Allowed {
			continue
		}
		o := r.outcomes[charges[i].Rule]
		if b.denied++; b.denied == 1 {
			o.BucketsDenied++
		}
		if counted != o.Rule {
			counted, o.Denied = o.Rule, o.Denied+1
		}
	}
	return d.Granted(), late
}

// The usual names in JSON of the attributes that a log may have.
var attributeFields = map[string][]string{
	"method": {"request.method", "RequestMethod", "request_method", "method"},
	"host":   {"request.host", "RequestHost", "host", "http_host", "server_name"},
	"path":   {"request.uri", "RequestPath", "request_uri", "uri", "path"},
}

// attribute returns an attribute of the line that was parsed last. In JSON, any field is an attribute of its own name.
func (p *logParser) attribute(name string) string {
	request := p.request
	if p.object != "" {
		fields := attributeFields[name]
		if header, ok := strings.CutPrefix(name, "header."); ok {
			fields = []string{"request.headers." + header, "request_" + header, "http_" + strings.ReplaceAll(strings.ToLower(header), "-", "_")}
		}
		value, found := find(p.object, "", new(string), fields)
		if !found {
			value, found = find(p.object, name, nil, nil)
		}
		if found {
			return orNothing(value)
		}
		request, _ = fieldText(p.object, "request")
	}
	method, rest, _ := strings.Cut(request, " ")
	switch path, _, _ := strings.Cut(rest, " "); name {
	case "method":
		return method
	case "path":
		return strings.TrimSuffix(path, `"`)
	case "header.User-Agent":
		agent, _ := quotedField(request, 2)
		return orNothing(agent)
	}
	return ""
}

// orNothing reads the dash that logs write for a missing value.
func orNothing(value string) string {
	if value == "-" {
		return ""
	}
	return value
}
