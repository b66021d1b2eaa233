// Package crashfs is an in-memory filesystem for tests. It can lose whatever
// was not synced, fail any operation, and fill up. It is safe for concurrent use.
package crashfs

import (
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/tiercel/tiercel/internal/vfs"
)

// Op is an operation that is about to change something.
type Op struct {
	Kind string // create, mkdir, write, truncate, sync, rename or remove
	Path string
}

// FS implements [vfs.FS].
type FS struct {
	mu       sync.Mutex
	root     *node
	before   func(Op) error
	capacity int64
	open     int
	mostOpen int
}

// New returns an empty filesystem.
func New() *FS { return &FS{root: newDir(), capacity: 1 << 50} }

// Before sets a function that is called ahead of every Op, and may fail it. It may use the filesystem.
func (f *FS) Before(hook func(Op) error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.before = hook
}

// SetFree makes writes fail once the files have grown by that many bytes.
func (f *FS) SetFree(bytes int64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.capacity = f.root.used() + bytes
}

// OpenFiles returns how many files are open, and the most that ever were.
func (f *FS) OpenFiles() (now, most int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.open, f.mostOpen
}

// do runs work under the lock, unless the hook objects.
func (f *FS) do(op Op, work func() error) (err error) {
	f.mu.Lock()
	hook := f.before
	f.mu.Unlock()
	if hook != nil && op.Kind != "" {
		err = hook(op)
	}
	if err == nil {
		f.mu.Lock()
		defer f.mu.Unlock()
		err = work()
	}
	if err != nil {
		return &fs.PathError{Op: op.Kind, Path: op.Path, Err: err}
	}
	return nil
}

func (f *FS) find(path string) *node {
	n := f.root
	for name := range strings.SplitSeq(path, "/") {
		if name != "" && n != nil {
			n = n.entries[name]
		}
	}
	return n
}

func (f *FS) with(op Op, work func(*node) error) error {
	return f.do(op, func() error {
		if n := f.find(op.Path); n != nil {
			return work(n)
		}
		return syscall.ENOENT
	})
}

func (f *FS) link(path string, n *node, from string) error {
	dir := f.find(filepath.Dir(path))
	if dir == nil || dir.entries == nil {
		return syscall.ENOENT
	}
	change := nameChange{add: filepath.Base(path), node: n, drop: from}
	change.apply(dir.entries)
	dir.nameChanges = append(dir.nameChanges, change)
	return nil
}

// Open implements [vfs.FS].
func (f *FS) Open(path string, flag int) (vfs.File, error) {
	op, opened := Op{Path: path}, &file{fs: f, path: path}
	if flag&os.O_CREATE != 0 {
		op.Kind = "create"
	}
	err := f.do(op, func() error {
		if opened.node = f.find(path); opened.node == nil {
			if flag&os.O_CREATE == 0 {
				return syscall.ENOENT
			}
			opened.node = &node{modified: time.Now()}
			if err := f.link(path, opened.node, ""); err != nil {
				return err
			}
		} else if flag&os.O_TRUNC != 0 {
			opened.node.change(dataChange{truncate: true})
		}
		f.open++
		f.mostOpen = max(f.mostOpen, f.open)
		return nil
	})
	return opened, err
}

// List implements [vfs.FS].
func (f *FS) List(dir string) (names []string, err error) {
	err = f.with(Op{Path: dir}, func(n *node) error {
		names = slices.Sorted(maps.Keys(n.entries))
		return nil
	})
	return names, err
}

// Stat implements [vfs.FS].
func (f *FS) Stat(path string) (fs.FileInfo, error) {
	var found info
	err := f.with(Op{Path: path}, func(n *node) error {
		found = info{size: int64(len(n.data)), dir: n.entries != nil, modified: n.modified}
		return nil
	})
	return found, err
}

// Mkdir implements [vfs.FS].
func (f *FS) Mkdir(path string) error {
	return f.do(Op{"mkdir", path}, func() error {
		if f.find(path) != nil {
			return syscall.EEXIST
		}
		return f.link(path, newDir(), "")
	})
}

// Rename implements [vfs.FS] within one directory.
func (f *FS) Rename(from, to string) error {
	return f.with(Op{"rename", from}, func(n *node) error {
		if filepath.Dir(from) != filepath.Dir(to) {
			return syscall.EXDEV
		}
		return f.link(to, n, filepath.Base(from))
	})
}

// Remove implements [vfs.FS].
func (f *FS) Remove(path string) error {
	if _, err := f.Stat(path); err != nil {
		return err
	}
	return f.with(Op{"remove", path}, func(n *node) error {
		if len(n.entries) > 0 {
			return syscall.ENOTEMPTY
		}
		return f.link(path, nil, filepath.Base(path))
	})
}

// Lock implements [vfs.FS]. It excludes nobody.
func (f *FS) Lock(path string, _ bool) (io.Closer, error) {
	return io.NopCloser(nil), f.with(Op{Path: path}, func(*node) error { return nil })
}

// Space implements [vfs.FS].
func (f *FS) Space(string) (total, free int64, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.capacity, f.capacity - f.root.used(), nil
}

type info struct {
	fs.FileInfo
	size     int64
	dir      bool
	modified time.Time
}

func (i info) Size() int64        { return i.size }
func (i info) IsDir() bool        { return i.dir }
func (i info) ModTime() time.Time { return i.modified }

type file struct {
	fs   *FS
	path string
	node *node
}

func (f *file) ReadAt(p []byte, position int64) (int, error) {
	f.fs.mu.Lock()
	defer f.fs.mu.Unlock()
	n := copy(p, f.node.data[min(position, int64(len(f.node.data))):])
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}

func (f *file) WriteAt(buffers [][]byte, position int64) error {
	return f.fs.do(Op{"write", f.path}, func() (err error) {
		data := slices.Concat(buffers...)
		room := max(f.fs.capacity-f.fs.root.used(), 0) + int64(len(f.node.data)) - position
		if int64(len(data)) > room {
			data, err = data[:max(room, 0)], syscall.ENOSPC
		}
		if len(data) > 0 {
			f.node.change(dataChange{position: position, data: data})
		}
		return err
	})
}

func (f *file) Truncate(size int64) error {
	return f.fs.do(Op{"truncate", f.path}, func() error {
		f.node.change(dataChange{position: size, truncate: true})
		return nil
	})
}

// Sync loses the unsynced bytes if it fails, as Linux may.
func (f *file) Sync() error {
	err := f.fs.do(Op{"sync", f.path}, func() error { f.node.sync(); return nil })
	if err != nil {
		f.fs.mu.Lock()
		defer f.fs.mu.Unlock()
		f.node.data, f.node.dataChanges = slices.Clone(f.node.syncedData), nil
	}
	return err
}

func (*file) StartWriteback(_, _ int64) {}

func (f *file) Close() error {
	f.fs.mu.Lock()
	defer f.fs.mu.Unlock()
	f.fs.open--
	return nil
}
