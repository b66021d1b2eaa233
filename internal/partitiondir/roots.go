package partitiondir

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/tiercel/tiercel/internal/errkind"
)

// Opener opens a file for reading. A missing one matches fs.ErrNotExist.
type Opener func(path string) (*os.File, error)

// openFlags keep a named pipe from blocking the open.
const openFlags = os.O_RDONLY | syscall.O_NONBLOCK

// Anywhere opens any path.
func Anywhere(path string) (*os.File, error) { return os.OpenFile(path, openFlags, 0) }

// Under opens only files inside roots. A root may itself be, or lie below, a
// symbolic link, and need not exist yet.
func Under(roots []string) Opener {
	return func(path string) (*os.File, error) {
		denied := errkind.Denied.Errorf("%.300q is not under segment.roots %q", path, roots)
		if !filepath.IsAbs(path) {
			here, err := os.Getwd()
			if err != nil {
				return nil, err
			}
			// Not filepath.Join: it would resolve ".." without regard to links.
			path = here + string(filepath.Separator) + path
		}
		resolved := resolve(path)
		for _, root := range roots {
			root, err := filepath.Abs(root)
			if err != nil {
				return nil, err
			}
			root = resolve(root)
			inside, err := filepath.Rel(root, resolved)
			if err != nil || !filepath.IsLocal(inside) {
				continue
			}
			// The check above only picks the root. OpenRoot keeps the open inside it, even if part of the
			// path is replaced with a link meanwhile.
			file, err := openInRoot(root, inside)
			if _, fromSystem := errors.AsType[syscall.Errno](err); err != nil && !fromSystem {
				return nil, denied
			}
			return file, err
		}
		return nil, denied
	}
}

func openInRoot(dir, name string) (*os.File, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	return root.OpenFile(name, openFlags, 0)
}

// resolve follows the links in the longest part of an absolute path that exists.
func resolve(path string) string {
	for cut := len(path); cut > 0; cut = strings.LastIndexByte(path[:cut], filepath.Separator) {
		if resolved, err := filepath.EvalSymlinks(path[:cut]); err == nil {
			return filepath.Join(resolved, path[cut:])
		}
	}
	return filepath.Clean(path)
}

// openRegular opens a regular file, and gives each failure its errkind.
func openRegular(open Opener, path string) (*os.File, fs.FileInfo, error) {
	if len(path) > maxPathBytes || path == "" {
		return nil, nil, errkind.Invalid.Errorf("path %.300q: want 1 to %d bytes", path, maxPathBytes)
	}
	file, err := open(path)
	errno, _ := errors.AsType[syscall.Errno](err)
	switch {
	case errno == syscall.ENOENT || errno == syscall.ENOTDIR:
		return nil, nil, errkind.NotFound.Errorf("%q does not exist", path)
	case errors.Is(err, fs.ErrPermission):
		return nil, nil, errkind.Denied.Errorf("%q may not be read by this user: %w", path, errno)
	case errno == syscall.EINVAL || errno == syscall.ELOOP || errno == syscall.ENAMETOOLONG || errno == syscall.ENXIO:
		return nil, nil, errkind.Invalid.Errorf("%q is not a regular file: %w", path, errno)
	case err != nil:
		return nil, nil, err
	}
	info, err := file.Stat()
	if err == nil && !info.Mode().IsRegular() {
		err = errkind.Invalid.Errorf("%q is not a regular file", path)
	}
	if err != nil {
		_ = file.Close()
		return nil, nil, err
	}
	return file, info, nil
}

const maxPathBytes = 4096
