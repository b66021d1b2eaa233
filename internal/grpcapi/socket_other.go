//go:build !linux

package grpcapi

import "net"

func unpace(net.Conn) {}
