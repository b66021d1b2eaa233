package localog

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"
)

// SegmentInfo describes a segment.
type SegmentInfo struct {
	BaseOffset int64
	// NextOffset is the offset after the last batch. A follower's next segment may start later.
	NextOffset int64
	// Size is that of the log file. Only a follower can have an empty sealed segment.
	Size int64
	// MaxTimestamp is the greatest record timestamp in Unix milliseconds, or -1.
	MaxTimestamp int64
	// LastWritten is the time of the last append by this machine's clock.
	LastWritten time.Time
	// Epochs are the leader epochs of its offsets, those before the log start offset left out.
	Epochs []EpochStart
	// Sealed is true for all but the active segment.
	Sealed bool
	// Synced means that it is sealed and durable. A truncation may still remove
	// its records, so copy only what [Log.CommittedSegments] lists.
	Synced  bool
	LogPath string
	// The index paths are set once it is synced, unless the disk had no room for the files.
	OffsetIndexPath, TimeIndexPath string
	// WideIndexes means .index64 and .timeindex64, in place of Kafka's formats.
	WideIndexes bool

	listedAt int64 // the log's revision, if CommittedSegments listed it
}

// Segments lists the local segments, oldest first. The last is the active one.
func (l *Log) Segments() []SegmentInfo { return l.listSegments(false) }

// CommittedSegments lists the local segments that are safe to copy elsewhere,
// oldest first. They are synced, and wholly below the high watermark.
func (l *Log) CommittedSegments() []SegmentInfo { return l.listSegments(true) }

func (l *Log) listSegments(committed bool) []SegmentInfo {
	l.mu.Lock()
	segments, epochs, listedAt := l.segments, l.epochs, int64(0)
	if committed {
		segments, listedAt = segments[:l.countCommitted()], l.revision
	}
	infos := make([]SegmentInfo, len(segments))
	for i, s := range segments {
		infos[i] = SegmentInfo{
			BaseOffset: s.base, NextOffset: s.Next, Size: s.Size, MaxTimestamp: s.Newest.Key,
			LastWritten: time.UnixMilli(s.lastWriteMs),
			Sealed:      s != l.active(), Synced: s.synced,
			LogPath: s.stem + logSuffix, WideIndexes: s.offsets.Wide, listedAt: listedAt,
		}
		if s.indexed {
			infos[i].OffsetIndexPath, infos[i].TimeIndexPath = s.offsets.Path(), s.times.Path()
		}
	}
	l.mu.Unlock()
	for i, info := range infos {
		infos[i].Epochs = epochsFrom(epochsBefore(epochs, info.NextOffset), info.BaseOffset)
	}
	return infos
}

// Release removes the oldest synced segments whose records are all below
// offset and the high watermark. The log start offset stays where it is, so
// call this once they are safe elsewhere. It needs no free space.
func (l *Log) Release(offset int64) error {
	return l.releaseIf(offset, func() bool { return true })
}

// ReleaseSegment is [Log.Release] up to the end of a segment that
// [Log.CommittedSegments] listed. If the log has been truncated since then, the
// same offsets may hold other records, so it does nothing.
func (l *Log) ReleaseSegment(s SegmentInfo) error {
	if s.listedAt == 0 {
		return fmt.Errorf("%w: CommittedSegments did not list the segment at %d", ErrInvalidArgument, s.BaseOffset)
	}
	return l.releaseIf(s.NextOffset, func() bool { return s.listedAt == l.revision })
}

func (l *Log) releaseIf(offset int64, allowed func() bool) error {
	var gone []*segment
	err := l.maintaining(func() (err error) {
		if allowed() {
			gone, err = l.release(offset)
		}
		return err
	})
	// Unlinking a large file is slow, and must hold up no checkpoint.
	for _, s := range gone {
		l.unpin(s)
	}
	return err
}

// AdvanceStartOffset deletes the records before offset, which may not pass the
// high watermark. The new start is durable before any segment goes. A lower
// offset than the present one changes nothing. It needs no free space.
func (l *Log) AdvanceStartOffset(offset int64) error {
	var start int64
	err := l.maintaining(func() error {
		o := l.Offsets()
		if offset > o.HighWatermark {
			return fmt.Errorf("%w: start offset %d is past the high watermark, %d", ErrOutOfRange, offset, o.HighWatermark)
		}
		start = max(o.Start, offset)
		if start == o.Start {
			return nil
		}
		// The start must not be durable before the records up to it are.
		if err := l.checkpoint(); errors.Is(err, ErrDiskFull) {
			if err := l.Sync(); err != nil {
				return err
			}
		} else if err != nil {
			return err
		}
		c := l.saved
		c.StartOffset = start
		if err := l.save(c); err != nil {
			return l.writeFailed(err)
		}
		epochs := epochsFrom(l.epochs, start)
		if err := l.setEpochs(epochs); !isTransient(err) {
			return l.writeFailed(err)
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		l.epochs = epochs // The write failed, but the next open derives the same history from the old file.
		return nil
	})
	if err != nil {
		return err
	}
	return l.Release(start)
}

// release takes segments out of the log, and returns them pinned. The caller holds maintainMu.
func (l *Log) release(offset int64) (gone []*segment, err error) {
	for {
		l.mu.Lock()
		s := l.segments[0]
		if !s.synced || s.Next > min(offset, l.offsets().HighWatermark) {
			l.mu.Unlock()
			return gone, nil
		}
		l.segments = l.segments[1:]
		l.releasing[s] = struct{}{}
		s.readers++
		l.mu.Unlock()
		gone = append(gone, s)

		// Each removal is durable before the next starts, so that a crash leaves no hole in the log.
		if s.file.Rename(fmt.Sprintf("%s%s.%08x%s", s.stem, logSuffix, rand.Uint32(), deletedSuffix)) != nil {
			err = s.file.Remove()
		}
		if err = cmp.Or(err, l.pool.SyncDir(l.dir), l.removeCompanions(s)); err != nil {
			return gone, l.goOffline(err)
		}
	}
}

// removeCompanions removes the files that go with a segment, Kafka's included.
func (l *Log) removeCompanions(s *segment) (err error) {
	s.closeIndexes()
	for _, path := range []string{s.offsets.Path(), s.times.Path(), s.stem + txnSuffix, s.stem + snapshotSuffix, s.stem + reindexSuffix} {
		err = errors.Join(err, l.pool.Remove(path))
	}
	return err
}

func (l *Log) unpin(s *segment) {
	l.mu.Lock()
	s.readers--
	_, waiting := l.releasing[s]
	last := waiting && s.readers == 0
	if last {
		delete(l.releasing, s)
	}
	l.mu.Unlock()
	if last {
		l.unlink(s)
	}
}

func (l *Log) unlink(s *segment) {
	if err := s.file.Remove(); err != nil {
		l.logger.Warn("could not remove a released segment; the next open will", "error", err)
	}
}
