//go:build !linux

package s3core

import "net"

func (*body) sendfile(*net.TCPConn, int64) int64 { return 0 }
