package vfs

import (
	"errors"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

const maxVectors = 1024 // IOV_MAX

func (f osFile) WriteAt(buffers [][]byte, position int64) error {
	for len(buffers) > 0 {
		n, err := unix.Pwritev(int(f.Fd()), buffers[:min(len(buffers), maxVectors)], position)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err == nil && n == 0 && len(buffers[0]) > 0 {
			err = io.ErrShortWrite
		}
		if err != nil {
			return &fs.PathError{Op: "write", Path: f.Name(), Err: err}
		}
		position += int64(n)
		for len(buffers) > 0 && n >= len(buffers[0]) {
			n -= len(buffers[0])
			buffers = buffers[1:]
		}
		if n > 0 {
			buffers[0] = buffers[0][n:]
		}
	}
	return nil
}

func (f osFile) Sync() error {
	err := unix.Fdatasync(int(f.Fd()))
	for errors.Is(err, unix.EINTR) {
		err = unix.Fdatasync(int(f.Fd()))
	}
	if err == nil {
		return nil
	}
	// Linux marks the pages that it failed to write as clean. Drop them, or the
	// next recovery would read them from memory and take them for durable.
	_ = unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED)
	return &fs.PathError{Op: "sync", Path: f.Name(), Err: err}
}

func (f osFile) StartWriteback(position, length int64) {
	// Without a wait flag, this leaves any write error for Sync to report.
	_ = unix.SyncFileRange(int(f.Fd()), position, length, unix.SYNC_FILE_RANGE_WRITE)
}

func (f osFile) Send(descriptor uintptr, position, length int64) (int64, error) {
	n, err := unix.Sendfile(int(descriptor), int(f.Fd()), &position, int(min(length, 1<<30)))
	return int64(max(n, 0)), err
}

// lockFile takes the kind of lock that conflicts with Kafka's, which flock does not.
func lockFile(f *os.File, exclusive bool) error {
	lock := unix.Flock_t{Type: unix.F_RDLCK}
	if exclusive {
		lock.Type = unix.F_WRLCK
	}
	return unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLK, &lock)
}
