package servers

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// Twemproxy is the name of its program.
const Twemproxy = "nutcracker"

// A Proxy is twemproxy, in front of shards.
type Proxy struct {
	Addr string

	dir string
	cmd *exec.Cmd
}

// StartProxy starts twemproxy with a further setting, which may be empty.
func StartProxy(setting string, shards ...*Redis) (*Proxy, error) {
	port, portErr := FreePort()
	statsPort, statsErr := FreePort()
	dir, dirErr := os.MkdirTemp("", "tokenbucket-proxy")
	if err := errors.Join(portErr, statsErr, dirErr); err != nil {
		return nil, err
	}
	p, file := &Proxy{Addr: "127.0.0.1:" + port, dir: dir}, filepath.Join(dir, "proxy.yml")
	config := fmt.Sprintf("pool:\n  listen: %s\n  redis: true\n  hash: murmur\n  %s\n  servers:\n", p.Addr, setting)
	for i, shard := range shards {
		config += fmt.Sprintf("    - %s:1 shard%d\n", shard.Addr, i)
	}
	p.cmd = exec.Command(Twemproxy, "-c", file, "-a", "127.0.0.1", "-s", statsPort) //nolint:gosec // the arguments are our own
	p.cmd.SysProcAttr = DieWithParent
	err := os.WriteFile(file, []byte(config), 0o600)
	if err == nil {
		err = p.cmd.Start()
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	return p, AwaitListener(p.Addr)
}

// Close kills the process and removes its files.
func (p *Proxy) Close() {
	_ = p.cmd.Process.Kill() // fails only if it has ended
	_ = p.cmd.Wait()
	_ = os.RemoveAll(p.dir)
}
