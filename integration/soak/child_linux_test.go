package soak

import "syscall"

// killWithParent makes the kernel kill a child when the test process ends, even by kill -9.
func killWithParent() *syscall.SysProcAttr { return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }
