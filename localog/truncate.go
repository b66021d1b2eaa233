package localog

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"sort"

	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/localog/internal/index"
)

// Truncate removes every batch that has a record at or after offset, and the
// epochs that start there. The log may therefore end before offset. Below the
// first local segment it removes every local record, and keeps the earlier epochs.
// A crash during it leaves a log that ends somewhere between the old end and the new.
func (l *Log) Truncate(offset int64) error {
	if offset < 0 {
		return fmt.Errorf("%w: cannot truncate to %d", ErrOutOfRange, offset)
	}
	return l.exclusively(func() error {
		if offset >= l.active().Next {
			return l.writeFailed(l.setEpochs(epochsBefore(l.epochs, l.active().Next)))
		}
		if offset < l.segments[0].base {
			return l.restart(Origin{FirstOffset: offset, StartOffset: min(offset, l.saved.StartOffset)}, l.epochs)
		}
		if err := l.checkpoint(); err != nil {
			return err
		}
		i := sort.Search(len(l.segments), func(i int) bool { return l.segments[i].base > offset }) - 1
		kept, err := l.cutBefore(l.segments[i], offset)
		if err != nil {
			return markFull(err)
		}
		if err := l.truncate(i, kept); err != nil {
			return l.goOffline(err)
		}
		return nil
	})
}

// cutBefore returns the segment as it will be after a truncation to offset. It changes nothing yet.
func (l *Log) cutBefore(old *segment, offset int64) (*segment, error) {
	c := old.cursor()
	if err := c.seekEnd(old.Size, offset); err != nil {
		return nil, err
	}
	size := c.position
	s := l.newSegment(old.base, old.file)
	offsets, _, offsetsErr := old.offsets.Floor(c.byOffset(c.next - 1))
	times, _, timesErr := old.times.Floor(index.Query{Target: c.next - 1, ByValue: true, Low: old.base, High: old.Next})
	err := cmp.Or(offsetsErr, timesErr)
	if err == nil {
		err = l.openIndexes(s, old.offsets.Wide, offsets+1, times+1)
	}
	if err == nil {
		err = l.findTip(s, size)
	}
	if needsScan(err) {
		s.resetIndexes(l.pool, l.isWide(size))
		err = l.scan(s, size, nil)
	}
	if err != nil {
		s.closeIndexes()
		return nil, err
	}
	s.Unindexed = 0
	if size > 0 {
		s.FirstWriteMs = old.FirstWriteMs
	}
	return s, nil
}

// truncate replaces the segments from number i on by kept. It cannot be undone part-way.
func (l *Log) truncate(i int, kept *segment) error {
	l.mu.Lock()
	old := l.replaceSegments(i, kept)
	l.mu.Unlock()
	old[0].closeIndexes()
	defer func() {
		for _, s := range old[1:] {
			s.close()
		}
	}()
	// Move the recovery point back first, so that it never points at data that has been removed.
	if kept.offsets.Staged() {
		if err := l.syncIndexes([]*segment{kept}); err != nil {
			return err
		}
	}
	l.mu.Lock()
	point := l.recoveryPoint()
	l.mu.Unlock()
	point.Generation++
	point.StartOffset = min(point.StartOffset, kept.Next)
	if err := l.save(point); err != nil {
		return err
	}
	for _, s := range slices.Backward(old[1:]) {
		if err := cmp.Or(s.file.Remove(), l.pool.SyncDir(l.dir), l.removeCompanions(s)); err != nil {
			return err
		}
	}
	if err := cmp.Or(kept.file.Truncate(kept.Size), kept.file.Sync()); err != nil {
		return err
	}
	if err := l.fitIndexes(kept, kept.Size); err != nil {
		return err
	}
	if old[0].offsets.Wide != kept.offsets.Wide {
		if err := errors.Join(l.pool.Remove(old[0].offsets.Path()), l.pool.Remove(old[0].times.Path())); err != nil {
			return err
		}
	}
	return cmp.Or(l.syncIndexes([]*segment{kept}), l.forgetProducersAfter(kept), l.setEpochs(epochsBefore(l.epochs, kept.Next)))
}

// replaceSegments makes s the active segment, as number i. Everything must be synced. The caller holds mu.
func (l *Log) replaceSegments(i int, s *segment) (old []*segment) {
	l.revision++
	old = l.segments[i:]
	for _, s := range old {
		s.truncated.Store(true)
	}
	l.segments = append(l.segments[:i:i], s)
	l.unsynced = []*segment{s}
	l.syncedOffset = s.Next
	l.highWatermark = min(l.highWatermark, s.Next)
	l.notify()
	return old
}

// forgetProducersAfter removes what Kafka recorded about offsets past the segment's end.
func (l *Log) forgetProducersAfter(s *segment) error {
	const txnEntryBytes, lastOffsetPosition = 34, 18
	names, err := l.pool.List(l.dir)
	for _, name := range names {
		if offset, suffix, ok := kafkafile.ParseName(name); ok && suffix == snapshotSuffix && offset > s.Next {
			err = errors.Join(err, l.pool.Remove(filepath.Join(l.dir, name)))
		}
	}
	if err != nil {
		return err
	}
	aborted, err := l.pool.ReadFile(s.stem+txnSuffix, maxTextBytes)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	n := 0
	for n+txnEntryBytes <= len(aborted) && int64(binary.BigEndian.Uint64(aborted[n+lastOffsetPosition:])) < s.Next {
		n += txnEntryBytes
	}
	return l.pool.ReplaceFile(s.stem+txnSuffix, aborted[:n])
}
