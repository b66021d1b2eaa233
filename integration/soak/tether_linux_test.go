package soak

import "syscall"

// tethered ends a child along with the test process, however that ends.
func tethered() *syscall.SysProcAttr { return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }
