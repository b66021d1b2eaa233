// Package fs is a [store.Bucket] in a directory. Each object is a plain file
// at its key.
//
// A write is staged under "!staging", synced, and then linked or renamed into
// place, so after a crash an object is whole or absent. What a dead process
// left staged is removed by the next one that writes. Any number of goroutines
// and processes may share a directory, on a file system with hard links and
// flock. No key or symbolic link leads outside it.
//
// Unlike in S3, a key cannot also be a prefix: "a" and "a/b" do not coexist.
package fs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/internal/rules"
)

// Bucket is a directory of objects. It holds no descriptor between calls.
type Bucket struct {
	dir   string
	swept sync.Once
}

var _ store.Bucket = (*Bucket)(nil)

// Open returns the bucket in dir. It creates dir if that is missing, and
// writes nothing else.
func Open(dir string) (*Bucket, error) {
	if dir == "" {
		return nil, errors.New("open store: no directory given")
	}
	dir, err := filepath.Abs(dir)
	if err == nil {
		err = createDurably(dir)
	}
	if err != nil {
		return nil, fmt.Errorf("open store: %w", classify(err))
	}
	return &Bucket{dir: dir}, nil
}

// Put implements [store.Bucket].
func (b *Bucket) Put(ctx context.Context, req store.PutRequest) error {
	return b.write(ctx, "put", req.Key, rules.Put(req), func(root *os.Root) error {
		return stage(root, stagingDir,
			func(f *os.File) error { return rules.CopyChecked(ctx, f, req.Body, req.CRC32C) },
			func(staged string) error { return publish(root, staged, req.Key, req.IfAbsent) })
	})
}

// Get implements [store.Bucket].
func (b *Bucket) Get(ctx context.Context, req store.GetRequest) (io.ReadCloser, error) {
	var body io.ReadCloser
	err := b.do(ctx, "get", req.Key, rules.Get(req), func(root *os.Root) error {
		// Without O_NONBLOCK, a named pipe at the key would hang the call.
		f, err := root.OpenFile(req.Key, os.O_RDONLY|syscall.O_NONBLOCK, 0)
		if absent(err) {
			return store.ErrNotFound
		} else if err != nil {
			return err
		}
		length, err := span(f, req)
		if err != nil {
			f.Close()
			return err
		}
		body = &reader{ctx: ctx, file: f, position: req.Offset, end: req.Offset + length}
		return nil
	})
	return body, err
}

func span(f *os.File, req store.GetRequest) (int64, error) {
	info, err := f.Stat()
	switch {
	case err != nil:
		return 0, err
	case info.IsDir():
		return 0, store.ErrNotFound
	case !info.Mode().IsRegular():
		return 0, errors.New("not a regular file")
	}
	return rules.Span(req, info.Size())
}

type reader struct {
	ctx           context.Context
	file          *os.File
	position, end int64
}

func (r *reader) Read(p []byte) (int, error) {
	if r.position == r.end {
		return 0, io.EOF
	}
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	n, err := r.file.ReadAt(p[:min(int64(len(p)), r.end-r.position)], r.position)
	r.position += int64(n)
	if errors.Is(err, io.EOF) {
		return n, fmt.Errorf("read %q: %w: the file shrank", r.file.Name(), store.ErrRange)
	}
	return n, classify(err)
}

func (r *reader) Close() error { return r.file.Close() }

// Delete implements [store.Bucket].
func (b *Bucket) Delete(ctx context.Context, req store.DeleteRequest) error {
	return b.do(ctx, "delete", req.Key, rules.Key(req.Key), func(root *os.Root) error {
		if info, err := root.Lstat(req.Key); err == nil && info.IsDir() {
			return nil
		}
		if err := root.Remove(req.Key); err != nil && !absent(err) {
			return err
		}
		// This is needed even if the key was absent, because an earlier call may have crashed here.
		dir := path.Dir(req.Key)
		for dir != "." && removeEmptyDir(root, dir) {
			dir = path.Dir(dir)
		}
		for {
			if err := syncDir(root, dir); !absent(err) || dir == "." {
				return err
			}
			dir = path.Dir(dir)
		}
	})
}

// do runs one operation inside the directory, unless its request is invalid.
// The directory is opened anew each time, so that one which has gone is
// reported as such and not as an empty bucket.
func (b *Bucket) do(ctx context.Context, operation, key string, invalid error, run func(*os.Root) error) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("%s %q in %q: %w", operation, key, b.dir, classify(err))
		}
	}()
	if invalid != nil {
		return invalid
	}
	if first, _, _ := strings.Cut(key, "/"); strings.EqualFold(first, stagingDir) {
		return fmt.Errorf("invalid key: %q is reserved", stagingDir)
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	root, err := os.OpenRoot(b.dir)
	if absent(err) {
		return store.ErrNoBucket
	} else if err != nil {
		return err
	}
	defer root.Close()
	return run(root)
}

// write is like do, for operations that stage a file.
func (b *Bucket) write(ctx context.Context, operation, key string, invalid error, run func(*os.Root) error) error {
	return b.do(ctx, operation, key, invalid, func(root *os.Root) error {
		if err := root.Mkdir(stagingDir, dirMode); err != nil && !errors.Is(err, os.ErrExist) {
			return err
		}
		b.swept.Do(func() { sweep(root, stagingDir) })
		return run(root)
	})
}

func absent(err error) bool {
	return errors.Is(err, os.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

// classify wraps an error from the operating system in the matching error of package store.
func classify(err error) error {
	errno, _ := errors.AsType[syscall.Errno](err)
	switch errno {
	case syscall.ENOSPC, syscall.EDQUOT:
		return fmt.Errorf("%w: %w", store.ErrFull, err)
	case syscall.EACCES, syscall.EPERM, syscall.EROFS:
		return fmt.Errorf("%w: %w", store.ErrDenied, err)
	case syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM, syscall.ESTALE, syscall.ETIMEDOUT:
		return fmt.Errorf("%w: %w", store.ErrUnavailable, err)
	}
	return err
}
