package main

import "regexp"

// otherFormats are what people pass for an access log.
var otherFormats = []struct{ pattern, name string }{
	{`^(PK\x03\x04|BZh\d|.7zXZ|\(.{1,2}/.)`, "compressed, but not with gzip: unpack it first"},
	{`^.{0,4}\x00.\x00`, "UTF-16 or binary: convert it to UTF-8 first"},
	{`^#(Software|Version|Fields|Date):`, "in W3C extended format, as from IIS or CloudFront"},
	{`^(https?|h2|grpcs|wss?|tls) (\d\.\d )?\d{4}-|^\d{4}-\S+Z \S+ [\d.]+:\d+ `, "from an AWS load balancer"},
	{`:\d+ \[\d\d/\w{3}/\d{4}:[\d:.]+\] \S+ \S+/\S+ `, "in HAProxy's format"},
	{`^\[\d{4}-\S+\] "`, "in Envoy's format, which has no client before the time"},
	{`\[(\w+:)?(error|warn|notice|crit|info|emerg)\]`, "from an error log"},
	{`^\[?\s*(\{\s*)?$|^\[\s*\{`, "JSON, but not one object to a line"},
	{`^\d{9,10}\.\d+ +\d+ \S+ [A-Z_]+/\d{3} `, "in Squid's format"},
	{`\b\w+=\S+ \w+=\S+ \w+=`, "name=value pairs"},
	{`^([^,]*,){3}|^([^;]*;){3}|^([^\t]*\t){3}`, "a row of a table"},
}

// An otherFormat is a line that is no access log's. Its message names the format, but does not
// repeat the line, which may hold secrets.
type otherFormat string

func (line otherFormat) Error() string {
	for _, f := range otherFormats {
		if regexp.MustCompile(f.pattern).MatchString(string(line)) {
			return "it seems to be " + f.name
		}
	}
	return `it is text without: client - user [02/Jan/2006:15:04:05 -0700] "request"`
}
