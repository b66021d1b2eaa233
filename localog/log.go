package localog

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"sync"
	"time"

	"github.com/tiercel/tiercel/localog/internal/files"
)

// Log is one partition's directory of segments.
type Log struct {
	*env
	dir            string
	topicID        [16]byte
	checkpointFile *files.File
	locks          []io.Closer
	tasks          sync.WaitGroup

	// The locks, in the order in which they are taken.
	appendMu   sync.Mutex // held to change the end of the log
	maintainMu sync.Mutex // held to write indexes, checkpoints and epochs, and to remove segments
	mu         sync.Mutex // guards what follows, and is never held across I/O

	config        Config
	segments      []*segment // never empty; the last is active
	releasing     map[*segment]struct{}
	epochs        []EpochStart // replaced, never changed in place
	saved         checkpoint
	contiguous    bool
	highWatermark int64
	err           error         // why the log is closed or offline
	changed       chan struct{} // closed when readers may have something new; nil while nobody waits
	committed     chan struct{} // what NextCommit returned; nil while nobody waits
	revision      int64         // 1 at open, and raised by each truncation or restart
	syncState
	maintenance
}

// Offsets describe a log at one moment. Start ≤ LocalStart ≤ End, and Start ≤ HighWatermark ≤ End.
type Offsets struct {
	// Start is the first offset that has not been deleted, wherever it is kept.
	Start int64
	// LocalStart is the first offset that can be read here.
	LocalStart int64
	// HighWatermark is the offset at which consumers' reads end.
	HighWatermark int64
	// End is the offset after the last record.
	End int64
}

func nowMs() int64 { return time.Now().UnixMilli() }

// Dir returns the log's directory, as an absolute path.
func (l *Log) Dir() string { return l.dir }

// Partition returns what the directory's name says, or the zero value if it is not a partition's.
func (l *Log) Partition() Partition {
	p, _ := parsePartition(filepath.Base(l.dir))
	return p
}

// TopicID returns the id in partition.metadata, or zero if there is none. [TopicID.String] gives its text.
func (l *Log) TopicID() [16]byte { return l.topicID }

// Stats returns the log's counters. The logs of a [Manager] share theirs.
func (l *Log) Stats() Stats { return l.stats() }

// Err returns nil while the log works, and then an [ErrOffline] or [ErrClosed].
func (l *Log) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.err
}

// Offsets returns the log's offsets.
func (l *Log) Offsets() Offsets {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.offsets()
}

func (l *Log) offsets() Offsets {
	o := Offsets{End: l.active().Next}
	if len(l.unacknowledged) > 0 {
		o.End = l.unacknowledged[0].offset
	}
	o.Start = min(l.saved.StartOffset, o.End)
	o.LocalStart = max(o.Start, l.segments[0].base)
	o.HighWatermark = o.End
	if l.config.Replicated {
		o.HighWatermark = min(max(l.highWatermark, o.Start), o.End)
	}
	return o
}

func (l *Log) active() *segment { return l.segments[len(l.segments)-1] }

// AdvanceHighWatermark lets consumers of a replicated log read up to offset. It
// never moves back, and stops at the end of the log. It is stored with each
// recovery point and at Close, so a crash can lower it.
func (l *Log) AdvanceHighWatermark(offset int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	before := l.countCommitted()
	l.highWatermark = max(l.highWatermark, min(offset, l.offsets().End))
	l.notify()
	if l.countCommitted() > before {
		l.announceSegments()
	}
}

// knownHighWatermark returns the high watermark that is safe to store. A log that is not replicated commits its end
// only by appending, so a tool that opens a replica with the default settings commits nothing. The caller holds mu.
func (l *Log) knownHighWatermark() int64 {
	o := l.offsets()
	if l.config.Replicated || l.appended > 0 {
		return o.HighWatermark
	}
	return min(max(l.highWatermark, o.Start), o.End)
}

// Wait returns once the high watermark is past offset, or with uncommitted the
// end of the log. It fails when ctx ends, the log stops working, or offset is
// past the end, as after a truncation.
func (l *Log) Wait(ctx context.Context, offset int64, uncommitted bool) error {
	for {
		l.mu.Lock()
		o, err := l.offsets(), l.err
		if err == nil && offset > o.End {
			err = outOfRange(offset, o)
		}
		if err != nil || o.readable(uncommitted) > offset {
			l.mu.Unlock()
			return err
		}
		if l.changed == nil {
			l.changed = make(chan struct{})
		}
		changed := l.changed
		l.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (o Offsets) readable(uncommitted bool) int64 {
	if uncommitted {
		return o.End
	}
	return o.HighWatermark
}

func outOfRange(offset int64, o Offsets) error {
	kind, first := ErrTiered, o.LocalStart
	if offset < o.Start {
		kind, first = ErrDeleted, o.Start
	} else if offset > o.End {
		kind, first = ErrPastEnd, o.Start
	}
	return fmt.Errorf("%w: %d is not from %d to %d", kind, offset, first, o.End)
}

func (l *Log) notify() {
	if l.changed != nil {
		close(l.changed)
		l.changed = nil
	}
}

// writeFailed takes the log offline, unless err is nil or transient.
func (l *Log) writeFailed(err error) error {
	if err == nil || isTransient(err) {
		return markFull(err)
	}
	return l.goOffline(err)
}

func (l *Log) goOffline(cause error) error {
	if l.stop(offline(l.dir, cause)) {
		l.logger.Error("log is offline", "dir", l.dir, "error", cause)
	}
	return l.Err()
}

func offline(dir string, cause error) error {
	return fmt.Errorf("%w: %s: %w", ErrOffline, dir, cause)
}

// stop makes every later call fail, and reports whether the log worked until now.
func (l *Log) stop(err error) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	first := l.err == nil
	if first || errors.Is(err, ErrClosed) {
		l.err = err
	}
	l.cancelFlush()
	l.syncEnded.Broadcast()
	l.notify()
	l.signalCommit()
	return first
}

// exclusively runs work while nothing else changes the log.
func (l *Log) exclusively(work func() error) error {
	l.appendMu.Lock()
	defer l.appendMu.Unlock()
	return l.maintaining(work)
}

// maintaining runs work under maintainMu, if the log still works.
func (l *Log) maintaining(work func() error) error {
	l.maintainMu.Lock()
	defer l.maintainMu.Unlock()
	if err := l.Err(); err != nil {
		return err
	}
	return work()
}

// Close syncs the log and closes it, along with its open ranges. It returns an
// error if the log is offline, since appends may then be lost. Closing again does nothing.
func (l *Log) Close() error {
	err := l.exclusively(func() error {
		defer l.stop(ErrClosed)
		l.mu.Lock()
		s := l.active()
		s.finishIndexes()
		l.mu.Unlock()
		if err := l.Sync(); err != nil {
			return err
		}
		err := l.writeFailed(l.fitIndexes(s, s.Size))
		if err == nil {
			err = l.checkpoint()
		}
		if errors.Is(err, ErrDiskFull) {
			l.logger.Warn("no room for indexes; the next open will write them", "dir", l.dir)
			return nil
		}
		return err
	})
	l.abandon()
	if errors.Is(err, ErrClosed) {
		return nil
	}
	return err
}

// abandon closes the log without a sync.
func (l *Log) abandon() {
	l.stop(ErrClosed)
	l.tasks.Wait()
	l.appendMu.Lock()
	defer l.appendMu.Unlock()
	l.maintainMu.Lock()
	defer l.maintainMu.Unlock()

	l.mu.Lock()
	for l.syncing {
		l.syncEnded.Wait()
	}
	segments, releasing, locks := l.segments, l.releasing, l.locks
	l.releasing, l.locks = nil, nil
	l.mu.Unlock()
	for _, s := range segments {
		s.close()
	}
	for s := range releasing {
		l.unlink(s)
	}
	l.checkpointFile.Retire()
	unlock(locks)
}

func unlock(locks []io.Closer) {
	for _, lock := range locks {
		lock.Close()
	}
}
