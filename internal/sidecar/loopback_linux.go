package sidecar

import (
	"net"

	"golang.org/x/sys/unix"
)

// useRenoOnLoopback chooses the simplest congestion control for a connection that
// never leaves the machine. BBR, a common default, sets a timer for every packet.
// docs/performance.md has what this saves.
func useRenoOnLoopback(conn net.Conn) {
	tcp, ok := conn.(*net.TCPConn)
	if !ok || !tcp.RemoteAddr().(*net.TCPAddr).IP.IsLoopback() {
		return
	}
	if raw, err := tcp.SyscallConn(); err == nil {
		// Reno is always built in and allowed. A failure costs only speed.
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno")
		})
	}
}
