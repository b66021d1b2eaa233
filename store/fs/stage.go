package fs

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tiercel/tiercel/store"
)

const (
	// No topic's name starts with "!".
	stagingDir    = "!staging"
	stagedPrefix  = "tmp-"
	droppedPrefix = "dropped-"

	dirMode  = 0o750
	fileMode = 0o640
)

// stage fills and syncs a new file in dir, and then calls place to give it its real name.
func stage(root *os.Root, dir string, fill func(*os.File) error, place func(staged string) error) error {
	f, name, err := createLocked(root, dir)
	if err != nil {
		return err
	}
	defer f.Close()
	defer root.Remove(name) //nolint:errcheck // Gone after a rename, and otherwise swept later.
	if err := fill(f); err != nil {
		return err
	}
	if err := f.Sync(); err != nil {
		return err
	}
	return place(name)
}

// createLocked creates a file whose lock tells sweep that its writer is alive.
func createLocked(root *os.Root, dir string) (*os.File, string, error) {
	for {
		name := path.Join(dir, stagedPrefix+rand.Text())
		f, err := root.OpenFile(name, os.O_RDWR|os.O_CREATE|os.O_EXCL, fileMode)
		if err != nil {
			return nil, "", err
		}
		if err := unix.Flock(int(f.Fd()), unix.LOCK_EX); err != nil {
			f.Close()
			return nil, "", errors.Join(os.NewSyscallError("flock", err), root.Remove(name))
		}
		// A sweep may have come between the creation and the lock.
		if _, err := root.Lstat(name); !absent(err) {
			return f, name, nil
		}
		f.Close()
	}
}

// sweep removes what dead processes left in dir. What it fails to remove costs
// only space, and is tried again by the next process.
func sweep(root *os.Root, dir string) {
	entries, _ := readDir(root, dir)
	for _, entry := range entries {
		name := path.Join(dir, entry.Name())
		switch {
		case strings.HasPrefix(entry.Name(), droppedPrefix):
			_ = root.RemoveAll(name)
		case entry.IsDir():
			if info, err := root.Lstat(name); err == nil && time.Since(info.ModTime()) > time.Hour {
				removeEmptyDir(root, name)
			}
			sweep(root, name)
		case strings.HasPrefix(entry.Name(), stagedPrefix):
			if f, err := root.OpenFile(name, os.O_RDWR, 0); err == nil {
				if unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil {
					_ = root.Remove(name)
				}
				f.Close()
			}
		}
	}
}

// publish durably gives a staged file its key.
func publish(root *os.Root, staged, key string, ifAbsent bool) error {
	place := root.Rename
	if ifAbsent {
		place = root.Link
	}
	dir := path.Dir(key)
	err := placeInNewDir(root, staged, dir, func() error { return place(staged, key) })
	if errors.Is(err, os.ErrExist) || errors.Is(err, syscall.EISDIR) {
		if info, statErr := root.Lstat(key); statErr == nil && info.IsDir() {
			return errors.New("the key is a prefix of other keys")
		}
		// The caller may adopt the object, whose writer may not have synced yet.
		err = store.ErrExists
	} else if err != nil {
		return err
	}
	// Sync every level, since another writer may have created it without syncing it.
	for ; ; dir = path.Dir(dir) {
		if syncErr := syncDir(root, dir); syncErr != nil && !absent(syncErr) {
			return syncErr
		}
		if dir == "." {
			return err
		}
	}
}

// placeInNewDir makes dir and calls place, again whenever a delete removes the
// still empty directory in between.
func placeInNewDir(root *os.Root, staged, dir string, place func() error) error {
	var err error
	for range 1000 {
		if err = root.MkdirAll(dir, dirMode); err == nil {
			if err = place(); !errors.Is(err, os.ErrNotExist) {
				return err
			}
		} else if !errors.Is(err, os.ErrNotExist) && !errors.Is(err, os.ErrExist) {
			return err
		}
		if _, err := root.Lstat(staged); err != nil {
			return err
		}
	}
	return fmt.Errorf("cannot make its directory: %s", err.Error())
}

// removeEmptyDir reports whether dir is gone. Unlike Root.Remove, it never
// removes a file that has taken the name.
func removeEmptyDir(root *os.Root, dir string) bool {
	parent, err := openDir(root, path.Dir(dir))
	if err != nil {
		return absent(err)
	}
	defer parent.Close()
	err = unix.Unlinkat(int(parent.Fd()), path.Base(dir), unix.AT_REMOVEDIR)
	return err == nil || absent(err)
}

func openDir(root *os.Root, dir string) (*os.File, error) {
	return root.OpenFile(dir, os.O_RDONLY|syscall.O_DIRECTORY, 0)
}

// readDir treats a missing directory as an empty one.
func readDir(root *os.Root, dir string) ([]os.DirEntry, error) {
	f, err := openDir(root, dir)
	var entries []os.DirEntry
	if err == nil {
		defer f.Close()
		entries, err = f.ReadDir(-1)
	}
	if absent(err) {
		return nil, nil
	}
	return entries, err
}

func syncDir(root *os.Root, dir string) error {
	f, err := openDir(root, dir)
	if err != nil {
		return err
	}
	defer f.Close()
	return f.Sync()
}

// createDurably is os.MkdirAll with each new entry synced.
func createDurably(dir string) error {
	info, err := os.Stat(dir)
	if err == nil && !info.IsDir() {
		return fmt.Errorf("%q is not a directory", dir)
	}
	if !absent(err) {
		return err
	}
	if err := createDurably(filepath.Dir(dir)); err != nil {
		return err
	}
	if err := os.Mkdir(dir, dirMode); err != nil && !errors.Is(err, os.ErrExist) {
		return err
	}
	parent, err := os.Open(filepath.Dir(dir))
	if err != nil {
		return err
	}
	defer parent.Close()
	return parent.Sync()
}
