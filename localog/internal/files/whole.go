package files

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// TempSuffix marks a file that is not yet complete.
const TempSuffix = ".tmp"

// SyncDir makes the names in a directory durable.
func (p *Pool) SyncDir(dir string) error {
	f := &File{pool: p, path: dir, flag: os.O_RDONLY}
	defer f.Retire()
	return f.Use(p.sync)
}

// List returns the names in a directory, sorted.
func (p *Pool) List(dir string) ([]string, error) {
	p.mu.Lock()
	for p.open >= p.limit {
		p.makeRoom()
	}
	p.open++
	p.mu.Unlock()
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.open--
		p.changed.Broadcast()
	}()
	return p.FS.List(dir)
}

// ReadFile returns the content of a file, which may not pass limit bytes.
func (p *Pool) ReadFile(path string, limit int64) ([]byte, error) {
	info, err := p.FS.Stat(path)
	if err != nil {
		return nil, err
	}
	if info.Size() > limit {
		return nil, fmt.Errorf("%s has %d bytes, above the limit of %d", path, info.Size(), limit)
	}
	f := &File{pool: p, path: path, flag: os.O_RDONLY}
	defer f.Retire()
	content := make([]byte, info.Size())
	_, err = f.ReadAt(content, 0)
	return content, err
}

// ReplaceFile durably gives a file new content. A crash leaves the old or the new.
func (p *Pool) ReplaceFile(path string, content []byte) error {
	f := p.NewFile(path + TempSuffix)
	err := f.WriteAt(0, content)
	if err == nil {
		err = f.Sync()
	}
	if err == nil {
		err = f.Rename(path)
	}
	if err != nil {
		return errors.Join(err, f.Remove())
	}
	f.Retire()
	return p.SyncDir(filepath.Dir(path))
}

// MkdirAll durably creates a directory and its parents, where they are missing.
func (p *Pool) MkdirAll(dir string) error {
	_, err := p.FS.Stat(dir)
	parent := filepath.Dir(dir)
	if !errors.Is(err, fs.ErrNotExist) || parent == dir {
		return err
	}
	if err := p.MkdirAll(parent); err != nil {
		return err
	}
	if err := p.FS.Mkdir(dir); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return p.SyncDir(parent)
}

// RemoveAll deletes a file, or a directory and all in it. It follows no link.
func (p *Pool) RemoveAll(path string) error {
	if err := p.Remove(path); !errors.Is(err, syscall.ENOTEMPTY) && !errors.Is(err, fs.ErrExist) {
		return err
	}
	names, err := p.List(path)
	if err != nil {
		return err
	}
	for _, name := range names {
		if err := p.RemoveAll(filepath.Join(path, name)); err != nil {
			return err
		}
	}
	return p.Remove(path)
}
