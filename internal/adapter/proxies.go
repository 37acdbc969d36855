package adapter

import (
	"log/slog"
	"net/netip"
	"net/textproto"
	"sync/atomic"

	"github.com/tokenbucket/tokenbucket/internal/keys"
)

// untrustedRequests is how many forwarded requests from a private peer show that it is a proxy.
const untrustedRequests = 10

// sharedSpace is private too, and some platforms' proxies are in it.
var sharedSpace = netip.MustParsePrefix("100.64.0.0/10")

// Proxies finds the client behind those that are trusted.
type Proxies struct {
	trusted   []netip.Prefix
	header    string // the only one that counts, if the user has named it
	untrusted atomic.Int64
}

// Headers gives the lines of a request's header, by its canonical name.
type Headers interface{ Header(name string) []string }

// Trust adds to the trusted proxies.
func (p *Proxies) Trust(ranges []netip.Prefix) {
	for _, r := range ranges {
		p.trusted = append(p.trusted, keys.Unmap(r))
	}
}

// ClientHeader names the header in which they give the client's address.
func (p *Proxies) ClientHeader(name string) { p.header = textproto.CanonicalMIMEHeaderKey(name) }

// Client returns a peer's client: the nearest address that is not a trusted proxy's. Where the chain ends or is
// unreadable before that, it is the last proxy. A peer with no address is on a Unix socket, and is trusted.
func (p *Proxies) Client(addr netip.Addr, h Headers) netip.Addr {
	switch {
	case !addr.IsValid() || keys.Within(addr, p.trusted):
		addr, _ = keys.Forwarded(addr, p.forwarded(h), p.trusted)
	case p.untrusted.Load() < untrustedRequests && p.forwarded(h) != nil && isPrivate(addr) && p.untrusted.Add(1) == untrustedRequests:
		slog.Warn("tokenbucket: forwarded requests keep coming from a private address that is not in TrustProxies, so its clients share one bucket", "peer", addr.String())
	}
	return addr
}

func isPrivate(addr netip.Addr) bool {
	return addr.IsPrivate() || addr.IsLoopback() || addr.IsLinkLocalUnicast() || sharedSpace.Contains(addr)
}

func (p *Proxies) forwarded(h Headers) []string {
	if p.header != "" {
		return h.Header(p.header)
	}
	if lines := h.Header("X-Forwarded-For"); len(lines) > 0 {
		return lines
	}
	return h.Header("X-Real-Ip")
}
