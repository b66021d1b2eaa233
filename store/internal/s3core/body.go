package s3core

import (
	"io"
	"net"
	"os"
	"sync"

	"github.com/tiercel/tiercel/store/internal/rules"
)

// body is a request's body. net/http may go on reading one after its reply has
// come, so detach cuts it off from the caller's bytes.
type body struct {
	moved func()

	mu       sync.Mutex
	source   *io.SectionReader
	position int64
	err      error
}

func (b *body) Read(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.source == nil {
		return 0, os.ErrClosed
	}
	if b.position == b.source.Size() {
		return 0, io.EOF
	}
	p = p[:min(int64(len(p)), b.source.Size()-b.position)]
	if b.err = rules.ReadBody(b.source, p, b.position); b.err != nil {
		return 0, b.err
	}
	b.position += int64(len(p))
	b.moved()
	return len(p), nil
}

func (b *body) Close() error { return nil }

// detach returns the source's own failure, which is no fault of the store.
func (b *body) detach() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.source = nil
	return b.err
}

// conn is a connection that sends bodies with few copies and few system calls.
type conn struct{ *net.TCPConn }

// ReadFrom is how net/http writes a body to a connection without TLS.
func (c conn) ReadFrom(r io.Reader) (int64, error) {
	var sent int64
	if limited, ok := r.(*io.LimitedReader); ok {
		if b, ok := limited.R.(*body); ok {
			sent = b.sendfile(c.TCPConn, limited.N)
			limited.N -= sent
		}
	}
	// This also meets, and reports, whatever made sendfile stop early.
	copied, err := rules.Copy(c.TCPConn, r)
	return sent + copied, err
}
