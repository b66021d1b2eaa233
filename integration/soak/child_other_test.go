//go:build !linux

package soak

import "syscall"

func killWithParent() *syscall.SysProcAttr { return nil }
