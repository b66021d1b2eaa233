package localog

import (
	"errors"
	"fmt"
	"io"

	"github.com/tiercel/tiercel/localog/batch"
	"github.com/tiercel/tiercel/localog/internal/files"
	"github.com/tiercel/tiercel/localog/internal/index"
)

// windowBytes is a little more than the default index interval, so that one read usually ends a seek.
const windowBytes = 4096 + 512

// cursor moves over the batch headers of a snapshot of a segment. It trusts
// an index entry only if the log agrees with it.
type cursor struct {
	contents
	base int64
	file *files.File

	position int64        // of the current batch; Size at the end
	header   batch.Header // of the current batch
	next     int64        // the offset that follows the previous batch, if the cursor passed over it
	indexed  int64        // the position of the last batch whose offset the index confirmed

	doubt     bool // an index and the log disagreed
	sawDamage bool // the log itself is damaged

	window      []byte
	windowStart int64
}

// cursor takes a snapshot of the segment. The caller holds the log's mu, unless the segment cannot change.
func (s *segment) cursor() *cursor {
	return &cursor{contents: s.contents, base: s.base, file: s.file}
}

func (c *cursor) atEnd() bool { return c.position >= c.Size }

// moveTo reads the header at a position.
func (c *cursor) moveTo(position int64) error {
	if c.position = position; c.atEnd() {
		return nil
	}
	if position < c.windowStart || min(position+batch.HeaderSize, c.Size) > c.windowStart+int64(len(c.window)) {
		if c.window == nil {
			c.window = make([]byte, windowBytes)
		}
		n, err := c.file.ReadAt(c.window[:min(windowBytes, c.Size-position)], position)
		c.window, c.windowStart = c.window[:n], position
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
	}
	h, err := batch.ParseHeader(c.window[position-c.windowStart:])
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF) || err == nil && h.Size > c.Size-position:
		return c.corruptf("the batch passes the end of the segment")
	case err != nil:
		return inFile(err, c.file.Path(), position)
	case h.BaseOffset < c.next:
		return c.corruptf("offset %d is below %d, where the batch should start", h.BaseOffset, c.next)
	case h.LastOffset() >= c.Next:
		return c.corruptf("offset %d is past the segment's last, %d", h.LastOffset(), c.Next-1)
	}
	c.header = h
	return nil
}

func (c *cursor) corruptf(format string, args ...any) error {
	return &CorruptError{c.file.Path(), c.position, fmt.Sprintf(format, args...)}
}

func (c *cursor) rewind() error {
	c.next = c.base
	return c.moveTo(0)
}

func (c *cursor) step() error {
	c.next = c.header.LastOffset() + 1
	err := c.moveTo(c.position + c.header.Size)
	c.sawDamage = c.sawDamage || err != nil
	return err
}

// stepWhile steps over batches for as long as skip says so.
func (c *cursor) stepWhile(skip func() bool) (err error) {
	for err == nil && !c.atEnd() && skip() {
		err = c.step()
	}
	return err
}

// try moves to an entry of the offset index, and reports whether the log agrees with it.
func (c *cursor) try(e index.Entry) (ok bool, err error) {
	if e.Value <= 0 || e.Value >= c.Size {
		return false, nil
	}
	c.next = c.base
	if err := c.moveTo(e.Value); err != nil && !errors.Is(err, ErrCorrupt) {
		return false, err
	} else if err != nil {
		return false, nil //nolint:nilerr // If the log is damaged, stepping up to this position reports it.
	}
	if c.header.LastOffset() != e.Key {
		return false, nil
	}
	c.indexed = e.Value
	return true, nil
}

// checkOffset makes sure that damage has not raised the current batch's offset.
func (c *cursor) checkOffset() error {
	if c.position > 0 && c.position == c.indexed {
		return nil
	}
	return checkNotRaised(c.file, c.position, c.Size, &c.header, c.next)
}

// jump moves to the last indexed batch that q selects, or to one before it.
func (c *cursor) jump(q index.Query) error {
	n, e, err := c.offsets.Floor(q)
	for back := int64(1); err == nil && n >= 0; back *= 2 {
		if q.Admits(e) {
			if ok, err := c.try(e); ok || err != nil {
				return err
			}
		}
		c.doubt = true
		if n -= back; n >= 0 {
			e, err = c.offsets.At(n)
		}
	}
	if errors.Is(err, index.ErrDamaged) {
		c.doubt = true
	} else if err != nil {
		return err
	}
	return c.rewind()
}

func (c *cursor) byOffset(offset int64) index.Query {
	return index.Query{Target: min(offset, c.Next-1), Low: c.base, High: c.Offsets.Last.Key}
}

// seekOffset moves to the first batch whose last offset is at least offset.
func (c *cursor) seekOffset(offset int64) error {
	if err := c.jump(c.byOffset(offset)); err != nil {
		return err
	}
	previous := int64(-1)
	err := c.stepWhile(func() bool {
		if c.header.LastOffset() >= offset {
			return false
		}
		previous = c.position
		return true
	})
	if err != nil || c.atEnd() {
		return err
	}
	if c.header.BaseOffset > offset && previous >= 0 {
		// Compaction left a gap, unless the batch before is damaged and holds more than it says.
		if err := verifyBatchAt(c.file, previous, c.position-previous); err != nil {
			return err
		}
	}
	return c.checkOffset()
}

// seekEnd moves past the last batch that ends by both a position and an offset, and sets next.
func (c *cursor) seekEnd(position, offset int64) error {
	if position >= c.Size && offset >= c.Next {
		c.position, c.next = c.Size, c.Next
		return nil
	}
	fits := func() bool { return c.position+c.header.Size <= position && c.header.LastOffset() < offset }
	// The next offset is learned by stepping over a batch, so the jump has to land on one that fits.
	err := c.jump(c.byOffset(offset - 1))
	for err == nil && c.position > 0 && !fits() {
		err = c.jump(index.Query{Target: min(position, c.position) - 1, ByValue: true, High: c.Offsets.Last.Value})
	}
	if err != nil {
		return err
	}
	for !c.atEnd() && fits() {
		if end := c.position + c.header.Size; end == position || c.header.LastOffset()+1 == offset {
			// Damage in the batch after must not fail a read that ends here.
			c.position, c.next = end, c.header.LastOffset()+1
			return nil
		}
		if err := c.step(); err != nil {
			return err
		}
	}
	return nil
}

// tryTime moves to an entry of the time index, and reports whether the log agrees with it.
func (c *cursor) tryTime(e index.Entry) (ok bool, err error) {
	if e.Value < c.base || e.Value >= c.Next {
		return false, nil
	}
	err = c.seekOffset(e.Value)
	return err == nil && !c.atEnd() && c.header.MaxTimestamp == e.Key && c.header.BaseOffset <= e.Value, err
}

// seekTime moves to a batch before which no record has the timestamp or a later one.
func (c *cursor) seekTime(timestamp, firstTimestamp int64) error {
	q := index.Query{Target: timestamp, Low: firstTimestamp, High: c.Newest.Key}
	n, e, err := c.times.Floor(q)
	if err == nil && n >= 0 {
		if ok, err := c.tryTime(e); ok || err != nil {
			return err
		}
		c.doubt = true
	} else if errors.Is(err, index.ErrDamaged) {
		c.doubt = true
	} else if err != nil {
		return err
	}
	return c.rewind()
}
