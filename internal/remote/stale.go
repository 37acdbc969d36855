package remote

// go-redis checks an idle connection before it uses it again, unless that has TLS. Other commands
// hide this by retrying. A script call cannot: once it has been written, a connection that was
// closed long ago looks just like a reply that was lost. So the check is added here, before the write.

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"weak"

	"github.com/redis/go-redis/v9"
)

// errStale is an EOF so that go-redis retries the application's own commands.
var errStale = fmt.Errorf("the server has closed an idle connection: %w", io.EOF)

// checkedClients has a *sync.Once for each client's options, since many limiters may share a client.
var checkedClients sync.Map

// checkTLS has the shard's connections checked, if they are known to use TLS.
func (s *Shard) checkTLS() {
	if s.server != nil && s.server.Options().TLSConfig != nil {
		s.checkConnections()
	}
}

// checkConnections has every later connection of the shard's client checked, and closes the idle
// ones that it has already, which cannot be.
func (s *Shard) checkConnections() {
	if !canTellClosed || s.server == nil || s.checked.Load() {
		return
	}
	options := s.server.Options()
	key := weak.Make(options)
	first, known := checkedClients.LoadOrStore(key, new(sync.Once))
	if !known {
		runtime.AddCleanup(options, func(key weak.Pointer[redis.Options]) { checkedClients.Delete(key) }, key)
	}
	first.(*sync.Once).Do(func() {
		s.server.AddHook(checkHook{})
		ctx, pool := context.Background(), s.server.PoolStats()
		for range pool.IdleConns {
			_ = s.server.Process(ctx, newCommand([]any{"ping", discard{}}))
		}
		for i := uint32(0); pool.PipelineStats != nil && i < pool.PipelineStats.IdleConns; i++ { // pipelines have a pool of their own
			pipe := s.server.Pipeline()
			_ = pipe.Process(ctx, newCommand([]any{"ping", discard{}}))
			_, _ = pipe.Exec(ctx)
		}
	})
	s.checked.Store(true)
}

// A discard is an argument that makes go-redis close the connection instead of writing to it.
type discard struct{}

func (discard) MarshalBinary() ([]byte, error) {
	return nil, errors.New("tokenbucket: replacing a connection with one that is checked before use")
}

type checkHook struct{}

func (checkHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }

func (checkHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func (checkHook) DialHook(next redis.DialHook) redis.DialHook {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := next(ctx, network, addr)
		if secure, ok := conn.(*tls.Conn); ok && err == nil {
			if tcp, ok := secure.NetConn().(*net.TCPConn); ok {
				socket, err := tcp.SyscallConn()
				return &checkedConn{Conn: secure, socket: socket}, err
			}
		}
		return conn, err
	}
}

// A checkedConn refuses to begin a request once the server has closed its end.
type checkedConn struct {
	*tls.Conn
	socket syscall.RawConn
	begun  atomic.Bool // part of a request has gone out, and may run whatever happens to the rest
}

func (c *checkedConn) Write(p []byte) (int, error) {
	if !c.begun.Swap(true) && peerHasClosed(c.socket) {
		return 0, errStale
	}
	return c.Conn.Write(p)
}

func (c *checkedConn) Read(p []byte) (int, error) {
	c.begun.Store(false)
	return c.Conn.Read(p)
}
