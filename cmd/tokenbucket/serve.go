package main

// The server's flags, and what they stand for.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/keys"
	"github.com/tokenbucket/tokenbucket/internal/serve"
	"github.com/tokenbucket/tokenbucket/rules"
)

// heapFloor is allocated and never touched. Go collects garbage when the heap has doubled, which for a
// small one under load is dozens of times a second. A higher GOGC would multiply a large heap too.
const heapFloor = 32 << 20

var fallbacks = map[string]tokenbucket.Fallback{
	"adaptive": tokenbucket.FallbackAdaptive, "share": tokenbucket.FallbackShare, "local": tokenbucket.FallbackLocal,
	"open": tokenbucket.FailOpen, "closed": tokenbucket.FailClosed,
}

type serveFlags struct {
	*app
	rules, http, grpc   string
	cert, key, clientCA string
	trusted             []string
	attributes          map[string]string
	fallback            string
	fleetSize, maxKeys  int
	drain, patience     time.Duration // the latter is --timeout, which has another default here
}

func (a *app) serve() *cobra.Command {
	f := &serveFlags{app: a}
	cmd := &cobra.Command{
		Use:   "serve --rules FILE",
		Short: "Serve a rules file to proxies and to other languages",
		Long: `Serve a rules file to proxies and to other languages.

Over HTTP it answers /check for forward authentication, POST /json, /healthz and /metrics. Over gRPC it is
Envoy's rate limit service. With neither --http nor --grpc it listens on 127.0.0.1:8080 and 127.0.0.1:8081.
An address with no host is on loopback: use 0.0.0.0:8080 to accept other machines.

With no --redis or REDIS_URL, buckets are kept in memory.`,
		Example: "  tokenbucket serve --rules limits.yaml --redis redis://127.0.0.1:6379",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var handler slog.Handler = slog.NewTextHandler(cmd.ErrOrStderr(), nil)
			if a.json {
				handler = slog.NewJSONHandler(cmd.ErrOrStderr(), nil)
			}
			slog.SetDefault(slog.New(handler)) // where the middleware logs
			defer runtime.KeepAlive(make([]byte, heapFloor))
			return f.run(cmd.Context(), slog.New(handler))
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&f.rules, "rules", "", "the rules `file`, which is read again when it changes")
	flags.StringVar(&f.http, "http", "", "listen for HTTP on this `address`")
	flags.StringVar(&f.grpc, "grpc", "", "listen for gRPC on this `address`")
	flags.StringVar(&f.cert, "tls-cert", "", "use TLS, with the certificate in this `file`")
	flags.StringVar(&f.key, "tls-key", "", "the `file` with the certificate's key")
	flags.StringVar(&f.clientCA, "tls-client-ca", "", "require client certificates from an authority in this `file`")
	flags.StringSliceVar(&f.trusted, "trusted", nil, "`ranges` of proxies that may come after the client in X-Forwarded-For")
	flags.StringToStringVar(&f.attributes, "attribute", nil, "have /check read an attribute from a header that the proxy sets, as `NAME=HEADER`")
	flags.StringVar(&f.fallback, "fallback", "adaptive", "the `policy` while Redis is away: adaptive, share, local, open or closed")
	flags.IntVar(&f.fleetSize, "fleet-size", 0, "the `number` of instances that share the limits (default: learn it from Redis)")
	flags.IntVar(&f.maxKeys, "max-keys", 0, "the most buckets to hold in memory (default a million)")
	flags.DurationVar(&f.drain, "drain", 2*time.Second, "how long to go on answering after SIGTERM, while health checks fail")
	flags.DurationVar(&f.patience, "timeout", 250*time.Millisecond, "how long Redis may leave a call unanswered before the fallback decides")
	return cmd
}

func (f *serveFlags) run(ctx context.Context, log *slog.Logger) error {
	config, err := f.config(log)
	if err != nil {
		return err
	}
	if config.Rules, err = rules.Watch(f.rules, log); err != nil {
		return err
	}
	defer config.Rules.Close()
	b, err := f.open(ctx, log)
	if err != nil {
		return err
	}
	defer b.close()
	config.Limiter = b.Limiter

	if f.http == "" && f.grpc == "" {
		f.http, f.grpc = "8080", "8081"
	}
	if config.HTTP, err = f.listen("http", f.http, log); err != nil {
		return err
	}
	if config.GRPC, err = f.listen("grpc", f.grpc, log); err != nil {
		if config.HTTP != nil {
			_ = config.HTTP.Close() // nobody has used it
		}
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return f.confirm(ctx, b) })
	group.Go(func() error { return serve.Run(ctx, config) })
	return group.Wait()
}

func (f *serveFlags) config(log *slog.Logger) (c serve.Config, err error) {
	c = serve.Config{Log: log, Attributes: f.attributes, Drain: f.drain}
	switch {
	case f.rules == "":
		return c, errors.New("serve needs --rules FILE")
	case f.drain < 0:
		return c, errors.New("--drain must not be negative")
	}
	for name, header := range f.attributes {
		if !keys.IsName(name) || !keys.IsName(header) || strings.EqualFold(name, "ip") {
			return c, errors.New("--attribute wants a name other than ip and a header, as in tenant=X-Tenant")
		}
	}
	if c.Trusted, err = parseRanges(f.trusted); err != nil {
		return c, err
	}
	if f.cert != "" || f.key != "" || f.clientCA != "" {
		c.TLS, err = serve.LoadTLS(f.cert, f.key, f.clientCA, log)
	}
	return c, err
}

func (f *serveFlags) options(log *slog.Logger) ([]tokenbucket.Option, error) {
	policy, ok := fallbacks[strings.ToLower(strings.TrimSpace(f.fallback))]
	if !ok {
		return nil, fmt.Errorf("--fallback must be one of: %s", strings.Join(slices.Sorted(maps.Keys(fallbacks)), ", "))
	}
	options := []tokenbucket.Option{
		tokenbucket.WithPrefix(f.prefix), tokenbucket.WithHashTags(f.hashTags), tokenbucket.WithTimeout(f.patience),
		tokenbucket.WithFallback(policy), tokenbucket.WithLogger(log),
	}
	if f.fleetSize != 0 {
		options = append(options, tokenbucket.WithFleetSize(f.fleetSize))
	}
	if f.maxKeys != 0 {
		options = append(options, tokenbucket.WithMaxKeys(f.maxKeys))
	}
	return options, nil
}

// listen returns nil for an empty address, and takes one with no host to be on loopback.
func (f *serveFlags) listen(protocol, addr string, log *slog.Logger) (net.Listener, error) {
	if addr = strings.TrimSpace(addr); addr == "" {
		return nil, nil
	}
	if !strings.Contains(addr, ":") {
		addr = ":" + addr
	}
	host, port, err := net.SplitHostPort(addr)
	if err != nil {
		return nil, fmt.Errorf("--%s wants an address such as 127.0.0.1:8080: %w", protocol, err)
	}
	l, err := net.Listen("tcp", net.JoinHostPort(cmp.Or(host, "127.0.0.1"), port))
	if err != nil {
		return nil, fmt.Errorf("--%s: %w", protocol, err)
	}
	log.Info("listening", protocol, l.Addr().String(), "tls", f.cert != "")
	if !l.Addr().(*net.TCPAddr).IP.IsLoopback() && f.clientCA == "" {
		log.Warn("whoever can reach this address can spend any client's tokens: keep it private, or use --tls-client-ca", protocol, l.Addr().String())
	}
	return l, nil
}
