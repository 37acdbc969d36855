//go:build !linux

package servers

import "syscall"

var dieWithParent *syscall.SysProcAttr
