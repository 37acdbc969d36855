package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/tokenbucket/tokenbucket"
)

type bucketReport struct {
	Key        string            `json:"key"`
	Exists     bool              `json:"exists"`
	Limit      tokenbucket.Limit `json:"limit,omitzero"`
	Tokens     *float64          `json:"tokens,omitempty"`
	RetryAfter seconds           `json:"retry_after"`
	FullAfter  seconds           `json:"full_after"`
}

func (s session) inspect(ctx context.Context, key string) (bucketReport, error) {
	limit, r, err := s.Inspect(ctx, key)
	if limit == (tokenbucket.Limit{}) {
		return bucketReport{Key: printable(key)}, err
	}
	return bucketReport{printable(key), true, limit, &r.Tokens, seconds(r.RetryAfter), seconds(r.ResetAfter)}, nil
}

func (r bucketReport) print(p *printer) {
	if !r.Exists {
		p.line("%s has no bucket: it is unused, or has refilled and expired", r.Key)
		return
	}
	p.line("key\t%s\nlimit\t%v\ntokens\t%s", r.Key, r.Limit, tokensText(*r.Tokens))
	if r.RetryAfter > 0 && r.Limit.Capacity >= 1 {
		p.line("next token in\t%v", r.RetryAfter)
	}
	p.line("full in\t%v", r.FullAfter)
}

type resetReport struct {
	Key   string `json:"key"`
	Reset bool   `json:"reset"` // false if there was no bucket
}

func (r resetReport) print(p *printer) {
	if r.Reset {
		p.line("%s is full again", r.Key)
	} else {
		bucketReport{Key: r.Key}.print(p)
	}
}

// onKey completes a command that looks at one bucket, then makes its report.
func (a *app) onKey(cmd *cobra.Command, then func(ctx context.Context, s session, key string, b bucketReport) (report, error)) *cobra.Command {
	cmd.Args, cmd.ValidArgsFunction = oneKey, cobra.NoFileCompletions
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return a.connected(cmd.Context(), func(s session) error {
			b, err := s.inspect(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			r, err := then(cmd.Context(), s, args[0], b)
			if err != nil {
				return err
			}
			return a.emit(r)
		})
	}
	return cmd
}

func (a *app) inspect() *cobra.Command {
	return a.onKey(&cobra.Command{
		Use:     "inspect KEY",
		Short:   "Show a bucket's balance, limit and time until full",
		Example: "  tokenbucket inspect user:42\n  tokenbucket inspect 'http|100/min|192.0.2.1' --json",
	}, func(_ context.Context, _ session, _ string, b bucketReport) (report, error) { return b, nil })
}

func (a *app) reset() *cobra.Command {
	return a.onKey(&cobra.Command{
		Use:     "reset KEY",
		Short:   "Make a bucket full",
		Example: "  tokenbucket reset login:alice",
	}, func(ctx context.Context, s session, key string, b bucketReport) (report, error) {
		return resetReport{b.Key, b.Exists}, s.Reset(ctx, key)
	})
}
