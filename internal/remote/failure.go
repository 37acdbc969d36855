package remote

// What an error says about a call that was sent, and about the server.

import (
	"crypto/tls"
	"errors"
	"net"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
)

// A Failure is Redis's failure to decide a call, as opposed to a fault of the call or its key.
type Failure struct {
	Cause      error
	MayHaveRun bool  // it was sent, and neither answered nor refused
	SentAt     int64 // on the shared timeline: if it has run, it stamped its bucket no earlier
}

func (f *Failure) Error() string { return f.Cause.Error() }

// ErrSplit means that Redis cannot take a call's keys together, as while their slot migrates.
// Nothing has run.
var ErrSplit = errors.New("tokenbucket: the keys cannot be used together now")

var (
	errTimeout = errors.New("no answer within the timeout")
	errUnsent  = errors.New("no working connection in time")
)

// A refusal is why a script call is known not to have run. No other error shows that: a proxy that
// gives up on Redis answers with an error too, and a script that fails midway keeps what it wrote.
type refusal uint8

const (
	unknown          refusal = iota
	notSent                  // the pool had no connection to give, or gave one that was closed
	notNow                   // the server cannot decide calls at present
	notTogether              // it may accept the keys apart
	forbiddenKey             // the ACL forbids one of the keys
	forbiddenClient          // credentials, permissions or certificate
	forbiddenCommand         // one that the script calls, so it has stopped at some key
)

func refusalOf(err error) refusal {
	switch {
	case err == nil:
		return unknown
	case errors.Is(err, redis.ErrPoolExhausted) || errors.Is(err, redis.ErrPoolTimeout) || errors.Is(err, errStale):
		return notSent
	case isTLSRefusal(err):
		return forbiddenClient
	}
	reply, ok := errors.AsType[redis.Error](err)
	if !ok {
		return unknown
	}
	text := strings.TrimPrefix(reply.Error(), "ERR ") + " " // Kvrocks puts ERR before every code
	starts := func(prefixes ...string) bool {
		return slices.ContainsFunc(prefixes, func(p string) bool { return strings.HasPrefix(text, p) })
	}
	switch {
	case starts("LOADING ", "BUSY ", "READONLY ", "OOM ", "MISCONF ", "NOREPLICAS ", "MASTERDOWN ", "CLUSTERDOWN ", "MOVED ", "ASK ", "NOSCRIPT ", "max number of clients"):
		return notNow
	case starts("CROSSSLOT ", "TRYAGAIN "):
		return notTogether
	case starts("NOPERM ") && strings.Contains(text, " to access "):
		return forbiddenKey
	case starts("NOPERM ", "NOAUTH ", "WRONGPASS ", "DENIED ", "AUTH <password>", "invalid password", "unknown command", "DB index is out of range"):
		return forbiddenClient
	case starts("ACL failure in script", "The user executing the script can't"):
		return forbiddenCommand
	}
	return unknown
}

// IsRefusal reports whether an error is Redis's refusal of a client's credentials, permissions or certificate.
func IsRefusal(err error) bool { return refusalOf(err) == forbiddenClient }

// isReply reports whether an error came from the server, or from a proxy in front of it.
func isReply(err error) bool {
	_, ok := errors.AsType[redis.Error](err)
	return ok
}

// isTLSRefusal reports whether either side has rejected the other in a TLS handshake.
func isTLSRefusal(err error) bool {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	op, _ := errors.AsType[*net.OpError](err)
	return untrusted || notTLS || op != nil && op.Op == "remote error" && strings.Contains(op.Err.Error(), "certificate")
}

// mayHaveRun reports whether a script call that ended in an error may have changed a bucket.
func (p *plan) mayHaveRun() bool {
	r := refusalOf(p.cmd.Err())
	return p.payload.sent && (r == unknown || r == forbiddenCommand && len(p.keys) > 1)
}

// redact cuts a server's error short where it starts to quote a key or a command's arguments.
func (s *Store) redact(err error) error {
	if isReply(err) {
		for _, quote := range []string{", with args", " '" + s.Prefix} {
			if before, _, found := strings.Cut(err.Error(), quote); found {
				return errors.New(before)
			}
		}
	}
	return err
}

// A welcome is whether Redis has ever accepted this client. Until it has, a refusal is a mistake
// in the configuration, which no fallback should hide.
type welcome struct {
	ran, wrote       atomic.Bool
	client, inScript atomic.Pointer[error]
}

// Refused returns why Redis has refused this client from the start, if it has.
func (w *welcome) Refused() error {
	if err := w.client.Load(); err != nil && !w.ran.Load() {
		return *err
	}
	if err := w.inScript.Load(); err != nil && !w.wrote.Load() {
		return *err
	}
	return nil
}

// noteWelcome takes in how a script call ended.
func (s *Store) noteWelcome(err error) {
	if err == nil {
		raise(&s.ran)
		return
	}
	switch cause := s.redact(err); refusalOf(err) {
	case forbiddenClient:
		s.client.Store(&cause)
	case forbiddenCommand:
		s.inScript.Store(&cause)
	}
}

// raise sets a flag without writing to its cache line every time.
func raise(flag *atomic.Bool) {
	if !flag.Load() {
		flag.Store(true)
	}
}
