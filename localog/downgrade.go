package localog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"path/filepath"
	"slices"

	"github.com/tiercel/tiercel/localog/batch"
)

// Blocker is a file that keeps Kafka from opening a partition directory, or from seeing all its records.
type Blocker struct{ Path, Reason string }

// DowngradeBlockers lists what [Downgrade] would have to change. It only reads
// the directory, so the log may be open.
func DowngradeBlockers(dir string) ([]Blocker, error) {
	e, err := newEnv(Options{})
	if err != nil {
		return nil, err
	}
	return e.blockers(dir)
}

func (e *env) blockers(dir string) (blockers []Blocker, err error) {
	found, err := e.list(dir)
	if err != nil {
		return nil, err
	}
	if len(found.logs) == 0 {
		return nil, fmt.Errorf("%w: %s holds no segments", ErrNotFound, dir)
	}
	if found.has(journalFile) {
		blockers = append(blockers, Blocker{filepath.Join(dir, journalFile), "a downgrade is unfinished"})
	}
	for _, f := range found.logs {
		switch info, err := e.fs.Stat(f.path); {
		case errors.Is(err, fs.ErrNotExist): // renamed or released since the listing
		case err != nil:
			return nil, err
		case e.isWide(info.Size()):
			blockers = append(blockers, Blocker{f.path, fmt.Sprintf("%d bytes, above Kafka's limit of %d", info.Size(), e.limits.narrowBytes)})
		case f.after >= 0:
			blockers = append(blockers, Blocker{f.path, "a roll is unfinished, so Kafka would not see this segment"})
		}
	}
	return blockers, nil
}

// DowngradeOptions are the arguments of [Downgrade].
type DowngradeOptions struct {
	Options
	// Progress, if set, is told how many bytes have been moved, and how many must be.
	Progress func(done, total int64)
}

// Downgrade makes a closed log one that Kafka opens. It recovers the log, checks
// every segment above [MaxKafkaSegmentBytes], and splits those at batch
// boundaries. The pieces get no indexes: whoever opens them builds their own.
//
// It needs free space for one piece. If the splitting is interrupted, the log
// cannot be opened until Downgrade has been called again and has finished.
func Downgrade(ctx context.Context, dir string, opts DowngradeOptions) error {
	e, err := newEnv(opts.Options)
	if err != nil {
		return err
	}
	if dir, err = filepath.Abs(dir); err != nil {
		return err
	}
	if _, err := e.blockers(dir); err != nil {
		return err
	}
	locks, err := e.lockPartition(dir)
	if err != nil {
		return err
	}
	defer unlock(locks)

	cuts, err := e.readJournal(dir)
	if errors.Is(err, fs.ErrNotExist) {
		cuts, err = e.planCuts(ctx, dir)
		if err != nil || len(cuts) == 0 {
			return markFull(err)
		}
		err = e.writeJournal(dir, cuts)
	} else if err == nil {
		err = e.pool.SyncDir(dir) // the run that wrote the journal may have been killed before this
	}
	if err == nil {
		err = e.split(ctx, dir, cuts, opts.Progress)
	}
	if err == nil {
		err = e.finishDowngrade(dir, cuts)
	}
	return markFull(err)
}

// planCuts recovers and closes the log, and returns where to split its large segments.
func (e *env) planCuts(ctx context.Context, dir string) (cuts []cut, err error) {
	l, err := e.openLog(dir, e.defaults)
	if err != nil {
		return nil, err
	}
	for _, s := range l.segments {
		if e.isWide(s.Size) && err == nil {
			cuts, err = e.appendCuts(ctx, cuts, s)
		}
	}
	return cuts, errors.Join(err, l.Close())
}

func (e *env) appendCuts(ctx context.Context, cuts []cut, s *segment) ([]cut, error) {
	first := len(cuts)
	piece, next := cut{segment: s.base, base: s.base}, s.base
	_, err := scanFile(s.file, 0, s.Size, func(position int64, h *batch.Header) error {
		if e.isWide(h.Size) {
			return fmt.Errorf("%w: the batch at position %d of %s does not fit in any Kafka segment", ErrTooLarge, position, s.file.Path())
		}
		if e.isWide(position+h.Size-piece.start) || h.LastOffset()-piece.base > math.MaxInt32 {
			piece.start, piece.base = position, h.BaseOffset
			if h.Magic < 2 {
				piece.base = max(next, h.BaseOffset-math.MaxInt32)
			}
			cuts = append(cuts, piece)
		}
		if len(cuts) > first {
			cuts[len(cuts)-1].end = position + h.Size
		}
		next = h.LastOffset() + 1
		return ctx.Err()
	})
	return cuts, err
}

// finishDowngrade moves the recovery point off the segments that were split, and ends the journal.
func (e *env) finishDowngrade(dir string, cuts []cut) error {
	point, synced, err := e.readCheckpoint(dir)
	if err != nil {
		return err
	}
	if point != nil {
		for _, c := range slices.Backward(cuts) {
			if c.segment == point.Base {
				point.Base, point.Tip = c.base, emptyTip(c.base)
			}
		}
		point.Contiguous = false
		if err := e.createCheckpoint(dir, *point, synced); err != nil {
			return err
		}
	}
	return cmp.Or(e.pool.Remove(filepath.Join(dir, journalFile)), e.pool.SyncDir(dir))
}
