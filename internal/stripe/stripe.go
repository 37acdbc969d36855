// Package stripe spreads counters, so that cores seldom write to the same cache line.
package stripe

import "unsafe"

// Mine returns a number below 64 for the calling goroutine. The address of its stack tells it from others.
func Mine() uint {
	var here byte
	return uint(uint64(uintptr(unsafe.Pointer(&here))>>11) * 0x9e3779b97f4a7c15 >> 58) //nolint:gosec // the address is only hashed
}
