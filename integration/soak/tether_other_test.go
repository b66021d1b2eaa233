//go:build !linux

package soak

import "syscall"

func tethered() *syscall.SysProcAttr { return nil }
