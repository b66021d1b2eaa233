package grpcapi

import (
	"context"
	"net"

	"google.golang.org/grpc/peer"
)

// trackingListener lets a call find its connection, which gRPC hides. It also
// closes its connections once deadline ends, since gRPC's Stop would wait two
// minutes for one that has not finished its handshake.
type trackingListener struct {
	net.Listener
	deadline context.Context
}

func (l trackingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	c := &connection{Conn: conn}
	c.open, c.noteClosed = context.WithCancel(context.Background())
	forget := context.AfterFunc(l.deadline, func() { _ = c.Close() })
	context.AfterFunc(c.open, func() { forget() })
	return c, nil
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

// LocalAddr also carries the connection itself, because gRPC gives a call only the addresses.
func (c *connection) LocalAddr() net.Addr { return connectionAddr{c.Conn.LocalAddr(), c} }

type connectionAddr struct {
	net.Addr
	connection *connection
}

func connectionOf(ctx context.Context) *connection {
	caller, _ := peer.FromContext(ctx)
	return caller.LocalAddr.(connectionAddr).connection
}
