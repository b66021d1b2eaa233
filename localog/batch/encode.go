package batch

import (
	"encoding/binary"
	"hash/crc32"
	"math"
	"math/bits"
	"slices"
)

// Encode appends the records to dst as one uncompressed magic-2 batch, as a
// producer would send it: their offsets run from 0, whatever Record.Offset
// says. With no records it appends nothing. It panics if the batch would pass
// 2 GiB, which the format cannot express.
func Encode(dst []byte, records []Record) []byte {
	if len(records) == 0 {
		return dst
	}
	baseTimestamp, maxTimestamp := records[0].Timestamp, records[0].Timestamp
	size := int64(HeaderSize)
	for i := range records {
		length := records[i].length(baseTimestamp, i)
		size += varintSize(length) + length
		maxTimestamp = max(maxTimestamp, records[i].Timestamp)
	}
	if size > math.MaxInt32 {
		panic("batch: the records do not fit in one batch")
	}

	start := len(dst)
	dst = slices.Grow(dst, int(size))
	dst = be.AppendUint64(dst, 0)
	dst = be.AppendUint32(dst, uint32(size-lengthEnd))
	dst = be.AppendUint32(dst, math.MaxUint32) // no leader epoch
	dst = append(dst, 2, 0, 0, 0, 0, 0, 0)     // magic, CRC, attributes
	dst = be.AppendUint32(dst, uint32(len(records)-1))
	dst = be.AppendUint64(dst, uint64(baseTimestamp))
	dst = be.AppendUint64(dst, uint64(maxTimestamp))
	dst = be.AppendUint64(dst, math.MaxUint64) // no producer id,
	dst = be.AppendUint16(dst, math.MaxUint16) // producer epoch
	dst = be.AppendUint32(dst, math.MaxUint32) // or sequence
	dst = be.AppendUint32(dst, uint32(len(records)))
	for i := range records {
		dst = records[i].appendTo(dst, baseTimestamp, i)
	}
	be.PutUint32(dst[start+magicPosition+1:], crc32.Checksum(dst[start+crcStart:], castagnoli))
	return dst
}

// length returns the size of the record after its length field.
func (r *Record) length(baseTimestamp int64, offsetDelta int) int64 {
	n := 1 + varintSize(r.Timestamp-baseTimestamp) + varintSize(int64(offsetDelta)) +
		fieldSize(len(r.Key)) + fieldSize(len(r.Value)) + varintSize(int64(len(r.Headers)))
	for _, h := range r.Headers {
		n += fieldSize(len(h.Key)) + fieldSize(len(h.Value))
	}
	return n
}

func (r *Record) appendTo(dst []byte, baseTimestamp int64, offsetDelta int) []byte {
	dst = binary.AppendVarint(dst, r.length(baseTimestamp, offsetDelta))
	dst = append(dst, 0) // attributes
	dst = binary.AppendVarint(dst, r.Timestamp-baseTimestamp)
	dst = binary.AppendVarint(dst, int64(offsetDelta))
	dst = appendNullable(dst, r.Key)
	dst = appendNullable(dst, r.Value)
	dst = binary.AppendVarint(dst, int64(len(r.Headers)))
	for _, h := range r.Headers {
		dst = append(binary.AppendVarint(dst, int64(len(h.Key))), h.Key...)
		dst = appendNullable(dst, h.Value)
	}
	return dst
}

func appendNullable(dst, field []byte) []byte {
	if field == nil {
		return binary.AppendVarint(dst, -1)
	}
	return append(binary.AppendVarint(dst, int64(len(field))), field...)
}

// fieldSize also holds for null: -1 and 0 both take one byte.
func fieldSize(length int) int64 { return varintSize(int64(length)) + int64(length) }

func varintSize(v int64) int64 {
	zigzag := uint64(v<<1) ^ uint64(v>>63)
	return int64(bits.Len64(zigzag|1)+6) / 7
}
