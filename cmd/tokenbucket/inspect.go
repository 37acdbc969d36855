package main

import (
	"cmp"
	"context"
	"errors"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/remote"
)

type bucketReport struct {
	Key        string            `json:"key"`
	Exists     bool              `json:"exists"`
	Limit      tokenbucket.Limit `json:"limit,omitzero"` // a key that was blocked before its first call has none, and no tokens
	Tokens     *float64          `json:"tokens,omitempty"`
	RetryAfter seconds           `json:"retry_after"`
	FullAfter  seconds           `json:"full_after"`
	BlockedFor seconds           `json:"blocked_for,omitempty"`

	key string // as the limiter takes it
}

func (s session) inspect(ctx context.Context, key string) (bucketReport, error) {
	b := bucketReport{Key: printable(key), key: key}
	limit, r, err := s.Inspect(ctx, key)
	if err == nil && r.RetryAfter > 0 {
		paused, pausedErr := s.PausedFor(ctx, key)
		b.BlockedFor, err = seconds(paused), pausedErr
	}
	switch limit.Capacity {
	case 0:
	case noLimit.Capacity:
		b.Exists, b.RetryAfter = b.BlockedFor > 0, b.BlockedFor
	default:
		b.Exists, b.Limit, b.Tokens, b.RetryAfter, b.FullAfter = true, limit, &r.Tokens, seconds(r.RetryAfter), seconds(r.ResetAfter)
	}
	return b, err
}

// find inspects a key as it was typed. If that has no bucket, it may have been copied from redis-cli
// or from top, with quotes or the prefix.
func (a *app) find(ctx context.Context, s session, typed string) (bucketReport, error) {
	b, err := s.inspect(ctx, typed)
	key := typed
	if unquoted, err := strconv.Unquote(key); err == nil && key[0] == '"' {
		key = unquoted
	}
	if strings.HasPrefix(key, a.prefix) && key != a.prefix {
		key = remote.KeyOf(key, a.prefix, a.hashTags)
	}
	if b.Exists || key == typed || err != nil && !errors.Is(err, tokenbucket.ErrInvalid) {
		return b, err
	}
	return s.inspect(ctx, key)
}

func (r bucketReport) print(p *printer) {
	if !r.Exists {
		p.line("%s has no bucket: it is unused, or has refilled and expired. To search, pass a part of it to top", r.Key)
		return
	}
	if p.line("key\t%s", r.Key); r.BlockedFor > 0 {
		p.line("blocked for\t%v", r.BlockedFor)
	}
	if r.Tokens == nil {
		return
	}
	p.line("limit\t%v\ntokens\t%s", r.Limit, tokensText(*r.Tokens))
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

// onKey completes a command that looks at one bucket, then makes its report. With errMissing that is still printed.
func (a *app) onKey(cmd *cobra.Command, then func(context.Context, session, bucketReport) (report, error)) *cobra.Command {
	cmd.Args, cmd.ValidArgsFunction = oneKey, cobra.NoFileCompletions
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return a.connected(cmd.Context(), func(s session) error {
			b, err := a.find(cmd.Context(), s, args[0])
			if err != nil {
				return err
			}
			r, err := then(cmd.Context(), s, b)
			if err != nil && !errors.Is(err, errMissing) {
				return err
			}
			return cmp.Or(a.emit(r), err)
		})
	}
	return cmd
}

func (a *app) inspect() *cobra.Command {
	return a.onKey(&cobra.Command{
		Use:     "inspect KEY",
		Short:   "Show a bucket's balance, limit and time until full",
		Example: "  tokenbucket inspect user:42\n  tokenbucket inspect 'tb:http|100/min|192.0.2.1' --json",
	}, func(_ context.Context, _ session, b bucketReport) (report, error) {
		if !b.Exists {
			return b, errMissing
		}
		return b, nil
	})
}

func (a *app) reset() *cobra.Command {
	return a.onKey(&cobra.Command{
		Use:     "reset KEY",
		Short:   "Make a bucket full, and end any block",
		Example: "  tokenbucket reset login:alice",
	}, func(ctx context.Context, s session, b bucketReport) (report, error) {
		if !b.Exists {
			return resetReport{Key: b.Key}, errMissing
		}
		return resetReport{b.Key, true}, s.Reset(ctx, b.key)
	})
}
