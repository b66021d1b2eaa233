//go:build !linux

package sidecar

import "net"

func useRenoOnLoopback(net.Conn) {}
