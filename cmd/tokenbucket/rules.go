package main

// Checking a rules file, and explaining what it does to a request.

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/keys"
	"github.com/tokenbucket/tokenbucket/rules"
)

type checkReport struct {
	Rules []string `json:"rules"`
}

func (r checkReport) print(p *printer) { p.line("The file is valid. Rules: %d.", len(r.Rules)) }

func (a *app) rules() *cobra.Command {
	cmd := &cobra.Command{Use: "rules", Short: "Work with a rules file", Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error { return errors.New("want: tokenbucket rules check FILE") }}
	cmd.AddCommand(&cobra.Command{
		Use:     "check FILE",
		Short:   "Check a rules file, without Redis",
		Example: "  tokenbucket rules check limits.yaml",
		Args:    cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			set, err := rules.Load(args[0])
			if err != nil {
				return err
			}
			return a.emit(checkReport{append([]string{}, set.Names()...)})
		},
	})
	return cmd
}

type explanation struct {
	ExemptBy string         `json:"exempt_by,omitempty"`
	Charges  []explainedOne `json:"charges"`
}

type explainedOne struct {
	Rule    string            `json:"rule"`
	Observe bool              `json:"observe"`
	Limit   tokenbucket.Limit `json:"limit"`
	Cost    int64             `json:"cost"`
	Key     string            `json:"key,omitempty"`
	Tokens  *float64          `json:"tokens,omitempty"` // absent if it is unlimited, or Redis was not reached
	Blocked bool              `json:"blocked,omitempty"`
}

func (e explanation) print(p *printer) {
	switch {
	case e.ExemptBy != "":
		p.line("The request is exempt, by the rule %s.", e.ExemptBy)
	case len(e.Charges) == 0:
		p.line("No rule matches.")
	default:
		p.line("RULE\tLIMIT\tCOST\tTOKENS\tKEY")
	}
	for _, c := range e.Charges {
		rule, tokens := c.Rule, "-"
		if c.Observe {
			rule += " (observed)"
		}
		if c.Tokens != nil {
			tokens = tokensText(*c.Tokens)
		}
		if c.Blocked {
			tokens += " (blocked)"
		}
		p.line("%s\t%v\t%d\t%s\t%s", rule, c.Limit, c.Cost, tokens, c.Key)
	}
}

func (a *app) explain() *cobra.Command {
	var file string
	cmd := &cobra.Command{
		Use:   "explain --rules FILE NAME=VALUE...",
		Short: "Show the rules that match a request, their keys and their balances",
		Long: `Show the rules that match a request, their keys and their balances. It charges nothing.
If Redis cannot be reached the rules and keys are still shown, and the exit status is 2.`,
		Example: "  tokenbucket explain --rules limits.yaml tenant=acme path=/v1/x ip=192.0.2.1",
		RunE: func(cmd *cobra.Command, args []string) error {
			if file == "" {
				return errors.New("explain needs --rules FILE")
			}
			set, err := rules.Load(file)
			if err != nil {
				return err
			}
			request, err := readRequest(args)
			if err != nil {
				return err
			}
			charges, exemptBy := set.Charges(request)
			e := explanation{ExemptBy: exemptBy, Charges: []explainedOne{}}
			for _, c := range charges {
				one := explainedOne{Rule: c.Rule, Observe: c.Observe, Limit: c.Limit, Cost: c.N}
				if c.Limit != tokenbucket.Unlimited {
					one.Key = printable(c.Key)
				}
				e.Charges = append(e.Charges, one)
			}
			if len(charges) > 0 {
				err = a.connected(cmd.Context(), func(s session) error { return e.addBalances(cmd.Context(), s, charges) })
			}
			return errors.Join(a.emit(e), err)
		},
	}
	cmd.Flags().StringVar(&file, "rules", "", "the rules `file`")
	return cmd
}

func (e *explanation) addBalances(ctx context.Context, s session, charges []rules.Charge) error {
	for i, c := range charges {
		if c.Limit == tokenbucket.Unlimited {
			continue
		}
		r, err := s.Peek(ctx, c.Key, c.Limit)
		if err != nil {
			return err
		}
		paused, err := s.PausedFor(ctx, c.Key)
		if err != nil {
			return err
		}
		e.Charges[i].Tokens, e.Charges[i].Blocked = &r.Tokens, paused > 0
	}
	return nil
}

// readRequest reads NAME=VALUE arguments. Its errors repeat no value, which may be a secret.
func readRequest(args []string) (rules.Request, error) {
	attributes := rules.Map{}
	for i, arg := range args {
		name, value, ok := strings.Cut(arg, "=")
		if !ok || name == "" {
			return rules.Request{}, fmt.Errorf("argument %d is not NAME=VALUE, such as path=/v1/x", i+1)
		}
		attributes[name] = value
	}
	ip, ok := keys.ParseAddr(attributes.Attribute("ip"))
	if !ok && attributes.Attribute("ip") != "" {
		return rules.Request{}, errors.New("ip must be an address")
	}
	return rules.Request{IP: ip, Attributes: attributes}, nil
}
