package localog

import (
	"context"
	"errors"
	"io"

	"golang.org/x/sync/semaphore"

	"github.com/tiercel/tiercel/localog/batch"
)

// searchBytes bounds the batches that all searches by time hold in memory, as
// they are stored. A batch that is larger than this is searched alone.
const searchBytes = 8 << 20

var searchMemory = semaphore.NewWeighted(searchBytes)

// findRecord returns the offset and timestamp of the first record at or after
// both a time and an offset. If there is none, the offset is -1.
func (c *cursor) findRecord(timestamp, firstTimestamp, from int64) (batch.Record, error) {
	err := c.seekTime(timestamp, firstTimestamp)
	if err == nil && c.header.LastOffset() < from {
		err = c.seekOffset(from)
	}
	for ; err == nil && !c.atEnd(); err = c.step() {
		if c.header.MaxTimestamp < timestamp {
			continue
		}
		if err := c.checkOffset(); err != nil {
			return batch.Record{}, err
		}
		if record, err := c.searchBatch(timestamp, from); err != nil || record.Offset >= 0 {
			return record, err
		}
	}
	return batch.Record{Offset: -1}, err
}

func (c *cursor) searchBatch(timestamp, from int64) (found batch.Record, err error) {
	// Verify a large batch by streaming first, so that a damaged length cannot cause a huge allocation.
	if c.header.Size > scanBufferBytes {
		if err := verifyBatchAt(c.file, c.position, c.header.Size); err != nil {
			return found, err
		}
	}
	weight := min(c.header.Size, searchBytes)
	_ = searchMemory.Acquire(context.Background(), weight) // This fails only when the context ends.
	defer searchMemory.Release(weight)
	b := make([]byte, c.header.Size)
	_, err = c.file.ReadAt(b, c.position)
	if errors.Is(err, io.EOF) {
		return found, c.corruptf("the file ends inside the batch")
	} else if err != nil {
		return found, err
	}
	found.Offset, found.Timestamp, err = batch.Search(b, from, timestamp)
	if errors.Is(err, batch.ErrTooLarge) && c.header.Magic == 2 {
		// The batch is valid but too large to decompress. Answer with its first offset, which skips no record.
		return batch.Record{Offset: max(c.header.BaseOffset, from), Timestamp: c.header.MaxTimestamp}, nil
	}
	return found, inFile(err, c.file.Path(), c.position)
}
