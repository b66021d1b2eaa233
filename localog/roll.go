package localog

import (
	"errors"
	"fmt"
	"math"
	"strconv"

	"github.com/tiercel/tiercel/localog/internal/index"
)

// RollReason is why a segment was sealed.
type RollReason string

// The reasons.
const (
	RollSize      RollReason = "size"      // segment.bytes
	RollTime      RollReason = "time"      // segment.ms, by record timestamps
	RollIdle      RollReason = "idle"      // segment.ms, by the wall clock
	RollIndexFull RollReason = "index"     // segment.index.bytes
	RollOffsets   RollReason = "offsets"   // more than Kafka's indexes can express
	RollRequested RollReason = "requested" // a call of Roll
)

// Roll seals the active segment, unless it is empty, and waits until it is
// synced. It returns the base offset of the segment that is then active.
func (l *Log) Roll() (baseOffset int64, err error) {
	baseOffset, _, err = l.rollIf(RollRequested, func(*segment) bool { return true })
	return baseOffset, err
}

// RollIfDue is Roll if the active segment's first append was more than
// segment.ms, less its jitter, ago by the wall clock. Restarts do not reset that
// clock. Call it now and then, so that a quiet log's records are sealed too.
func (l *Log) RollIfDue() (rolled bool, err error) {
	_, rolled, err = l.rollIf(RollIdle, func(s *segment) bool { return nowMs()-s.FirstWriteMs > s.lifetimeMs(l.config) })
	return rolled, err
}

func (l *Log) rollIf(reason RollReason, due func(*segment) bool) (base int64, rolled bool, err error) {
	l.appendMu.Lock()
	l.mu.Lock()
	s, err := l.active(), l.err
	rolled = err == nil && s.Size > 0 && due(s)
	l.mu.Unlock()
	if rolled {
		s, err = l.roll(s, s.Next, reason)
	}
	l.appendMu.Unlock()
	if err == nil && (rolled || reason == RollRequested) {
		err = l.maintaining(l.checkpoint)
	}
	if err != nil {
		return 0, false, err
	}
	return s.base, rolled, nil
}

func (s *segment) lifetimeMs(c Config) int64 {
	return c.SegmentMs - int64(s.jitter*float64(min(c.SegmentJitterMs, c.SegmentMs, 1<<53)))
}

// segmentFor returns the segment that takes w, after a roll if one is due.
func (l *Log) segmentFor(w *write, s *segment, config Config) (*segment, error) {
	reason := l.rollReason(w, s, config)
	if reason == "" {
		return s, nil
	}
	offsets := w.offsets()
	if w.headers[0].Magic < 2 {
		// A compressed message of magic 0 or 1 does not record its first offset.
		offsets.BaseOffset = max(s.Next, offsets.LastOffset-math.MaxInt32)
	}
	if offsets.LastOffset-offsets.BaseOffset > math.MaxInt32 {
		return nil, fmt.Errorf("%w: it spans more than %d offsets", ErrTooLarge, math.MaxInt32)
	}
	return l.roll(s, offsets.BaseOffset, reason)
}

func (l *Log) rollReason(w *write, s *segment, c Config) RollReason {
	age := nowMs() - s.openedMs
	if s.firstTimestamp >= 0 {
		age = w.maxTimestamp - s.firstTimestamp
	}
	indexBytes := c.SegmentIndexBytes
	if l.isWide(c.SegmentBytes) {
		indexBytes *= (c.SegmentBytes + 1<<30 - 1) >> 30
	}
	switch {
	case s.Size > 0 && s.Size+w.size() > c.SegmentBytes:
		return RollSize
	case s.Size > 0 && age > s.lifetimeMs(c):
		return RollTime
	case s.Size > 0 && (s.Offsets.Count >= indexBytes/index.Format{}.EntrySize() ||
		s.Times.Count >= indexBytes/index.Format{Time: true}.EntrySize()-1):
		return RollIndexFull
	case !l.isWide(s.Size) && !s.fitsKafkaIndex(w.offsets().LastOffset):
		return RollOffsets
	}
	return ""
}

// roll seals the active segment without waiting for the disk. The caller holds appendMu.
//
// The new file gets its ".log" name only once the old one is synced. That name
// thus proves to recovery that no earlier segment can be torn.
func (l *Log) roll(old *segment, base int64, reason RollReason) (*segment, error) {
	if err := l.fitActive(old, old.Size); err != nil {
		return nil, err
	}
	file := l.pool.NewFile(segmentStem(l.dir, base) + rolledSuffix + strconv.FormatInt(old.Next, 10))
	if err := file.Touch(); err != nil {
		return nil, l.writeFailed(errors.Join(err, file.Remove()))
	}
	s := l.newSegment(base, file)
	s.resetIndexes(l.pool, false)
	s.unnamed = true

	l.mu.Lock()
	old.finishIndexes()
	old.lastChange = l.changes
	l.changes++
	l.contiguous = l.contiguous && base == old.Next
	l.segments = append(l.segments, s)
	l.unsynced = append(l.unsynced, s)
	l.start(&l.checkpointing, l.checkpointInBackground)
	l.mu.Unlock()

	l.countRoll(reason)
	l.logger.Info("rolled a segment", "dir", l.dir, "reason", string(reason), "sealed_base_offset", old.base, "sealed_bytes", old.Size, "base_offset", base)
	return s, nil
}
