package grpcapi

import (
	"errors"
	"io"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/fetch"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/txn"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const (
	// maxDecodedBytes is the largest batch, unpacked, that a fetch decodes.
	maxDecodedBytes = 16 << 20
	// recordsBytes is about what one message takes in memory, with recordOverhead for each record and header.
	recordsBytes, recordOverhead = 256 << 10, 160
)

// recordDecoder turns one partition's frames into messages of records.
type recordDecoder struct {
	send   func(*pb.FetchResponse) error
	memory *limit.Reply
	// next is the offset after the last record that was sent or passed over.
	next    int64
	partial []byte
	aborted txn.Filter
	failed  bool
}

// take sends message once or more, with the records that a frame completes. A batch that cannot be decoded
// ends the partition's frames with an error.
func (d *recordDecoder) take(reply fetch.Reply, message *pb.FetchResponse) error {
	if reply.Frame != nil {
		defer reply.Frame.Free()
	}
	if d.failed {
		return nil
	}
	for _, a := range reply.Aborted {
		d.aborted.Add(a.ProducerID, a.FirstOffset)
	}
	message.AbortedTransactions = nil
	if reply.Frame != nil {
		d.partial = append(d.partial, reply.Frame.Data...)
	}
	out := &recordMessages{send: d.send, last: message}
	err := d.decodeWhole(out)
	if d.memory.Keep(int64(len(d.partial))); out.err != nil {
		return out.err
	}
	if failure := statusOf(err); failure != nil {
		d.failed, d.partial, message.NextOffset = true, nil, d.next
		message.Error = &pb.PartitionError{Code: int32(failure.Code()), Message: failure.Message()}
	}
	message.Records = out.records
	return d.send(message)
}

func (d *recordDecoder) decodeWhole(out *recordMessages) error {
	for out.err == nil {
		h, err := batch.ParseHeader(d.partial)
		switch {
		case errors.Is(err, io.ErrUnexpectedEOF):
			return nil
		case err != nil:
			return errkind.DataLoss.Errorf("the batch at offset %d: %w", d.next, err)
		case h.Size > maxDecodedBytes:
			return tooLargeToDecode(h)
		case h.Size > int64(len(d.partial)):
			return nil
		}
		if !d.aborted.Hides(h) {
			if err := d.decode(h, d.partial[:h.Size], out); err != nil {
				return err
			}
		}
		d.partial, d.next = d.partial[h.Size:], max(d.next, h.LastOffset()+1)
	}
	return nil
}

func tooLargeToDecode(h batch.Header) error {
	return errkind.Exhausted.Errorf("the batch at offset %d unpacks to more than %d bytes: fetch it without decode_records",
		h.BaseOffset, maxDecodedBytes)
}

func (d *recordDecoder) decode(h batch.Header, one []byte, out *recordMessages) error {
	size, err := batch.UnpackedSize(one)
	if errors.Is(err, batch.ErrTooLarge) || size > maxDecodedBytes {
		return tooLargeToDecode(h)
	} else if err == nil && !d.memory.Grow(int64(len(d.partial))+3*size) {
		return errkind.Exhausted.Errorf("there is no memory to decode the batch at offset %d now: fetch again", h.BaseOffset)
	}
	for record, err := range batch.Records(one) {
		if err != nil {
			return errkind.DataLoss.Errorf("the batch at offset %d: %w", h.BaseOffset, err)
		}
		if record.Offset >= d.next && out.err == nil {
			d.next = record.Offset + 1
			out.add(record)
		}
	}
	return nil
}

// recordMessages sends records ahead of a frame's last message whenever they fill one.
type recordMessages struct {
	send    func(*pb.FetchResponse) error
	last    *pb.FetchResponse
	records []*pb.FetchedRecord
	bytes   int
	err     error
}

func (m *recordMessages) add(r batch.Record) {
	record := &pb.FetchedRecord{Offset: r.Offset, TimestampMs: r.Timestamp, Key: r.Key, Value: r.Value}
	m.bytes += recordOverhead + len(r.Key) + len(r.Value)
	for _, h := range r.Headers {
		record.Headers = append(record.Headers, &pb.RecordHeader{Key: strings.ToValidUTF8(h.Key, "\ufffd"), Value: h.Value})
		m.bytes += recordOverhead + len(h.Key) + len(h.Value)
	}
	if m.records = append(m.records, record); m.bytes >= recordsBytes {
		message := proto.CloneOf(m.last)
		message.Error, message.Records, message.NextOffset = nil, m.records, r.Offset+1
		m.records, m.bytes, m.err = nil, 0, m.send(message)
	}
}
