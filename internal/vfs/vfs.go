// Package vfs is the one interface through which a log reaches the disk, so
// that tests can crash it.
//
// Bytes survive a crash once their file is synced, and names once their
// directory is. Every method is safe for concurrent use and keeps no buffer.
package vfs

import (
	"errors"
	"io"
	"io/fs"
)

// ErrLocked means that someone else holds a lock.
var ErrLocked = errors.New("in use by another process or log")

// FS is a filesystem.
type FS interface {
	// Open takes the flags of os.OpenFile. A directory is opened to be synced.
	Open(path string, flag int) (File, error)
	// List returns the names in a directory, sorted.
	List(dir string) ([]string, error)
	Stat(path string) (fs.FileInfo, error)
	Mkdir(path string) error
	Rename(from, to string) error
	// Remove removes a file or an empty directory.
	Remove(path string) error
	// Lock takes an advisory lock on a file or directory that exists, without waiting.
	Lock(path string, exclusive bool) (io.Closer, error)
	// Space returns the size of dir's filesystem, and how much of it is free.
	Space(dir string) (total, free int64, err error)
}

// File is an open file.
type File interface {
	io.ReaderAt
	io.Closer
	// WriteAt writes the buffers one after another. It may alter the outer slice.
	WriteAt(buffers [][]byte, position int64) error
	Truncate(size int64) error
	Sync() error
	// StartWriteback asks that a range be written to the disk soon. It promises nothing.
	StartWriteback(position, length int64)
}

// Sender is a File that the kernel can copy to another descriptor.
type Sender interface {
	Send(descriptor uintptr, position, length int64) (int64, error)
}
