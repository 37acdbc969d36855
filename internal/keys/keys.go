// Package keys builds the parts of bucket keys from what clients send, for the adapters and the command.
package keys

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
)

// Separator joins parts. No part contains it.
const Separator = "|"

// ErrName is a name that IsName refuses.
var ErrName = errors.New("a name must be 1 to 64 letters, digits, '_', '.' and '-'")

// IsName reports whether text can name a rule.
var IsName = regexp.MustCompile(`^[\w.-]{1,64}$`).MatchString

// nat64 is where translators put IPv4 addresses, in the last 32 bits: RFC 6052's prefix and RFC 8215's.
var nat64 = []netip.Prefix{netip.MustParsePrefix("64:ff9b::/96"), netip.MustParsePrefix("64:ff9b:1::/48")}

// Client returns the IPv4 address of a client that has been mapped or translated into IPv6, and any other as it is.
func Client(addr netip.Addr) netip.Addr {
	if addr.Is4() {
		return addr
	}
	if b := addr.As16(); Within(addr, nat64) {
		return netip.AddrFrom4([4]byte(b[12:]))
	}
	return addr.Unmap().WithZone("")
}

// ParseRange reads a range of addresses, or a single one.
func ParseRange(text string) (netip.Prefix, error) {
	if addr, ok := ParseAddr(strings.TrimSpace(text)); ok {
		return addr.Prefix(addr.BitLen())
	}
	p, err := netip.ParsePrefix(strings.TrimSpace(text))
	if err != nil {
		return p, fmt.Errorf("%.70q is not an address or a range such as 10.0.0.0/8", text)
	}
	return Unmap(p).Masked(), nil
}

// Unmap returns a range of IPv4 addresses in IPv6 form as IPv4.
func Unmap(p netip.Prefix) netip.Prefix {
	if p.Addr().Is4In6() && p.Bits() >= 96 {
		return netip.PrefixFrom(p.Addr().Unmap(), p.Bits()-96)
	}
	return p
}

// ParseAddr reads an address, with or without a port or brackets. An IPv4 address in IPv6 form comes back as IPv4.
func ParseAddr(s string) (netip.Addr, bool) {
	if s != "" && s[0] == '[' {
		s, _, _ = strings.Cut(s[1:], "]")
	} else if colon := strings.IndexByte(s, ':'); colon > 0 && strings.IndexByte(s[colon+1:], ':') < 0 {
		s = s[:colon]
	}
	addr, err := netip.ParseAddr(s)
	if addr.Is6() {
		addr = addr.Unmap().WithZone("")
	}
	return addr, err == nil
}

// Forwarded returns the nearest address that is not a trusted proxy's, in the lines of an X-Forwarded-For
// header that came from one. If it meets a hop that is no address first, it reports false with the last proxy.
func Forwarded(proxy netip.Addr, header []string, trusted []netip.Prefix) (netip.Addr, bool) {
	addr := proxy
	for _, line := range slices.Backward(header) {
		for line != "" {
			comma := strings.LastIndexByte(line, ',')
			hop := strings.TrimSpace(line[comma+1:])
			if line = line[:max(comma, 0)]; hop == "" {
				continue
			}
			from, ok := ParseAddr(hop)
			if !ok {
				return addr, false
			}
			if addr = from; !Within(addr, trusted) {
				return addr, true
			}
		}
	}
	return addr, addr.IsValid()
}

// Within reports whether an address is in any of the ranges.
func Within(addr netip.Addr, ranges []netip.Prefix) bool {
	return slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Contains(addr) })
}

// AppendAddr appends a client's address. An IPv6 client has a whole /64 to choose from, so that is its key.
// Clients without an address, as on a Unix socket, share one.
func AppendAddr(b []byte, addr netip.Addr) []byte {
	switch {
	case addr.Is6():
		return netip.PrefixFrom(addr, 64).Masked().AppendTo(b)
	case addr.Is4():
		return addr.AppendTo(b)
	}
	return append(b, "unknown"...)
}

// AppendSecret appends a hash of text that must not be readable in Redis.
func AppendSecret(b []byte, text string) []byte {
	sum := sha256.Sum256([]byte(text))
	return hex.AppendEncode(append(b, '#'), sum[:16])
}

// AppendText appends text so that it cannot pass for an address, a hash or two parts, or be too long for a key.
func AppendText(b []byte, text string) []byte {
	if len(text) > 200 || strings.Contains(text, Separator) {
		return AppendSecret(append(b, '='), text)
	}
	return append(append(b, ':'), text...)
}
