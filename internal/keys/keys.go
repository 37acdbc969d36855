// Package keys builds the parts of bucket keys from what clients send, for the adapters and the command.
package keys

import (
	"crypto/sha256"
	"encoding/hex"
	"net/netip"
	"slices"
	"strings"
)

// Separator joins parts. No part contains it.
const Separator = "|"

// ParseAddr reads an address, with or without a port or brackets. An IPv4 address in IPv6 form comes back as IPv4.
func ParseAddr(s string) (netip.Addr, bool) {
	if hasPort := strings.Contains(s, "]:") || strings.Count(s, ":") == 1; hasPort {
		s = s[:strings.LastIndexByte(s, ':')]
	}
	addr, err := netip.ParseAddr(strings.Trim(s, "[]"))
	return addr.Unmap().WithZone(""), err == nil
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
