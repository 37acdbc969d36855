package main

import (
	"fmt"
	"strings"
	"testing"
)

const sampleRules = "../../rules/testdata/limits.yaml"

func TestRulesCheck(t *testing.T) {
	expect(t, "", 0, "The file is valid. Rules: 4.", "rules", "check", sampleRules)
	expect(t, "", 2, "access.log: line", "rules", "check", "testdata/access.log")
	expect(t, "", 2, "no such file", "rules", "check", "missing.yaml")
	expect(t, "", 2, "rules check FILE", "rules")
}

func TestExplain(t *testing.T) {
	m := frozenRedis(t)
	explain := func(status int, want string, attributes ...string) {
		t.Helper()
		expect(t, "", status, want, append([]string{"explain", "--rules", sampleRules}, attributes...)...)
	}
	expect(t, "", 0, "admitted", "take", "rule|api|month|:shop", "--limit", "100k/month", "-n", "40")
	expect(t, "", 0, "blocked", "block", "rule|api|s|:shop", "--for", "1h")
	explain(0, `RULE LIMIT COST TOKENS KEY
		api 10/s 1 10 (blocked) rule|api|s|:shop
		api 100000/month 1 99960 rule|api|month|:shop
		search (observed) 60/min 5 60 rule|search|min|#`, "tenant=shop", "Path=/v1/search?q=1", "header.x-api-key=s3cret")
	explain(0, "exempt, by the rule health", "path=/healthz")
	explain(0, `{"charges":[]}`, "path=/", "--json")
	explain(2, "argument 2 is not NAME=VALUE", "path=/", "s3cret")
	explain(2, "ip must be", "ip=x")
	m.SetError("LOADING")
	explain(2, "login 5/15m 1 - rule|login|15m|192.0.2.1", "method=post", "path=/login", "ip=192.0.2.1")
}

func TestSimulateRules(t *testing.T) {
	line := func(n int, request string) string {
		return strings.Repeat(`192.0.2.1 - - [02/Jan/2027:10:00:00 +0000] "`+request+` HTTP/1.1" 200 5`+"\n", n)
	}
	log := line(3, "GET /healthz") + line(8, "POST /login?next=/") + line(14, "GET /v1/search") + line(1, "GET /")
	expect(t, log, 0, `Requests: 26. Denied: 7 (26.9%). Time: 0s. No line has header.X-Api-Key or plan or tenant.`, "simulate", "--rules", sampleRules)
	expect(t, log, 0, `health (exempt) 3 0 0.0% 0  login 8 3 37.5% 1  api 14 4 28.6% 1  search (observed) 14 0 0.0% 0`, "simulate", "--rules", sampleRules)

	log = ""
	for i := range 30 {
		log += fmt.Sprintf(`{"ts":1798884000,"request":{"remote_ip":"192.0.2.%d","uri":"/v1/search","headers":{"X-Api-Key":["s3cret"]}},"tenant":"shop","plan":"pro"}`+"\n", i)
	}
	expect(t, log, 0, `api 30 0 0.0% 0  search (observed) 30 18 60.0% 1`, "simulate", "--rules", sampleRules, "--log", "-")
	expect(t, log, 2, "none of the others", "simulate", "--rules", sampleRules, "--limit", "1/s")
}
