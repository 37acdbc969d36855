package rules

// The rules file. It is read node by node, so that every error has its line.

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/tokenbucket/tokenbucket"
)

const (
	maxFileSize = 4 << 20
	maxAliased  = 200_000 // values that aliases may stand for, in all
)

// Load reads a rules file once. Errors in it name their line, and match [tokenbucket.ErrInvalid].
func Load(name string) (*Set, error) {
	data, err := readFile(name)
	if err != nil {
		return nil, err
	}
	return parseNamed(name, data)
}

func readFile(name string) ([]byte, error) {
	f, err := os.Open(name) //nolint:gosec // the caller's own choice
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	return io.ReadAll(io.LimitReader(f, maxFileSize+1))
}

func parseNamed(name string, data []byte) (*Set, error) {
	s, err := Parse(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return s, nil
}

// Parse reads the contents of a rules file, of at most 4 MB.
func Parse(data []byte) (*Set, error) {
	if len(data) > maxFileSize {
		return nil, invalid("the file is larger than 4 MB")
	}
	var document, second yaml.Node
	decoder := yaml.NewDecoder(bytes.NewReader(data))
	err := decoder.Decode(&document)
	if errors.Is(err, io.EOF) {
		return nil, invalid("the file is empty: to have no limits, write rules: []")
	}
	if err == nil {
		err = decoder.Decode(&second)
	}
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, invalid(strings.TrimPrefix(err.Error(), "yaml: "))
	}
	var p parser
	if len(second.Content) > 0 && !isNull(second.Content[0]) {
		p.fail(&second, "a second document starts here, and a file holds one")
	}
	if rules := p.file(&document); p.err == nil {
		return New(rules...)
	}
	return nil, p.err
}

// A parser keeps its first error, and reads nothing after it.
type parser struct {
	err     error
	aliased int
}

func (p *parser) fail(n *yaml.Node, format string, args ...any) {
	p.err = cmp.Or(p.err, error(invalid(fmt.Sprintf("line %d: %s", n.Line, fmt.Sprintf(format, args...)))))
}

// expand replaces each alias with what it stands for. It returns the number of values under a node.
func (p *parser) expand(n *yaml.Node, sizes map[*yaml.Node]int) int {
	size := 1
	for i, child := range n.Content {
		if child.Kind != yaml.AliasNode {
			size += p.expand(child, sizes)
			continue
		}
		aliased, complete := sizes[child.Alias]
		if p.aliased += aliased; !complete || p.aliased > maxAliased {
			p.fail(child, "aliases stand for more than %d values, or for themselves", maxAliased)
			return size
		}
		n.Content[i], size = child.Alias, size+aliased
	}
	if n.Anchor != "" {
		sizes[n] = size
	}
	return size
}

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.ShortTag() == "!!null" }

// pairs calls visit with each name and value of a mapping.
func (p *parser) pairs(n *yaml.Node, what string, visit func(name, value *yaml.Node)) {
	if n.Kind != yaml.MappingNode {
		p.fail(n, "%s must be names and values, as in name: value", what)
	}
	seen := map[string]bool{}
	for i := 0; i+1 < len(n.Content) && p.err == nil; i += 2 {
		name, value := n.Content[i], n.Content[i+1]
		if seen[name.Value] {
			p.fail(name, "%.70q is given twice", name.Value)
		}
		seen[name.Value] = true
		visit(name, value)
	}
}

type fields map[string]func(value *yaml.Node)

// fields reads a mapping whose names are known, and notes their lines.
func (p *parser) fields(n *yaml.Node, what string, at lines, known fields) {
	at[""] = n.Line
	p.pairs(n, what, func(name, value *yaml.Node) {
		switch read := known[name.Value]; {
		case read == nil:
			p.fail(name, "unknown field %.70q: %s has %s", name.Value, what, strings.Join(slices.Sorted(maps.Keys(known)), ", "))
		case isNull(value):
			p.fail(name, "%s has no value", name.Value)
		default:
			at[name.Value] = name.Line
			read(value)
		}
	})
}

func (p *parser) text(n *yaml.Node, what string) string {
	if n.Kind != yaml.ScalarNode || isNull(n) {
		p.fail(n, "%s must be one value", what)
	}
	return n.Value
}

// items returns a list's items, or a single value as one.
func (p *parser) items(n *yaml.Node) []*yaml.Node {
	switch {
	case p.err != nil:
		return nil
	case n.Kind == yaml.SequenceNode:
		return n.Content
	}
	return []*yaml.Node{n}
}

func (p *parser) texts(n *yaml.Node, what string) (texts []string) {
	for _, item := range p.items(n) {
		texts = append(texts, p.text(item, "each of "+what))
	}
	return texts
}

func (p *parser) flag(n *yaml.Node, what string) (on bool) {
	if n.Kind != yaml.ScalarNode || n.Decode(&on) != nil {
		p.fail(n, "%s must be true or false", what)
	}
	return on
}

func (p *parser) file(document *yaml.Node) (rules []Rule) {
	p.expand(document, map[*yaml.Node]int{})
	at := lines{}
	p.fields(document.Content[0], "the file", at, fields{"rules": func(n *yaml.Node) {
		for _, item := range p.items(n) {
			rules = append(rules, p.rule(item))
		}
	}})
	if at["rules"] == 0 {
		p.fail(document, "the file has no rules: to have no limits, write rules: []")
	}
	return rules
}

func (p *parser) rule(n *yaml.Node) Rule {
	r := Rule{lines: lines{}}
	p.fields(n, "a rule", r.lines, fields{
		"name":    func(n *yaml.Node) { r.Name = p.text(n, "name") },
		"when":    func(n *yaml.Node) { r.When = p.match(n, r.lines) },
		"exempt":  func(n *yaml.Node) { r.Exempt = p.flag(n, "exempt") },
		"by":      func(n *yaml.Node) { r.By = p.texts(n, "by") },
		"limit":   func(n *yaml.Node) { r.Limits = p.limits(n) },
		"observe": func(n *yaml.Node) { r.Observe = p.flag(n, "observe") },
		"cost": func(n *yaml.Node) {
			if r.Cost, _ = strconv.ParseInt(n.Value, 10, 64); r.Cost < 1 {
				p.fail(n, "cost must be a whole number above 0, in plain digits")
			}
		},
		"overrides": func(n *yaml.Node) {
			for _, item := range p.items(n) {
				r.Overrides = append(r.Overrides, p.override(item))
			}
		},
	})
	return r
}

func (p *parser) override(n *yaml.Node) Override {
	o := Override{lines: lines{}}
	p.fields(n, "an override", o.lines, fields{
		"when":  func(n *yaml.Node) { o.When = p.match(n, o.lines) },
		"limit": func(n *yaml.Node) { o.Limits = p.limits(n) },
		"until": func(n *yaml.Node) { o.Until = p.time(n) },
	})
	return o
}

func (p *parser) match(n *yaml.Node, at lines) Match {
	m := Match{}
	p.pairs(n, "when", func(name, value *yaml.Node) {
		at["when."+name.Value], m[name.Value] = name.Line, p.texts(value, "an attribute's values")
	})
	return m
}

func (p *parser) limits(n *yaml.Node) (limits []tokenbucket.Limit) {
	for _, item := range p.items(n) {
		limit, err := tokenbucket.ParseLimit(p.text(item, "a limit"))
		if err != nil && n.Style&yaml.FlowStyle != 0 && len(n.Content) > 1 {
			p.fail(item, "%s; in brackets, a limit with a comma needs quotes", reason(err))
		} else if err != nil {
			p.fail(item, "%s", reason(err))
		}
		limits = append(limits, limit)
	}
	return limits
}

func (p *parser) time(n *yaml.Node) time.Time {
	for _, layout := range []string{time.RFC3339, "2006-01-02 15:04:05Z07:00", time.DateOnly} {
		if t, err := time.Parse(layout, n.Value); err == nil {
			return t
		}
	}
	p.fail(n, "until must be a time with its zone, such as 2027-03-01T00:00:00Z, or a date, which starts in UTC")
	return time.Time{}
}
