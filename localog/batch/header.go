// Package batch reads, checks and writes Kafka record batches.
//
// It reads magic 0, 1 and 2, and writes magic 2. It keeps no state on disk.
// Its functions may run concurrently; one [Scanner] may not. Nothing keeps a
// slice that it was given, except that a decoded [Record] may point into its batch.
//
// [CheckRecords] and [Search] never hold a batch's unpacked records. Their
// decoders share 64 MiB in the whole process. Beside those, one decoder at a time
// may serve a batch that was compressed with a window of 8 to 128 MiB.
package batch

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math"
)

// HeaderSize is the size of a magic-2 header. Older headers are shorter.
const HeaderSize = 61

const (
	lengthEnd     = 12 // the length field counts the bytes after itself
	magicPosition = 16
	crcStart      = 21 // of magic 2; older checksums start at the magic

	codecMask        = 0x07
	logAppendTimeBit = 0x08
	transactionalBit = 0x10
	controlBit       = 0x20
	deleteHorizonBit = 0x40
)

// By magic: the size of a header, and of the smallest whole batch.
var (
	headerSizes = [3]int{18, 26, HeaderSize}
	minSizes    = [3]int64{26, 34, HeaderSize}
)

var (
	be         = binary.BigEndian
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

// ErrCorrupt matches every [CorruptError].
var ErrCorrupt = errors.New("corrupt record batch")

// CorruptError says which batch is damaged, and how.
type CorruptError struct {
	Position int64 // where the batch starts in the input
	Reason   string
}

func (e *CorruptError) Error() string {
	return fmt.Sprintf("%v at position %d: %s", ErrCorrupt, e.Position, e.Reason)
}

// Unwrap returns [ErrCorrupt].
func (e *CorruptError) Unwrap() error { return ErrCorrupt }

func corruptf(format string, args ...any) error {
	return &CorruptError{Reason: fmt.Sprintf(format, args...)}
}

// Header is the fixed part of a batch. Timestamps are in Unix milliseconds.
// An absent timestamp, epoch, producer id or sequence is -1.
//
// A message of magic 0 or 1 reads as a batch with a Count of 1 whose BaseOffset
// is its stored offset. If it is compressed, that is its last record's offset.
type Header struct {
	BaseOffset      int64
	Size            int64 // of the whole batch, header included
	LeaderEpoch     int32
	Magic           int8
	CRC             uint32
	Attributes      int16
	LastOffsetDelta int32
	BaseTimestamp   int64
	MaxTimestamp    int64
	ProducerID      int64
	ProducerEpoch   int16
	BaseSequence    int32
	Count           int32
}

// LastOffset returns the last offset that the batch covers. After compaction
// there may be no record at it.
func (h Header) LastOffset() int64 { return h.BaseOffset + int64(h.LastOffsetDelta) }

// Codec returns the compression of the records.
func (h Header) Codec() Codec { return Codec(h.Attributes & codecMask) }

// IsControl reports whether the batch holds markers in place of user records.
func (h Header) IsControl() bool { return h.Magic == 2 && h.Attributes&controlBit != 0 }

// IsTransactional reports whether the batch is part of a transaction.
func (h Header) IsTransactional() bool { return h.Magic == 2 && h.Attributes&transactionalBit != 0 }

// IsLogAppendTime reports whether every record takes MaxTimestamp.
func (h Header) IsLogAppendTime() bool { return h.Magic > 0 && h.Attributes&logAppendTimeBit != 0 }

// HasDeleteHorizon reports whether BaseTimestamp is the time from which
// compaction may drop the batch's tombstones and markers.
func (h Header) HasDeleteHorizon() bool { return h.Magic == 2 && h.Attributes&deleteHorizonBit != 0 }

// ParseHeader reads the header at the start of b, without checking the CRC.
// It returns [io.ErrUnexpectedEOF] if b is shorter than the header, and a
// [CorruptError] if no batch can start with these bytes.
func ParseHeader(b []byte) (Header, error) {
	if len(b) <= magicPosition {
		return Header{}, io.ErrUnexpectedEOF
	}
	magic := b[magicPosition]
	if magic > 2 {
		return Header{}, corruptf("unknown magic %d", magic)
	}
	h := Header{
		BaseOffset: int64(be.Uint64(b)),
		Size:       lengthEnd + int64(int32(be.Uint32(b[8:]))),
		Magic:      int8(magic),
	}
	if h.Size < minSizes[magic] {
		return Header{}, corruptf("size %d is below the minimum of %d for magic %d", h.Size, minSizes[magic], magic)
	}
	if len(b) < headerSizes[magic] {
		return Header{}, io.ErrUnexpectedEOF
	}
	if magic == 2 {
		h.parseCurrent(b)
	} else {
		h.parseLegacy(b)
	}
	switch {
	case h.LastOffsetDelta < 0:
		return Header{}, corruptf("last offset delta %d is negative", h.LastOffsetDelta)
	case h.Count < 0:
		return Header{}, corruptf("record count %d is negative", h.Count)
	case h.BaseOffset < 0 || h.BaseOffset >= math.MaxInt64-int64(h.LastOffsetDelta):
		return Header{}, corruptf("base offset %d is out of range", h.BaseOffset)
	}
	return h, nil
}

func (h *Header) parseCurrent(b []byte) {
	h.LeaderEpoch = int32(be.Uint32(b[12:]))
	h.CRC = be.Uint32(b[17:])
	h.Attributes = int16(be.Uint16(b[21:]))
	h.LastOffsetDelta = int32(be.Uint32(b[23:]))
	h.BaseTimestamp = int64(be.Uint64(b[27:]))
	h.MaxTimestamp = int64(be.Uint64(b[35:]))
	h.ProducerID = int64(be.Uint64(b[43:]))
	h.ProducerEpoch = int16(be.Uint16(b[51:]))
	h.BaseSequence = int32(be.Uint32(b[53:]))
	h.Count = int32(be.Uint32(b[57:]))
}

func (h *Header) parseLegacy(b []byte) {
	h.CRC = be.Uint32(b[12:])
	h.Attributes = int16(b[17])
	h.LeaderEpoch, h.ProducerID, h.ProducerEpoch, h.BaseSequence = -1, -1, -1, -1
	h.BaseTimestamp = -1
	if h.Magic == 1 {
		h.BaseTimestamp = int64(be.Uint64(b[18:]))
	}
	h.MaxTimestamp = h.BaseTimestamp
	h.Count = 1
}

// checksum returns where the bytes under the CRC start, and its polynomial.
func (h Header) checksum() (start int, table *crc32.Table) {
	if h.Magic == 2 {
		return crcStart, castagnoli
	}
	return magicPosition, crc32.IEEETable
}

// Verify checks the framing and the CRC of the first batch in b. Every failure
// matches [ErrCorrupt]; a batch cut short also matches [io.ErrUnexpectedEOF].
func Verify(b []byte) (Header, error) {
	h, err := ParseHeader(b)
	if errors.Is(err, io.ErrUnexpectedEOF) || err == nil && h.Size > int64(len(b)) {
		return Header{}, cutShort(0, int64(len(b)))
	}
	if err != nil {
		return Header{}, err
	}
	start, table := h.checksum()
	if sum := crc32.Checksum(b[start:h.Size], table); sum != h.CRC {
		return Header{}, wrongCRC(0, h.CRC, sum)
	}
	return h, nil
}

func cutShort(position, length int64) error {
	reason := fmt.Sprintf("the batch ends after %d bytes", length)
	return fmt.Errorf("%w: %w", &CorruptError{position, reason}, io.ErrUnexpectedEOF)
}

func wrongCRC(position int64, stored, computed uint32) error {
	return &CorruptError{position, fmt.Sprintf("stored CRC %d, computed %d", stored, computed)}
}
