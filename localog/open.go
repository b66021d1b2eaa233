package localog

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
)

// Open opens the partition directory dir, which this package or Kafka wrote, and
// recovers it. If there is no log yet, it creates one that starts at offset 0 and
// has no topic id. A log that will be tiered needs one: use [OpenWithID].
func Open(dir string, opts Options) (*Log, error) {
	return openAlone(dir, opts, func(*env, string) error { return nil })
}

// OpenWithID is Open for a log of the topic with this id. It gives the id to a new
// log, or to one that has none. A log with another id is [ErrExists], and is left as it is.
func OpenWithID(dir string, id TopicID, opts Options) (*Log, error) {
	if id == (TopicID{}) {
		return nil, fmt.Errorf("%w: the topic id is zero", ErrInvalidArgument)
	}
	return openAlone(dir, opts, func(e *env, dir string) error { return e.assignTopicID(dir, id) })
}

// Create is Open for a new log. If dir holds one, it returns [ErrExists].
func Create(dir string, origin Origin, opts Options) (*Log, error) {
	if err := origin.validate(); err != nil {
		return nil, err
	}
	return openAlone(dir, opts, func(e *env, dir string) error { return e.initialize(dir, origin) })
}

// openAlone locks dir, calls prepare with its absolute path, and opens it.
func openAlone(dir string, opts Options, prepare func(e *env, dir string) error) (l *Log, err error) {
	e, err := newEnv(opts)
	if err != nil {
		return nil, err
	}
	if dir, err = filepath.Abs(dir); err != nil {
		return nil, err
	}
	if err := e.pool.MkdirAll(dir); err != nil {
		return nil, markFull(err)
	}
	locks, err := e.lockPartition(dir)
	if err != nil {
		return nil, err
	}
	err = prepare(e, dir)
	if err == nil {
		l, err = e.openLog(dir, e.defaults)
	}
	if err != nil {
		unlock(locks)
		return nil, markFull(err)
	}
	l.locks = locks
	return l, nil
}

// lockPartition locks dir against other logs, and its parent against a Manager or Kafka.
func (e *env) lockPartition(dir string) (locks []io.Closer, err error) {
	parent := filepath.Dir(dir)
	for _, path := range []string{dir, parent, filepath.Join(parent, lockFile)} {
		lock, err := e.fs.Lock(path, path == dir)
		if err == nil {
			locks = append(locks, lock)
		} else if path == dir || errors.Is(err, ErrLocked) {
			unlock(locks)
			return nil, err
		}
	}
	return locks, nil
}

// initialize makes dir a log. The checkpoint comes last, and tells the next open to create the first segment.
func (e *env) initialize(dir string, origin Origin) error {
	names, err := e.pool.List(dir)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(names, func(name string) bool { return name == checkpointFile || strings.HasSuffix(name, logSuffix) }) {
		return fmt.Errorf("%w in %s", ErrExists, dir)
	}
	if origin.TopicID != [16]byte{} {
		if err := e.pool.ReplaceFile(filepath.Join(dir, metadataFile), formatTopicID(origin.TopicID)); err != nil {
			return err
		}
	}
	return e.createCheckpoint(dir, restartPoint(0, origin), syncMark{})
}

func restartPoint(generation int64, origin Origin) checkpoint {
	return checkpoint{
		Generation: generation, Restarting: true, Contiguous: true,
		StartOffset: origin.StartOffset, HighWatermark: origin.FirstOffset,
		Base: origin.FirstOffset, Tip: emptyTip(origin.FirstOffset),
	}
}

func (e *env) openLog(dir string, config Config) (*Log, error) {
	if err := config.Validate(); err != nil {
		return nil, err
	}
	if _, err := e.fs.Stat(filepath.Join(dir, journalFile)); !errors.Is(err, fs.ErrNotExist) {
		return nil, errors.Join(err, fmt.Errorf("a downgrade of %s is unfinished: run it again", dir))
	}
	topicID, err := e.readTopicID(dir)
	if err != nil {
		return nil, err
	}
	l := &Log{env: e, dir: dir, topicID: topicID, config: config, revision: 1, releasing: map[*segment]struct{}{}}
	l.checkpointFile = e.pool.File(filepath.Join(dir, checkpointFile))
	l.syncEnded.L = &l.mu
	l.maintainMu.Lock()
	err = l.recover()
	l.maintainMu.Unlock()
	if err != nil {
		l.abandon()
		return nil, err
	}
	return l, nil
}
