package kafkafile

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
)

// ErrFormat matches the errors for content that is not in a file's format.
var ErrFormat = errors.New("it is damaged, or of an unknown version")

// AbortedTransaction is an entry of a TxnIndex file.
type AbortedTransaction struct {
	Version int16
	// LastOffset is that of the abort marker.
	ProducerID, FirstOffset, LastOffset, LastStableOffset int64
}

// EmptySnapshotBytes is the size of a Snapshot file with no entry.
const EmptySnapshotBytes = 10

// ProducerState is an entry of a Snapshot file.
type ProducerState struct {
	ProducerID   int64
	Epoch        int16
	LastSequence int32
	LastOffset   int64
	OffsetDelta  int32
	Timestamp    int64
	// CoordinatorEpoch is -1 until a transaction of the producer has ended.
	CoordinatorEpoch int32
	// TransactionFirstOffset is -1 unless the producer has an open transaction.
	TransactionFirstOffset int64
}

// ReadTxnIndex calls visit with each entry of a TxnIndex file, until that fails.
func ReadTxnIndex(file io.Reader, visit func(AbortedTransaction) error) error {
	return readEntries(bufio.NewReader(file), visit)
}

// ReadSnapshot checks a Snapshot file, and then calls visit with each entry, until that fails.
func ReadSnapshot(file *io.SectionReader, visit func(ProducerState) error) error {
	const checkedFrom, entriesFrom = 6, EmptySnapshotBytes
	var head [entriesFrom]byte
	if file.Size() < entriesFrom {
		return fmt.Errorf("%w: it has no snapshot header", ErrFormat)
	} else if n, err := file.ReadAt(head[:], 0); n < entriesFrom {
		return err
	}
	sum := crc32.New(crc32.MakeTable(crc32.Castagnoli))
	if _, err := io.Copy(sum, io.NewSectionReader(file, checkedFrom, file.Size()-checkedFrom)); err != nil {
		return err
	}
	if binary.BigEndian.Uint16(head[:]) != 1 || binary.BigEndian.Uint32(head[2:]) != sum.Sum32() {
		return fmt.Errorf("%w: it is not a producer snapshot of version 1", ErrFormat)
	}
	return readEntries(bufio.NewReader(io.NewSectionReader(file, entriesFrom, file.Size()-entriesFrom)), visit)
}

func readEntries[T any](file io.Reader, visit func(T) error) error {
	for {
		var entry T
		err := binary.Read(file, binary.BigEndian, &entry)
		switch {
		case err == nil:
			err = visit(entry)
		case errors.Is(err, io.EOF):
			return nil
		case errors.Is(err, io.ErrUnexpectedEOF):
			return fmt.Errorf("%w: the last entry is cut short", ErrFormat)
		}
		if err != nil {
			return err
		}
	}
}

// FormatSnapshot returns the content of a Snapshot file. Of several entries for one producer, Kafka keeps the last.
func FormatSnapshot(entries []ProducerState) []byte {
	file := binary.BigEndian.AppendUint16(make([]byte, 0, EmptySnapshotBytes+46*len(entries)), 1)
	file = binary.BigEndian.AppendUint32(append(file, 0, 0, 0, 0), uint32(len(entries)))
	file, _ = binary.Append(file, binary.BigEndian, entries) // fails only for a type of no fixed size
	binary.BigEndian.PutUint32(file[2:], crc32.Checksum(file[6:], crc32.MakeTable(crc32.Castagnoli)))
	return file
}
