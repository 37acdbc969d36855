package httplimit

import (
	"bufio"
	"io"
	"net"
	"net/http"

	"github.com/tokenbucket/tokenbucket/internal/adapter"
	"github.com/tokenbucket/tokenbucket/rules"
)

// A response has the last word on the rate-limit headers, which an inner middleware or a proxied
// server may set too, and on the status of a handler that sets none.
type response struct {
	http.ResponseWriter
	status  int       // if the handler sets none; 0 leaves that to the server
	headers [3]string // this middleware's, in the order of adapter.HeaderNames
	started bool
}

func newResponse(inner http.ResponseWriter, d *rules.Decision) *response {
	w := &response{ResponseWriter: inner}
	adapter.SetHeaders(inner.Header(), &w.headers, d)
	return w
}

func (w *response) WriteHeader(status int) {
	if !w.started && status >= http.StatusOK {
		w.started = true
		keepTightest(w.Header(), &w.headers, status)
	}
	w.ResponseWriter.WriteHeader(status)
}

// finish settles the headers and the status, if the handler has not.
func (w *response) finish() {
	switch {
	case w.started:
	case w.status != 0:
		w.WriteHeader(w.status)
	default:
		w.started = true
		keepTightest(w.Header(), &w.headers, http.StatusOK)
	}
}

func (w *response) Write(p []byte) (int, error) {
	w.finish()
	return w.ResponseWriter.Write(p)
}

// The rest pass on what handlers expect of net/http's own writer.

func (w *response) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *response) ReadFrom(r io.Reader) (int64, error) {
	w.finish()
	return io.Copy(w.ResponseWriter, r)
}

func (w *response) Flush() { _ = w.FlushError() }

func (w *response) FlushError() error {
	w.finish()
	return http.NewResponseController(w.ResponseWriter).Flush()
}

func (w *response) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffers, err := http.NewResponseController(w.ResponseWriter).Hijack()
	w.started = w.started || err == nil
	return conn, buffers, err
}

// CloseNotify is for gin, which panics without it.
func (w *response) CloseNotify() <-chan bool {
	if inner, ok := w.ResponseWriter.(http.CloseNotifier); ok { //nolint:staticcheck // see above
		return inner.CloseNotify()
	}
	return nil
}
