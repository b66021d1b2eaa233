//go:build !linux

package grpcapi

import "net"

func useRenoOnLoopback(net.Conn) {}
