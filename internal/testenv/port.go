package testenv

import (
	"errors"
	"fmt"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"
)

// ReserveAddress returns a loopback host:port for a server that cannot listen on port 0, because its address must
// be known before it starts or stay the same when it restarts. The server must set SO_REUSEADDR, as Go and Java do.
//
// On Linux the kernel gives the port to no other socket until the test ends, and refuses connections to it while
// the server is down. On other systems the port is only known to be free now.
func ReserveAddress(t testing.TB) string {
	t.Helper()
	port, release, err := reservePort()
	must(t, err)
	t.Cleanup(release)
	return fmt.Sprintf("127.0.0.1:%d", port)
}

// reservePort binds a socket and never listens on it. Linux does not choose a bound port for a listener on port 0
// or for an outgoing connection, yet it lets a server listen there if both sockets have SO_REUSEADDR.
func reservePort() (port int, release func(), err error) {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
	if err != nil {
		return 0, nil, fmt.Errorf("reserve a port: %w", err)
	}
	unix.CloseOnExec(socket)
	release = func() { _ = unix.Close(socket) }
	// The option is set after the bind, so that the kernel chooses a port that no other socket has.
	bindErr := unix.Bind(socket, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}})
	optionErr := unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	bound, nameErr := unix.Getsockname(socket)
	if err := errors.Join(bindErr, optionErr, nameErr); err != nil {
		release()
		return 0, nil, fmt.Errorf("reserve a port: %w", err)
	}
	if runtime.GOOS != "linux" {
		// There the socket would keep the server from binding the port.
		release()
		release = func() {}
	}
	return bound.(*unix.SockaddrInet4).Port, release, nil
}
