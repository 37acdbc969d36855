package main

import (
	"bytes"
	"errors"
	"regexp"
	"strings"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/keys"
)

const logTimeLayout = "02/Jan/2006:15:04:05 -0700"

var (
	errFormat = errors.New(`it does not start with: client - user [02/Jan/2006:15:04:05 -0700] "request"`)
	errTime   = errors.New("its time is not like [02/Jan/2006:15:04:05 -0700]")
	errClient = errors.New("its first field is not an IP address or a host name")
	errReturn = errors.New("it has a carriage return inside, but lines must end in LF or CRLF")
	errShift  = errors.New("there is another field before the client's address")

	hostName = regexp.MustCompile(`^\w[\w.-]{0,252}$`)
)

// A logParser reads lines of the common log format, and of any that starts like it.
type logParser struct {
	lastStamp []byte // neighbouring lines mostly have the same
	lastTime  int64
	key       []byte
}

// parse returns the client's key, which the next call overwrites, and the time in microseconds.
func (p *logParser) parse(line []byte) (key []byte, at int64, err error) {
	if bytes.IndexByte(line, '\r') >= 0 {
		return nil, 0, errReturn
	}
	client, rest, _ := bytes.Cut(line, []byte(" "))
	head, _, ok := bytes.Cut(rest, []byte(`] "`))
	open := bytes.LastIndexByte(head, '[') // the user's name may hold anything
	if !ok || open < 0 {
		return nil, 0, errFormat
	}
	if stamp := head[open+1:]; len(stamp) == 0 || !bytes.Equal(stamp, p.lastStamp) {
		t, err := time.Parse(logTimeLayout, string(stamp))
		if err != nil {
			return nil, 0, errTime
		}
		p.lastStamp, p.lastTime = append(p.lastStamp[:0], stamp...), t.UnixMicro()
	}
	if identity, _, _ := bytes.Cut(head, []byte(" ")); len(identity) > 1 {
		// A virtual host or a chain of proxies, which would pass for one very busy client.
		if _, isAddr := keys.ParseAddr(strings.TrimSuffix(string(identity), ",")); isAddr || bytes.Count(head[:open], []byte(" ")) > 2 {
			return nil, 0, errShift
		}
	}
	if addr, ok := keys.ParseAddr(string(client)); ok {
		p.key = keys.AppendAddr(p.key[:0], addr)
	} else if hostName.Match(client) {
		p.key = append(p.key[:0], bytes.ToLower(bytes.TrimSuffix(client, []byte(".")))...)
	} else {
		return nil, 0, errClient
	}
	return p.key, p.lastTime, nil
}
