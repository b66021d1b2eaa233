package localog

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/tiercel/tiercel/internal/kafkafile"
)

// logDir is one of a manager's directories. It does not change after opening.
type logDir struct {
	path  string
	locks []io.Closer
	err   error
}

func (d *logDir) pathOf(p Partition) string { return filepath.Join(d.path, p.String()) }

func (d *logDir) failure() error {
	if d == nil || d.err == nil {
		return nil
	}
	return offline(d.path, d.err)
}

func (m *Manager) openDirs(paths []string) error {
	var failures error
	working := 0
	for _, path := range paths {
		absolute, err := filepath.Abs(path)
		if err != nil {
			return err
		}
		if path == "" || slices.ContainsFunc(m.dirs, func(d *logDir) bool { return d.path == absolute }) {
			return fmt.Errorf("%w: log directory %q is empty or given twice", ErrInvalidArgument, path)
		}
		d := &logDir{path: absolute}
		m.dirs = append(m.dirs, d)
		d.err = m.openDir(d)
		if errors.Is(d.err, ErrLocked) || errors.Is(d.err, ErrInvalidArgument) {
			return d.err
		} else if d.err != nil {
			m.logger.Error("log directory is offline", "dir", d.path, "error", d.err)
			failures = errors.Join(failures, d.failure())
		} else {
			working++
		}
	}
	if working == 0 {
		return cmp.Or(failures, fmt.Errorf("%w: there are no log directories", ErrInvalidArgument))
	}
	return nil
}

func (m *Manager) openDir(d *logDir) error {
	if _, err := m.fs.Stat(filepath.Join(d.path, brokerFile)); err == nil {
		return fmt.Errorf("%w: %s has a %s, so it belongs to a Kafka broker: give another directory", ErrInvalidArgument, d.path, brokerFile)
	}
	if err := m.pool.MkdirAll(d.path); err != nil {
		return err
	}
	lockPath := filepath.Join(d.path, lockFile)
	file, err := m.fs.Open(lockPath, os.O_RDWR|os.O_CREATE)
	if err != nil {
		return err
	}
	file.Close()
	for _, path := range []string{d.path, lockPath} {
		lock, err := m.fs.Lock(path, true)
		if err != nil {
			return err
		}
		d.locks = append(d.locks, lock)
	}
	names, err := m.pool.List(d.path)
	if err = cmp.Or(err, m.pool.SyncDir(d.path)); err != nil {
		return err
	}
	for _, name := range names {
		path := filepath.Join(d.path, name)
		if _, _, kind, _ := kafkafile.ParseDirName(name); kind == kafkafile.DeleteDir {
			if err := m.pool.RemoveAll(path); err != nil {
				m.logger.Warn("could not remove a deleted log", "error", err)
			}
		} else if p, ok := parsePartition(name); ok {
			m.found(p, d)
		}
	}
	return nil
}

func (m *Manager) found(p Partition, d *logDir) {
	if info, err := m.fs.Stat(d.pathOf(p)); err == nil && !info.IsDir() {
		return
	}
	entry := logEntry{dir: d}
	if other, ok := m.logs[p]; ok {
		entry.err = offline(d.pathOf(p), fmt.Errorf("the partition is also in %s: remove one of the two", other.dir.path))
		m.logger.Error("log is offline", "dir", d.pathOf(p), "error", entry.err)
	}
	m.logs[p] = entry
}

// byFreeSpace returns the working directories, ordered by free space per log, most first. Directories that hold an
// offline log come last. It counts p towards the first, so that logs created at the same time are spread out.
func (m *Manager) byFreeSpace(p Partition) []*logDir {
	dirs := slices.DeleteFunc(slices.Clone(m.dirs), func(d *logDir) bool { return d.err != nil })
	if len(dirs) == 1 {
		return dirs
	}
	free, logs := map[*logDir]int64{}, map[*logDir]int64{}
	for _, d := range dirs {
		_, free[d], _ = m.fs.Space(d.path) // none, if that fails
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, entry := range m.logs {
		logs[entry.dir]++
		if entry.log != nil && errors.Is(entry.log.Err(), ErrOffline) {
			free[entry.dir] = 0
		}
	}
	for other, d := range m.changing {
		if _, counted := m.logs[other]; !counted {
			logs[d]++
		}
	}
	slices.SortStableFunc(dirs, func(a, b *logDir) int { return cmp.Compare(free[b]/(logs[b]+1), free[a]/(logs[a]+1)) })
	m.changing[p] = dirs[0]
	return dirs
}

// DirInfo describes a log directory.
type DirInfo struct {
	Path string
	// Err says why the directory is offline, or its space unknown.
	Err                   error
	TotalBytes, FreeBytes int64
	Logs                  []LogInfo
}

// LogInfo describes a log in a directory.
type LogInfo struct {
	Partition Partition
	// Size is the bytes in its local log files.
	Size int64
	// Err says why the log is offline.
	Err error
}

// Describe returns the directories in the order given, each with its logs.
func (m *Manager) Describe() []DirInfo {
	infos := make([]DirInfo, len(m.dirs))
	for i, d := range m.dirs {
		infos[i] = DirInfo{Path: d.path, Err: d.failure()}
		if d.err == nil {
			infos[i].TotalBytes, infos[i].FreeBytes, infos[i].Err = m.fs.Space(d.path)
		}
	}
	for _, p := range m.Partitions() {
		entry, err := m.lookUp(p)
		if err != nil {
			continue
		}
		info := LogInfo{Partition: p, Err: entry.failure()}
		if entry.log != nil {
			info.Size = entry.log.size()
		}
		i := slices.Index(m.dirs, entry.dir)
		infos[i].Logs = append(infos[i].Logs, info)
	}
	return infos
}

func (l *Log) size() (size int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, s := range l.segments {
		size += s.Size
	}
	return size
}
