package localog

import (
	"errors"
	"io/fs"
	"sort"

	"github.com/tiercel/tiercel/localog/internal/files"
)

// ReadOptions are the choices of one read.
type ReadOptions struct {
	// MaxBytes bounds the range. Zero means zero.
	MaxBytes int64
	// AtLeastOne returns the first batch even if it passes MaxBytes.
	AtLeastOne bool
	// Uncommitted reads to the end of the log, as a follower does, not to the high watermark.
	Uncommitted bool
}

// Read finds the whole batches that start with the one holding offset, or with
// the next if there is a gap. They come from one segment, so read again from
// [Range.NextOffset] for more. The range is empty if nothing fits or there is
// nothing yet. An offset outside LocalStart to End is [ErrDeleted], [ErrTiered]
// or [ErrPastEnd], each of which matches [ErrOutOfRange].
func (l *Log) Read(offset int64, opts ReadOptions) (*Range, error) {
	for {
		l.mu.Lock()
		o, err := l.offsets(), l.err
		if err == nil && (offset < o.LocalStart || offset > o.End) {
			err = outOfRange(offset, o)
		}
		if err != nil {
			l.mu.Unlock()
			return nil, err
		}
		r := &Range{log: l, next: offset}
		bound := o.readable(opts.Uncommitted)
		s := l.segmentFrom(offset)
		if s == nil || offset >= bound {
			l.mu.Unlock()
			return r, nil
		}
		s.readers++
		r.segment = s
		c := s.cursor()
		l.mu.Unlock()

		again, err := l.checkSearch(s, c, r.resolve(c, bound, opts))
		if err == nil && !again {
			return r, nil
		}
		r.Close()
		if !again {
			return nil, err
		}
	}
}

// segmentFrom returns the first segment with a batch at or after offset, or nil. The caller holds mu.
func (l *Log) segmentFrom(offset int64) *segment {
	i := sort.Search(len(l.segments), func(i int) bool { return l.segments[i].Next > offset })
	for _, s := range l.segments[i:] {
		if s.Size > 0 {
			return s
		}
	}
	return nil
}

func (r *Range) resolve(c *cursor, bound int64, opts ReadOptions) error {
	if err := c.seekOffset(r.next); err != nil {
		return err
	}
	if c.atEnd() {
		return c.corruptf("the segment ends before offset %d", r.next)
	}
	start, first := c.position, c.header
	limit := min(opts.MaxBytes, c.Size-start)
	if first.LastOffset() >= bound || first.Size > limit && !opts.AtLeastOne {
		return nil
	}
	r.start, r.size, r.next = start, first.Size, first.LastOffset()+1
	r.segmentSize, r.scannedOffset, r.scanner.OnBatch = c.Size, first.BaseOffset, r.checkOffset
	if first.Size >= limit {
		return nil
	}
	// If there is damage, return the good batches before it. The next read starts at the damage, and reports it.
	if err := c.seekEnd(start+limit, bound); err != nil && !errors.Is(err, ErrCorrupt) {
		return err
	}
	if c.position > start+first.Size {
		r.size, r.next = c.position-start, c.next
	}
	return nil
}

// checkSearch handles the outcome of a search in s. again is true if the segment was truncated or closed meanwhile, so
// that the search must be repeated. If the search found a damaged index, it marks that for rebuilding.
func (l *Log) checkSearch(s *segment, c *cursor, err error) (again bool, _ error) {
	if s.truncated.Load() || errors.Is(err, files.ErrRetired) {
		return true, nil
	}
	if errors.Is(err, files.ErrSync) {
		return false, l.goOffline(err)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return false, c.corruptf("the file is gone")
	}
	if err == nil && c.doubt && !c.sawDamage && !s.indexDamaged.Swap(true) && l.Err() == nil {
		marker := l.pool.NewFile(s.stem + reindexSuffix)
		defer marker.Retire()
		l.logger.Warn("an index is damaged; reads go around it, and the next open rebuilds it",
			"segment", s.stem+logSuffix, "error", marker.Touch())
	}
	return false, err
}

// OffsetForTimestamp returns the first local record below the high watermark
// whose timestamp is at least timestampMs. If there is none, its offset is -1.
func (l *Log) OffsetForTimestamp(timestampMs int64) (offset, foundMs int64, err error) {
	for from := int64(0); ; {
		l.mu.Lock()
		o, err := l.offsets(), l.err
		from = max(from, o.LocalStart)
		s := l.segmentReaching(timestampMs, from)
		if err != nil || s == nil || from >= o.HighWatermark {
			l.mu.Unlock()
			return -1, -1, err
		}
		c, firstTimestamp := s.cursor(), s.firstTimestamp
		l.mu.Unlock()

		record, err := c.findRecord(timestampMs, firstTimestamp, from)
		switch again, err := l.checkSearch(s, c, err); {
		case again:
			from = 0
		case err != nil || record.Offset >= o.HighWatermark:
			return -1, -1, err
		case record.Offset >= 0:
			return record.Offset, record.Timestamp, nil
		default:
			from = c.Next
		}
	}
}

func (l *Log) segmentReaching(timestamp, from int64) *segment {
	for _, s := range l.segments {
		if s.Size > 0 && s.Next > from && s.Newest.Key >= timestamp {
			return s
		}
	}
	return nil
}
