package remote

import (
	"encoding/binary"
	"syscall"
)

const canTellClosed = true

// peerHasClosed asks the kernel for the state of a TCP connection. Peeking at the socket would not
// do: TLS may have sent a record before it closed, or a record and not closed.
func peerHasClosed(socket syscall.RawConn) (closed bool) {
	const established = 1
	_ = socket.Control(func(fd uintptr) { // it fails only on a closed socket, and so will the write
		start, err := syscall.GetsockoptInt(int(fd), syscall.IPPROTO_TCP, syscall.TCP_INFO)
		var info [4]byte // the start of struct tcp_info, which opens with the state
		binary.NativeEndian.PutUint32(info[:], uint32(start))
		closed = err == nil && info[0] != established
	})
	return closed
}
