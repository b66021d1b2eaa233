package localog

import (
	"errors"
	"fmt"
	"io"

	"github.com/tiercel/tiercel/localog/batch"
	"github.com/tiercel/tiercel/localog/internal/files"
)

// No CRC covers a base offset. One that damage has lowered overlaps the batch
// before. One that damage has raised looks like a gap left by compaction, until
// it is seen to overlap the batch after.

// checkNotRaised judges the batch at a position, in a file that ends at end. The batch before ends at the offset after.
func checkNotRaised(file *files.File, position, end int64, h *batch.Header, after int64) error {
	if h.BaseOffset <= after || h.Size >= end-position {
		return nil
	}
	var b [batch.HeaderSize]byte
	n, err := file.ReadAt(b[:min(batch.HeaderSize, end-position-h.Size)], position+h.Size)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	// If the next batch leaves no room for this one either, the fault is its own.
	next, err := batch.ParseHeader(b[:n])
	if err == nil && next.BaseOffset <= h.LastOffset() && next.BaseOffset-after > int64(h.LastOffsetDelta) {
		return raised(file, position, h, next.BaseOffset)
	}
	return nil
}

func raised(file *files.File, position int64, h *batch.Header, until int64) error {
	return &CorruptError{file.Path(), position, fmt.Sprintf("the batch ends at offset %d, and must end before %d", h.LastOffset(), until)}
}

// contradicts reports whether a batch is the last that was synced, with a higher offset than it had.
func (m syncMark) contradicts(h *batch.Header, after int64) bool {
	return h.CRC == m.LastCRC && after < min(h.BaseOffset, m.Offset) && h.LastOffset() >= m.Offset
}
