package rules_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/limitertest"
	"github.com/tokenbucket/tokenbucket/rules"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s = %v, want %v", what, got, want)
	}
}

var sample = string(must(os.ReadFile("testdata/limits.yaml")))

// request reads name=value pairs. The client is 192.0.2.1, and the month is January 2027, unless they say otherwise.
func request(text string) rules.Request {
	m := rules.Map{"ip": "192.0.2.1", "month": "2027-01"}
	for pair := range strings.FieldsSeq(text) {
		name, value, _ := strings.Cut(pair, "=")
		m[name] = strings.ReplaceAll(value, "␣", " ")
	}
	return rules.Request{IP: netip.MustParseAddr(m["ip"]), Attributes: m, Time: must(time.Parse("2006-01", m["month"]))}
}

func charges(set *rules.Set, text string) string {
	list, exemptBy := set.Charges(request(text))
	var lines []string
	for _, c := range list {
		lines = append(lines, fmt.Sprint(c.N, " of ", c.Limit, " on ", c.Key))
	}
	return exemptBy + strings.Join(lines, ", ")
}

func TestSample(t *testing.T) {
	const login, shop = "1 of 5/15m on rule|login|15m|192.0.2.1", "1 of 10/s on rule|api|s|:shop, 1 of 100000/month on rule|api|month|:shop"
	for name, file := range map[string]string{
		"as it is":            sample,
		"as Windows saves it": "\uFEFF" + strings.ReplaceAll(sample, "\n", "\r\n"),
		"in another case":     "---\n" + strings.NewReplacer("POST", "post", "header.x-api-key", "Header.X-API-KEY", "/login}", "/login/}").Replace(sample) + "---\n",
	} {
		set := must(rules.Parse([]byte(file)))
		for text, want := range map[string]string{
			"path=/healthz":                                       "health",
			"path=/login method=GET":                              "",
			"path=/login method=post":                             login,
			"path=//x/../%6Cogin/?a=b method=POST":                login,
			"path=/login method=POST ip=64:ff9b::c000:201":        login,
			"path=/v10 tenant=shop":                               "",
			"path=/v1/ tenant=shop":                               shop,
			"path=/v1/a/b tenant=shop plan=free":                  shop,
			"path=/v1/x":                                          "1 of 10/s on rule|api|s|192.0.2.1, 1 of 100000/month on rule|api|month|192.0.2.1",
			"path=/v1/x tenant=acme plan=pro":                     "1 of unlimited on rule|api||:acme",
			"path=/v1/x tenant=acme plan=pro month=2027-03":       "1 of 100/s on rule|api|s|:acme, 1 of 5000000/month on rule|api|month|:acme",
			"path=/v1/search tenant=shop header.x-api-key=secret": shop + ", 5 of 60/min on rule|search|min|#2bb80d537b1da3e38bd30361aa855686",
		} {
			expect(t, name+": "+text, charges(set, text), want)
		}
	}
}

func TestOneSpellingOfEachValue(t *testing.T) {
	set := must(rules.Parse([]byte(`rules: [{name: a, when: {host: API.example.org, ip: [192.0.2.0/24, "2001:db8::1"]}, by: [header.authorization], limit: 1/s}]`)))
	want := charges(set, "host=api.example.org header.Authorization=Bearer␣abc")
	for text, same := range map[string]bool{
		"host=Api.Example.Org.:443 header.Authorization=bearer␣abc":                 true,
		"host=api.example.org header.Authorization=BEARER␣␣abc␣ ip=2001:db8::1":     true,
		"host=api.example.org header.Authorization=Bearer␣abc ip=::ffff:192.0.2.77": true,
		"host=api.example.org header.Authorization=Bearer␣ABC":                      false,
		"host=api.example.org header.Authorization=Bearer␣abc ip=192.0.3.1":         false,
	} {
		expect(t, text, charges(set, text) == want && want != "", same)
	}
}

// The index must find what looking at every rule would.
func TestMatchingAgainstALinearSearch(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	word := func() string { return fmt.Sprintf("%b", rng.IntN(12)) }
	for range 100 {
		var list []rules.Rule
		for i := range 1 + rng.IntN(30) {
			when := rules.Match{}
			for range rng.IntN(5) {
				name := fmt.Sprint("a", rng.IntN(6))
				when[name] = append(when[name], word()+[]string{"", "*"}[rng.IntN(2)])
			}
			list = append(list, rules.Rule{Name: fmt.Sprint(i), When: when, Limits: []tokenbucket.Limit{tokenbucket.PerSecond(1)}})
		}
		set := must(rules.New(list...))
		for range 30 {
			attributes := rules.Map{}
			for range 8 {
				attributes[fmt.Sprint("a", rng.IntN(6))] = word()
			}
			var got, want []string
			for _, r := range list {
				holds := true
				for name, values := range r.When {
					holds = holds && slices.ContainsFunc(values, func(v string) bool {
						prefix, isPrefix := strings.CutSuffix(v, "*")
						return v == attributes[name] || isPrefix && strings.HasPrefix(attributes[name], prefix)
					})
				}
				if holds {
					want = append(want, r.Name)
				}
			}
			found, _ := set.Charges(rules.Request{Attributes: attributes})
			for _, c := range found {
				got = append(got, c.Rule)
			}
			if !slices.Equal(got, want) {
				t.Fatalf("%v matches %v, want %v, among %+v", attributes, got, want, list)
			}
		}
	}
}

func TestDecide(t *testing.T) {
	l, set := limitertest.New(t).Limiter, must(rules.Parse([]byte(`rules:
  - {name: user, by: [user], limit: 2/h}
  - {name: all, limit: 3/h}
  - {name: trial, limit: 1/h, observe: true}`)))
	for _, step := range [][2]string{
		{"a", "true  [1 2 0]"}, {"a", "true  [0 1 0]"}, {"a", "false user [0 1 -1]"}, {"b", "true  [1 0 0]"}, {"b", "false all [1 0 -1]"},
	} {
		d := must(set.Decide(t.Context(), l, request("user="+step[0])))
		var left []int64
		for _, c := range d.Charges {
			if c.Result.Source == 0 {
				c.Result.Remaining = -1 // it was not asked
			}
			left = append(left, c.Result.Remaining)
		}
		expect(t, "user "+step[0], fmt.Sprint(d.Allowed, " ", d.DeniedBy, " ", left), step[1])
	}
}

func TestOuterDecisionPaysForOneInner(t *testing.T) {
	l, set := limitertest.New(t).Limiter, must(rules.Parse([]byte(`rules: {name: all, limit: 9/h}`)))
	ctx := rules.NewContext(t.Context(), must(set.Decide(t.Context(), l, rules.Request{})))
	for _, want := range []int64{8, 7, 6} {
		expect(t, "left", must(set.Decide(ctx, l, rules.Request{})).Tightest().Result.Remaining, want)
	}
}

func TestLimitersThatShareASetDoNoMoreWork(t *testing.T) {
	a, b := must(tokenbucket.NewLocal()), must(tokenbucket.NewLocal())
	t.Cleanup(func() { expect(t, "Close", errors.Join(a.Close(), b.Close()), nil) })
	set := must(rules.Parse([]byte(`rules: {name: all, limit: 1M/h}`)))
	allocations := func(limiters ...*tokenbucket.Limiter) float64 {
		return testing.AllocsPerRun(100, func() {
			for _, l := range limiters {
				must(set.Decide(t.Context(), l, rules.Request{}))
			}
		})
	}
	if one, two := allocations(a, a), allocations(a, b); two > one+1 {
		t.Errorf("two requests allocate %v times on one limiter, and %v on two", one, two)
	}
}

func TestErrorsNameTheLineAndTheCause(t *testing.T) {
	bomb := "rules:\n- &a0 [x, x, x, x, x, x, x, x]\n"
	for i := range 30 {
		bomb += fmt.Sprintf("- &a%d [%s]\n", i+1, strings.Repeat(fmt.Sprintf("*a%d, ", i), 8))
	}
	edited := func(old, replacement string) string { return strings.Replace(sample, old, replacement, 1) }
	for want, file := range map[string]string{
		"file is empty":                                                   "# nothing\n",
		"line 1: rules has no value":                                      "rules:",
		"line 1: the file has no rules":                                   "{}",
		"line 1: the file must be names":                                  "- name: a",
		"larger than 4 MB":                                                sample + strings.Repeat("#", 4<<20),
		"line 7: aliases stand for more":                                  bomb,
		"line 1: aliases stand for more":                                  "rules: &a [*a]",
		"line 22: a second document":                                      sample + "---\n" + sample,
		"line 8: found":                                                   edited("    limit: 5/15m", "    limit: @5/15m"),
		`line 8: unknown field "limits"`:                                  edited("limit: 5/15m", "limits: 5/15m"),
		`line 15: unknown field "by"`:                                     edited("{plan: pro},", "{plan: pro}, by: ip,"),
		`line 8: "by" is given twice`:                                     edited("limit: 5/15m", "by: [ip]"),
		`line 8: limit "5": the period`:                                   edited("5/15m", "5"),
		"a limit with a comma needs quotes":                               edited("100k/", "100,000/"),
		"line 19: cost must be":                                           edited("cost: 5", "cost: 0.5"),
		"line 21: observe must be true":                                   edited("observe: true", "observe: maybe"),
		"line 14: until must be":                                          edited("2027-03-01T00:00:00Z", "1/3/2027"),
		"line 11: each of by must be":                                     edited("[tenant]", "[[tenant]]"),
		`line 5: rule "login": limit: want`:                               edited("    limit: 5/15m\n", ""),
		`line 9: rule "login": name: an`:                                  edited("name: api", "name: login"),
		`line 9: rule "a b": name: a name`:                                edited("name: api", "name: a b"),
		`line 9: rule 3: name:`:                                           edited("name: api\n    ", ""),
		`line 4: rule "health": exempt: such`:                             edited("exempt: true", "exempt: true\n    cost: 2"),
		"would switch off every rule":                                     edited("    when: {path: [/healthz, /metrics]}\n", ""),
		`line 6: rule "login": when: "login" must start`:                  edited("path: /login", "path: login"),
		"has a * before its end":                                          edited("/v1/*", "/*/x"),
		`"10.0.0.0/33" is not an address`:                                 edited("method: POST", "ip: 10.0.0.0/33"),
		`line 18: rule "search": by: "header."`:                           edited("header.x-api-key", "header."),
		"line 20: rule \"search\": limit: 4/min can never":                edited("60/min", "4/min"),
		`line 15: rule "api": override 2: limit: 1/s has the same period`: edited("5M/month", "1/s"),
	} {
		if _, err := rules.Parse([]byte(file)); !errors.Is(err, tokenbucket.ErrInvalid) || !strings.Contains(err.Error(), want) {
			t.Errorf("error = %v, want it to say %s", err, want)
		}
	}
	set := must(rules.Parse([]byte("rules:\n- {name: a, limit: &pro [1/s, 9/h]}\n- {name: b, limit: *pro}")))
	expect(t, "charges under an alias", strings.Count(charges(set, ""), "9/h"), 2)
}

func FuzzParse(f *testing.F) {
	f.Add(sample)
	f.Fuzz(func(t *testing.T, file string) {
		set, err := rules.Parse([]byte(file))
		if err != nil {
			expect(t, "it is ErrInvalid", errors.Is(err, tokenbucket.ErrInvalid), true)
			return
		}
		found, _ := set.Charges(request("path=/v1/x"))
		for _, c := range found {
			expect(t, "the limit's error", c.Limit.Validate(), nil)
		}
	})
}

func TestManualShowsTheSample(t *testing.T) {
	expect(t, "docs/rules.md has it", strings.Contains(string(must(os.ReadFile("../docs/rules.md"))), sample), true)
}

func TestReadmeFileMeansWhatTheSampleDoes(t *testing.T) {
	_, file, _ := strings.Cut(string(must(os.ReadFile("../README.md"))), "```yaml\n")
	file, _, _ = strings.Cut(file, "```")
	readme, manual := must(rules.Parse([]byte(file))), must(rules.Parse([]byte(sample)))
	for _, text := range []string{"method=POST path=/login", "path=/v1/x tenant=shop", "path=/v1/x tenant=shop plan=pro"} {
		expect(t, text, charges(readme, text), charges(manual, text))
	}
}
