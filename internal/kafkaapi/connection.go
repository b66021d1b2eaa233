package kafkaapi

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/metrics"
)

const (
	// idleTimeout is Kafka's default for connections.max.idle.ms. Clients close a little sooner.
	idleTimeout = 10 * time.Minute
	// halfCloseGrace lets a request finish whose client has stopped sending, and may still be reading.
	halfCloseGrace = time.Second
	// watchDelay is how long a request runs before its connection is watched.
	watchDelay = 100 * time.Millisecond
)

// fault is an error that closes a connection, and that an operator should hear of.
type fault struct {
	error
	reason metrics.DropReason
}

func faultf(reason metrics.DropReason, format string, args ...any) error {
	return &fault{fmt.Errorf(format, args...), reason}
}

// dropped reports why a connection is being closed, unless the client simply left.
func (s *Server) dropped(socket net.Conn, err error) {
	if errkind.Internal.Has(err) {
		err = &fault{err, metrics.InternalError}
	}
	if f, ok := errors.AsType[*fault](err); ok {
		s.Metrics.Dropped(f.reason)
		s.noteProblem("closing a Kafka connection", fmt.Errorf("client %s: %w", socket.RemoteAddr(), f.error))
	}
}

// connection is one client's socket.
type connection struct {
	*Server
	// socket is the TCP connection, and stream is what requests arrive on: the same, or TLS over it.
	socket, stream net.Conn
	input          *bufio.Reader
	// tls is nil without TLS.
	tls  *tls.ConnectionState
	host string
	// open ends when the client has gone.
	open context.Context
	gone context.CancelFunc

	// closed is true once the pipeline has closed the socket, and reported why.
	closed atomic.Bool

	// idle is true while the connection waits for a request. idleMu guards it, and the read deadline meanwhile.
	idleMu sync.Mutex
	idle   bool

	starved  starved
	pipeline pipeline
	retries  retries
}

func (s *Server) serve(socket net.Conn) {
	c := &connection{Server: s, socket: socket, stream: socket, retries: retries{}}
	c.host, _, _ = net.SplitHostPort(socket.RemoteAddr().String())
	c.open, c.gone = context.WithCancel(s.running)
	defer c.gone()
	defer socket.Close()
	defer context.AfterFunc(s.running, func() { _ = socket.Close() })()
	err := errkind.Catch(c.run)
	c.pipeline.close()
	if !c.closed.Load() {
		s.dropped(socket, err)
	}
}

func (c *connection) run() error {
	if err := c.handshake(); err != nil {
		return err
	}
	c.input = bufio.NewReader(c.stream)
	defer context.AfterFunc(c.stopping, c.wakeIfIdle)()
	for c.await() {
		request, err := c.readRequest()
		if err != nil {
			return err
		}
		if err := c.answer(request); err != nil {
			return err
		}
		if len(c.retries) > maxRetries {
			return faultf(metrics.NoMemory, "batches for more than %d partitions have failed", maxRetries)
		}
	}
	return nil
}

func (c *connection) handshake() error {
	settings := c.Guard.TLSConfig()
	if settings == nil {
		return nil
	}
	secured := tls.Server(c.socket, settings)
	ctx, cancel := context.WithTimeout(c.stopping, c.Settings.Config().ClientStallTimeout)
	defer cancel()
	if err := secured.HandshakeContext(ctx); err != nil {
		return unlessLeft(err, faultf(metrics.Unauthenticated, "the TLS handshake failed: %w", err))
	}
	c.stream, c.tls = secured, new(secured.ConnectionState())
	// A client without a certificate must not take up a connection until its first request.
	if _, err := c.Guard.RightsOf(c.tls); err != nil {
		return &fault{err, metrics.Unauthenticated}
	}
	return nil
}

// await reports whether another request has begun to arrive, and should be served.
func (c *connection) await() bool {
	if c.input.Buffered() == 0 {
		c.setIdle(true)
		if c.stopping.Err() == nil {
			_, _ = c.input.Peek(1)
		}
		c.setIdle(false)
	}
	return c.input.Buffered() > 0 && c.stopping.Err() == nil
}

func (c *connection) setIdle(idle bool) {
	c.idleMu.Lock()
	defer c.idleMu.Unlock()
	c.idle = idle
	if idle {
		_ = c.stream.SetReadDeadline(time.Now().Add(idleTimeout))
	}
}

// wakeIfIdle ends await at shutdown. A request that has begun to arrive is still read.
func (c *connection) wakeIfIdle() {
	c.idleMu.Lock()
	defer c.idleMu.Unlock()
	if c.idle {
		_ = c.stream.SetReadDeadline(time.Now())
	}
}

// watch lets a request that waits learn that its client has gone, by waiting for the first byte
// of the next. Most requests are answered before it starts. Nothing may read until stop returns.
func (c *connection) watch() (stop func()) {
	ended := make(chan struct{})
	_ = c.stream.SetReadDeadline(time.Time{})
	timer := time.AfterFunc(watchDelay, func() {
		defer close(ended)
		_, err := c.input.Peek(1)
		if errors.Is(err, io.EOF) {
			time.AfterFunc(halfCloseGrace, c.gone)
		} else if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			c.gone()
		}
	})
	return func() {
		if !timer.Stop() {
			_ = c.stream.SetReadDeadline(time.Now())
			<-ended
		}
	}
}
