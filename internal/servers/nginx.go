package servers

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
	server { listen %s %s; %s }
}`

// Nginx runs one server until the test ends, and returns its address. Its clients are told apart by
// their loopback addresses, so the test is skipped on a machine that has only one.
func Nginx(tb testing.TB, listenOptions, locations string) string {
	tb.Helper()
	Require(tb, "nginx")
	probe, err := net.Listen("tcp", "127.0.0.2:0")
	if err != nil {
		tb.Skip("this machine has only one loopback address")
	}
	_ = probe.Close()
	port, err := FreePort()
	dir, addr := tb.TempDir(), "127.0.0.1:"+port
	nginx := exec.CommandContext(tb.Context(), "nginx", "-p", dir, "-c", "nginx.conf", "-e", "stderr") //nolint:gosec // the arguments are our own
	nginx.Stderr, nginx.SysProcAttr = tb.Output(), dieWithParent
	if err == nil {
		err = os.WriteFile(filepath.Join(dir, "nginx.conf"), fmt.Appendf(nil, nginxConfig, addr, listenOptions, locations), 0o600)
	}
	if err == nil {
		err = nginx.Start()
	}
	if err == nil {
		tb.Cleanup(func() { _ = nginx.Wait() })
		err = AwaitListener(addr)
	}
	if err != nil {
		tb.Fatal(err)
	}
	return addr
}
