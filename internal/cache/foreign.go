package cache

import (
	"cmp"
	"errors"
	"hash/crc32"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/localog/batch"
)

// A foreign segment's chunks have no checksums, and are cut with no regard for batches. So they are cached unchecked,
// and a cursor checks every batch that a read touches before it hands over any byte of it.

// soundRange is the part of a foreign log that a cursor has checked. It begins and ends at the start of a batch.
type soundRange struct{ from, until int64 }

var (
	castagnoli       = crc32.MakeTable(crc32.Castagnoli)
	errCheckedEnough = errors.New("the rest is not needed")
)

func (c *Cursor) isForeignLog() bool { return c.segment.Foreign != nil && c.index == 0 }

// readChecked returns the bytes before any damage, along with the error.
func (c *Cursor) readChecked(p []byte, position int64) (int, error) {
	if position < c.sound.from || position >= c.sound.until+c.segment.ChunkBytes {
		start, err := c.seekForeign(func(m segment.Mark) bool { return m.BatchPosition > position })
		if err != nil {
			return 0, err
		}
		c.sound = soundRange{start, start}
	}
	scanned, failure := c.checkUpTo(min(position+int64(len(p)), c.size))
	if failure == nil {
		return c.readCached(p, position)
	}
	n, err := c.readCached(p[:max(c.sound.until-position, 0)], position)
	if errkind.DataLoss.Has(failure) {
		// The damage may have happened in transit, so the next read asks the store again.
		for number := c.sound.until / c.segment.ChunkBytes; number < c.chunksTo(scanned); number++ {
			c.segment.cache.chunks.drop(c.key(number))
			c.segment.cache.disk.drop(c.key(number))
		}
	}
	return n, cmp.Or(err, failure)
}

func (c *Cursor) seekForeign(target segment.Target) (int64, error) {
	page, err := c.segment.page(c.ctx, 0)
	if err != nil {
		return 0, err
	}
	return c.segment.SeekForeign(page, target, segment.ReaderAtFunc(c.readCached))
}

// checkUpTo extends the sound range to end or beyond. It returns how far it has read.
func (c *Cursor) checkUpTo(end int64) (scanned int64, _ error) {
	scanned = c.sound.until
	if scanned >= end {
		return scanned, nil
	}
	scanner := c.segment.ScanBatches(scanned, func(position int64, _ batch.Header) error {
		c.sound.until = position
		if position >= end {
			return errCheckedEnough
		}
		return nil
	})
	var stop error
	for scanned < c.size && stop == nil {
		err := c.withChunk(scanned, func(data []byte) {
			_, stop = scanner.Write(data)
			scanned += int64(len(data))
		})
		if err != nil {
			return scanned, err
		}
	}
	err := scanner.Close()
	switch {
	case err == nil:
		c.sound.until = c.size
	case !errors.Is(err, errCheckedEnough):
		return scanned, c.segment.explain(c.ctx, err)
	}
	return scanned, nil
}

// noteSum fails if a chunk was evicted after this cursor checked it, and has come back with other bytes.
func (c *Cursor) noteSum(chunk *chunk) error {
	if sum, ok := c.sums[chunk.key.number]; ok && sum != chunk.sum {
		return errkind.Unavailable.Errorf("two downloads of %s gave different bytes", c.segment.Key(segment.DataName))
	} else if c.sums == nil {
		c.sums = map[int64]uint32{}
	}
	c.sums[chunk.key.number] = chunk.sum
	return nil
}

// toFrameEnd moves the end of a request on to the end of the stored chunk that it cuts, which is downloaded anyway.
func (c *Cursor) toFrameEnd(end int64) int64 {
	if !c.isForeignLog() || c.segment.Foreign.FrameBytes == 0 {
		return end
	}
	frame, chunk := c.segment.Foreign.FrameBytes, c.segment.ChunkBytes
	frameEnd := (end*chunk + frame - 1) / frame * frame
	return min(frameEnd/chunk, end+c.group(), c.chunksTo(c.size))
}

// scratchBytes is the memory that a download of the log, or else of an index, needs for decoding. It is reserved
// together with the first chunk, since waiting for it while holding chunks could deadlock.
func (s *Segment) scratchBytes(ofLog bool) int64 {
	switch {
	case s.Foreign == nil:
		return 0
	case ofLog:
		return s.Foreign.ScratchBytes[segment.DataName]
	}
	return s.Foreign.ScratchBytes[segment.IndexesName]
}
