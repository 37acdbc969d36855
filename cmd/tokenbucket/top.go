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
	Unreadable int            `json:"unreadable"`
	Emptiest   []bucketReport `json:"emptiest"`
}

func (r *topReport) print(p *printer) {
	p.line("Instances: %d. Buckets: %d.", r.FleetSize, r.Buckets)
	if r.Unreadable > 0 {
		p.line("Keys under the prefix that are not readable buckets: %d.", r.Unreadable)
	}
	if len(r.Emptiest) > 0 {
		p.line("\nTOKENS\tLIMIT\tFULL IN\tKEY")
	}
	for _, b := range r.Emptiest {
		p.line("%s\t%v\t%v\t%s", tokensText(*b.Tokens), b.Limit, b.FullAfter, b.Key)
	}
}

func (a *app) top() *cobra.Command {
	var n int
	cmd := &cobra.Command{
		Use:               "top",
		Short:             "List the emptiest buckets, and the size of the fleet",
		Long:              "List the buckets with the least of their capacity left, and the size of the fleet. It scans every shard.",
		Example:           "  tokenbucket top\n  tokenbucket top -n 50 --prefix api: --json",
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if n < 1 {
				return errors.New("-n must be at least 1")
			}
			return a.connected(cmd.Context(), func(s session) error {
				survey := &survey{app: a, session: s, keep: n, report: topReport{Emptiest: []bucketReport{}}}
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

// A survey reads every bucket and keeps the emptiest.
type survey struct {
	app *app
	session
	keep int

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
func (s *survey) read(ctx context.Context, keys []string) error {
	buckets, errs := make([]bucketReport, len(keys)), make([]error, len(keys))
	var wg sync.WaitGroup
	for i, key := range keys {
		wg.Go(func() { buckets[i], errs[i] = s.inspect(ctx, remote.KeyOf(key, s.app.prefix, s.app.hashTags)) })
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
			r.Buckets++
			if at, _ := slices.BinarySearchFunc(r.Emptiest, buckets[i], emptier); at < s.keep {
				r.Emptiest = slices.Insert(r.Emptiest, at, buckets[i])[:min(len(r.Emptiest)+1, s.keep)]
			}
		}
	}
	return nil
}

func emptier(a, b bucketReport) int {
	return cmp.Or(cmp.Compare(*a.Tokens/a.Limit.Capacity, *b.Tokens/b.Limit.Capacity), strings.Compare(a.Key, b.Key))
}
