package main

// Rate-limit servers, each in a process of its own on the rig's Redis.

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/tokenbucket/tokenbucket/internal/servers"
)

// A setup is what a server is started with. It may write files in dir.
type setup struct {
	dir, redis, httpPort, grpcPort string
	quota
}

func (s setup) write(name, text string) string {
	name = filepath.Join(s.dir, name)
	check(os.MkdirAll(filepath.Dir(name), 0o700))
	check(os.WriteFile(name, []byte(text), 0o600))
	return name
}

// metric reads a figure of our server's.
func (s setup) metric(name string) float64 {
	response := must(http.Get("http://127.0.0.1:" + s.httpPort + "/metrics")) //nolint:bodyclose // it is closed below
	defer func() { check(response.Body.Close()) }()
	_, rest, _ := strings.Cut(string(must(io.ReadAll(response.Body))), "\n"+name+" ")
	return must(strconv.ParseFloat(strings.Fields(rest)[0], 64))
}

// A program is a server that limits by user, team and key, in the domain bench.
type program struct {
	name    string
	command func(setup) *exec.Cmd
}

var attributes = []string{"user", "team", "key"}

var ourBinary = sync.OnceValue(func() string {
	binary := filepath.Join(must(os.UserCacheDir()), "tokenbucket-bench", "tokenbucket")
	build := exec.Command("go", "build", "-C", "..", "-o", binary, "./cmd/tokenbucket") //nolint:gosec // the arguments are our own
	build.Stderr = os.Stderr
	check(build.Run())
	return binary
})

var ourServer = program{"tokenbucket serve", func(s setup) *exec.Cmd {
	file := "rules:\n"
	for _, by := range attributes {
		file += fmt.Sprintf("- {name: %s, when: {domain: bench}, by: [%[1]s], limit: %v}\n", by, s.limit())
	}
	file += fmt.Sprintf("- {name: web, when: {path: /v1/*}, by: [header.user], limit: %v}\n", s.limit())
	return exec.Command(ourBinary(), "serve", "--rules", s.write("limits.yaml", file), //nolint:gosec // the arguments are our own
		"--http", s.httpPort, "--grpc", s.grpcPort, "--redis", "redis://"+s.redis, "--drain", "0")
}}

var idleServer = program{"a server that does nothing", func(s setup) *exec.Cmd {
	return exec.Command(must(os.Executable()), "-idle", s.httpPort+","+s.grpcPort) //nolint:gosec // this program
}}

// envoyRatelimit is envoyproxy/ratelimit. Its docs recommend a pipeline window of 150 to 500 µs, and the default is 0.
func envoyRatelimit(binary, window string) program {
	return program{"envoyproxy/ratelimit, window " + window, func(s setup) *exec.Cmd {
		config := "domain: bench\ndescriptors:\n"
		for _, by := range attributes {
			config += fmt.Sprintf("- {key: %s, rate_limit: {unit: hour, requests_per_unit: %d}}\n", by, s.burst)
		}
		s.write("bench/config/bench.yaml", config)
		cmd := exec.Command(binary)
		cmd.Env = []string{
			"HOST=127.0.0.1", "PORT=" + s.httpPort, "GRPC_HOST=127.0.0.1", "GRPC_PORT=" + s.grpcPort, "DEBUG_HOST=127.0.0.1", "DEBUG_PORT=0",
			"USE_STATSD=false", "DISABLE_STATS=true", "RUNTIME_ROOT=" + s.dir, "RUNTIME_SUBDIRECTORY=bench", "RUNTIME_WATCH_ROOT=false",
			"REDIS_SOCKET_TYPE=tcp", "REDIS_URL=" + s.redis, "REDIS_PIPELINE_WINDOW=" + window,
		}
		return cmd
	}}
}

// start runs a program until stop is called.
func (p program) start(redisAddr string, q quota) (s setup, stop func()) {
	s = setup{must(os.MkdirTemp("", "tokenbucket-bench")), redisAddr, must(servers.FreePort()), must(servers.FreePort()), q}
	cmd := p.command(s)
	cmd.SysProcAttr = servers.DieWithParent
	check(cmd.Start())
	check(servers.AwaitListener("127.0.0.1:" + s.httpPort))
	check(servers.AwaitListener("127.0.0.1:" + s.grpcPort))
	return s, func() { _, _, _ = cmd.Process.Kill(), cmd.Wait(), os.RemoveAll(s.dir) }
}

// A protocol connects to a server.
type protocol func(setup) (decide, func())

func over(connect protocol, programs ...program) (contestants []contestant) {
	for _, p := range programs {
		contestants = append(contestants, contestant{p.name, func(client redis.UniversalClient, q quota) (decide, func()) {
			s, stop := p.start(client.(*redis.Client).Options().Addr, q)
			d, disconnect := connect(s)
			return d, func() {
				defer stop()
				if disconnect(); p.name == ourServer.name && s.metric("tokenbucket_redis_errors_total") > 0 {
					panic(errWrongSource) // fallback must not pass for speed
				}
			}
		}})
	}
	return contestants
}

// inGRPC sends so many descriptors, over one connection as one of Envoy's workers does.
func inGRPC(descriptors int) protocol {
	return func(s setup) (decide, func()) {
		conn := must(grpc.NewClient("127.0.0.1:"+s.grpcPort, grpc.WithTransportCredentials(insecure.NewCredentials())))
		client := rls.NewRateLimitServiceClient(conn)
		return func(ctx context.Context, key string) (bool, error) {
			request := &rls.RateLimitRequest{Domain: "bench"}
			for _, name := range attributes[:descriptors] {
				request.Descriptors = append(request.Descriptors, &common.RateLimitDescriptor{Entries: []*common.RateLimitDescriptor_Entry{{Key: name, Value: key}}})
			}
			response, err := client.ShouldRateLimit(ctx, request)
			if err == nil && response.Statuses[0].CurrentLimit == nil {
				err = errWrongSource
			}
			return response.GetOverallCode() == rls.RateLimitResponse_OK, err
		}, func() { check(conn.Close()) }
	}
}

func inHTTP(method, path, bodyFormat string) protocol {
	return func(s setup) (decide, func()) {
		client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 1024}}
		return func(ctx context.Context, key string) (bool, error) {
			request := must(http.NewRequestWithContext(ctx, method, "http://127.0.0.1:"+s.httpPort+path, strings.NewReader(strings.ReplaceAll(bodyFormat, "KEY", key))))
			request.Header = http.Header{"X-Forwarded-Uri": {"/v1/customers/42"}, "X-Forwarded-For": {"192.0.2.1"}, "User": {key}}
			response, err := client.Do(request)
			if err != nil {
				return false, err
			}
			_, _ = io.Copy(io.Discard, response.Body)
			return response.StatusCode == http.StatusOK, response.Body.Close()
		}, client.CloseIdleConnections
	}
}

// serverScenarios compares with envoyproxy/ratelimit too, given its binary.
func serverScenarios(ratelimit string) []scenario {
	var list []scenario
	add := func(name string, s shape, target float64, p protocol, peers ...program) {
		list = append(list, scenario{name: "Server, " + name, shape: s, keys: 10_000, target: target, contestants: over(p, append([]program{ourServer}, peers...)...)})
	}
	add("gRPC, against one that does nothing", oneInstance, 0.8, inGRPC(1), idleServer)
	add("/check, against one that does nothing", oneInstance, 0, inHTTP(http.MethodGet, "/check", ""), idleServer)
	if ratelimit != "" {
		peers := []program{envoyRatelimit(ratelimit, "0"), envoyRatelimit(ratelimit, "150us")}
		add("gRPC", oneInstance, 1.8, inGRPC(1), peers...)
		add("gRPC, three descriptors", oneInstance, 0, inGRPC(3), peers...)
		add("gRPC, a lone caller", alone, 0, inGRPC(1), peers...)
		add("/json", oneInstance, 0, inHTTP(http.MethodPost, "/json", `{"domain":"bench","descriptors":[{"entries":[{"key":"user","value":"KEY"}]}]}`), peers...)
	}
	return list
}

type idleService struct{ response *rls.RateLimitResponse }

func (s idleService) ShouldRateLimit(context.Context, *rls.RateLimitRequest) (*rls.RateLimitResponse, error) {
	return s.response, nil
}

// serveIdle allows everything, on grpc-go's and net/http's defaults.
func serveIdle(ports string) {
	httpPort, grpcPort, _ := strings.Cut(ports, ",")
	go func() {
		check(http.ListenAndServe("127.0.0.1:"+httpPort, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))) //nolint:gosec // only the benchmark calls it
	}()
	server, ok := grpc.NewServer(), rls.RateLimitResponse_OK
	status := &rls.RateLimitResponse_DescriptorStatus{Code: ok, CurrentLimit: new(rls.RateLimitResponse_RateLimit)}
	rls.RegisterRateLimitServiceServer(server, idleService{&rls.RateLimitResponse{OverallCode: ok, Statuses: []*rls.RateLimitResponse_DescriptorStatus{status}}})
	check(server.Serve(must(net.Listen("tcp", "127.0.0.1:"+grpcPort))))
}
