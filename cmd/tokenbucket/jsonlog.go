package main

// Access logs in JSON, as Caddy, Traefik and nginx write them.

import (
	"errors"
	"fmt"
	"strings"

	"github.com/tidwall/gjson"
)

// The usual names of each field, the best first.
var (
	clientFields    = []string{"request.client_ip", "request.remote_ip", "request.remote_addr", "ClientHost", "ClientAddr", "remote_addr", "remote_ip", "client_ip"}
	timeFields      = []string{"ts", "StartUTC", "StartLocal", "msec", "time_iso8601", "time_local", "time", `\@timestamp`, "timestamp"}
	forwardedFields = []string{"request.headers.X-Forwarded-For", "request_X-Forwarded-For", "http_x_forwarded_for", "x_forwarded_for"}
)

var errCutShort = errors.New("it is JSON that is cut short, or longer than 1 MB")

// jsonFields are the names that the last line had, which are tried first.
type jsonFields struct{ client, time, forwarded string }

// find returns a field's text: that of the one which the user named, or else of a usual one.
func find(line, named string, last *string, usual []string) (text string, found bool) {
	if named != "" {
		if text, found = fieldText(line, gjson.Escape(named)); !found { // a dot may be part of a name, or lead into an object
			text, found = fieldText(line, named)
		}
		return text, found
	}
	if text, found = fieldText(line, *last); found {
		return text, true
	}
	for _, name := range usual {
		if text, found = fieldText(line, name); found {
			*last = name
			return text, true
		}
	}
	return "", false
}

func fieldText(line, path string) (string, bool) {
	if path == "" {
		return "", false
	}
	switch v := gjson.Get(line, path); {
	case v.IsArray(): // a header's lines
		var values []string
		for _, value := range v.Array() {
			values = append(values, value.Str)
		}
		return strings.Join(values, ","), true
	case v.Type == gjson.Number:
		return v.Raw, true
	default:
		return v.Str, v.Type == gjson.String
	}
}

func (p *logParser) parseJSON(line string) (key []byte, at int64, err error) {
	if !strings.HasSuffix(line, "}") {
		return nil, 0, errCutShort
	}
	p.object = line
	client, found := find(line, p.clientField, &p.json.client, clientFields)
	if !found {
		if inner := strings.TrimSpace(gjson.Get(line, "log").Str); inner != "" { // as Docker stores a line
			return p.parse(inner)
		}
		return nil, 0, lackingField{line, "--client-field"}
	}
	stamp, found := find(line, p.timeField, &p.json.time, timeFields)
	if !found {
		return nil, 0, lackingField{line, "--time-field"}
	}
	if at, err = p.time(stamp); err != nil {
		return nil, 0, err
	}
	var header string
	if p.forwarded {
		// A direct request has no such header. But if no line has had one, the log may not record it.
		header, found = find(line, p.forwardedField, &p.json.forwarded, forwardedFields)
		p.sawHeader = p.sawHeader || found || strings.Contains(client, ",")
	}
	key, err = p.keyFor(client, header, p.clientField != "")
	return key, at, err
}

// A lackingField is a line without the field that a flag would name. Its message has the line's
// names but not its values, which may be secrets.
type lackingField struct{ line, flag string }

func (e lackingField) Error() string {
	var names []string
	gjson.Parse(e.line).ForEach(func(name, _ gjson.Result) bool {
		names = append(names, fmt.Sprintf("%.30q", name.Str))
		return len(names) < 20
	})
	return fmt.Sprintf("it is JSON with the fields %s: if it is a request, name the right one with %s", strings.Join(names, ", "), e.flag)
}
