package rules

import (
	"net/netip"
	"net/textproto"
	"net/url"
	"path"
	"strings"
	"time"
)

// A Request is what rules are matched against.
type Request struct {
	IP         netip.Addr // the client's
	Attributes Attributes // all the others
	Time       time.Time  // for overrides that end; the zero Time stands for now

	Preflight bool // a browser's, which has buckets of its own so that a call does not count twice
	Observe   bool // observe every rule, on buckets of their own
}

// Attributes gives a request's attributes. Each is asked for at most once, and only if a rule needs it.
type Attributes interface {
	// Attribute returns "" for one that the request lacks. A header's name is in canonical form, as in
	// header.X-Api-Key, and path may be percent-encoded and have a query.
	Attribute(name string) string
}

// A Map is Attributes that are known beforehand. The case of a built-in one's name does not matter.
type Map map[string]string

// Attribute implements [Attributes].
func (m Map) Attribute(name string) string {
	if value, ok := m[name]; ok {
		return value
	}
	for other, value := range m {
		if canonicalName(other) == name {
			return value
		}
	}
	return ""
}

const headerPrefix = "header."

func isHeader(name string) bool { return strings.HasPrefix(name, headerPrefix) }

// canonicalName puts the built-in attributes' names in one case.
func canonicalName(name string) string {
	switch lower := strings.ToLower(name); {
	case isHeader(lower):
		return headerPrefix + textproto.CanonicalMIMEHeaderKey(name[len(headerPrefix):])
	case lower == "ip" || lower == "method" || lower == "host" || lower == "path" || lower == "route":
		return lower
	}
	return name
}

// canonical returns the one spelling of a value that a client could vary at will.
func canonical(name, value string) string {
	switch name {
	case "method":
		return strings.ToUpper(value)
	case "host":
		if colon := strings.LastIndexByte(value, ':'); colon > strings.LastIndexByte(value, ']') {
			value = value[:colon]
		}
		return strings.ToLower(strings.TrimSuffix(value, "."))
	case "path":
		return cleanPath(value)
	case "header.Authorization", "header.Proxy-Authorization":
		if words := strings.Fields(value); len(words) > 1 {
			return strings.ToUpper(words[0][:1]) + strings.ToLower(words[0][1:]) + " " + strings.Join(words[1:], " ")
		}
	}
	return value
}

func cleanPath(p string) string {
	if p, _, _ = strings.Cut(p, "?"); p == "" {
		return ""
	}
	if decoded, err := url.PathUnescape(p); err == nil {
		p = decoded
	}
	return path.Clean(p)
}

// A reading is a request, and those of a table's attributes that have been asked for.
type reading struct {
	*Request
	ip     netip.Addr
	now    time.Time
	names  []string
	values []known
}

type known struct {
	text  string
	asked bool
}

func (r *reading) value(attribute int) string {
	v, name := &r.values[attribute], r.names[attribute]
	switch {
	case v.asked || r.Attributes == nil && name != "ip":
	case name != "ip":
		v.text = canonical(name, r.Attributes.Attribute(name))
	case r.ip.IsValid():
		v.text = r.ip.String()
	}
	v.asked = true
	return v.text
}

func (r *reading) lacks(attribute int) bool {
	if r.names[attribute] == "ip" {
		return !r.ip.IsValid()
	}
	return r.value(attribute) == ""
}
