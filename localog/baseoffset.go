package localog

import (
	"errors"
	"fmt"
	"io"

	"github.com/tiercel/tiercel/localog/batch"
	"github.com/tiercel/tiercel/localog/internal/files"
)

// No CRC covers a batch's base offset, so damage to it is found by comparing the batch with its neighbours. A lowered
// offset overlaps the previous batch. A raised offset looks like a gap left by compaction, except that it overlaps the
// next batch.

// checkNotRaised fails if damage has raised the base offset of h, the batch at position. end is the file's size, and
// after is the offset that follows the previous batch.
func checkNotRaised(file *files.File, position, end int64, h *batch.Header, after int64) error {
	if h.BaseOffset <= after || h.Size >= end-position {
		return nil
	}
	var b [batch.HeaderSize]byte
	n, err := file.ReadAt(b[:min(batch.HeaderSize, end-position-h.Size)], position+h.Size)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	// If h would not fit before the next batch even without a gap, it is the next batch that is damaged.
	next, err := batch.ParseHeader(b[:n])
	if err == nil && next.BaseOffset <= h.LastOffset() && next.BaseOffset-after > int64(h.LastOffsetDelta) {
		return raised(file, position, h, next.BaseOffset)
	}
	return nil
}

func raised(file *files.File, position int64, h *batch.Header, until int64) error {
	return &CorruptError{file.Path(), position, fmt.Sprintf("the batch ends at offset %d, and must end before %d", h.LastOffset(), until)}
}

// contradicts reports whether h is the last batch that was synced, but now has a higher offset than the mark recorded.
func (m syncMark) contradicts(h *batch.Header, after int64) bool {
	return h.CRC == m.LastCRC && after < min(h.BaseOffset, m.Offset) && h.LastOffset() >= m.Offset
}
