//go:build !linux

package server

import "net"

func unpace(net.Conn) {}
