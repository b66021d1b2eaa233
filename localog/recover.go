package localog

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/localog/batch"
	"github.com/tiercel/tiercel/localog/internal/index"
)

// recovery is the state of opening a log. It changes no log file until all of them have been checked.
type recovery struct {
	*Log
	found       listing
	point       *checkpoint // nil if only Kafka has written to the directory
	knownSynced syncMark    // every record before it was once durable
	lastNamed   int64       // the base of the last segment with a ".log" name
	torn        *CorruptError
	orphans     []string     // unsynced segments that do not start where the surviving log ends
	seenEpochs  []EpochStart // in the batches that were scanned
}

// recover fills in a new Log from its directory. The caller holds maintainMu.
func (l *Log) recover() error {
	r := &recovery{Log: l}
	for _, step := range []func() error{r.survey, r.loadSegments, r.checkNothingLost, r.trim, r.loadEpochs, r.resume} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func (r *recovery) survey() (err error) {
	l := r.Log
	if r.point, r.knownSynced, err = l.readCheckpoint(l.dir); err != nil {
		return err
	}
	if r.found, err = l.list(l.dir); err != nil {
		return err
	}
	if r.point == nil && len(r.found.logs) == 0 {
		if err := l.initialize(l.dir, Origin{}); err != nil {
			return err
		}
		return r.survey()
	}
	// A killed process can leave changes that are visible but not yet durable.
	if err := l.pool.SyncDir(l.dir); err != nil {
		return err
	}
	if r.point != nil {
		l.saved = *r.point
		if err := cmp.Or(l.checkpointFile.Touch(), l.checkpointFile.Sync()); err != nil {
			return err
		}
	}
	if l.saved.Restarting {
		if err := l.replaceFiles(l.saved.Base); err != nil {
			return err
		}
		if r.found, err = l.list(l.dir); err != nil {
			return err
		}
	}
	r.lastNamed = -1
	for _, f := range r.found.logs {
		if f.after < 0 {
			r.lastNamed = f.base
		}
	}
	if r.lastNamed < 0 {
		return &CorruptError{Path: segmentStem(l.dir, l.saved.Base) + logSuffix, Reason: "the file is gone"}
	}
	return nil
}

func (r *recovery) loadSegments() error {
	r.contiguous = true
	for _, f := range r.found.logs {
		if f.after >= 0 && (f.base <= r.lastNamed || r.torn != nil || f.after != r.active().Next || f.base <= r.active().base) {
			r.orphans = append(r.orphans, f.path)
			continue
		}
		if len(r.segments) > 0 {
			if err := r.checkFollows(r.active(), f.base); err != nil {
				return err
			}
			if err := r.settle(r.active()); err != nil {
				return err
			}
		}
		s := r.newSegment(f.base, r.pool.File(f.path))
		s.unnamed = f.after >= 0
		r.segments = append(r.segments, s)
		if err := r.load(s); err != nil {
			return err
		}
	}
	return nil
}

func (r *recovery) checkFollows(previous *segment, base int64) error {
	r.contiguous = r.contiguous && previous.Next == base
	if previous.Next > base {
		return &CorruptError{previous.file.Path(), previous.LastPosition, fmt.Sprintf("offset %d belongs to the next segment, which starts at %d", previous.Next-1, base)}
	}
	if previous.Next < base && r.point != nil && r.point.Contiguous && base <= r.point.Base {
		return missing(previous, base)
	}
	return nil
}

func missing(s *segment, until int64) error {
	return &CorruptError{s.file.Path(), s.Size, fmt.Sprintf("offsets %d to %d were synced and are missing", s.Next, until-1)}
}

// load finds a segment's tip, scanning no more than it must.
func (r *recovery) load(s *segment) error {
	info, err := r.fs.Stat(s.file.Path())
	if err != nil {
		return err
	}
	size := info.Size()
	s.lastWriteMs = info.ModTime().UnixMilli()
	// A segment before the recovery point is sealed, synced and indexed. If there is no recovery point, all segments
	// but the last are assumed to be.
	settled := s.base < r.lastNamed && (r.point == nil || s.base < r.point.Base)
	atPoint := r.point != nil && s.base == r.point.Base

	loaded := false
	switch {
	case r.found.has(s.stem + reindexSuffix):
		err = errors.New("a read found it damaged")
	case settled || atPoint:
		if settled {
			err = r.loadSealed(s, size)
		} else {
			err = r.loadToRecoveryPoint(s, size, r.point.Tip)
		}
		loaded = err == nil
		if !loaded && !needsScan(err) {
			return err
		}
	}
	if !loaded {
		if err != nil && size > 0 {
			r.logger.Warn("rebuilding indexes", "segment", s.file.Path(), "cause", err)
		}
		s.resetIndexes(r.pool, r.isWide(size))
	}
	if !settled && (s.Size < size || s.unnamed || !loaded) {
		r.changes = 1
		if err := s.file.Touch(); err != nil {
			return err
		}
	}
	if err := r.scanTail(s, size); err != nil {
		return err
	}
	s.finishIndexes()
	if s.Size > 0 && s.FirstWriteMs == 0 {
		s.FirstWriteMs = s.lastWriteMs
		if atPoint && r.point.Tip.Size > 0 {
			s.FirstWriteMs = r.point.Tip.FirstWriteMs
		}
	}
	if !settled {
		r.unsynced = append(r.unsynced, s)
	}
	s.synced = settled
	return nil
}

// settle syncs any rebuilt indexes of a segment before the recovery point, once that segment is known to be complete.
func (r *recovery) settle(s *segment) error {
	if !s.synced {
		return nil
	}
	s.indexed = true
	defer s.closeIfIdle()
	return r.syncIndexes([]*segment{s})
}

// scanTail scans what is left of a segment, and decides whether damage there is a torn tail.
func (r *recovery) scanTail(s *segment, size int64) error {
	if s.Size == size {
		return nil
	}
	err := r.scan(s, size, func(h *batch.Header) error {
		if r.knownSynced.contradicts(h, s.Next) {
			return raised(s.file, s.Size, h, r.knownSynced.Offset)
		}
		r.seenEpochs, _ = withEpoch(r.seenEpochs, h.LeaderEpoch, h.BaseOffset)
		return nil
	})
	damage, ok := errors.AsType[*CorruptError](err)
	if !ok || s.base < r.lastNamed || s.Next < r.knownSynced.Offset {
		return err
	}
	if r.point == nil || size-s.Size > r.limits.recoveryBytes {
		// Kafka wrote this tail, and there is no record of how far it synced. Trim it only if no valid batch follows.
		if found, findErr := s.hasBatchAfter(size); found || findErr != nil {
			return cmp.Or(findErr, err)
		}
	}
	r.torn = damage
	return nil
}

func (r *recovery) checkNothingLost() error {
	if s := r.active(); s.Next < r.knownSynced.Offset {
		return missing(s, r.knownSynced.Offset)
	}
	return nil
}

func (r *recovery) trim() error {
	// Remove the orphans first, and durably. Otherwise a later recovery might find that they fit the end of the log.
	for _, path := range r.orphans {
		r.logger.Warn("removing a segment that was never synced and does not follow on", "segment", path)
		if err := cmp.Or(r.pool.Remove(path), r.pool.SyncDir(r.dir)); err != nil {
			return err
		}
	}
	s := r.active()
	if r.torn != nil {
		r.logger.Warn("trimming a torn tail", "segment", r.torn.Path, "position", s.Size, "cause", r.torn.Reason)
		if err := s.file.Truncate(s.Size); err != nil {
			return err
		}
	}
	if err := r.fitIndexes(s, s.Size); !errors.Is(err, index.ErrDamaged) {
		return err
	}
	// The indexes were built from the log, so an entry that does not fit means a damaged base offset in the log.
	return &CorruptError{s.file.Path(), 0, fmt.Sprintf("offset %d is too far from the segment's base", s.Next-1)}
}

// startWithoutCheckpoint never guesses too high for a tiered log, whose records before the start get deleted.
func (r *recovery) startWithoutCheckpoint() int64 {
	base := r.segments[0].base
	if !r.found.has(kafkafile.Tiered) {
		return base
	} else if len(r.epochs) > 0 && r.epochs[0].Offset < base {
		return r.epochs[0].Offset
	}
	return 0
}

// resume makes what was found durable, and clears away the rest.
func (r *recovery) resume() error {
	l := r.Log
	if len(l.unsynced) == 0 {
		l.unsynced = []*segment{l.active()}
	}
	l.syncedOffset = l.active().Next
	if r.point == nil {
		l.saved = restartPoint(0, Origin{FirstOffset: l.segments[0].base, StartOffset: r.startWithoutCheckpoint()})
		l.saved.Restarting = false
		if err := l.createCheckpoint(l.dir, l.saved, syncMark{}); err != nil {
			return err
		}
	}
	// Only committed segments are released, so the first local segment may know better than an old checkpoint.
	l.highWatermark = min(max(l.saved.HighWatermark, l.segments[0].base), l.active().Next)
	// Sync, so that readers see only durable records. The checkpoint after it may fail only because the disk is full.
	if err := l.Sync(); err != nil {
		return err
	}
	if err := l.checkpoint(); err != nil && (l.saved.Restarting || !errors.Is(err, ErrDiskFull)) {
		return err
	}
	for _, path := range r.found.leftovers(l.segments) {
		if err := l.pool.Remove(path); err != nil {
			return err
		}
	}
	l.active().closeIfIdle()
	l.checkpointFile.CloseIfIdle()
	return nil
}
