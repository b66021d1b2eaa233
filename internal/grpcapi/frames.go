package grpcapi

import (
	"context"
	"sync"
	"time"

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

// framed is a message whose bytes field is sent from where it lies.
type framed struct {
	rest  proto.Message
	field protowire.Number
	data  mem.Buffer
}

// codec is gRPC's own, but for framed messages.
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
	// gRPC drops, and never frees, a message that crosses the call's cancellation.
	if stream.Context().Err() != nil {
		loan.end()
	}
	return err
}

// loan follows a frame that gRPC holds, which may be for long after its call has
// ended. gRPC treats it as the frame's pool, and so says when it is done.
type loan struct {
	frame      *limit.Frame
	stopFollow func() bool

	mu      sync.Mutex
	overdue *time.Timer
}

// lend takes a frame back from a client that has stopped reading in the only way
// that gRPC has, by closing the connection; so it waits until others suffer.
func (s *Server) lend(frame *limit.Frame, conn *connection) *loan {
	l := &loan{frame: frame, stopFollow: context.AfterFunc(conn.open, frame.Abandon)}
	timeout := s.Settings.Config().ClientStallTimeout
	l.mu.Lock()
	defer l.mu.Unlock()
	l.overdue = time.AfterFunc(timeout, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		switch {
		case l.overdue == nil || conn.open.Err() != nil:
		case s.Budget.FramesShrunk() || s.streams.Load() > maxStreams/2:
			s.Log.Warn("closing the connection of a client that does not read its replies", "client", conn.RemoteAddr().String())
			_ = conn.Close()
		default:
			l.overdue.Reset(timeout)
		}
	})
	return l
}

func (l *loan) Get(length int) *[]byte { return new(make([]byte, length)) }

func (l *loan) Put(*[]byte) {
	l.end()
	l.frame.Free()
}

func (l *loan) end() {
	l.stopFollow()
	l.frame.Abandon()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.overdue != nil {
		l.overdue.Stop()
		l.overdue = nil
	}
}
