package dumplog

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tiercel/tiercel/localog/batch"
)

// headerAt returns io.ErrUnexpectedEOF unless a whole batch lies between position and the file's size.
func (f sizedFile) headerAt(position int64) (batch.Header, error) {
	var raw [batch.HeaderSize]byte
	if position < 0 || position >= f.size {
		return batch.Header{}, io.ErrUnexpectedEOF
	}
	n, err := f.ReadAt(raw[:min(int64(len(raw)), f.size-position)], position)
	if err != nil && !errors.Is(err, io.EOF) {
		return batch.Header{}, err
	}
	h, err := batch.ParseHeader(raw[:n])
	if corrupt, ok := errors.AsType[*batch.CorruptError](err); ok {
		return h, fmt.Errorf("%s: %w", f.Name(), &batch.CorruptError{Position: position, Reason: corrupt.Reason})
	}
	if err == nil && h.Size > f.size-position {
		err = io.ErrUnexpectedEOF
	}
	return h, err
}

func (d *dumper) dumpLog(path string) error {
	base, err := baseOffset(path)
	if err != nil {
		return err
	}
	file, err := openSized(path)
	if err != nil {
		return err
	}
	defer file.Close()
	limited := d.MaxBytes > 0 && d.MaxBytes < file.size
	if limited {
		file.size = d.MaxBytes
	}
	d.printf("Log starting offset: %d", base)

	buffer, previous := make([]byte, 256<<10), int64(-1)
	for position := int64(0); position < file.size; {
		h, err := file.headerAt(position)
		if cutShort := errors.Is(err, io.ErrUnexpectedEOF); cutShort && limited {
			return nil
		} else if cutShort || errors.Is(err, batch.ErrCorrupt) {
			d.printf("Found %d invalid bytes at the end of %s", file.size-position, filepath.Base(path))
			if cutShort {
				return nil
			}
		}
		if err != nil {
			return err
		}
		// The batch is streamed through its CRC check first, so that a damaged length cannot cause a huge allocation.
		var scanner batch.Scanner
		if _, err := io.CopyBuffer(&scanner, io.NewSectionReader(file, position, h.Size), buffer); err != nil && !errors.Is(err, batch.ErrCorrupt) {
			return err
		}
		valid := scanner.Verified() == h.Size
		d.printBatch(h, position, valid)
		if valid && (d.DeepIteration || d.PrintData) {
			if err := d.printRecords(file, position, h, &previous); err != nil {
				return err
			}
		}
		if err := d.stopped(); err != nil {
			return err
		}
		position += h.Size
	}
	return nil
}

func (d *dumper) printBatch(h batch.Header, position int64, valid bool) {
	start := fmt.Sprintf("offset: %d", h.BaseOffset)
	if h.Magic == 2 {
		start = fmt.Sprintf("baseOffset: %d lastOffset: %d count: %d baseSequence: %d lastSequence: %d producerId: %d producerEpoch: %d "+
			"partitionLeaderEpoch: %d isTransactional: %t isControl: %t deleteHorizonMs: %s",
			h.BaseOffset, h.LastOffset(), h.Count, h.BaseSequence, sequence(h, h.LastOffset()), h.ProducerID, h.ProducerEpoch,
			h.LeaderEpoch, h.IsTransactional(), h.IsControl(), optionalLong(h.BaseTimestamp, h.HasDeleteHorizon()))
	}
	d.printf("%s position: %d %s: %d size: %d magic: %d compresscodec: %v crc: %d isvalid: %t",
		start, position, timestampType(h), h.MaxTimestamp, h.Size, h.Magic, h.Codec(), h.CRC, valid)
}

func (d *dumper) printRecords(file sizedFile, position int64, h batch.Header, previous *int64) error {
	raw := make([]byte, h.Size)
	if _, err := file.ReadAt(raw, position); err != nil {
		return err
	}
	for record, err := range batch.Records(raw) {
		if err != nil {
			d.addFinding("Unreadable records in ", file.Name(), "  in the batch at position %d: %v", position, reason(err))
			break
		}
		if *previous >= 0 && record.Offset != *previous+1 {
			d.addFinding("Non-consecutive offsets in ", file.Name(), "  %d is followed by %d", *previous, record.Offset)
		}
		*previous = record.Offset
		var fields []string
		if !d.SkipRecordMetadata {
			fields = describeRecord(h, record)
		}
		if d.PrintData && !h.IsControl() && record.Key != nil {
			fields = append(fields, "key: "+string(record.Key))
		}
		if d.PrintData && !h.IsControl() && record.Value != nil {
			fields = append(fields, "payload: "+string(record.Value))
		}
		if len(fields) > 0 {
			fields = slices.Insert(fields, 0, "|")
		}
		d.printf("%s", strings.Join(fields, " "))
	}
	return nil
}

func reason(err error) string {
	if corrupt, ok := errors.AsType[*batch.CorruptError](err); ok {
		return corrupt.Reason
	}
	return err.Error()
}

func describeRecord(h batch.Header, r batch.Record) []string {
	fields := []string{fmt.Sprintf("offset: %d %s: %d keySize: %d valueSize: %d", r.Offset, timestampType(h), r.Timestamp, size(r.Key), size(r.Value))}
	if h.Magic == 2 {
		keys := make([]string, len(r.Headers))
		for i, header := range r.Headers {
			keys[i] = header.Key
		}
		fields = append(fields, fmt.Sprintf("sequence: %d headerKeys: [%s]", sequence(h, r.Offset), strings.Join(keys, ",")))
	} else if h.Codec() == batch.None {
		fields = append(fields, fmt.Sprintf("isValid: true crc: %d", h.CRC))
	}
	if h.IsControl() && len(r.Key) >= 4 {
		if kind := binary.BigEndian.Uint16(r.Key[2:]); kind <= 1 && len(r.Value) >= 6 {
			return append(fields, fmt.Sprintf("endTxnMarker: %s coordinatorEpoch: %d",
				[]string{"ABORT", "COMMIT"}[kind], int32(binary.BigEndian.Uint32(r.Value[2:]))))
		}
		fields = append(fields, fmt.Sprintf("controlType: %d", binary.BigEndian.Uint16(r.Key[2:])))
	}
	return fields
}

func size(field []byte) int {
	if field == nil {
		return -1
	}
	return len(field)
}

// sequence wraps from the greatest int32 to 0.
func sequence(h batch.Header, offset int64) int64 {
	if h.BaseSequence < 0 {
		return -1
	}
	return (int64(h.BaseSequence) + offset - h.BaseOffset) & math.MaxInt32
}

func timestampType(h batch.Header) string {
	switch {
	case h.Magic == 0:
		return "NoTimestampType"
	case h.IsLogAppendTime():
		return "LogAppendTime"
	}
	return "CreateTime"
}

func optionalLong(value int64, present bool) string {
	if !present {
		return "OptionalLong.empty"
	}
	return fmt.Sprintf("OptionalLong[%d]", value)
}
