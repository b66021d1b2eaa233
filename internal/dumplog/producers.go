package dumplog

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math"
)

type abortedTransaction struct {
	Version                                               int16
	ProducerID, FirstOffset, LastOffset, LastStableOffset int64
}

type snapshotHeader struct {
	Version int16
	CRC     uint32 // of all that follows it
	Count   int32
}

type producerState struct {
	ProducerID             int64
	Epoch                  int16
	LastSequence           int32
	LastOffset             int64
	OffsetDelta            int32
	Timestamp              int64
	CoordinatorEpoch       int32
	TransactionFirstOffset int64
}

// eachFixed calls visit with each fixed-size entry in a file, from a position to the end.
func eachFixed[T any](d *dumper, file sizedFile, position int64, visit func(T)) error {
	reader := bufio.NewReader(io.NewSectionReader(file, position, file.size-position))
	for d.stopped() == nil {
		var entry T
		switch err := binary.Read(reader, binary.BigEndian, &entry); {
		case errors.Is(err, io.EOF):
			return nil
		case errors.Is(err, io.ErrUnexpectedEOF):
			return fmt.Errorf("%s: the last entry is cut short", file.Name())
		case err != nil:
			return err
		}
		visit(entry)
	}
	return d.stopped()
}

func (d *dumper) dumpTransactions(path string) error {
	file, err := openSized(path)
	if err != nil {
		return err
	}
	defer file.Close()
	return eachFixed(d, file, 0, func(t abortedTransaction) {
		d.printf("version: %d producerId: %d firstOffset: %d lastOffset: %d lastStableOffset: %d",
			t.Version, t.ProducerID, t.FirstOffset, t.LastOffset, t.LastStableOffset)
	})
}

func (d *dumper) dumpSnapshot(path string) error {
	const checkedFrom = 6
	file, err := openSized(path)
	if err != nil {
		return err
	}
	defer file.Close()
	var header snapshotHeader
	if err := binary.Read(file, binary.BigEndian, &header); err != nil {
		return fmt.Errorf("%s has no snapshot header: %w", path, err)
	}
	sum := crc32.New(crc32.MakeTable(crc32.Castagnoli))
	if _, err := io.Copy(sum, io.NewSectionReader(file, checkedFrom, file.size-checkedFrom)); err != nil {
		return err
	}
	if header.Version != 1 || sum.Sum32() != header.CRC {
		return fmt.Errorf("%s is damaged, or not a producer snapshot of version 1", path)
	}
	return eachFixed(d, file, int64(binary.Size(header)), func(p producerState) {
		line := fmt.Sprintf("producerId: %d producerEpoch: %d coordinatorEpoch: %d currentTxnFirstOffset: %s lastTimestamp: %d ",
			p.ProducerID, p.Epoch, p.CoordinatorEpoch, optionalLong(p.TransactionFirstOffset, p.TransactionFirstOffset >= 0), p.Timestamp)
		if p.LastOffset >= 0 {
			line += fmt.Sprintf("firstSequence: %d lastSequence: %d lastOffset: %d offsetDelta: %d timestamp: %d",
				(p.LastSequence-p.OffsetDelta)&math.MaxInt32, p.LastSequence, p.LastOffset, p.OffsetDelta, p.Timestamp)
		}
		d.printf("%s", line)
	})
}
