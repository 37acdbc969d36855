//go:build !linux

package remote

import "syscall"

const canTellClosed = false

func peerHasClosed(syscall.RawConn) bool { return false }
