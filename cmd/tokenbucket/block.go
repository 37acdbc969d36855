package main

// Blocking a key, and giving it tokens.

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/tokenbucket/tokenbucket"
)

// noLimit is the limit of a bucket that was made only to be blocked. The key's first call replaces it.
var noLimit = tokenbucket.Limit{Capacity: 1e-6, Rate: 1, Per: time.Second}

type changeReport struct {
	bucketReport
	Granted *int64 `json:"granted,omitempty"`

	summary string
}

func (r changeReport) print(p *printer) { p.line("%s %s", r.Key, r.summary) }

// onEitherTimeline makes a change on the shared timeline, or else as of the bucket's last call on its callers' own.
func (s session) onEitherTimeline(b bucketReport, change func(*tokenbucket.Limiter) error) error {
	err := change(s.Limiter)
	if !b.Exists || !errors.Is(err, tokenbucket.ErrInvalid) {
		return err
	}
	own, err := s.open(tokenbucket.WithClock(func() time.Duration { return 0 }))
	if err != nil {
		return err
	}
	defer func() { _ = own.Close() }()
	return change(own)
}

// readLength reads a length of time as a limit's period is written, so that it may be in days.
func readLength(text string) (time.Duration, error) {
	l, err := tokenbucket.ParseLimit("1/" + text)
	if period, _ := l.Calendar(); err != nil || period != 0 || l.Capacity != 1 {
		return 0, errors.New("block needs a length of time, such as --for 30m, --for 1h or --for 7d")
	}
	return l.Per, nil
}

func (a *app) block() *cobra.Command {
	var lengthText string
	var length time.Duration
	cmd := a.onKey(&cobra.Command{
		Use:     "block KEY --for TIME",
		Short:   "Deny a key everything for a while",
		Long:    "Deny a key everything for a while, whatever its limit is or becomes. Its balance is kept. Of two blocks, the one that ends last stands.",
		Example: "  tokenbucket block user:42 --for 1h",
		PreRunE: func(*cobra.Command, []string) (err error) { length, err = readLength(lengthText); return err },
	}, func(ctx context.Context, s session, before bucketReport) (report, error) {
		err := s.onEitherTimeline(before, func(l *tokenbucket.Limiter) error { return l.Pause(ctx, before.key, noLimit, length) })
		if err != nil {
			return nil, err
		}
		// A limiter keeps a pause that Redis has not taken for later, but this one is about to end.
		after, err := s.inspect(ctx, before.key)
		if err == nil && after.BlockedFor == 0 && length > a.timeout {
			err = errors.New("Redis has not taken the block") //nolint:staticcheck // a name
		}
		summary := fmt.Sprint("is blocked for ", after.BlockedFor)
		if !before.Exists {
			summary += ". It had no bucket, so check that it is the right key"
		}
		return changeReport{bucketReport: after, summary: summary}, err
	})
	cmd.Flags().StringVar(&lengthText, "for", "", "how long: a `time` such as 30m, 1h or 7d")
	return cmd
}

func (a *app) unblock() *cobra.Command {
	return a.onKey(&cobra.Command{
		Use:     "unblock KEY",
		Short:   "End a key's block, and keep its balance",
		Example: "  tokenbucket unblock user:42",
	}, func(ctx context.Context, s session, before bucketReport) (report, error) {
		if !before.Exists {
			return before, errMissing
		}
		if err := s.Resume(ctx, before.key); err != nil {
			return nil, err
		}
		after, err := s.inspect(ctx, before.key)
		if before.BlockedFor == 0 {
			return changeReport{bucketReport: after, summary: "was not blocked"}, err
		}
		return changeReport{bucketReport: after, summary: "is no longer blocked"}, err
	})
}

func (a *app) grant() *cobra.Command {
	var n int64
	cmd := a.onKey(&cobra.Command{
		Use:     "grant KEY N",
		Short:   "Give a key N tokens, up to its capacity",
		Example: "  tokenbucket grant llm:acme 50000",
	}, func(ctx context.Context, s session, before bucketReport) (report, error) {
		if before.Tokens == nil {
			return before, errMissing
		}
		var r tokenbucket.Result
		err := s.onEitherTimeline(before, func(l *tokenbucket.Limiter) (err error) {
			r, err = l.Refund(ctx, before.key, before.Limit, n)
			return err
		})
		if err == nil && r.Source != tokenbucket.SourceRedis {
			err = errors.New("Redis has not confirmed the grant: inspect the key before you try again") //nolint:staticcheck // a name
		}
		after, granted := before, n
		after.Tokens, after.RetryAfter, after.FullAfter = &r.Tokens, 0, seconds(r.ResetAfter)
		summary := fmt.Sprintf("was given %d tokens, and has %s", n, tokensText(r.Tokens))
		if r.ResetAfter == 0 {
			granted = min(n, int64(r.Tokens-*before.Tokens))
			summary = fmt.Sprintf("was given %d tokens, and is full with %s", granted, tokensText(r.Tokens))
		}
		if after.BlockedFor > 0 {
			summary += ". It is still blocked"
		}
		return changeReport{after, &granted, summary}, err
	})
	cmd.Args = func(cmd *cobra.Command, args []string) (err error) {
		if len(args) == 2 {
			n, err = strconv.ParseInt(args[1], 10, 64)
		}
		if len(args) != 2 || err != nil || n < 1 || n > 1e12 {
			return errors.New("want a key, and a number of tokens in plain digits from 1 to 1e12: " + cmd.UseLine())
		}
		return nil
	}
	return cmd
}
