package servers

import "syscall"

// DieWithParent keeps a test that crashes from leaving servers behind.
var DieWithParent = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
