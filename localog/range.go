package localog

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"sync/atomic"
	"syscall"

	"github.com/tiercel/tiercel/internal/vfs"
	"github.com/tiercel/tiercel/localog/batch"
	"github.com/tiercel/tiercel/localog/internal/files"
)

// Range is a run of whole batches on disk. It holds no data and no descriptor,
// and stays readable if its segment is released. It fails with [ErrOutOfRange]
// once its segment is truncated, and with [ErrClosed] once the log is closed.
//
// Read and WriteTo check every CRC and offset, and share one position. ReadAt and SendTo
// check nothing. Only ReadAt may be called concurrently.
type Range struct {
	log               *Log
	segment           *segment // nil if the range is empty
	start, size, next int64
	segmentSize       int64 // when the range was found
	closed            atomic.Bool

	consumed      int64
	scannedOffset int64 // the offset after the last header that the scanner saw
	scanner       batch.Scanner
	err           error
}

// Size returns the number of bytes.
func (r *Range) Size() int64 { return r.size }

// NextOffset returns the offset after the last batch, or the one asked for if the range is empty.
func (r *Range) NextOffset() int64 { return r.next }

// Close ends the range. If its segment has been released and has no other reader, the segment's file is removed.
func (r *Range) Close() error {
	if !r.closed.Swap(true) && r.segment != nil {
		r.log.unpin(r.segment)
	}
	return nil
}

// ReadAt implements [io.ReaderAt]. Positions count from the start of the range.
func (r *Range) ReadAt(p []byte, position int64) (int, error) {
	switch {
	case r.closed.Load():
		return 0, ErrClosed
	case position < 0:
		return 0, fmt.Errorf("%w: position %d is negative", ErrInvalidArgument, position)
	case position >= r.size:
		return 0, io.EOF
	}
	n, err := r.segment.file.ReadAt(p[:min(int64(len(p)), r.size-position)], r.start+position)
	if err := r.explain(err, position+int64(n)); err != nil {
		return 0, err
	}
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}

// explain turns the outcome of reading the file into the caller's error.
func (r *Range) explain(err error, position int64) error {
	switch {
	case r.segment.truncated.Load():
		return fmt.Errorf("%w: the log was truncated during the read", ErrOutOfRange)
	case errors.Is(err, files.ErrRetired):
		return ErrClosed
	case errors.Is(err, files.ErrSync):
		return r.log.goOffline(err)
	case errors.Is(err, io.EOF):
		return &CorruptError{r.segment.file.Path(), r.start + position, "the file has been cut short"}
	case errors.Is(err, fs.ErrNotExist):
		return &CorruptError{r.segment.file.Path(), r.start + position, "the file is gone"}
	}
	return err
}

// Read implements [io.Reader]. On damage it returns what precedes the damaged
// batch, and a [CorruptError]. Earlier calls may have returned the start of
// that batch, but never all of it.
func (r *Range) Read(p []byte) (int, error) {
	if r.err != nil {
		return 0, r.err
	}
	n, err := r.ReadAt(p, r.consumed)
	if n == 0 {
		return 0, err
	}
	_, err = r.scanner.Write(p[:n])
	if err == nil && r.consumed+int64(n) == r.size {
		err = r.scanner.Close()
	}
	if err != nil {
		r.err = inFile(err, r.segment.file.Path(), r.start)
		n = int(max(r.scanner.Verified()-r.consumed, 0))
	}
	r.consumed += int64(n)
	return n, r.err
}

func (r *Range) checkOffset(position int64, h batch.Header) error {
	after := r.scannedOffset
	r.scannedOffset = h.LastOffset() + 1
	if h.LastOffset() >= r.next {
		return raised(r.segment.file, r.start+position, &h, r.next)
	}
	return r.explain(checkNotRaised(r.segment.file, r.start+position, r.segmentSize, &h, after), position)
}

// WriteTo implements [io.WriterTo]. It reads as Read does, through a reused buffer.
func (r *Range) WriteTo(w io.Writer) (int64, error) {
	return copyPooled(w, struct{ io.Reader }{r})
}

// SendTo writes the whole range to a socket or file. On Linux the kernel does
// the copying, so the bytes never enter the process. Waiting for a slow socket
// holds no descriptor of the log's, and obeys the socket's write deadline.
func (r *Range) SendTo(conn interface {
	io.Writer
	syscall.Conn
}) (sent int64, err error) {
	if r.closed.Load() {
		return 0, ErrClosed
	}
	raw, err := conn.SyscallConn()
	if err != nil || r.size == 0 {
		return 0, err
	}
	var sendErr error
	err = raw.Write(func(descriptor uintptr) (done bool) {
		sendErr = nil
		for sent < r.size && (sendErr == nil || errors.Is(sendErr, syscall.EINTR)) {
			var n int64
			n, sendErr = r.send(descriptor, sent)
			sent += n
		}
		return !errors.Is(sendErr, syscall.EAGAIN)
	})
	if err == nil && sent == 0 && (errors.Is(sendErr, errors.ErrUnsupported) || errors.Is(sendErr, syscall.EINVAL)) {
		return copyPooled(conn, io.NewSectionReader(r, 0, r.size))
	}
	return sent, errors.Join(err, sendErr)
}

func (r *Range) send(descriptor uintptr, position int64) (n int64, err error) {
	err = r.segment.file.Use(func(f vfs.File) error {
		sender, ok := f.(vfs.Sender)
		if !ok {
			return errors.ErrUnsupported
		}
		n, err = sender.Send(descriptor, r.start+position, r.size-position)
		if n == 0 && err == nil {
			return io.EOF
		}
		return err
	})
	return n, r.explain(err, position+n)
}
