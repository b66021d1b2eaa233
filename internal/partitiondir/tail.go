package partitiondir

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// Recovered is a listed segment, without what a crash left after its last batch.
type Recovered struct {
	*Files
	// NextOffset is the offset after the last that the segment covers.
	NextOffset int64
	// CompactedFrom is below NextOffset if no batch covers the offsets between them.
	CompactedFrom int64
	// TornBytes is the length of what a crash left after the last whole batch.
	TornBytes int64
	// Damage is set if the newest segment's last batch was left out because it is damaged. A crash
	// can cause that, but so can a bad disk, long after the batch was acknowledged.
	Damage error
}

// Recover opens a listed segment. Like Kafka, it leaves out preallocated zeros, and a partly written batch
// at the end of the newest segment. Unlike Kafka, it never drops valid batches: any other damage is a
// batch.CorruptError.
func (s Segment) Recover() (Recovered, error) {
	r := Recovered{Files: &Files{Metadata: &pb.RemoteLogSegmentMetadata{}, open: Anywhere, path: s.Path, listed: &s, findsIndexes: true}}
	err := r.openLog()
	if err == nil {
		err = r.openIndexes(nil)
	}
	if err == nil {
		err = r.findEnd()
	}
	if err == nil {
		err = r.identify()
	}
	if err != nil {
		r.Close()
	}
	return r, err
}

func (r *Recovered) findEnd() error {
	size := r.Metadata.SegmentSizeInBytes
	found, err := walkBatches(r.Log, r.lastIndexedPosition(), size)
	if err == nil && (found.end != size || found.nextOffset == 0) {
		found, err = walkBatches(r.Log, 0, size) // The index may be what is wrong.
	}
	if err == nil && found.end != size {
		found, err = r.cutTail(found, size)
	} else if err == nil && size > 0 && r.listed.NextBaseOffset == 0 && !soundBatchAt(r.Log, found.lastPosition, size) {
		r.Damage = &batch.CorruptError{Position: found.lastPosition, Reason: "it fails its checksum, and was left out"}
		found, err = walkBatches(r.Log, 0, found.lastPosition)
	}
	r.Metadata.SegmentSizeInBytes = found.end
	r.CompactedFrom = max(found.nextOffset, r.listed.BaseOffset)
	r.NextOffset = max(r.CompactedFrom, r.listed.NextBaseOffset)
	return err
}

// lastIndexedPosition returns the position in the offset index's last entry, or 0 if there is no index.
func (f *Files) lastIndexedPosition() int64 {
	for _, index := range f.Indexes {
		// Both kinds of entry end with the position.
		var position [8]byte
		width := map[pb.IndexType]int64{pb.IndexType_INDEX_TYPE_OFFSET: 4, pb.IndexType_INDEX_TYPE_OFFSET_64: 8}[index.Type]
		if _, err := index.Data.ReadAt(position[8-width:], index.Data.Size()-width); width > 0 && err == nil {
			return max(int64(binary.BigEndian.Uint64(position[:])), 0)
		}
	}
	return 0
}

// cutTail handles the bytes after the last whole batch. It leaves out zeros or a torn write, and reports
// anything else as damage.
func (r *Recovered) cutTail(found batches, size int64) (batches, error) {
	written, err := nonZeroBytes(r.Log, size)
	if err != nil {
		return found, err
	}
	// In a preallocated file, zeros stand where the rest of a torn batch would be.
	if found.end > written && !soundBatchAt(r.Log, found.lastPosition, size) {
		found, err = walkBatches(r.Log, 0, found.lastPosition)
		if err != nil {
			return found, err
		}
	}
	newest, rest := r.listed.NextBaseOffset == 0, max(written-found.end, 0)
	if rest == 0 && (newest || found.nextOffset == r.listed.NextBaseOffset) {
		return found, nil
	}
	reason := "the file ends inside it"
	if _, err := readHeader(r.Log, found.end); errors.Is(err, batch.ErrCorrupt) {
		reason = "no batch begins there"
	}
	if !newest {
		return found, &batch.CorruptError{Position: found.end, Reason: reason}
	}
	// What a crash leaves has no sound batch after it. Damage in the middle of the file does.
	if later, err := findSoundBatch(r.Log, found, written, size); err != nil || later > 0 {
		reason = fmt.Sprintf("it is followed by a sound batch, at position %d", later)
		return found, cmp.Or[error](err, &batch.CorruptError{Position: found.end, Reason: reason})
	}
	r.TornBytes = rest
	return found, nil
}

// batches is a run of batches whose headers and lengths fit together.
type batches struct {
	lastPosition, end int64
	// nextOffset is 0 if there are none.
	nextOffset int64
}

// walkBatches follows headers from a position for as long as whole batches fit in size.
func walkBatches(log io.ReaderAt, position, size int64) (batches, error) {
	for found := (batches{end: position}); ; {
		h, err := readHeader(log, found.end)
		if errors.Is(err, batch.ErrCorrupt) || errors.Is(err, io.ErrUnexpectedEOF) || h.Size > size-found.end {
			return found, nil
		} else if err != nil {
			return found, err
		}
		found = batches{found.end, found.end + h.Size, h.LastOffset() + 1}
	}
}

func readHeader(log io.ReaderAt, position int64) (batch.Header, error) {
	var buffer [batch.HeaderSize]byte
	n, err := log.ReadAt(buffer[:], position)
	if err != nil && !errors.Is(err, io.EOF) {
		return batch.Header{}, err
	}
	return batch.ParseHeader(buffer[:n])
}

func soundBatchAt(log io.ReaderAt, position, size int64) bool {
	h, err := readHeader(log, position)
	if err != nil || h.Size > size-position {
		return false
	}
	var scanner batch.Scanner
	_, _ = io.Copy(&scanner, io.NewSectionReader(log, position, h.Size)) // After any failure, less is verified.
	return scanner.Verified() == h.Size
}

// findSoundBatch returns the position of a batch that could follow those found,
// and that begins after their end and before written. It returns 0 if there is none.
func findSoundBatch(log io.ReaderAt, found batches, written, size int64) (int64, error) {
	rest := bufio.NewReader(io.NewSectionReader(log, found.end+1, size))
	for position := found.end + 1; position < written; position++ {
		head, err := rest.Peek(batch.HeaderSize)
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return 0, err
		}
		const magicPosition = 16
		if head[magicPosition] == 2 {
			h, err := batch.ParseHeader(head)
			if err == nil && h.BaseOffset > found.nextOffset && soundBatchAt(log, position, size) {
				return position, nil
			}
		}
		_, _ = rest.Discard(1) // Peek has buffered it.
	}
	return 0, nil
}

// nonZeroBytes returns the length of a file without the zeros at its end.
func nonZeroBytes(file io.ReaderAt, size int64) (int64, error) {
	buffer, zeros := make([]byte, min(size, 64<<10)), make([]byte, min(size, 64<<10))
	for size > 0 {
		block := buffer[:min(size, int64(len(buffer)))]
		size -= int64(len(block))
		if n, err := file.ReadAt(block, size); n < len(block) {
			return 0, err
		}
		if !bytes.Equal(block, zeros[:len(block)]) {
			return size + int64(len(bytes.TrimRight(block, "\x00"))), nil
		}
	}
	return 0, nil
}

// withoutZeroEntries trims an index that Kafka preallocated and never closed. A time index's only real
// entry may be all zeros, so an index of one entry is kept.
func withoutZeroEntries(index *io.SectionReader, entryBytes int64) (*io.SectionReader, error) {
	if index.Size() <= entryBytes {
		return index, nil
	}
	used, err := nonZeroBytes(index, index.Size())
	return io.NewSectionReader(index, 0, min((used+entryBytes-1)/entryBytes*entryBytes, index.Size())), err
}
