// Command tokenbucket takes from, inspects, blocks and resets shared buckets, simulates limits,
// and serves them to proxies and other languages.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"text/tabwriter"
	"time"
	_ "time/tzdata" // for quotas' zones, in a container that has none

	"github.com/redis/go-redis/v9/logging"
	"github.com/spf13/cobra"

	"github.com/tokenbucket/tokenbucket/internal/remote"
)

// These make the exit status 1. The report is already printed.
var (
	errDenied  = errors.New("denied")
	errMissing = errors.New("no such bucket")
)

// An app is the flags that every command has, and where it prints.
type app struct {
	hashTags    int
	url, prefix string
	timeout     time.Duration
	json        bool
	out         io.Writer
}

func main() {
	logging.Disable() // go-redis would print each error before the command does
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal kills
	os.Exit(run(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}

// run returns the exit status.
func run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	a := &app{out: stdout}
	root := &cobra.Command{
		Use:   "tokenbucket",
		Short: "Use and examine token-bucket rate limits shared through Redis",
		Example: `  tokenbucket take backups --limit 4/h && ./backup.sh
  tokenbucket top acme
  tokenbucket simulate --limit 60/min --traffic 2/s --for 3m`,
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	flags := root.PersistentFlags()
	flags.StringVar(&a.url, "redis", "", "Redis `URL` (default $REDIS_URL, or else "+defaultURL+")")
	flags.StringVar(&a.prefix, "prefix", remote.DefaultPrefix, "`text` before every key in Redis")
	flags.IntVar(&a.hashTags, "hash-tags", 0, "the `number` that instances pass to WithHashTags")
	flags.DurationVar(&a.timeout, "timeout", 5*time.Second, "how long to wait for each answer from Redis")
	flags.BoolVar(&a.json, "json", false, "print JSON")
	root.AddCommand(a.take(), a.inspect(), a.top(), a.reset(), a.block(), a.unblock(), a.grant(), a.simulate(), a.rules(), a.explain(), a.serve())
	root.SetArgs(args)
	root.SetIn(stdin)
	root.SetOut(stdout)
	root.SetErr(stderr)

	switch err := root.ExecuteContext(ctx); {
	case err == nil:
		return 0
	case errors.Is(err, errDenied), errors.Is(err, errMissing):
		return 1
	default:
		_, _ = fmt.Fprintln(stderr, "tokenbucket:", safe(strings.TrimPrefix(err.Error(), "tokenbucket: ")))
		return 2
	}
}

var credentials = regexp.MustCompile(`://.*@|(?i:password)=[^&\s"]*`)

// safe hides the credentials of a URL that was given in the wrong place, and escapes control characters.
func safe(message string) string {
	lines := strings.Split(strings.TrimSpace(credentials.ReplaceAllString(message, "…")), "\n")
	for i, line := range lines {
		if line = strings.TrimSpace(line); line != "" {
			lines[i] = printable(line)
		}
	}
	return strings.Join(lines, "\n")
}

// printable quotes text that a terminal could take for anything else, and leaves the rest alone.
func printable(text string) string {
	quoted := strconv.Quote(text)
	plain := strings.NewReplacer(`\"`, `"`, `\\`, `\`).Replace(quoted[1 : len(quoted)-1])
	if plain == text && text == strings.TrimSpace(text) && !strings.HasPrefix(text, `"`) {
		return text
	}
	return quoted
}

// A report is a command's output. Its fields are the JSON form.
type report interface {
	print(p *printer)
}

// A printer aligns cells that end in a tab.
type printer struct{ *tabwriter.Writer }

func (p *printer) line(format string, args ...any) {
	_, _ = fmt.Fprintf(p, format+"\n", args...) // Flush reports any error
}

func (a *app) emit(r report) error {
	if a.json {
		return json.NewEncoder(a.out).Encode(r)
	}
	p := &printer{tabwriter.NewWriter(a.out, 0, 0, 2, ' ', 0)}
	r.print(p)
	return p.Flush()
}

// seconds is a duration that JSON shows as a number of seconds.
type seconds time.Duration

func (s seconds) MarshalJSON() ([]byte, error) { return json.Marshal(time.Duration(s).Seconds()) }

// String rounds up to a millisecond, or to a second from a minute on.
func (s seconds) String() string {
	d, unit := time.Duration(s), time.Millisecond
	if d >= time.Minute {
		unit = time.Second
	}
	return max(d, (d + unit - 1).Truncate(unit)).String()
}

// tokensText rounds down, so that a bucket never seems to hold a token that it lacks.
func tokensText(tokens float64) string {
	whole, fraction, _ := strings.Cut(strconv.FormatFloat(tokens, 'f', -1, 64), ".")
	return strings.TrimSuffix(whole+"."+strings.TrimRight(fraction[:min(len(fraction), 3)], "0"), ".")
}
