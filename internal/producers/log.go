// Package producers adds Kafka's idempotent producers to a local log: it refuses a batch
// that is out of order, and does not append one that is repeated.
//
// What it remembers is rebuilt after a crash from the newest snapshot and the batches
// after it. There is a snapshot at the end of each sealed segment, and one near the log's
// end. A log that has never had such a producer has none, and costs nothing.
//
// Everything is safe for concurrent use.
package producers

import (
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
)

const (
	// snapshotBytes is about the most that recovery reads of the log, whatever the size of its segments.
	snapshotBytes = 32 << 20
	// maxUnsaved bounds the memory of snapshots when segments roll faster than they are written.
	maxUnsaved = 4
)

// Options are what the logs of a sidecar share.
type Options struct {
	Census *Census
	Work   *background.Group
	Logger *slog.Logger
}

// Log is a local log with its producers. Whatever changes the log must go through it.
type Log struct {
	*localog.Log
	options  Options
	saving   *background.Pass
	appended atomic.Int64 // bytes since a snapshot was last asked for

	// filesMu is held to write or remove snapshots, and is taken before mu.
	filesMu sync.Mutex
	// mu is held from a batch's check until it is written and noted.
	mu sync.Mutex
	// saved has the offsets of the snapshot files, in ascending order. It is valid if listed is true.
	saved  []int64
	listed bool
	// table is nil until it is needed. It covers every batch before tableEnd, and no later one is idempotent.
	table    *table
	tableEnd int64
	// unsaved are the snapshots of segments' ends that have no file yet. The last one taken was at sealedEnd.
	unsaved   []snapshot
	sealedEnd int64
}

// Wrap reads no snapshot, so that opening many logs stays quick.
func Wrap(local *localog.Log, options Options) *Log {
	l := &Log{Log: local, options: options}
	l.saving = background.NewPass(options.Work, l.saveInBackground, func(err error) {
		if err != nil {
			options.Logger.Warn("a producer snapshot was not written, and will be retried",
				"dir", local.Dir(), "error", err)
		}
	})
	// What earlier processes appended is not counted, so the first append asks for a snapshot.
	l.appended.Store(snapshotBytes)
	_ = l.list() // It is tried again, and reported, at the first use.
	return l
}

// Append checks no sequences.
func (l *Log) Append(batches []byte, options localog.AppendOptions) (localog.Appended, error) {
	defer l.count(len(batches))
	return l.Log.Append(batches, options)
}

// Produce writes one batch of a Kafka producer. The caller must call wait, which returns once the
// batch is as durable as the options ask. A repeated batch gets the offsets that it got before.
func (l *Log) Produce(one []byte, options localog.AppendOptions) (_ localog.Appended, wait func() error, _ error) {
	defer l.count(len(one))
	h, err := batch.ParseHeader(one)
	if err != nil || !isIdempotent(h) {
		pending, err := l.BeginAppend(one, options)
		return pending.Appended, pending.Wait, err
	}
	if err := l.lockReady(); err != nil {
		return localog.Appended{}, nil, err
	}
	defer l.mu.Unlock()
	nowMs := time.Now().UnixMilli()
	original, err := l.table.check(h, nowMs)
	if original != nil || err != nil {
		// A header that was damaged on its way says nothing about sequences.
		if _, damage := batch.Verify(one); damage != nil {
			return localog.Appended{}, nil, damage
		} else if err != nil {
			return localog.Appended{}, nil, err
		}
		return *original, l.Sync, nil
	}
	pending, err := l.BeginAppend(one, options)
	if err != nil {
		return localog.Appended{}, nil, err
	}
	if pending.SegmentBaseOffset > l.sealedEnd {
		l.noteSealed(pending.SegmentBaseOffset)
		l.saving.Kick()
	}
	h.BaseOffset = pending.BaseOffset
	l.table.note(h, nowMs)
	l.tableEnd = pending.LastOffset + 1
	return pending.Appended, pending.Wait, nil
}

// lockReady takes mu, once the table is loaded and a snapshot tells recovery where to begin.
func (l *Log) lockReady() error {
	for {
		l.mu.Lock()
		if l.table != nil && len(l.saved) > 0 && len(l.unsaved) < maxUnsaved {
			return nil
		}
		l.mu.Unlock()
		if err := l.prepare(); err != nil {
			return err
		}
	}
}

func (l *Log) count(bytes int) {
	if l.appended.Add(int64(bytes)) >= snapshotBytes {
		l.appended.Store(0)
		l.saving.Kick()
	}
}

// Expire forgets the producers that have been idle for long.
func (l *Log) Expire() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.table != nil {
		l.table.expire(time.Now().UnixMilli())
	}
}

// Unload frees the table. The next use rebuilds it from the disk.
func (l *Log) Unload() { _ = l.rewrite(func() error { return nil }) }

// rewrite runs a change that the table cannot follow.
func (l *Log) rewrite(change func() error) error {
	l.filesMu.Lock()
	defer l.filesMu.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.table != nil {
		l.table.discard()
	}
	l.table, l.unsaved, l.listed = nil, nil, false
	return change()
}

// Truncate also forgets the batches that it removes.
func (l *Log) Truncate(offset int64) error {
	return l.rewrite(func() error { return l.Log.Truncate(offset) })
}

// RestartAt also forgets every producer.
func (l *Log) RestartAt(firstOffset, startOffset int64) error {
	return l.rewrite(func() error { return l.Log.RestartAt(firstOffset, startOffset) })
}

// Release first saves what the segments that go say about producers.
func (l *Log) Release(offset int64) error {
	if err := l.SnapshotThrough(offset); err != nil {
		return err
	}
	return l.Log.Release(offset)
}

// AdvanceStartOffset goes on without a snapshot, since deleting records is the remedy for damage and a full disk.
func (l *Log) AdvanceStartOffset(offset int64) error {
	if offset > l.Offsets().Start {
		if err := l.SnapshotThrough(offset); err != nil {
			l.options.Logger.Warn("producers may be forgotten with their records", "dir", l.Dir(), "error", err)
		}
	}
	return l.Log.AdvanceStartOffset(offset)
}
