// Package durable writes small files so that a crash leaves the old content or
// the new, never a mix.
package durable

import (
	"errors"
	"os"
	"path/filepath"

	"github.com/tiercel/tiercel/internal/vfs"
)

// Disk is the real filesystem. Only their owner may read the files that it creates.
var Disk vfs.FS = vfs.OS{Private: true}

// TemporarySuffix ends the name of a file that a crash has left unfinished.
const TemporarySuffix = ".tmp"

// WriteFile replaces the file at path. Calls for one path must not overlap.
func WriteFile(path string, content []byte) error { return WriteFileIn(Disk, path, content) }

// WriteFileIn is WriteFile on a filesystem that a test can crash.
func WriteFileIn(fs vfs.FS, path string, content []byte) error {
	temporary := path + TemporarySuffix
	file, err := fs.Open(temporary, os.O_WRONLY|os.O_CREATE|os.O_TRUNC)
	if err != nil {
		return err
	}
	err = errors.Join(file.WriteAt([][]byte{content}, 0), file.Sync(), file.Close())
	if err == nil {
		err = fs.Rename(temporary, path)
	}
	if err != nil {
		_ = fs.Remove(temporary)
		return err
	}
	return syncDir(fs, filepath.Dir(path))
}

// SyncDir makes the directory's entries durable.
func SyncDir(path string) error { return syncDir(Disk, path) }

func syncDir(fs vfs.FS, path string) error {
	dir, err := fs.Open(path, os.O_RDONLY)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
