package localog

import (
	"errors"
	"fmt"
	"math"

	"github.com/tiercel/tiercel/localog/internal/index"
)

// This file loads a segment's existing indexes without reading the whole segment. When that fails with an error for
// which needsScan is true, the segment is scanned and its indexes are rebuilt.

func needsScan(err error) bool { return errors.Is(err, index.ErrDamaged) || errors.Is(err, ErrCorrupt) }

func disagrees(x *index.Index) error {
	return fmt.Errorf("%w: %s does not agree with the log", index.ErrDamaged, x.Path())
}

// openIndexes opens the index files with the given numbers of entries, or with all of them if a number is negative.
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
	t.Count = x.Len()
	if t.Count > 0 {
		t.Last, err = x.At(t.Count - 1)
	}
	return x, err
}

// loadSealed loads the indexes of a sealed segment of the given size.
func (l *Log) loadSealed(s *segment, size int64) error {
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

// findTip computes the tip as of the segment's first size bytes. It starts from the last entries of the open indexes,
// and reads only the batch headers after them.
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
		ok, err = c.try(s.Offsets.Last)
		if err == nil && !ok {
			return disagrees(s.offsets)
		}
	}
	// A long stretch of the log with no entries means that the index file was cut short.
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

// loadToRecoveryPoint loads a segment up to a recovery point, if the log and its indexes still match that point.
func (l *Log) loadToRecoveryPoint(s *segment, size int64, point tip) error {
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
	// A crash during a conversion can leave either 32-bit or 64-bit indexes.
	var err error
	for _, wide := range []bool{l.isWide(size), !l.isWide(size)} {
		err = l.openIndexes(s, wide, point.Offsets.Count, point.Times.Count)
		if err == nil && (s.Offsets != point.Offsets || s.Times != point.Times) {
			err = disagrees(s.offsets)
		}
		if !needsScan(err) {
			break
		}
	}
	if err != nil {
		return err
	}
	s.tip = point
	return l.fitIndexes(s, size)
}
