package servers

import "syscall"

// dieWithParent keeps a test that crashes from leaving servers behind.
var dieWithParent = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
