package cache

import (
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
)

// diskVersionDir names the version of the disk cache's format. Each chunk is a file with the same bytes as in the
// bucket, so that encrypted chunks stay encrypted. A foreign chunk is kept decoded, and encrypted again.
const diskVersionDir = "v1"

const diskBlockBytes = 4096

var diskFileName = regexp.MustCompile(`^[0-9a-f]{32}-\d+-\d+$`)

// disk is the cache on disk. A file's space is reserved before it is written. Files are written in place, since a
// partly written one fails its checksum when it is read. A nil disk is a cache that is turned off.
type disk struct {
	dir string
	log *slog.Logger

	mu    sync.Mutex
	files *weighted[string, int64]
	// writing counts the reserved bytes of files that are still being written.
	writing  int64
	capacity int64
	busy     map[string]bool
	failing  bool
}

func onDisk(size int64) int64 { return max((size+diskBlockBytes-1)/diskBlockBytes, 1) * diskBlockBytes }

func openDisk(dir string, capacity int64, log *slog.Logger) (*disk, error) {
	if capacity == 0 {
		return nil, nil
	}
	d := &disk{dir: filepath.Join(dir, diskVersionDir), log: log, capacity: capacity, busy: map[string]bool{}}
	d.files = newWeighted(capacity, onDisk, func(name string, _ int64) { _ = os.Remove(filepath.Join(d.dir, name)) })
	if err := os.MkdirAll(d.dir, 0o700); err != nil {
		return nil, fmt.Errorf("cache.dir: %w", err)
	}
	entries, err := os.ReadDir(d.dir)
	if err != nil {
		return nil, fmt.Errorf("cache.dir: %w", err)
	}
	var found []fs.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && diskFileName.MatchString(entry.Name()) {
			found = append(found, info)
		}
	}
	slices.SortFunc(found, func(a, b fs.FileInfo) int { return a.ModTime().Compare(b.ModTime()) })
	for _, info := range found {
		d.files.put(info.Name(), info.Size())
	}
	return d, nil
}

func (k chunkKey) fileName() string {
	return fmt.Sprintf("%s-%d-%d", hex.EncodeToString(k.copy[:]), k.index, k.number)
}

func (d *disk) size() int64 {
	if d == nil {
		return 0
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.files.used + d.writing
}

// read fills stored from the chunk's file, and drops a file that verify refuses.
func (d *disk) read(key chunkKey, stored []byte, verify func() error) bool {
	if d == nil {
		return false
	}
	name := key.fileName()
	d.mu.Lock()
	_, known := d.files.Get(name)
	d.mu.Unlock()
	if !known {
		return false
	}
	file, err := os.Open(filepath.Join(d.dir, name))
	if err == nil {
		_, err = io.ReadFull(file, stored)
		_ = file.Close()
	}
	if err == nil && verify() == nil {
		return true
	}
	d.drop(key)
	return false
}

func (d *disk) drop(key chunkKey) {
	if d == nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.files.Remove(key.fileName())
}

// write keeps a chunk if it can. A failure costs only a later download.
func (d *disk) write(key chunkKey, stored []byte) {
	name, size := key.fileName(), onDisk(int64(len(stored)))
	if !d.reserve(name, size) {
		return
	}
	path := filepath.Join(d.dir, name)
	err := os.WriteFile(path, stored, 0o600)
	if errors.Is(err, fs.ErrNotExist) && os.MkdirAll(d.dir, 0o700) == nil {
		err = os.WriteFile(path, stored, 0o600)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.busy, name)
	d.writing -= size
	if err == nil {
		d.files.put(name, size)
	} else {
		_ = os.Remove(path)
	}
	if err != nil && !d.failing {
		d.log.Warn("the disk cache cannot be written", "error", err)
	}
	d.failing = err != nil
}

func (d *disk) reserve(name string, size int64) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.busy[name] || d.files.Contains(name) || d.writing+size > d.capacity {
		return false
	}
	d.busy[name] = true
	d.writing += size
	for d.files.used+d.writing > d.capacity {
		d.files.RemoveOldest()
	}
	return true
}
