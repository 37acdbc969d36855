package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket/tokenbucket/internal/servers"
)

// A rig is the servers, all on loopback.
type rig struct {
	single  *servers.Redis
	cluster *servers.Cluster
	ring    []*servers.Redis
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
	case s == ring && r.ring == nil:
		r.ring = []*servers.Redis{r.single, must(servers.Start()), must(servers.Start())}
		r.stops = append(r.stops, r.ring[1].Close, r.ring[2].Close)
	case s == distant && r.proxy == "":
		r.startProxy()
	}
	switch s {
	case cluster:
		return r.cluster.Nodes
	case ring:
		return r.ring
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
	case ring:
		return redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": r.ring[0].Addr, "b": r.ring[1].Addr, "c": r.ring[2].Addr}, PoolSize: max(callers, 20)})
	}
	return redis.NewUniversalClient(&redis.UniversalOptions{Addrs: addrs, PoolSize: max(callers, 20)})
}

// open starts a fleet of a contestant on an empty Redis, and returns each instance and what closes them all.
func (r *rig) open(c contestant, where site, s shape, q quota) (fleet []decide, closeAll func()) {
	flush(r.nodes(where))
	var closers []func()
	for range s.instances {
		client := r.client(where, s.each)
		d, closeIt := c.open(client, q)
		fleet, closers = append(fleet, d), append(closers, func() {
			closeIt()
			_ = client.Close() // one contestant has closed it already
		})
	}
	return fleet, func() {
		var wg sync.WaitGroup
		for _, closeIt := range closers {
			wg.Go(closeIt)
		}
		wg.Wait()
	}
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
	stdin, stdout := must(cmd.StdinPipe()), must(cmd.StdoutPipe())
	check(cmd.Start())
	r.proxy = strings.TrimSpace(must(bufio.NewReader(stdout).ReadString('\n')))
	r.stops = append(r.stops, func() { _, _ = stdin.Close(), cmd.Wait() })
}

// serveProxy holds each request for 1 ms on its way to Redis, until standard input closes.
func serveProxy(to string) {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	fmt.Println(l.Addr())
	held := make(chan request, 1<<16) // in the order in which they are due
	go func() {
		for r := range held {
			if early := time.Until(r.due); early > 0 {
				nap(early)
			}
			_, _ = r.to.Write(r.bytes)
		}
	}()
	go func() {
		for {
			client := must(l.Accept())
			server := must(net.Dial("tcp", to))
			go func() {
				_, _ = io.Copy(delayed{server, held}, struct{ io.Reader }{client})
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

type request struct {
	due   time.Time
	to    io.Writer
	bytes []byte
}

type delayed struct {
	to   io.Writer
	held chan<- request
}

func (d delayed) Write(p []byte) (int, error) {
	d.held <- request{time.Now().Add(time.Millisecond), d.to, slices.Clone(p)}
	return len(p), nil
}

// nap is time.Sleep, which can be a millisecond late, to within tens of microseconds.
func nap(d time.Duration) {
	timeout := syscall.NsecToTimeval(int64(d))
	syscall.Select(0, nil, nil, nil, &timeout) //nolint:errcheck,gosec // it only sleeps
}
