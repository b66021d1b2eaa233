package segment

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// A foreign segment has no chunk table, so one is made from Kafka's offset and time indexes. A mark's NextOffset is
// then the offset in the index, which is the last of the batch at the mark or of a batch soon after it.

// The sizes of an entry in Kafka's two indexes.
const offsetEntryBytes, timeEntryBytes = 8, 12

// foreignMarks returns a mark for each chunk. It passes over index entries that cannot be right.
func (r *Reader) foreignMarks(ctx context.Context) ([]Mark, error) {
	be, marks := binary.BigEndian, []Mark{{MaxTimestampBefore: -1}}
	err := r.eachEntry(ctx, pb.IndexType_INDEX_TYPE_OFFSET, offsetEntryBytes, func(entry []byte) {
		mark := Mark{int64(be.Uint32(entry[4:])), r.StartOffset + int64(be.Uint32(entry)), r.MaxTimestampMs}
		possible := mark.BatchPosition < r.Size && mark.NextOffset <= r.EndOffset &&
			mark.NextOffset > marks[len(marks)-1].NextOffset
		for possible && int64(len(marks))*r.ChunkBytes <= mark.BatchPosition {
			marks = append(marks, mark)
		}
	})
	if err != nil {
		return nil, err
	}
	// An entry of the time index bounds the timestamps of all records up to its offset.
	timed := 1
	err = r.eachEntry(ctx, pb.IndexType_INDEX_TYPE_TIMESTAMP, timeEntryBytes, func(entry []byte) {
		timestamp, offset := int64(be.Uint64(entry)), r.StartOffset+int64(be.Uint32(entry[8:]))
		for ; timed < len(marks) && marks[timed].NextOffset <= offset; timed++ {
			marks[timed].MaxTimestampBefore = max(timestamp, marks[timed-1].MaxTimestampBefore)
		}
	})
	for int64(len(marks)) < r.Chunks() {
		marks = append(marks, Mark{r.Size, r.EndOffset + 1, r.MaxTimestampMs})
	}
	return marks, err
}

func (r *Reader) eachEntry(ctx context.Context, kind pb.IndexType, size int64, visit func([]byte)) error {
	pieces, _ := r.IndexPieces(kind)
	if len(pieces) == 0 || r.Chunks() < 2 {
		return nil
	}
	last := pieces[len(pieces)-1]
	length := last.Position + last.PlainBytes - pieces[0].Position
	body, err := r.Foreign.Read(ctx, r.quota, IndexesName, pieces[0].Position, length)
	if err != nil {
		return r.foreignError(IndexesName, err)
	}
	defer body.Close()
	entries, entry := bufio.NewReaderSize(body, 64<<10), make([]byte, size)
	for range length / size {
		if _, err := io.ReadFull(entries, entry); err != nil {
			return r.foreignError(IndexesName, err)
		}
		visit(entry)
	}
	return nil
}

func (r *Reader) foreignPage(ctx context.Context) (Page, error) {
	marks, err := r.foreignMarks(ctx)
	page := make(Page, 0, len(marks)*EntryBytes)
	for _, mark := range marks {
		page = appendEntry(page, Block{}, mark)
	}
	return page, err
}

// SeekForeign is Page.Seek for a foreign segment. Its indexes have no checksums, and a false mark would skip records.
// So it steps back to a mark that the batches in log confirm, or else to the start.
func (r *Reader) SeekForeign(page Page, passed Target, log io.ReaderAt) (int64, error) {
	for i := page.search(passed); i > 0; i-- {
		mark := page.mark(i)
		h, ok, err := r.headerAt(log, mark.BatchPosition)
		if ok && h.LastOffset() != mark.NextOffset {
			// A follower or the cleaner may have indexed several batches at once.
			var next batch.Header
			next, ok, err = r.headerAt(log, mark.BatchPosition+h.Size)
			ok = ok && h.BaseOffset <= mark.NextOffset && next.BaseOffset == h.LastOffset()+1
		}
		if ok || err != nil {
			return mark.BatchPosition, err
		}
	}
	return 0, nil
}

func (r *Reader) headerAt(log io.ReaderAt, position int64) (_ batch.Header, ok bool, _ error) {
	if position >= r.Size {
		return batch.Header{}, false, nil
	}
	head := make([]byte, min(batch.HeaderSize, r.Size-position))
	if _, err := log.ReadAt(head, position); err != nil {
		return batch.Header{}, false, err
	}
	h, err := batch.ParseHeader(head)
	return h, err == nil, nil
}

// Seek returns the position of a batch at or shortly before the target. It uses no cache.
func (r *Reader) Seek(ctx context.Context, target Target) (int64, error) {
	pages, err := r.ReadPages(ctx, r.PageFor(target), 1)
	if err != nil {
		return 0, err
	} else if r.Foreign == nil {
		return pages[0].Seek(target), nil
	}
	return r.SeekForeign(pages[0], target, ReaderAtFunc(func(p []byte, position int64) (int, error) {
		body, err := r.Foreign.Read(ctx, r.quota, DataName, position, int64(len(p)))
		if err != nil {
			return 0, r.foreignError(DataName, err)
		}
		defer body.Close()
		n, err := io.ReadFull(body, p)
		return n, r.foreignError(DataName, err)
	}))
}

// ReaderAtFunc makes a function an io.ReaderAt.
type ReaderAtFunc func(p []byte, position int64) (int, error)

// ReadAt calls the function.
func (f ReaderAtFunc) ReadAt(p []byte, position int64) (int, error) { return f(p, position) }

// BatchScanner checks the batches of a stored log, from the batch at some position on. Damage is a DataLoss error.
type BatchScanner struct {
	reader  *Reader
	start   int64
	batches batch.Scanner
}

// ScanBatches returns a scanner that calls onBatch with each header, and its position in the log. By then the batch
// before has passed its CRC, and its offsets, which the CRC does not cover, are known to come before this one's.
func (r *Reader) ScanBatches(start int64, onBatch func(position int64, h batch.Header) error) *BatchScanner {
	return &BatchScanner{r, start, batch.Scanner{OnBatch: func(at int64, h batch.Header) error {
		if h.BaseOffset < r.StartOffset || h.LastOffset() > r.EndOffset {
			return &batch.CorruptError{Position: at, Reason: fmt.Sprintf("its offsets %d to %d are not within %d to %d",
				h.BaseOffset, h.LastOffset(), r.StartOffset, r.EndOffset)}
		}
		return onBatch(start+at, h)
	}}}
}

// Write takes the log's next bytes.
func (s *BatchScanner) Write(data []byte) (int, error) {
	n, err := s.batches.Write(data)
	return n, s.describe(err)
}

// Close fails if the bytes ended inside a batch.
func (s *BatchScanner) Close() error { return s.describe(s.batches.Close()) }

func (s *BatchScanner) describe(err error) error {
	if damage, ok := errors.AsType[*batch.CorruptError](err); ok {
		return s.reader.damaged(DataName, fmt.Errorf("the batch at position %d: %s", s.start+damage.Position, damage.Reason))
	}
	return err
}

// verifyForeign checks every batch, and that the marks agree with the batches. Damage in the log is reported first.
func (r *Reader) verifyForeign(ctx context.Context, checked func(bytes int64)) error {
	marks, indexErr := r.foreignMarks(ctx)
	marks = marks[min(1, len(marks)):]
	maxTimestamp := int64(-1)
	scanner := r.ScanBatches(0, func(position int64, h batch.Header) error {
		for ; indexErr == nil && len(marks) > 0 && marks[0].BatchPosition < position+h.Size; marks = marks[1:] {
			mark := marks[0]
			if mark.BatchPosition != position || mark.NextOffset < h.BaseOffset || mark.MaxTimestampBefore < maxTimestamp {
				indexErr = r.damaged(IndexesName,
					fmt.Errorf("the entries for offset %d do not match the batch at position %d", mark.NextOffset, position))
			}
		}
		maxTimestamp = max(maxTimestamp, h.MaxTimestamp)
		return nil
	})
	err := r.CopyLog(ctx, WriterFunc(func(chunk []byte) error {
		if checked != nil {
			checked(int64(len(chunk)))
		}
		_, err := scanner.Write(chunk)
		return err
	}), 0)
	if err == nil {
		err = scanner.Close()
	}
	for i := 0; err == nil && indexErr == nil && i < len(r.Indexes); i++ {
		indexErr = r.Copy(ctx, io.Discard, r.indexPieces(r.Indexes[i]))
	}
	if err != nil {
		return err
	}
	return indexErr
}
