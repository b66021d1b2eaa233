package localog

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
)

// parallelLogs is how many logs are opened or closed at once.
const parallelLogs = 16

// Manager holds the logs under a set of log directories, one for each drive.
type Manager struct {
	*env
	dirs []*logDir

	changeMu sync.Mutex // held to create, delete and close
	mu       sync.Mutex // guards what follows
	logs     map[Partition]placed
	closed   bool
}

// placed is a partition in a directory, with its log or the reason why it has none.
type placed struct {
	dir *logDir
	log *Log
	err error
}

// OpenManager creates and locks the directories, and opens every log in them.
//
// A directory or log that fails is offline, and the rest work. It is an error
// if all directories fail, or if one is locked ([ErrLocked]) or belongs to a
// Kafka broker ([ErrInvalidArgument]).
func OpenManager(dirs []string, opts Options) (*Manager, error) {
	e, err := newEnv(opts)
	if err != nil {
		return nil, err
	}
	m := &Manager{env: e, logs: map[Partition]placed{}}
	if err := m.openDirs(dirs); err != nil {
		for _, d := range m.dirs {
			unlock(d.locks)
		}
		return nil, err
	}
	var group errgroup.Group
	group.SetLimit(parallelLogs)
	for p, entry := range maps.Clone(m.logs) {
		if entry.err == nil {
			group.Go(func() error { m.open(p, entry.dir); return nil })
		}
	}
	_ = group.Wait() // each failure is in its own entry
	m.readCatalogs()
	m.writeCatalogs()
	return m, nil
}

func (m *Manager) open(p Partition, d *logDir) placed {
	config := m.defaults
	if m.configFor != nil {
		config = m.configFor(p)
	}
	entry := placed{dir: d}
	if entry.log, entry.err = m.openLog(d.pathOf(p), config); entry.err != nil {
		m.logger.Error("log is offline", "dir", d.pathOf(p), "error", entry.err)
		entry.err = offline(d.pathOf(p), markFull(entry.err))
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.logs[p] = entry
	return entry
}

func (m *Manager) lookUp(p Partition) (placed, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	entry, ok := m.logs[p]
	if m.closed {
		return placed{}, ErrClosed
	} else if !ok {
		return placed{}, fmt.Errorf("%w: %q", ErrNotFound, p.String())
	}
	return entry, nil
}

func (p placed) failure() error {
	if p.log != nil {
		return p.log.Err()
	}
	return p.err
}

// Log returns a partition's log, [ErrNotFound] or [ErrOffline]. Only the manager may close it.
func (m *Manager) Log(p Partition) (*Log, error) {
	entry, err := m.lookUp(p)
	if err = cmp.Or(err, entry.failure()); err != nil {
		return nil, err
	}
	return entry.log, nil
}

// Partitions lists every partition, those that are offline too, by topic and index.
func (m *Manager) Partitions() []Partition {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.SortedFunc(maps.Keys(m.logs), func(a, b Partition) int {
		return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Index, b.Index))
	})
}

// Stats returns the counters of all logs together.
func (m *Manager) Stats() Stats { return m.stats() }

// Create durably creates a log, in the directory with the most free space for
// each of its logs. If there is one, even offline, it returns [ErrExists].
func (m *Manager) Create(p Partition, origin Origin) (*Log, error) {
	if err := cmp.Or(p.validate(), origin.validate()); err != nil {
		return nil, err
	}
	m.changeMu.Lock()
	defer m.changeMu.Unlock()
	if _, err := m.lookUp(p); err == nil {
		return nil, fmt.Errorf("%w: %s", ErrExists, p)
	} else if !errors.Is(err, ErrNotFound) {
		return nil, err
	}
	var failures error
	for _, d := range m.byRoom() {
		visible, err := m.createIn(d, p, origin)
		if !visible {
			failures = errors.Join(failures, err)
			continue
		}
		if err == nil {
			err = m.open(p, d).err
		}
		if err == nil {
			m.writeCatalogs()
			return m.Log(p)
		}
		// Nobody has seen the log, so it can go again.
		if undoErr := m.remove(p, d); undoErr != nil {
			m.mu.Lock()
			m.logs[p] = placed{dir: d, err: offline(d.pathOf(p), undoErr)}
			m.mu.Unlock()
		}
		return nil, markFull(err)
	}
	if isFull(failures) {
		return nil, markFull(failures)
	}
	return nil, errors.Join(fmt.Errorf("%w: no log directory can take %s", ErrOffline, p), failures)
}

// createIn builds the directory under a name that a restart removes, and then renames it.
func (m *Manager) createIn(d *logDir, p Partition, origin Origin) (visible bool, err error) {
	staging := filepath.Join(d.path, p.deletedName())
	if err = m.fs.Mkdir(staging); err == nil {
		err = m.initialize(staging, origin)
	}
	if err == nil {
		err = m.fs.Rename(staging, d.pathOf(p))
	}
	if err != nil {
		return false, errors.Join(err, m.pool.RemoveAll(staging))
	}
	return true, m.pool.SyncDir(d.path)
}

// Delete closes a log and durably removes it, even if it is damaged. Deleting
// what is absent succeeds. A log in a directory that is offline cannot be deleted.
func (m *Manager) Delete(p Partition) error {
	m.changeMu.Lock()
	defer m.changeMu.Unlock()
	entry, err := m.lookUp(p)
	if errors.Is(err, ErrNotFound) {
		return nil
	} else if err = cmp.Or(err, entry.dir.failure()); err != nil {
		return err
	}
	if entry.log != nil {
		entry.log.abandon()
	}
	if err := m.remove(p, entry.dir); err != nil {
		m.open(p, entry.dir)
		return markFull(err)
	}
	m.writeCatalogs()
	return nil
}

// remove takes a closed log's directory away. If it fails, the directory is where it was.
func (m *Manager) remove(p Partition, d *logDir) error {
	doomed := filepath.Join(d.path, p.deletedName())
	if err := m.fs.Rename(d.pathOf(p), doomed); err != nil {
		return err
	}
	if err := m.pool.SyncDir(d.path); err != nil {
		return errors.Join(err, m.fs.Rename(doomed, d.pathOf(p)))
	}
	m.mu.Lock()
	delete(m.logs, p)
	m.mu.Unlock()
	if err := m.pool.RemoveAll(doomed); err != nil {
		m.logger.Warn("could not remove a deleted log; the next start will", "error", err)
	}
	return nil
}

// Close syncs and closes every log, and unlocks the directories.
func (m *Manager) Close() error {
	m.changeMu.Lock()
	defer m.changeMu.Unlock()
	m.mu.Lock()
	entries, closed := slices.Collect(maps.Values(m.logs)), m.closed
	m.closed = true
	m.mu.Unlock()
	if closed {
		return nil
	}
	errs := make([]error, len(entries))
	var group errgroup.Group
	group.SetLimit(parallelLogs)
	for i, entry := range entries {
		if entry.log != nil {
			group.Go(func() error { errs[i] = entry.log.Close(); return nil })
		}
	}
	_ = group.Wait() // the failures are in errs
	for _, d := range m.dirs {
		unlock(d.locks)
	}
	return errors.Join(errs...)
}
