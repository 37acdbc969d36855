package tokenbucket_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"
)

// A link is a network between clients and Redis that a test can break.
type link struct {
	dial func(addr string) (net.Conn, error)

	distance  time.Duration // of a round trip; set it before anything is sent
	hung      atomic.Bool   // what clients send vanishes
	loseReply atomic.Bool   // the next script call on the key "k" runs, but its connection closes before the reply is read

	mu    sync.Mutex
	down  bool
	conns []net.Conn
}

func overTCP() *link {
	return &link{dial: func(addr string) (net.Conn, error) { return net.Dial("tcp", addr) }}
}

// newClientWith returns one that dials through the link. It does not ask for maintenance notifications,
// since go-redis holds a mutex for that round trip, which would stop a bubble's clock.
func (l *link) newClientWith(options redis.Options) *redis.Client {
	options.Addr, options.Dialer = "127.0.0.1:0", l.Dial
	options.MaintNotificationsConfig = &maintnotifications.Config{Mode: maintnotifications.ModeDisabled}
	return redis.NewClient(&options)
}

func (l *link) Dial(_ context.Context, _, addr string) (net.Conn, error) {
	time.Sleep(4 * l.distance) // for TCP, TLS and the step that newClientWith leaves out
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.down {
		return nil, &net.OpError{Op: "dial", Err: errors.New("connection refused")}
	}
	conn, err := l.dial(addr)
	if err != nil {
		return nil, err
	}
	l.conns = append(l.conns, conn)
	return &linkConn{Conn: conn, link: l}, nil
}

// cut closes every connection and refuses new ones.
func (l *link) cut() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.down = true
	for _, conn := range l.conns {
		_ = conn.Close()
	}
	l.conns = nil
}

func (l *link) mend() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.down = false
	l.hung.Store(false)
}

type linkConn struct {
	net.Conn
	link   *link
	doomed bool
}

func (c *linkConn) Write(p []byte) (int, error) {
	if time.Sleep(c.link.distance); c.link.hung.Load() {
		return len(p), nil
	}
	if bytes.Contains(p, []byte(":k\r\n")) && c.link.loseReply.Swap(false) {
		c.doomed = true
	}
	return c.Conn.Write(p)
}

// SetWriteDeadline is where a pipe shows that it is closed. A socket would give an EOF.
func (c *linkConn) SetWriteDeadline(t time.Time) error {
	if c.Conn.SetWriteDeadline(t) != nil {
		return io.EOF
	}
	return nil
}

func (c *linkConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if c.doomed {
		_ = c.Close()
		return 0, io.EOF // which go-redis takes as a reason to resend
	}
	return n, err
}
