package s3core

import (
	"errors"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// sendfile sends up to limit bytes straight from the page cache, if the body is
// part of a file. Unlike the standard library's, it leaves the file's offset
// alone, which parts sent at once would fight over.
func (b *body) sendfile(to *net.TCPConn, limit int64) (sent int64) {
	socket, err := to.SyscallConn()
	if err != nil {
		return 0
	}
	_ = socket.Write(func(fd uintptr) (done bool) {
		for sent < limit {
			n, err := b.sendSome(int(fd), limit-sent)
			if errors.Is(err, unix.EAGAIN) {
				return false
			}
			if n <= 0 && !errors.Is(err, unix.EINTR) {
				break
			}
			sent += max(n, 0)
		}
		return true
	})
	return sent
}

func (b *body) sendSome(socket int, limit int64) (int64, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.source == nil {
		return 0, os.ErrClosed
	}
	outer, start, size := b.source.Outer()
	file, ok := outer.(*os.File)
	if !ok {
		return 0, errors.ErrUnsupported
	}
	raw, err := file.SyscallConn()
	if err != nil {
		return 0, err
	}
	var n int
	offset, count := start+b.position, min(limit, size-b.position, 4<<20)
	if closed := raw.Control(func(fd uintptr) { n, err = unix.Sendfile(socket, int(fd), &offset, int(count)) }); closed != nil {
		return 0, closed
	}
	if n > 0 {
		b.position += int64(n)
		b.moved()
	}
	return int64(n), err
}
