package tier

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
)

// maxReadBytes keeps a read's memory from growing with the size of a segment.
const maxReadBytes = 64 << 20

// Read is [localog.Log.Read] for both tiers. It returns whole batches whose CRCs
// have been checked, and the offset to read next. The first batch may begin before
// offset. MaxBytes counts as at most 64 MiB. The batches come from one segment, so
// read again for more. There are none if nothing fits, or nothing is committed there yet.
//
// An offset outside the log is [localog.ErrDeleted] or [localog.ErrPastEnd]. A
// local offset needs no sidecar.
func (l *Log) Read(ctx context.Context, offset int64, opts localog.ReadOptions) (batches []byte, next int64, err error) {
	opts.MaxBytes = min(max(opts.MaxBytes, 0), maxReadBytes)
	for from := offset; ; from = next {
		batches, next, err = l.readLocal(from, opts)
		if errors.Is(err, localog.ErrTiered) {
			batches, next, err = l.readRemote(ctx, from, opts)
		}
		switch {
		case errors.Is(err, errNotRemote):
			next = from
		case err != nil || len(batches) > 0:
			return batches, next, err
		case next == from:
			return nil, offset, nil
		}
	}
}

func (l *Log) readLocal(offset int64, opts localog.ReadOptions) ([]byte, int64, error) {
	found, err := l.local.Read(offset, opts)
	if err != nil {
		return nil, 0, err
	}
	defer found.Close()
	data := make([]byte, found.Size())
	n, err := io.ReadFull(found, data)
	if err == nil {
		return data, found.NextOffset(), nil
	}
	if errors.Is(err, localog.ErrCorrupt) {
		// Return the good batches before the damage. The next read starts at the damage, and reports it.
		if good, next, _ := wholeBatches(data[:n], math.MaxInt64); len(good) > 0 {
			return good, next, nil
		}
	}
	return nil, 0, err
}

// errNotRemote means that the log has changed, so that the local log must answer for the offset.
var errNotRemote = errors.New("the offset is no longer in the remote tier")

// readRemote returns no batches and a later offset if it finds a gap.
func (l *Log) readRemote(
	ctx context.Context, offset int64, opts localog.ReadOptions,
) (batches []byte, next int64, err error) {
	err = l.withHistory(ctx, func(h history) error {
		if offset < h.Start || offset >= h.LocalStart {
			return errNotRemote
		}
		next = offset
		return l.walk(ctx, h, offset, h.LocalStart, func(p place) (_ bool, err error) {
			batches, next, err = l.readPlace(ctx, p, anyTime, opts)
			return false, err
		})
	})
	return batches, next, err
}

// OffsetForTimestamp returns the first record from the log start offset up to the high
// watermark whose timestamp is at least timestampMs. If there is none, its offset is -1.
func (l *Log) OffsetForTimestamp(ctx context.Context, timestampMs int64) (offset, foundMs int64, err error) {
	if err := l.local.Err(); err != nil {
		return -1, -1, err
	}
	// A segment that is released during the search may be missed in both tiers.
	for again := true; again && err == nil; {
		err = l.withHistory(ctx, func(h history) (err error) {
			offset, foundMs, again = -1, -1, false
			err = l.walk(ctx, h, h.Start, h.LocalStart, func(p place) (_ bool, err error) {
				offset, foundMs, err = l.searchPlace(ctx, p, timestampMs)
				return offset < 0, err
			})
			if err == nil && offset < 0 {
				offset, foundMs, err = l.local.OffsetForTimestamp(timestampMs)
				again = l.local.Offsets().LocalStart != h.LocalStart
			}
			return err
		})
	}
	if err != nil {
		return -1, -1, err
	}
	return offset, foundMs, nil
}

func (l *Log) searchPlace(ctx context.Context, p place, timestampMs int64) (offset, foundMs int64, _ error) {
	for p.maxTimestampMs >= timestampMs && p.from < p.until {
		b, next, err := l.readPlace(ctx, p, timestampMs, oneBatch)
		if err != nil || len(b) == 0 {
			return -1, -1, err
		}
		offset, foundMs, err = batch.Search(b, p.from, timestampMs)
		if h, _ := batch.ParseHeader(b); errors.Is(err, batch.ErrTooLarge) && h.Magic == 2 {
			// As the local log does, answer with the batch's first offset, which skips no record.
			return max(h.BaseOffset, p.from), h.MaxTimestamp, nil
		} else if err != nil {
			return -1, -1, damaged(p, err)
		}
		if offset >= 0 {
			return offset, foundMs, nil
		}
		p.from = next
	}
	return -1, -1, nil
}

func damaged(p place, cause error) error {
	return fmt.Errorf("%w: remote segment %s, near offset %d: %w", localog.ErrCorrupt, p.id, p.from, cause)
}
