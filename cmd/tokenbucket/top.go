package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/redis/go-redis/v9"
	"github.com/spf13/cobra"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/fleet"
	"github.com/tokenbucket/tokenbucket/internal/remote"
)

const scanPage = 500

type topReport struct {
	FleetSize  int64          `json:"fleet_size"`
	Buckets    int            `json:"buckets"`
	Blocked    int            `json:"blocked,omitempty"`
	Unreadable int            `json:"unreadable"`
	Emptiest   []bucketReport `json:"emptiest"`
}

func (r *topReport) print(p *printer) {
	p.line("Instances: %d. Buckets: %d.", r.FleetSize, r.Buckets)
	if r.Blocked > 0 {
		p.line("Blocked: %d.", r.Blocked)
	}
	if r.Unreadable > 0 {
		p.line("Keys under the prefix that are not readable buckets: %d.", r.Unreadable)
	}
	row := func(balance, block, key string) {
		if r.Blocked > 0 {
			balance += "\t" + block
		}
		p.line("%s\t%s", balance, key)
	}
	if len(r.Emptiest) > 0 {
		row("\nTOKENS\tLIMIT\tFULL IN", "BLOCKED FOR", "KEY")
	}
	for _, b := range r.Emptiest {
		balance, block := "-\t-\t-", "-"
		if b.Tokens != nil {
			balance = fmt.Sprintf("%s\t%v\t%v", tokensText(*b.Tokens), b.Limit, b.FullAfter)
		}
		if b.BlockedFor > 0 {
			block = b.BlockedFor.String()
		}
		row(balance, block, b.Key)
	}
}

func (a *app) top() *cobra.Command {
	var n int
	cmd := &cobra.Command{
		Use:   "top [PATTERN]",
		Short: "List the blocked and the emptiest buckets, and the size of the fleet",
		Long: `List the buckets that are blocked or have the least of their capacity left, and the size of the fleet.
It scans every shard. A pattern keeps the keys that contain it, in any case. One with * or ? must match the whole key.`,
		Example:           "  tokenbucket top acme\n  tokenbucket top 'http|*|192.0.2.1'\n  tokenbucket top -n 50 --prefix api: --json",
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			if n < 1 {
				return errors.New("-n must be at least 1")
			}
			return a.connected(cmd.Context(), func(s session) error {
				text := strings.Join(args, "")
				survey := &survey{app: a, session: s, keep: n, pattern: keyPattern(text), withPrefix: strings.HasPrefix(text, a.prefix)}
				survey.report.Emptiest = []bucketReport{}
				if err := survey.run(cmd.Context()); err != nil {
					return err
				}
				return a.emit(&survey.report)
			})
		},
	}
	cmd.Flags().IntVarP(&n, "count", "n", 20, "how many buckets to list")
	return cmd
}

// keyPattern compiles a part of a key, or a pattern with * and ?.
func keyPattern(text string) *regexp.Regexp {
	expr := regexp.QuoteMeta(strings.ToValidUTF8(text, "\uFFFD"))
	if strings.ContainsAny(text, "*?") {
		expr = "^" + strings.NewReplacer(`\\`, `\\`, `\*`, ".*", `\?`, ".").Replace(expr) + "$"
	}
	return regexp.MustCompile("(?is)" + expr)
}

// A survey reads every bucket and keeps the emptiest.
type survey struct {
	app *app
	session
	keep       int
	pattern    *regexp.Regexp
	withPrefix bool // the pattern starts with it

	mu     sync.Mutex
	report topReport
}

func (s *survey) run(ctx context.Context) (err error) {
	if cluster, ok := s.client.(*redis.ClusterClient); ok {
		err = cluster.ForEachMaster(ctx, func(ctx context.Context, master *redis.Client) error { return s.scan(ctx, master) })
	} else {
		err = s.scan(ctx, s.client)
	}
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, s.app.timeout)
	defer cancel()
	s.report.FleetSize, err = fleet.Count(ctx, s.client, s.app.prefix)
	return err
}

var globSyntax = regexp.MustCompile(`[][*?\\]`)

func (s *survey) scan(ctx context.Context, server redis.Cmdable) error {
	pattern := globSyntax.ReplaceAllString(s.app.prefix, `\$0`) + "?*"
	for cursor := uint64(0); ; {
		pageCtx, cancel := context.WithTimeout(ctx, s.app.timeout)
		keys, next, err := server.Scan(pageCtx, cursor, pattern, scanPage).Result()
		cancel()
		if err != nil {
			return fmt.Errorf("cannot scan: %w", err)
		}
		if err := s.read(ctx, keys); err != nil || next == 0 {
			return err
		}
		cursor = next
	}
}

// read inspects a page of keys at once, so that they share round trips.
func (s *survey) read(ctx context.Context, names []string) error {
	var keys []string
	for _, name := range names {
		key := remote.KeyOf(name, s.app.prefix, s.app.hashTags)
		if s.pattern.MatchString(key) || s.withPrefix && s.pattern.MatchString(name) {
			keys = append(keys, key)
		}
	}
	buckets, errs := make([]bucketReport, len(keys)), make([]error, len(keys))
	var wg sync.WaitGroup
	for i, key := range keys {
		wg.Go(func() { buckets[i], errs[i] = s.inspect(ctx, key) })
	}
	wg.Wait()

	s.mu.Lock()
	defer s.mu.Unlock()
	r := &s.report
	for i, err := range errs {
		switch {
		case errors.Is(err, tokenbucket.ErrUnavailable), err != nil && ctx.Err() != nil:
			return err
		case err != nil:
			r.Unreadable++
		case buckets[i].Exists && !slices.ContainsFunc(r.Emptiest, func(b bucketReport) bool { return b.Key == buckets[i].Key }): // SCAN may repeat a key
			if r.Buckets++; buckets[i].BlockedFor > 0 {
				r.Blocked++
			}
			if at, _ := slices.BinarySearchFunc(r.Emptiest, buckets[i], emptier); at < s.keep {
				r.Emptiest = slices.Insert(r.Emptiest, at, buckets[i])[:min(len(r.Emptiest)+1, s.keep)]
			}
		}
	}
	return nil
}

func emptier(a, b bucketReport) int {
	return cmp.Or(cmp.Compare(b.BlockedFor, a.BlockedFor), cmp.Compare(a.fullness(), b.fullness()), strings.Compare(a.Key, b.Key))
}

func (r bucketReport) fullness() float64 {
	if r.Tokens == nil {
		return 1
	}
	return *r.Tokens / r.Limit.Capacity
}
