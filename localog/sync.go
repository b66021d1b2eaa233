package localog

import (
	"math"
	"sync"
	"time"
)

// syncState says how much of the log is durable. Every append and roll is a numbered change.
type syncState struct {
	changes       int64
	syncedChanges int64
	syncedOffset  int64
	unsynced      []*segment // those that may hold unsynced changes; the active one is always last
	syncing       bool
	syncEnded     sync.Cond
	// unacknowledged are the appends that are waiting for their sync. Readers see nothing from the first of them on.
	unacknowledged []pendingAppend
	flushTimer     *time.Timer
}

type pendingAppend struct{ change, offset int64 }

// Sync makes every append that has returned durable.
func (l *Log) Sync() error {
	l.mu.Lock()
	change, err := l.changes, l.err
	l.mu.Unlock()
	if err != nil {
		return err
	}
	return l.syncThrough(change)
}

// syncThrough returns once a change is durable. One caller at a time syncs, on
// behalf of all who have written by then.
func (l *Log) syncThrough(change int64) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.syncedChanges < change {
		switch {
		case l.err != nil:
			return l.err
		case l.syncing:
			l.syncEnded.Wait()
		default:
			if err := l.syncOldest(); err != nil {
				return err
			}
		}
	}
	return nil
}

// syncOldest syncs the first unsynced segment. The caller holds mu, which is released during the sync.
func (l *Log) syncOldest() error {
	s, sealed, change := l.unsynced[0], len(l.unsynced) > 1, l.changes
	if sealed {
		change = s.lastChange
	}
	unnamed, mark := s.unnamed, syncMark{l.saved.Generation, s.Next, s.LastCRC}
	l.syncing = true
	l.mu.Unlock()
	err := l.writeFailed(l.syncSegment(s, unnamed))
	if err == nil {
		l.writeSyncMark(mark)
	}
	l.mu.Lock()
	l.syncing = false
	l.syncEnded.Broadcast()
	if err != nil {
		return err
	}
	if l.err != nil {
		return l.err // The waiting appends have already failed, so they must not become visible.
	}

	s.unnamed = false
	if sealed {
		l.unsynced = l.unsynced[1:]
	}
	l.syncedChanges, l.syncedOffset = change, mark.Offset
	for len(l.unacknowledged) > 0 && l.unacknowledged[0].change <= change {
		l.unacknowledged = l.unacknowledged[1:]
	}
	l.notify()
	return nil
}

func (l *Log) syncSegment(s *segment, unnamed bool) error {
	if err := s.file.Sync(); err != nil || !unnamed {
		return err
	}
	if err := s.file.Rename(s.stem + logSuffix); err != nil {
		return err
	}
	return l.pool.SyncDir(l.dir)
}

// scheduleFlush starts a timer that syncs any unsynced changes within flush.ms. The caller holds mu.
func (l *Log) scheduleFlush() {
	const never = math.MaxInt64 / int64(time.Millisecond)
	if l.flushTimer != nil || l.config.FlushMs >= never || l.syncedChanges == l.changes || l.err != nil {
		return
	}
	l.flushTimer = time.AfterFunc(time.Duration(l.config.FlushMs)*time.Millisecond, func() {
		l.mu.Lock()
		l.cancelFlush()
		l.mu.Unlock()
		_ = l.Sync() // a failure takes the log offline, or is retried with the next checkpoint
	})
}

func (l *Log) cancelFlush() {
	if l.flushTimer != nil {
		l.flushTimer.Stop()
		l.flushTimer = nil
	}
}
