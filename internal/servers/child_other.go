//go:build !linux

package servers

import "syscall"

// DieWithParent does nothing on this system.
var DieWithParent *syscall.SysProcAttr
