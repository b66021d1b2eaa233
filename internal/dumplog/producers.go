package dumplog

import (
	"fmt"
	"io"
	"math"

	"github.com/tiercel/tiercel/internal/kafkafile"
)

func (d *dumper) dumpTransactions(path string) error {
	file, err := openSized(path)
	if err != nil {
		return err
	}
	defer file.Close()
	err = kafkafile.ReadTxnIndex(file, func(t kafkafile.AbortedTransaction) error {
		d.printf("version: %d producerId: %d firstOffset: %d lastOffset: %d lastStableOffset: %d",
			t.Version, t.ProducerID, t.FirstOffset, t.LastOffset, t.LastStableOffset)
		return d.stopped()
	})
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

func (d *dumper) dumpSnapshot(path string) error {
	file, err := openSized(path)
	if err != nil {
		return err
	}
	defer file.Close()
	err = kafkafile.ReadSnapshot(io.NewSectionReader(file, 0, file.size), func(p kafkafile.ProducerState) error {
		line := fmt.Sprintf("producerId: %d producerEpoch: %d coordinatorEpoch: %d currentTxnFirstOffset: %s lastTimestamp: %d ",
			p.ProducerID, p.Epoch, p.CoordinatorEpoch, optionalLong(p.TransactionFirstOffset, p.TransactionFirstOffset >= 0), p.Timestamp)
		if p.LastOffset >= 0 {
			line += fmt.Sprintf("firstSequence: %d lastSequence: %d lastOffset: %d offsetDelta: %d timestamp: %d",
				(p.LastSequence-p.OffsetDelta)&math.MaxInt32, p.LastSequence, p.LastOffset, p.OffsetDelta, p.Timestamp)
		}
		d.printf("%s", line)
		return d.stopped()
	})
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}
