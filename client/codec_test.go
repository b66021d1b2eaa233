package client

import (
	"bytes"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

var underTest = codec{encoding.GetCodecV2(protocodec.Name)}

// wireOf joins messages, which merges their fields in that order.
func wireOf(t testing.TB, messages ...proto.Message) (wire []byte) {
	for _, m := range messages {
		var err error
		wire, err = proto.MarshalOptions{}.MarshalAppend(wire, m)
		require.NoError(t, err)
	}
	return wire
}

func inPieces(wire []byte, size int) (pieces mem.BufferSlice) {
	for piece := range slices.Chunk(wire, size) {
		pieces = append(pieces, mem.SliceBuffer(piece))
	}
	return pieces
}

func FuzzTheCodecAgreesWithProtobuf(f *testing.F) {
	data := bytes.Repeat([]byte("0123456"), 300)
	rest := &pb.FetchResponse{Topic: strings.Repeat("t", 249), NextOffset: 1 << 40, LogEndOffset: 7}
	for _, wire := range [][]byte{
		nil,
		wireOf(f, rest),
		wireOf(f, rest, &pb.FetchResponse{Batches: data}),
		wireOf(f, rest, &pb.FetchResponse{Batches: data[:1]}),
		wireOf(f, rest, &pb.FetchResponse{Batches: data})[:1000],
		wireOf(f, &pb.FetchResponse{Batches: data}, rest),
		wireOf(f, rest, rest, &pb.FetchResponse{Batches: data}),
		wireOf(f, &pb.FetchResponse{Batches: data[:5]}, &pb.FetchResponse{Batches: data}),
		wireOf(f, &pb.ReadSegmentResponse{NextPosition: new(int64(9))}, &pb.ReadSegmentResponse{Data: data}),
		wireOf(f, &pb.ReadIndexResponse{Data: data}),
	} {
		f.Add(wire, uint8(6))
	}
	f.Fuzz(func(t *testing.T, wire []byte, piece uint8) {
		for _, got := range []proto.Message{
			&pb.FetchResponse{Topic: "earlier", Batches: []byte("earlier")}, &pb.ReadSegmentResponse{Data: make([]byte, 5000)},
			&pb.ReadIndexResponse{}, &pb.FetchRequest{},
		} {
			want := got.ProtoReflect().New().Interface()
			wantErr, err := proto.Unmarshal(wire, want), underTest.Unmarshal(inPieces(wire, int(piece)+1), got)
			require.Equal(t, wantErr == nil, err == nil, "%v, %v", wantErr, err)
			require.True(t, err != nil || proto.Equal(want, got), "%v, %v", want, got)
		}
	})
}

func TestAMessageThatIsGivenAgainLendsItsMemory(t *testing.T) {
	for _, of := range []func([]byte) proto.Message{
		func(b []byte) proto.Message { return &pb.FetchResponse{Batches: b} },
		func(b []byte) proto.Message { return &pb.ReadSegmentResponse{Data: b} },
		func(b []byte) proto.Message { return &pb.ReadIndexResponse{Data: b} },
	} {
		memory := make([]byte, 4)
		require.NoError(t, underTest.Unmarshal(inPieces(wireOf(t, of([]byte("data"))), 3), of(memory[:1])))
		require.Equal(t, "data", string(memory))
	}
}
