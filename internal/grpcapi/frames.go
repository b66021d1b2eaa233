package grpcapi

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/tiercel/tiercel/internal/limit"
)

// The numbers of the bytes fields that frames fill.
const (
	dataField    protowire.Number = 1
	batchesField protowire.Number = 3
)

// framed is a message with a bytes field that is sent without being copied.
type framed struct {
	rest  proto.Message
	field protowire.Number
	data  mem.Buffer
}

// codec encodes framed messages, and leaves all others to gRPC's own codec.
type codec struct{ encoding.CodecV2 }

func newCodec() codec { return codec{encoding.GetCodecV2(protocodec.Name)} }

func (c codec) Marshal(message any) (mem.BufferSlice, error) {
	m, ok := message.(framed)
	if !ok {
		return c.CodecV2.Marshal(message)
	}
	head, err := proto.Marshal(m.rest)
	if err != nil {
		return nil, err
	}
	head = protowire.AppendVarint(protowire.AppendTag(head, m.field, protowire.BytesType), uint64(m.data.Len()))
	m.data.Ref()
	return mem.BufferSlice{mem.SliceBuffer(head), m.data}, nil
}

// sendFrame sends message with frame, which may be nil, as one of its fields.
func (s *Server) sendFrame(stream grpc.ServerStream, message proto.Message, field protowire.Number, frame *limit.Frame) error {
	if frame == nil {
		return stream.SendMsg(message)
	}
	loan := s.lend(frame, connectionOf(stream.Context()))
	data := mem.NewBuffer(&frame.Data, loan)
	defer data.Free()
	err := stream.SendMsg(framed{message, field, data})
	// If the call is cancelled while a message is being sent, gRPC drops the message and never frees it.
	if stream.Context().Err() != nil {
		loan.end()
	}
	return err
}

// loan tracks a frame that gRPC holds, which may be for long after its call has
// ended. It poses as the frame's buffer pool, so that gRPC calls Put when it is done.
type loan struct {
	frame           *limit.Frame
	stopAwaitingEnd func() bool
	stopStallCheck  func()
}

// lend charges the frame to the budget until gRPC has sent it or the connection
// ends. A client that has stopped reading is disconnected only when memory or
// streams run short.
func (s *Server) lend(frame *limit.Frame, conn *connection) *loan {
	short := func() bool {
		return s.Budget.FramesShrunk() || s.Budget.Reads.Contended() || s.streams.Load() > maxStreams/2
	}
	return &loan{
		frame:           frame,
		stopAwaitingEnd: context.AfterFunc(conn.open, frame.Abandon),
		stopStallCheck:  s.closeIfStalled(conn, "does not read its replies", short),
	}
}

func (l *loan) Get(length int) *[]byte { return new(make([]byte, length)) }

func (l *loan) Put(*[]byte) {
	l.end()
	l.frame.Free()
}

func (l *loan) end() {
	l.stopAwaitingEnd()
	l.stopStallCheck()
	l.frame.Abandon()
}
