package main

// Finding the client and the time in a line of an access log. Where that is in doubt the line is
// skipped: a host or a proxy would pass for one very busy client.

import (
	"errors"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/keys"
)

const logTimeLayout = "02/Jan/2006:15:04:05 -0700"

var (
	errTime       = errors.New("its time is not like 02/Jan/2006:15:04:05 -0700, 2006-01-02T15:04:05Z or a Unix time")
	errClient     = errors.New("it has no IP address or host name where the client should be")
	errTwoClients = errors.New("it has several addresses where the client should be: if they are a forwarded chain, pass --forwarded")
	errReturn     = errors.New("it has a carriage return inside, but lines must end in LF or CRLF")
	errNoHeader   = errors.New("it has no X-Forwarded-For after the user agent, which --forwarded needs")
	errHeader     = errors.New("its X-Forwarded-For does not end in an IP address")

	hostName = regexp.MustCompile(`^([\w-]+\.)*[a-zA-Z][\w-]*\.?$`)
)

// logFlags say where the client and the time are.
type logFlags struct {
	forwarded                              bool
	trusted                                []netip.Prefix
	clientField, timeField, forwardedField string
}

// A logParser reads lines of the common log format, of any that contains it, and of JSON.
type logParser struct {
	logFlags
	json      jsonFields
	sawHeader bool
	lastStamp string // neighbouring lines mostly have the same
	lastTime  int64
	words     []string
	key       []byte

	// Of the last line: its client's address if it has one, and either its JSON or all from its request on.
	addr            netip.Addr
	object, request string
}

// parse returns the client's key, which the next call overwrites, and the time in microseconds.
func (p *logParser) parse(line string) (key []byte, at int64, err error) {
	if strings.IndexByte(line, '\r') >= 0 {
		return nil, 0, errReturn
	}
	head, request, isCommon := strings.Cut(line, `] "`)
	if brace := strings.IndexByte(head, '{'); brace >= 0 && (line[len(line)-1] == '}' || brace == 0 && len(line) > 1) {
		return p.parseJSON(line[brace:])
	}
	p.object, p.request = "", request
	open := strings.LastIndexByte(head, '[') // the user's name may hold anything
	if !isCommon || open <= 0 {
		return nil, 0, otherFormat(line)
	}
	if at, err = p.time(head[open+1:]); err != nil {
		return nil, 0, err
	}
	client, err := p.client(head[:open])
	if err != nil {
		return nil, 0, err
	}
	header, found := "", true
	if p.forwarded && !strings.Contains(client, ",") {
		header, found = quotedField(request, 3)
	}
	if !found {
		return nil, 0, errNoHeader
	}
	p.sawHeader = true
	key, err = p.keyFor(client, header, true)
	return key, at, err
}

// client finds the client in what comes before the time. That ends with the client, an identity
// that is nearly always "-", and a user. A container, syslog or a virtual host may put more before them.
func (p *logParser) client(head string) (client string, err error) {
	p.words = slices.AppendSeq(p.words[:0], strings.FieldsSeq(head))
	words, at := p.words, -1
	for i := 0; i+2 < len(words); i++ {
		if words[i+1] != "-" || !isAddr(words[i]) {
			continue
		}
		if at >= 0 && strings.Trim(words[i], "[]") != words[at] {
			return "", errTwoClients
		}
		at = i
	}
	switch {
	case at < 0 && len(words) == 3 && isAddr(words[0]) && !isAddr(words[1]):
		return words[0], nil
	case at < 0 && len(words) >= 3 && words[len(words)-2] == "-" && !slices.ContainsFunc(words, isAddr):
		// After a prefix, a name without a dot is more likely the prefix's last word.
		if client = words[len(words)-3]; hostName.MatchString(client) && (len(words) == 3 || strings.Contains(client, ".")) {
			return strings.ToLower(strings.TrimSuffix(client, ".")), nil
		}
		return "", errClient
	case at < 0:
		return "", errClient
	}
	first := at
	for first > 0 && strings.HasSuffix(words[first-1], ",") && isAddr(strings.TrimSuffix(words[first-1], ",")) {
		first--
	}
	if first > 0 {
		if _, err := netip.ParseAddr(words[first-1]); err == nil { // with a port, it would be a virtual host
			return "", errTwoClients
		}
	}
	return strings.Join(words[first:at+1], ""), nil
}

func isAddr(word string) bool {
	if !strings.ContainsAny(word, ".:") { // an error costs an allocation
		return false
	}
	_, ok := keys.ParseAddr(word)
	return ok
}

// quotedField returns the n'th quoted field after the request, which starts the text.
func quotedField(text string, n int) (field string, found bool) {
	start, quotes := 0, 1
	for i := 0; i < len(text); i++ {
		switch {
		case text[i] == '\\':
			i++
		case text[i] == '"' && quotes == 2*n+1:
			return text[start:i], true
		case text[i] == '"':
			start, quotes = i+1, quotes+1
		}
	}
	return "", false
}

// keyFor keys a client as the middleware does. The client may itself be a forwarded chain, or
// if named is set, a name.
func (p *logParser) keyFor(client, header string, named bool) ([]byte, error) {
	if strings.Contains(client, ",") {
		if !p.forwarded {
			return nil, errTwoClients
		}
		header = client
	}
	addr, ok := keys.ParseAddr(client)
	switch {
	case p.forwarded && header != "" && header != "-":
		if addr, ok = keys.Forwarded(addr, []string{header}, p.trusted); !ok {
			return nil, errHeader
		}
	case !ok && named && client != "" && client != "-":
		p.addr = netip.Addr{}
		return []byte(printable(client)), nil
	case !ok:
		return nil, errClient
	}
	p.addr, p.key = addr, keys.AppendAddr(p.key[:0], keys.Client(addr))
	return p.key, nil
}

// time reads the common log format's, RFC 3339, or a Unix time in seconds, milliseconds, microseconds or nanoseconds.
func (p *logParser) time(stamp string) (int64, error) {
	if stamp == p.lastStamp && stamp != "" {
		return p.lastTime, nil
	}
	layout := logTimeLayout
	if len(stamp) > 4 && stamp[4] == '-' {
		layout = time.RFC3339Nano
	}
	var micros float64
	if strings.Contains(stamp, ":") {
		t, err := time.Parse(layout, stamp)
		if err != nil {
			return 0, errTime
		}
		micros = float64(t.UnixMicro())
	} else {
		micros, _ = strconv.ParseFloat(stamp, 64)
		for micros *= 1e6; micros >= 1e17 && micros < 1e26; {
			micros /= 1000
		}
	}
	if !(micros >= 1e14 && micros < 6e15) { // 1973 to 2160
		return 0, errTime
	}
	p.lastStamp, p.lastTime = stamp, int64(micros+0.5)
	return p.lastTime, nil
}
