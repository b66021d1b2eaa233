package files

import (
	"container/list"
	"errors"
	"fmt"
	"os"

	"github.com/tiercel/tiercel/internal/vfs"
)

// File is a file that is opened whenever it is needed.
type File struct {
	pool *Pool

	// Guarded by the pool's lock.
	path      string
	flag      int
	open      vfs.File
	users     int
	busy      int // opens, closes and renames under way
	dirty     bool
	err       error
	idle      *list.Element
	idleList  *list.List
	idleSince int64
}

// File names a file that exists. It does not open it.
func (p *Pool) File(path string) *File {
	return &File{pool: p, path: path, flag: os.O_RDWR}
}

// NewFile names a file that its first use creates or empties.
func (p *Pool) NewFile(path string) *File {
	return &File{pool: p, path: path, flag: os.O_RDWR | os.O_CREATE | os.O_TRUNC}
}

func (f *File) leaveIdle() {
	if f.idle != nil {
		f.idleList.Remove(f.idle)
		f.idle = nil
	}
}

// Path returns the file's present name.
func (f *File) Path() string {
	f.pool.mu.Lock()
	defer f.pool.mu.Unlock()
	return f.path
}

// Use passes the descriptor to call, which must not use another File. Writes that call makes do not mark the file
// dirty, so the next Sync may skip them.
func (f *File) Use(call func(vfs.File) error) error { return f.use(false, call) }

func (f *File) use(writes bool, call func(vfs.File) error) error {
	open, err := f.pool.acquire(f)
	if err != nil {
		return err
	}
	defer f.pool.release(f, writes)
	return call(open)
}

// Touch opens the file and marks it dirty, so that the next Sync also covers what an earlier process wrote to it.
func (f *File) Touch() error { return f.use(true, func(vfs.File) error { return nil }) }

// ReadAt implements io.ReaderAt.
func (f *File) ReadAt(p []byte, position int64) (n int, err error) {
	err = f.Use(func(open vfs.File) error {
		n, err = open.ReadAt(p, position)
		return err
	})
	return n, err
}

// WriteAt writes the buffers one after another.
func (f *File) WriteAt(position int64, buffers ...[]byte) error {
	var size int64
	for _, b := range buffers {
		size += int64(len(b))
	}
	err := f.use(true, func(open vfs.File) error { return open.WriteAt(buffers, position) })
	if err == nil {
		f.pool.BytesWritten.Add(size)
	}
	return err
}

// Truncate sets the file's size.
func (f *File) Truncate(size int64) error {
	return f.use(true, func(open vfs.File) error { return open.Truncate(size) })
}

// Sync makes every finished write durable. It makes no system call if the file is not dirty.
func (f *File) Sync() error {
	p := f.pool
	p.mu.Lock()
	for f.open == nil && f.busy > 0 {
		p.changed.Wait()
	}
	if f.err != nil || !f.dirty {
		defer p.mu.Unlock()
		return f.err
	}
	open := f.open // a dirty file is always open
	f.leaveIdle()
	f.users++
	f.dirty = false
	p.mu.Unlock()

	defer p.release(f, false)
	err := p.sync(open)
	if err != nil {
		p.mu.Lock()
		f.err = err
		p.mu.Unlock()
	}
	return err
}

func (p *Pool) sync(open vfs.File) error {
	p.Syncs.Add(1)
	if err := open.Sync(); err != nil {
		return fmt.Errorf("%w: %w", ErrSync, err)
	}
	return nil
}

// Rename moves the file, unless it has that name already. Its users carry on.
func (f *File) Rename(path string) (err error) {
	p := f.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	for f.busy > 0 {
		p.changed.Wait()
	}
	from := f.path
	if from == path {
		return nil
	}
	p.unlocked(f, func() { err = p.FS.Rename(from, path) })
	if err == nil {
		f.path = path
	}
	return err
}

// CloseIfIdle closes the descriptor if it is not in use and needs no sync. The next use opens the file again.
func (f *File) CloseIfIdle() {
	f.pool.mu.Lock()
	defer f.pool.mu.Unlock()
	if f.idle != nil && !f.dirty {
		f.pool.closeFile(f)
	}
}

// Retire closes the file for good, without a sync, once calls under way have ended.
func (f *File) Retire() {
	p := f.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	f.err = ErrRetired
	for f.users > 0 || f.busy > 0 {
		p.changed.Wait()
	}
	if f.open != nil {
		p.closeFile(f)
	}
}

// Remove retires the file and deletes it, if it exists.
func (f *File) Remove() error {
	f.Retire()
	return f.pool.Remove(f.Path())
}

// Remove deletes a file, if it exists.
func (p *Pool) Remove(path string) error {
	if err := p.FS.Remove(path); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}
