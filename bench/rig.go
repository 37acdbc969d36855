package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket/tokenbucket/internal/servers"
)

// A rig is the servers, all on loopback.
type rig struct {
	single  *servers.Redis
	cluster *servers.Cluster
	proxy   string
	stops   []func()
}

func newRig() *rig {
	r := &rig{single: must(servers.Start())}
	r.stops = append(r.stops, r.single.Close)
	return r
}

func (r *rig) close() {
	for _, stop := range r.stops {
		stop()
	}
}

// nodes returns a site's servers, starting them if need be.
func (r *rig) nodes(s site) []*servers.Redis {
	switch {
	case s == cluster && r.cluster == nil:
		r.cluster = must(servers.StartCluster())
		r.stops = append(r.stops, r.cluster.Close)
	case s == distant && r.proxy == "":
		r.startProxy()
	}
	if s == cluster {
		return r.cluster.Nodes
	}
	return []*servers.Redis{r.single}
}

// client has a connection for every caller, so that no contestant queues for the pool.
func (r *rig) client(s site, callers int) redis.UniversalClient {
	addrs := []string{r.single.Addr}
	switch s {
	case distant:
		addrs = []string{r.proxy}
	case cluster:
		addrs = r.cluster.Addrs()
	}
	return redis.NewUniversalClient(&redis.UniversalOptions{Addrs: addrs, PoolSize: max(callers, 20)})
}

func flush(nodes []*servers.Redis) {
	for _, node := range nodes {
		check(node.Admin.FlushAll(context.Background()).Err())
	}
}

func infoText(node *servers.Redis, field string) string {
	_, rest, _ := strings.Cut(must(node.Admin.Info(context.Background()).Result()), "\n"+field+":")
	value, _, _ := strings.Cut(rest, "\r")
	return value
}

// info sums a figure of INFO.
func info(nodes []*servers.Redis, field string) (sum float64) {
	for _, node := range nodes {
		sum += must(strconv.ParseFloat(infoText(node, field), 64))
	}
	return sum
}

// startProxy runs the delay in a process of its own, out of the contestants' scheduler.
func (r *rig) startProxy() {
	cmd := exec.Command(must(os.Executable()), "-proxy", r.single.Addr) //nolint:gosec // this program
	cmd.Env = append(os.Environ(), "GOMAXPROCS=128")                    // one for each connection that sleeps
	stdin, stdout := must(cmd.StdinPipe()), must(cmd.StdoutPipe())
	check(cmd.Start())
	r.proxy = strings.TrimSpace(must(bufio.NewReader(stdout).ReadString('\n')))
	r.stops = append(r.stops, func() { _, _ = stdin.Close(), cmd.Wait() })
}

// serveProxy holds each request for 1 ms on its way to Redis, until standard input closes.
func serveProxy(to string) {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	fmt.Println(l.Addr())
	go func() {
		for {
			client := must(l.Accept())
			server := must(net.Dial("tcp", to))
			go func() {
				_, _ = io.Copy(delayed{server}, struct{ io.Reader }{client})
				_ = server.Close()
			}()
			go func() {
				_, _ = io.Copy(client, server)
				_ = client.Close()
			}()
		}
	}()
	_, _ = io.Copy(io.Discard, os.Stdin)
}

type delayed struct{ w io.Writer }

func (d delayed) Write(p []byte) (int, error) {
	timeout := syscall.NsecToTimeval(int64(time.Millisecond))
	syscall.Select(0, nil, nil, nil, &timeout) //nolint:errcheck,gosec // a sleep; time.Sleep can be a millisecond late
	return d.w.Write(p)
}
