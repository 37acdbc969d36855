package servers

// Web servers, which run until their test ends.

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

const nginxConfig = `daemon off; master_process off; pid nginx.pid; events {}
http {
	access_log off;
	client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
	%s
}`

// A Web is an address on loopback and a directory, for one web server.
type Web struct {
	Addr string

	tb  testing.TB
	dir string
}

// NewWeb returns a Web. Clients are told apart by their loopback addresses, so the test is skipped on a machine that has only one.
func NewWeb(tb testing.TB) Web {
	tb.Helper()
	probe, err := net.Listen("tcp", "127.0.0.2:0")
	if err != nil {
		tb.Skip("this machine has only one loopback address")
	}
	_ = probe.Close()
	port, err := FreePort()
	if err != nil {
		tb.Fatal(err)
	}
	return Web{Addr: "127.0.0.1:" + port, tb: tb, dir: tb.TempDir()}
}

// Write adds a file to the directory.
func (w Web) Write(name, text string) {
	w.tb.Helper()
	name = filepath.Join(w.dir, name)
	_ = os.Mkdir(filepath.Dir(name), 0o700) // it may be there
	if err := os.WriteFile(name, []byte(text), 0o600); err != nil {
		w.tb.Fatal(err)
	}
}

// Run starts a program in the directory, which is also its home, and waits until it listens.
func (w Web) Run(program string, args ...string) {
	w.tb.Helper()
	Require(w.tb, program)
	cmd := exec.CommandContext(w.tb.Context(), program, args...) //nolint:gosec // the arguments are our own
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = w.dir, []string{"HOME=" + w.dir}, w.tb.Output(), w.tb.Output(), DieWithParent
	err := cmd.Start()
	if err == nil {
		w.tb.Cleanup(func() { _ = cmd.Wait() })
		err = AwaitListener(w.Addr)
	}
	if err != nil {
		w.tb.Fatal(err)
	}
}

// RunNginx runs nginx with the contents of an http block.
func (w Web) RunNginx(config string) {
	w.tb.Helper()
	w.Write("nginx.conf", fmt.Sprintf(nginxConfig, config))
	w.Run("nginx", "-p", w.dir, "-c", "nginx.conf", "-e", "stderr")
}

// Nginx runs nginx with one server block, and returns its address.
func Nginx(tb testing.TB, listenOptions, locations string) string {
	tb.Helper()
	w := NewWeb(tb)
	w.RunNginx(fmt.Sprintf("server { listen %s %s; %s }", w.Addr, listenOptions, locations))
	return w.Addr
}
