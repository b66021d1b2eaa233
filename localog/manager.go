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

	catalogMu sync.Mutex

	mu          sync.Mutex // guards what follows
	logs        map[Partition]logEntry
	changing    map[Partition]*logDir // being created or deleted, with the directory once it is chosen
	changeEnded sync.Cond
	closed      bool
}

// lockForChange waits until nobody else is creating or deleting p, and returns the function that unlocks it.
func (m *Manager) lockForChange(p Partition) (release func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, busy := m.changing[p]; busy; _, busy = m.changing[p] {
		m.changeEnded.Wait()
	}
	m.changing[p] = nil
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.changing, p)
		m.changeEnded.Broadcast()
	}
}

// logEntry is a partition's directory, with its open log or the reason why it could not be opened.
type logEntry struct {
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
	m := &Manager{env: e, logs: map[Partition]logEntry{}, changing: map[Partition]*logDir{}}
	m.changeEnded.L = &m.mu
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

func (m *Manager) configOf(p Partition) Config {
	if m.configFor != nil {
		return m.configFor(p)
	}
	return m.defaults
}

func (m *Manager) open(p Partition, d *logDir) {
	entry := logEntry{dir: d}
	entry.log, entry.err = m.openLog(d.pathOf(p), m.configOf(p))
	if entry.err != nil {
		m.logger.Error("log is offline", "dir", d.pathOf(p), "error", entry.err)
		entry.err = offline(d.pathOf(p), markFull(entry.err))
	}
	m.put(p, entry)
}

func (m *Manager) put(p Partition, entry logEntry) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.logs[p] = entry
}

func (m *Manager) lookUp(p Partition) (logEntry, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	entry, ok := m.logs[p]
	if m.closed {
		return logEntry{}, ErrClosed
	} else if !ok {
		return logEntry{}, fmt.Errorf("%w: %q", ErrNotFound, p.String())
	}
	return entry, nil
}

func (p logEntry) failure() error {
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
	defer m.lockForChange(p)()
	if _, err := m.lookUp(p); err == nil {
		return nil, fmt.Errorf("%w: %s", ErrExists, p)
	} else if !errors.Is(err, ErrNotFound) {
		return nil, err
	}
	var failures error
	for _, d := range m.byFreeSpace(p) {
		visible, err := m.createIn(d, p, origin)
		if !visible {
			failures = errors.Join(failures, err)
			continue
		}
		var l *Log
		if err == nil {
			l, err = m.openLog(d.pathOf(p), m.configOf(p))
		}
		if err == nil {
			m.put(p, logEntry{dir: d, log: l})
			m.writeCatalogs()
			return l, nil
		}
		// No caller has seen the log yet, so it is safe to remove.
		if undoErr := m.remove(p, d); undoErr != nil {
			m.put(p, logEntry{dir: d, err: offline(d.pathOf(p), undoErr)})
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
	err = m.fs.Mkdir(staging)
	if err == nil {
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
	defer m.lockForChange(p)()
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
	renamed := filepath.Join(d.path, p.deletedName())
	if err := m.fs.Rename(d.pathOf(p), renamed); err != nil {
		return err
	}
	if err := m.pool.SyncDir(d.path); err != nil {
		return errors.Join(err, m.fs.Rename(renamed, d.pathOf(p)))
	}
	m.mu.Lock()
	delete(m.logs, p)
	m.mu.Unlock()
	if err := m.pool.RemoveAll(renamed); err != nil {
		m.logger.Warn("could not remove a deleted log; the next start will", "error", err)
	}
	return nil
}

// Close syncs and closes every log, and unlocks the directories.
func (m *Manager) Close() error {
	m.mu.Lock()
	closed := m.closed
	m.closed = true
	for len(m.changing) > 0 {
		m.changeEnded.Wait()
	}
	entries := slices.Collect(maps.Values(m.logs))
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
