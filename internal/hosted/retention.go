package hosted

import (
	"context"
	"fmt"
	"iter"
	"maps"
	"slices"
	"time"

	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
)

// expire moves the start offset past the segments that total retention drops.
func (l *Log) expire(ctx context.Context) error {
	limits, state := retentionOf(l.settings()), l.state()
	if limits.Ms < 0 && limits.Bytes < 0 {
		return nil
	}
	sizeAtMost, err := l.sizeAtMost()
	if err != nil {
		return err
	}
	start, roll, err := limits.Expire(l.extents(ctx), sizeAtMost, time.Now())
	if l.state().StartOffset != state.StartOffset {
		return nil // DeleteRecords has made the count wrong, and has asked for another pass.
	} else if err != nil {
		return fmt.Errorf("retention deletes nothing until it can see each segment: %w", err)
	}
	if roll {
		// Records may have come meanwhile, so the next pass decides about that segment.
		if _, err := l.local.Roll(); err != nil {
			return err
		}
	}
	return l.advanceStart(ctx, start)
}

// sizeAtMost may be too high, since the catalog's sum also counts duplicates.
func (l *Log) sizeAtMost() (int64, error) {
	recorded, err := l.logs.remote.Recorded(l.Partition, true)
	if err != nil {
		return 0, err
	}
	size := recorded.Bytes
	for _, s := range l.segments() {
		if l.state().Lacks(s) {
			size += s.Size
		}
	}
	return size, nil
}

// extents yields each of the log's segments once, oldest first. It yields an error
// for offsets that no segment holds, also after the bucket has been listed again.
func (l *Log) extents(ctx context.Context) iter.Seq2[logstate.Extent, error] {
	return func(yield func(logstate.Extent, error) bool) {
		v, local := l.View(), l.segments()
		var last ids.SegmentID
		for offset := v.Start; offset < min(local[0].BaseOffset, v.End); {
			place, err := l.logs.remote.Locate(ctx, v, offset)
			if err != nil {
				yield(logstate.Extent{}, err)
				return
			}
			m := place.Metadata
			e := logstate.Extent{NextOffset: m.EndOffset + 1, Size: m.SegmentSizeInBytes, TimestampMs: m.MaxTimestampMs}
			// A former owner's late copy may go on past the offset at which its log was adopted.
			if epoch, _ := v.History.At(m.EndOffset); epoch > slices.Max(slices.Collect(maps.Keys(m.SegmentLeaderEpochs))) {
				e.NextOffset = place.Until
			}
			if e.TimestampMs < 0 {
				e.TimestampMs = m.EventTimestampMs
			}
			if place.ID != last && !yield(e, nil) {
				return
			}
			offset, last = place.Until, place.ID
		}
		for _, s := range local {
			e := logstate.Extent{NextOffset: s.NextOffset, Size: s.Size, TimestampMs: s.MaxTimestamp, Active: !s.Sealed}
			if e.TimestampMs < 0 {
				e.TimestampMs = s.LastWritten.UnixMilli()
			}
			if !yield(e, nil) {
				return
			}
		}
	}
}

// advanceStart writes a new start offset to the bucket, which deletes the records before it.
func (l *Log) advanceStart(ctx context.Context, offset int64) error {
	if offset <= l.state().StartOffset {
		return nil
	}
	// Copies of this disk must agree on which segment holds the start offset: see logstate.Supersedes.
	if offset == l.local.Offsets().End {
		if _, err := l.local.Roll(); err != nil {
			return err
		}
	}
	// After a power loss the log must still reach its start offset.
	if err := l.local.Sync(); err != nil {
		return err
	}
	return l.lockAndChange(ctx, func(s logstate.State) logstate.State { return s.StartingAt(offset, l.snapshot()) })
}

// trim removes the segments before the start offset from the bucket.
func (l *Log) trim(ctx context.Context) error {
	return l.logs.remote.Trim(ctx, l.Partition, l.state().StartOffset)
}
