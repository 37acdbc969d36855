package main

import (
	"context"
	"errors"
	"math"
	"time"

	"github.com/spf13/cobra"

	"github.com/tokenbucket/tokenbucket"
)

type takeReport struct {
	Allowed    bool     `json:"allowed"`
	Remaining  int64    `json:"remaining"`
	RetryAfter *seconds `json:"retry_after"` // null if no retry can succeed
	Waited     seconds  `json:"waited"`
}

func (r takeReport) print(p *printer) {
	switch {
	case r.Waited > 0:
		p.line("admitted after %v", r.Waited)
	case r.Remaining == math.MaxInt64:
		p.line("admitted, without limit")
	case r.Allowed:
		p.line("admitted, %d left", r.Remaining)
	case r.RetryAfter == nil:
		p.line("denied: the cost exceeds the capacity")
	default:
		p.line("denied, retry in %v", *r.RetryAfter)
	}
}

func (a *app) take() *cobra.Command {
	var limitText string
	var n int64
	var wait bool
	cmd := &cobra.Command{
		Use:   "take KEY --limit LIMIT",
		Short: "Take tokens from a bucket",
		Long: `Take tokens from a bucket. The exit status is 0 if admitted, 1 if denied and 2 on any error.
If Redis cannot be reached that is an error: there is no fallback.`,
		Example: `  tokenbucket take backups --limit 4/h && ./backup.sh
  tokenbucket take mail --limit "100/min burst 20" -n 5 --wait`,
		Args:              oneKey,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			if !cmd.Flags().Changed("limit") {
				return errors.New("take needs a limit, such as --limit 100/min")
			}
			limit, err := tokenbucket.ParseLimit(limitText)
			if err != nil {
				return err
			}
			return a.connected(cmd.Context(), func(s session) error {
				r, err := take(cmd.Context(), s, args[0], limit, n, wait)
				if err == nil {
					err = a.emit(r)
				}
				if err == nil && !r.Allowed {
					err = errDenied
				}
				return err
			})
		},
	}
	cmd.Flags().StringVar(&limitText, "limit", "", "the `limit`, such as 100/min or \"10/s burst 20\"")
	cmd.Flags().Int64VarP(&n, "tokens", "n", 1, "how many tokens to take")
	cmd.Flags().BoolVar(&wait, "wait", false, "wait for them, in turn with other waiters")
	return cmd
}

func take(ctx context.Context, s session, key string, limit tokenbucket.Limit, n int64, wait bool) (takeReport, error) {
	start := time.Now()
	r, err := s.AllowN(ctx, key, limit, n)
	switch {
	case err != nil || r.RetryAfter == tokenbucket.Never:
		return takeReport{Remaining: r.Remaining}, err
	case !r.Allowed && wait:
		err = s.WaitN(ctx, key, limit, n)
		return takeReport{Allowed: true, RetryAfter: new(seconds), Waited: seconds(time.Since(start))}, err
	}
	return takeReport{Allowed: r.Allowed, Remaining: r.Remaining, RetryAfter: new(seconds(r.RetryAfter))}, nil
}

func oneKey(cmd *cobra.Command, args []string) error {
	if len(args) != 1 {
		return errors.New("want one key, and quotes around any value with spaces: " + cmd.UseLine())
	}
	return nil
}
