package client

import (
	"io"
	"slices"

	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// headBytes is enough for the fields that come before a reply's data, even with the longest topic name.
const headBytes = 512

// codec decodes replies whose data is their last field, as a sidecar sends them,
// with a single copy. It leaves every other message to gRPC's own codec.
type codec struct{ encoding.CodecV2 }

func (c codec) Unmarshal(wire mem.BufferSlice, message any) error {
	data, field := dataOf(message)
	if data == nil {
		return c.CodecV2.Unmarshal(wire, message)
	}
	reader := wire.Reader()
	defer reader.Close()
	head := make([]byte, min(headBytes, wire.Len()))
	if _, err := io.ReadFull(reader, head); err != nil {
		return err
	}
	others, start, ok := split(head, field, wire.Len())
	if !ok {
		return c.CodecV2.Unmarshal(wire, message)
	}
	size := wire.Len() - start
	buffer := slices.Grow((*data)[:0], size)[:size]
	if _, err := io.ReadFull(reader, buffer[copy(buffer, head[start:]):]); err != nil {
		return err
	}
	if err := proto.Unmarshal(others, message.(proto.Message)); err != nil {
		return err
	}
	*data = buffer
	return nil
}

func dataOf(message any) (*[]byte, protowire.Number) {
	switch m := message.(type) {
	case *pb.FetchResponse:
		return &m.Batches, 3
	case *pb.ReadSegmentResponse:
		return &m.Data, 1
	case *pb.ReadIndexResponse:
		return &m.Data, 1
	}
	return nil, 0
}

// split looks in head, the start of a message of total bytes, for a field that fills
// the rest of the message. It returns the fields before it, and where its data starts.
func split(head []byte, field protowire.Number, total int) (others []byte, start int, ok bool) {
	for at := 0; ; {
		number, kind, tagBytes := protowire.ConsumeTag(head[at:])
		if tagBytes > 0 && number == field && kind == protowire.BytesType {
			size, sizeBytes := protowire.ConsumeVarint(head[at+tagBytes:])
			start = at + tagBytes + sizeBytes
			return head[:at], start, sizeBytes > 0 && size == uint64(total-start)
		}
		_, _, fieldBytes := protowire.ConsumeField(head[at:])
		if fieldBytes < 0 {
			return nil, 0, false
		}
		at += fieldBytes
	}
}
