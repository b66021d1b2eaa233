package localog

import (
	"errors"
	"fmt"
	"math"

	"github.com/tiercel/tiercel/localog/internal/index"
)

// This file takes over a segment's indexes without reading the whole segment.
// An error that isDoubt means that the segment has to be scanned instead.

func isDoubt(err error) bool { return errors.Is(err, index.ErrDamaged) || errors.Is(err, ErrCorrupt) }

func disagrees(x *index.Index) error {
	return fmt.Errorf("%w: %s does not agree with the log", index.ErrDamaged, x.Path())
}

// openIndexes takes the given numbers of entries from the index files, or all if they are negative.
func (l *Log) openIndexes(s *segment, wide bool, offsetEntries, timeEntries int64) (err error) {
	s.closeIndexes()
	s.tip = emptyTip(s.base)
	if s.offsets, err = l.openIndex(s, index.Format{Wide: wide}, offsetEntries, &s.Offsets); err != nil {
		return err
	}
	s.times, err = l.openIndex(s, index.Format{Time: true, Wide: wide}, timeEntries, &s.Times)
	return err
}

func (l *Log) openIndex(s *segment, format index.Format, entries int64, t *indexTip) (*index.Index, error) {
	x, err := index.Open(l.pool, s.stem, s.base, format, entries)
	if err != nil {
		return nil, err
	}
	if t.Count = x.Len(); t.Count > 0 {
		t.Last, err = x.At(t.Count - 1)
	}
	return x, err
}

// adoptSealed takes over the indexes of a sealed segment of the given size.
func (l *Log) adoptSealed(s *segment, size int64) error {
	if err := l.openIndexes(s, l.isWide(size), -1, -1); err != nil {
		return err
	}
	if err := l.findTip(s, size); err != nil {
		return err
	}
	if s.Newest.Key != s.Times.Last.Key {
		return disagrees(s.times)
	}
	return nil
}

// findTip works out the tip of the segment's first size bytes from its open
// indexes, and the headers after their last entries.
func (l *Log) findTip(s *segment, size int64) error {
	c := s.cursor()
	c.Size, c.Next = size, math.MaxInt64
	if err := c.rewind(); err != nil {
		return err
	}
	s.firstTimestamp = c.header.MaxTimestamp
	if s.Times.Count > 0 {
		if ok, err := c.tryTime(s.Times.Last); err != nil {
			return err
		} else if !ok || c.doubt {
			return disagrees(s.times)
		}
	}
	err := c.rewind()
	if err == nil && s.Offsets.Count > 0 {
		var ok bool
		if ok, err = c.try(s.Offsets.Last); err == nil && !ok {
			return disagrees(s.offsets)
		}
	}
	// An index that has lost its end leaves a long stretch without entries.
	furthest := c.position + c.header.Size + max(l.Config().IndexIntervalBytes, 1<<20)
	s.Size, s.Newest = c.position, s.Times.Last
	for ; err == nil && !c.atEnd(); err = c.step() {
		if c.position > furthest {
			return disagrees(s.offsets)
		}
		s.advance(&c.header)
	}
	return err
}

// adoptAt takes over a segment up to a recovery point, if the log and its indexes still match that.
func (l *Log) adoptAt(s *segment, size int64, point tip) error {
	if point.Size > size {
		return fmt.Errorf("%w: the recovery point is past the end of the file", ErrCorrupt)
	}
	if point.Size > 0 {
		c := s.cursor()
		c.tip = point
		if err := c.rewind(); err != nil {
			return err
		}
		s.firstTimestamp = c.header.MaxTimestamp
		if err := c.moveTo(point.LastPosition); err != nil {
			return err
		}
		if h := c.header; h.CRC != point.LastCRC || h.LastOffset()+1 != point.Next || point.LastPosition+h.Size != point.Size {
			return c.corruptf("the batch at the recovery point has changed")
		}
	}
	// A crash during a conversion can leave either kind.
	var err error
	for _, wide := range []bool{l.isWide(size), !l.isWide(size)} {
		err = l.openIndexes(s, wide, point.Offsets.Count, point.Times.Count)
		if err == nil && (s.Offsets != point.Offsets || s.Times != point.Times) {
			err = disagrees(s.offsets)
		}
		if !isDoubt(err) {
			break
		}
	}
	if err != nil {
		return err
	}
	s.tip = point
	return l.fitIndexes(s, size)
}
