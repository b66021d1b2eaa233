// Package testlog makes segments for tests, with a batch encoder that is not
// Tiercel's own, and reads them back with it.
package testlog

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math/rand/v2"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// FirstTimestamp is the timestamp of offset 0. Each offset is 10 ms later.
const FirstTimestamp = 1_700_000_000_000

// Log describes a run of batches.
type Log struct {
	Start     int64
	Batches   int
	Epoch     int32
	PerBatch  int
	ValueSize int
	// Compressible values repeat one byte.
	Compressible bool
}

// Value is the value of a record: its epoch and offset, and filler up to size.
func Value(epoch int32, offset int64, size int, compressible bool) []byte {
	value := fmt.Appendf(make([]byte, 0, size), "%d@%d ", epoch, offset)
	filler := make([]byte, max(size-len(value), 0))
	if !compressible {
		var seed [32]byte
		copy(seed[:], value)
		_, _ = rand.NewChaCha8(seed).Read(filler)
	}
	return append(value, filler...)
}

// End is the offset after the last.
func (l Log) End() int64 { return l.Start + int64(l.Batches*max(l.PerBatch, 1)) }

// Bytes returns the batches.
func (l Log) Bytes() (log []byte) {
	count := max(l.PerBatch, 1)
	for base := l.Start; base < l.End(); base += int64(count) {
		values := make([][]byte, count)
		for i := range values {
			values[i] = Value(l.Epoch, base+int64(i), l.ValueSize, l.Compressible)
		}
		log = append(log, Batch(base, l.Epoch, FirstTimestamp+10*base, values...)...)
	}
	return log
}

// Batch returns one batch whose records are 10 ms apart.
func Batch(base int64, epoch int32, timestamp int64, values ...[]byte) []byte {
	last := len(values) - 1
	b := kmsg.RecordBatch{
		FirstOffset:          base,
		PartitionLeaderEpoch: epoch,
		Magic:                2,
		LastOffsetDelta:      int32(last),
		NumRecords:           int32(len(values)),
		FirstTimestamp:       timestamp,
		MaxTimestamp:         timestamp + 10*int64(last),
		ProducerID:           -1,
		ProducerEpoch:        -1,
		FirstSequence:        -1,
	}
	for i, value := range values {
		record := kmsg.Record{OffsetDelta: int32(i), TimestampDelta64: 10 * int64(i), Value: value}
		record.Length = int32(len(record.AppendTo(nil)) - 1)
		b.Records = record.AppendTo(b.Records)
	}
	b.Length = int32(49 + len(b.Records))
	raw := b.AppendTo(nil)
	binary.BigEndian.PutUint32(raw[17:], crc32.Checksum(raw[21:], crc32.MakeTable(crc32.Castagnoli)))
	return raw
}

// Record is a decoded record.
type Record struct {
	Offset int64
	Value  []byte
}

// Decode reads uncompressed batches, and fails unless they are whole and sound.
func Decode(log []byte) (records []Record, err error) {
	for len(log) > 0 {
		var b kmsg.RecordBatch
		if err := b.ReadFrom(log); err != nil {
			return records, err
		}
		size := 12 + int(b.Length)
		if uint32(b.CRC) != crc32.Checksum(log[21:size], crc32.MakeTable(crc32.Castagnoli)) {
			return records, fmt.Errorf("the batch at offset %d fails its CRC", b.FirstOffset)
		}
		for rest := b.Records; len(rest) > 0; {
			length, prefix := binary.Varint(rest)
			var record kmsg.Record
			if err := record.ReadFrom(rest[:prefix+int(length)]); err != nil {
				return records, err
			}
			records, rest = append(records,
				Record{b.FirstOffset + int64(record.OffsetDelta), record.Value}), rest[prefix+int(length):]
		}
		log = log[size:]
	}
	return records, nil
}
