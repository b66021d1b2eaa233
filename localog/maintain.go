package localog

import (
	"time"

	"github.com/tiercel/tiercel/internal/vfs"
	"github.com/tiercel/tiercel/localog/internal/index"
)

const (
	// spillEntries is how many index entries may gather in memory between checkpoints.
	spillEntries = 512
	// retryDelay is the wait before a checkpoint that found no room is tried again.
	retryDelay = time.Second
)

// maintenance is the state of a log's background work. An idle log has no goroutine.
type maintenance struct {
	// appended counts the bytes appended since the log was opened. The others are its value when that work last
	// happened.
	appended, writebackBegun, checkpointBegun, checkpointEnded int64

	writingBack, checkpointing task
	namesUnsynced              bool // guarded by maintainMu
	retrying                   bool
}

type task struct{ running, again bool }

// start runs work in the background. If it is running already, it runs once more afterwards. The caller holds mu.
func (l *Log) start(t *task, work func()) {
	t.again = true
	if t.running || l.err != nil {
		return
	}
	t.running = true
	l.tasks.Go(func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		for t.again && l.err == nil {
			t.again = false
			l.mu.Unlock()
			work()
			l.mu.Lock()
		}
		t.running = false
	})
}

// wrote counts an append of size bytes, and starts any writeback or checkpoint that is now due. The caller holds mu.
func (l *Log) wrote(size int64) {
	l.appended += size
	if l.appended-l.writebackBegun >= l.limits.writebackBytes {
		l.start(&l.writingBack, l.writeBack)
	}
	if l.appended-l.checkpointBegun >= l.limits.checkpointBytes {
		l.checkpointBegun = l.appended
		l.start(&l.checkpointing, l.checkpointInBackground)
	}
}

// writeBack asks the kernel to start writing recent appends to disk, so that the next sync has little left to do.
func (l *Log) writeBack() {
	const pageMask = 64<<10 - 1 // leave the page that is still being filled
	l.mu.Lock()
	s := l.active()
	from, to := max(s.Size-(l.appended-l.writebackBegun), 0)&^pageMask, s.Size&^pageMask
	due := l.appended-l.writebackBegun >= l.limits.writebackBytes
	if due {
		l.writebackBegun = l.appended
	}
	l.mu.Unlock()
	if !due {
		return
	}
	// Whatever fails here fails again at the next checkpoint, which reports it.
	if to > from {
		_ = s.file.Use(func(f vfs.File) error { f.StartWriteback(from, to-from); return nil })
	}
	if l.maintainMu.TryLock() {
		defer l.maintainMu.Unlock()
		_ = s.offsets.Spill(spillEntries)
		_ = s.times.Spill(spillEntries)
	}
}

// outrunsRecovery reports whether an append of size bytes would put the end of the log too far past the recovery point,
// and so leave too much to scan after a crash.
func (l *Log) outrunsRecovery(size int64) bool {
	behind := l.appended - l.checkpointEnded
	return behind > 0 && behind+size > l.limits.recoveryBytes
}

// catchUp writes a checkpoint if an append of size bytes needs the recovery point to move first.
func (l *Log) catchUp(size int64) error {
	return l.maintaining(func() error {
		l.mu.Lock()
		behind := l.outrunsRecovery(size)
		l.mu.Unlock()
		if !behind {
			return nil
		}
		return l.checkpoint()
	})
}

func (l *Log) checkpointInBackground() {
	_ = l.maintaining(l.checkpoint) // a failure takes the log offline, or is retried
}

// checkpoint syncs the log and its indexes, and moves the recovery point to its
// end. The caller holds maintainMu.
func (l *Log) checkpoint() error {
	l.mu.Lock()
	first := len(l.segments) - 1
	for first > 0 && !l.segments[first-1].indexed {
		first--
	}
	segments, point := l.segments[first:], l.recoveryPoint()
	change, appended := l.changes, l.appended
	l.checkpointBegun = appended
	l.mu.Unlock()

	if err := l.syncThrough(change); err != nil {
		return l.retryLater(err)
	}
	err := l.syncIndexes(segments)
	if err == nil {
		err = l.save(point)
	}
	// On a full disk the segments count as synced even without indexes, because copying and releasing them frees space.
	if err == nil || isFull(err) {
		l.markSynced(segments[:len(segments)-1], err == nil)
	}
	if err != nil {
		return l.retryLater(l.writeFailed(err))
	}
	l.mu.Lock()
	l.checkpointEnded = appended
	l.mu.Unlock()
	return nil
}

// recoveryPoint returns a checkpoint at the end of the log. The caller holds mu.
func (l *Log) recoveryPoint() checkpoint {
	c := l.saved
	c.Restarting, c.Contiguous = false, l.contiguous
	c.HighWatermark = l.knownHighWatermark()
	c.Base, c.Tip = l.active().base, l.active().tip
	return c
}

func (l *Log) syncIndexes(segments []*segment) error {
	for _, s := range segments {
		for _, x := range []*index.Index{s.offsets, s.times} {
			l.namesUnsynced = l.namesUnsynced || x.Staged()
			if err := x.Sync(); err != nil {
				return err
			}
		}
	}
	if l.namesUnsynced {
		if err := l.pool.SyncDir(l.dir); err != nil {
			return err
		}
		l.namesUnsynced = false
	}
	return nil
}

// markSynced marks sealed segments as synced, and announces them if any of them was not synced before.
func (l *Log) markSynced(sealed []*segment, indexed bool) {
	for _, s := range sealed {
		s.closeIfIdle()
	}
	anyNew := false
	l.mu.Lock()
	for _, s := range sealed {
		anyNew = anyNew || !s.synced
		s.synced, s.indexed = true, indexed
	}
	if anyNew {
		l.announceSegments()
	}
	l.mu.Unlock()
}

func (l *Log) retryLater(err error) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err == nil && !l.retrying {
		l.retrying = true
		time.AfterFunc(retryDelay, func() {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.retrying = false
			l.start(&l.checkpointing, l.checkpointInBackground)
		})
	}
	return err
}
