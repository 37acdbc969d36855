// Package servers starts real servers on loopback, for tests and benchmarks.
package servers

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
)

// Binary returns the Redis server to run: $TOKENBUCKET_REDIS_SERVER, or redis-server.
func Binary() string {
	if path := os.Getenv("TOKENBUCKET_REDIS_SERVER"); path != "" {
		return path
	}
	return "redis-server"
}

// Require skips the test if a program is missing, or fails it if $TOKENBUCKET_REQUIRE_SERVERS is set.
func Require(tb testing.TB, program string) {
	tb.Helper()
	if _, err := exec.LookPath(program); err != nil {
		if os.Getenv("TOKENBUCKET_REQUIRE_SERVERS") != "" || filepath.Base(program) != program {
			tb.Fatal(err)
		}
		tb.Skip(err)
	}
}

// FreePort returns a loopback port that was free a moment ago.
func FreePort() (string, error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	return strconv.Itoa(l.Addr().(*net.TCPAddr).Port), l.Close()
}

// Await polls until check returns nil, and after a minute returns its last error.
func Await(check func() error) error {
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(2 * time.Millisecond) {
		if err := check(); err == nil || time.Now().After(deadline) {
			return err
		}
	}
}

// AwaitListener waits until a server accepts connections.
func AwaitListener(addr string) error {
	return Await(func() error {
		conn, err := net.Dial("tcp", addr)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// A Redis is one server process, without persistence unless its configuration asks for it.
type Redis struct {
	Addr, Port string
	Admin      *redis.Client

	dir    string
	args   []string
	cmd    *exec.Cmd
	exited chan struct{}
}

// Start starts a server with extra lines of configuration.
func Start(config ...string) (*Redis, error) { return start(nil, config) }

func start(args, config []string) (r *Redis, err error) {
	for range 3 { // another process may take the port first
		if r, err = startOnce(args, config); err == nil {
			break
		}
	}
	return r, err
}

func startOnce(args, config []string) (*Redis, error) {
	port, portErr := FreePort()
	busPort, busErr := FreePort()
	dir, dirErr := os.MkdirTemp("", "tokenbucket-redis")
	if err := errors.Join(portErr, busErr, dirErr); err != nil {
		return nil, err
	}
	file := filepath.Join(dir, "redis.conf")
	r := &Redis{Addr: "127.0.0.1:" + port, Port: port, dir: dir, args: append([]string{file}, args...)}
	r.Admin = redis.NewClient(&redis.Options{Addr: r.Addr, DialerRetries: 1})
	lines := append([]string{"bind 127.0.0.1", "port " + port, "cluster-port " + busPort, `save ""`, "logfile log", "repl-diskless-sync-delay 0"}, config...)
	err := os.WriteFile(file, []byte(strings.Join(lines, "\n")+"\n"), 0o600)
	if err == nil {
		err = r.Restart()
	}
	if err != nil {
		r.Close()
		return nil, err
	}
	return r, nil
}

// ready is what a server logs once it has all its ports. That one of them answers shows less: it may be
// another process's, or the server may yet fail to bind the next.
var ready = regexp.MustCompile("Ready to accept connections|Sentinel ID is")

// Restart starts the process, which must not be running, and waits until it listens.
func (r *Redis) Restart() error {
	logFile := filepath.Join(r.dir, "log")
	if err := os.WriteFile(logFile, nil, 0o600); err != nil {
		return err
	}
	cmd, exited := exec.Command(Binary(), r.args...), make(chan struct{}) //nolint:gosec // the developer chooses the binary
	cmd.Dir, cmd.SysProcAttr = r.dir, DieWithParent
	if err := cmd.Start(); err != nil {
		return err
	}
	r.cmd, r.exited = cmd, exited
	go func() {
		_ = cmd.Wait() // it only ever ends by a signal or a failure to start
		close(exited)
	}()
	var failed error
	err := Await(func() error {
		log, _ := os.ReadFile(logFile) //nolint:gosec // our own directory
		select {
		case <-exited:
			failed = fmt.Errorf("%s exited: %s", Binary(), log)
		default:
			if !ready.Match(log) {
				return fmt.Errorf("%s is not ready: %s", Binary(), log)
			}
		}
		return nil
	})
	return errors.Join(err, failed)
}

// Kill ends the process at once.
func (r *Redis) Kill() {
	if r.cmd != nil {
		_ = r.cmd.Process.Kill() // fails only if it has ended
		<-r.exited
	}
}

// Signal sends a signal by name, such as STOP or CONT.
func (r *Redis) Signal(name string) error {
	return exec.Command("sh", "-c", fmt.Sprintf("kill -%s %d", name, r.cmd.Process.Pid)).Run() //nolint:gosec // our own child
}

// Close kills the process and removes its files.
func (r *Redis) Close() {
	r.Kill()
	_ = r.Admin.Close()
	_ = os.RemoveAll(r.dir)
}

// AwaitInfo waits until INFO contains text.
func (r *Redis) AwaitInfo(text string) error {
	return awaitText(text, func() *redis.StringCmd { return r.Admin.Info(context.Background()) })
}

func awaitText(text string, ask func() *redis.StringCmd) error {
	return Await(func() error {
		reply, err := ask().Result()
		if err == nil && !strings.Contains(reply, text) {
			err = fmt.Errorf("no %q in %s", text, reply)
		}
		return err
	})
}

// StartReplica starts a replica of r and waits until it is in sync.
func (r *Redis) StartReplica() (*Redis, error) {
	replica, err := Start("replicaof 127.0.0.1 " + r.Port)
	if err != nil {
		return nil, err
	}
	return replica, replica.AwaitInfo("master_link_status:up")
}

// StartSentinel starts a Sentinel that watches r under a name, with a quorum of one.
func (r *Redis) StartSentinel(name string) (*Redis, error) {
	return start([]string{"--sentinel"}, []string{
		"sentinel monitor " + name + " 127.0.0.1 " + r.Port + " 1",
		"sentinel down-after-milliseconds " + name + " 500",
		"sentinel failover-timeout " + name + " 2000",
	})
}
