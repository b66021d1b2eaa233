package server

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"os"
	"strings"
	"syscall"

	"google.golang.org/grpc/peer"
)

// listen takes host:port, or unix:///path for a socket that only this user and
// group may use.
func listen(address string) (net.Listener, error) {
	path, isUnix := strings.CutPrefix(address, "unix://")
	if !isUnix {
		listener, err := net.Listen("tcp", address)
		return trackingListener{listener}, err
	}
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
		// A socket that refuses was left by a process that was killed.
		if conn, err := net.Dial("unix", path); err == nil {
			_ = conn.Close()
		} else if errors.Is(err, syscall.ECONNREFUSED) {
			_ = os.Remove(path)
		}
	}
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o660); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return trackingListener{listener}, nil
}

// trackingListener lets a call find its connection, which gRPC hides.
type trackingListener struct{ net.Listener }

func (l trackingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	unpace(conn)
	c := &connection{Conn: conn}
	c.open, c.noteClosed = context.WithCancel(context.Background())
	return c, nil
}

// closingListener closes its connections once deadline ends. gRPC's Stop would
// wait two minutes for one that has not finished its handshake.
type closingListener struct {
	net.Listener
	deadline context.Context
}

func (l closingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if c, ok := conn.(*connection); ok {
		forget := context.AfterFunc(l.deadline, func() { _ = c.Close() })
		context.AfterFunc(c.open, func() { forget() })
	}
	return conn, err
}

type connection struct {
	net.Conn
	open       context.Context
	noteClosed context.CancelFunc
}

func (c *connection) Close() error {
	c.noteClosed()
	return c.Conn.Close()
}

// LocalAddr is the one thing of a connection that gRPC hands to a call.
func (c *connection) LocalAddr() net.Addr { return connectionAddr{c.Conn.LocalAddr(), c} }

type connectionAddr struct {
	net.Addr
	connection *connection
}

func connectionOf(ctx context.Context) *connection {
	caller, _ := peer.FromContext(ctx)
	return caller.LocalAddr.(connectionAddr).connection
}
