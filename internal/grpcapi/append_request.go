package grpcapi

import (
	"errors"
	"fmt"
	"unicode/utf8"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/pack"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// The field numbers of AppendRequest, Record and RecordHeader that are decoded
// here. The generated code would copy every value, and make an object of every record.
const (
	appendBatchesField, appendRecordsField                         protowire.Number = 4, 5
	keyField, valueField, recordHeadersField, recordTimestampField protowire.Number = 1, 2, 3, 4
)

// decodeAppend fills in everything but Records, which recordsOf reads later.
// Batches points into wire.
func decodeAppend(wire []byte, request *pb.AppendRequest) (hasRecords bool, err error) {
	var batches []byte
	records := 0
	others := make([]byte, 0, 128)
	for len(wire) > 0 {
		f, rest, err := cutField(wire)
		switch encoded := wire[:len(wire)-len(rest)]; {
		case err != nil:
			return false, err
		case f.isBytes(appendBatchesField):
			batches = f.value
		case f.isBytes(appendRecordsField):
			records++
			if records > pack.MaxRecords {
				return false, pack.ErrTooManyRecords
			}
		case len(others)+len(encoded) > limit.FreeRequestBytes:
			return false, errkind.Invalid.Errorf("topic and the other fields beside batches and records "+
				"have more than %d bytes", limit.FreeRequestBytes)
		default:
			others = append(others, encoded...)
		}
		wire = rest
	}
	if err := proto.Unmarshal(others, request); err != nil {
		return false, malformed(err)
	}
	request.Batches = batches
	return records > 0, nil
}

// recordsOf yields the records of an encoded AppendRequest. Their keys and values
// point into wire. A record with no timestamp gets nowMs.
func recordsOf(wire []byte, nowMs int64) pack.Records {
	return func(yield func(batch.Record, error) bool) {
		var record batch.Record
		for unread, i := wire, 0; len(unread) > 0; {
			f, rest, err := cutField(unread)
			unread = rest
			if err == nil && !f.isBytes(appendRecordsField) {
				continue
			}
			record = batch.Record{Timestamp: nowMs, Headers: record.Headers[:0]}
			if err == nil {
				err = decodeRecord(f.value, &record)
			}
			if err != nil {
				yield(batch.Record{}, fmt.Errorf("records[%d]%w", i, err))
				return
			}
			if !yield(record, nil) {
				return
			}
			i++
		}
	}
}

// decodeRecord returns errors whose text follows the record's name.
func decodeRecord(wire []byte, record *batch.Record) error {
	for len(wire) > 0 {
		f, rest, err := cutField(wire)
		switch {
		case err != nil:
		case f.isBytes(keyField):
			record.Key = f.value
		case f.isBytes(valueField):
			record.Value = f.value
		case f.isBytes(recordHeadersField):
			if len(record.Headers) == pack.MaxHeaders {
				return errkind.Invalid.Errorf(".headers has more than %d entries", pack.MaxHeaders)
			}
			var header batch.RecordHeader
			header, err = decodeHeader(f.value)
			record.Headers = append(record.Headers, header)
		case f.number == recordTimestampField && f.kind == protowire.VarintType:
			timestamp, _ := protowire.ConsumeVarint(f.value)
			record.Timestamp = int64(timestamp)
		}
		if err != nil {
			return fmt.Errorf(": %w", err)
		}
		wire = rest
	}
	if record.Timestamp < -1 {
		return errkind.Invalid.Errorf(".timestamp_ms is %d: want 0 or more, or -1 for none", record.Timestamp)
	}
	return nil
}

func decodeHeader(wire []byte) (header batch.RecordHeader, err error) {
	for len(wire) > 0 {
		f, rest, err := cutField(wire)
		switch {
		case err != nil:
			return header, err
		case f.isBytes(keyField) && !utf8.Valid(f.value):
			return header, malformed(errors.New("a header's key is not UTF-8"))
		case f.isBytes(keyField):
			header.Key = string(f.value)
		case f.isBytes(valueField):
			header.Value = f.value
		}
		wire = rest
	}
	return header, nil
}
