package grpcapi

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/protobuf/proto"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/limit"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const (
	// readStepBytes is how much a client may send ahead of what has been read.
	readStepBytes = 2 << 20
	// freeFetchBytes is what a fetch may use with no reservation, which is about 20
	// partitions. It is lower than for other calls, because a long poll also runs a
	// goroutine for each partition.
	freeFetchBytes = 6 << 10
	// pollCheckInterval is how often a long poll checks whether others need its memory.
	pollCheckInterval = 500 * time.Millisecond
)

// transportStream is the part of grpc-go's own stream that gives the raw bytes of
// a call. The public RecvMsg reads a whole message before anyone can learn its
// size, which is too late to wait for memory.
type transportStream interface {
	// ReadMessageHeader fills a buffer of any size, and lets the client send that much.
	ReadMessageHeader([]byte) error
	RecvCompress() string
}

// call is a stream that reserves memory for each message before it reads it.
type call struct {
	grpc.ServerStream
	ctx       context.Context
	server    *Server
	info      *grpc.StreamServerInfo
	transport transportStream

	// lane and unreserved describe the latest message. A small message is read with
	// no reservation, and its size is added to the one for decoding it.
	lane       limit.Lane
	unreserved int64
	// records is the encoded request of an Append that has records.
	records []byte
	// hurry is closed when a fetch should answer with what it has.
	hurry  <-chan struct{}
	upload upload

	// mu is needed because an upload is read by a goroutine that may outlive the handler.
	mu       sync.Mutex
	cleanups []func()
	ended    bool
}

type callKey struct{}

func callOf(ctx context.Context) *call { return ctx.Value(callKey{}).(*call) }

func (s *Server) newCall(ctx context.Context, stream grpc.ServerStream, info *grpc.StreamServerInfo) (*call, error) {
	transport, ok := grpc.ServerTransportStreamFromContext(ctx).(transportStream)
	if !ok {
		return nil, errkind.Internal.Errorf("this program was built with grpc-go %s, which Tiercel cannot use", grpc.Version)
	}
	c := &call{ServerStream: stream, server: s, info: info, transport: transport, hurry: s.Stopping.Done()}
	c.ctx = context.WithValue(ctx, callKey{}, c)
	return c, nil
}

func (c *call) Context() context.Context { return c.ctx }

// atEnd runs cleanup when the handler has returned, or now if it already has. Later cleanups run first.
func (c *call) atEnd(cleanup func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended {
		cleanup()
	} else {
		c.cleanups = append(c.cleanups, cleanup)
	}
}

func (c *call) end() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ended = true
	for _, cleanup := range slices.Backward(c.cleanups) {
		cleanup()
	}
	// A stopped timer can keep the call alive for a while, and must not keep its buffers too.
	c.cleanups, c.records = nil, nil
}

// RecvMsg reads and decodes the next message. The memory of the decoded message
// stays reserved until the call ends.
func (c *call) RecvMsg(message any) error {
	if part, ok := message.(*pb.UploadSegmentRequest); ok {
		return c.receiveUploadPart(part)
	}
	h, err := c.readHeader()
	if err != nil {
		return err
	}
	return c.receive(h, nil, message.(proto.Message))
}

// messageHeader is what gRPC sends before each message.
type messageHeader struct {
	size       int64
	compressed bool
}

// readHeader returns io.EOF at the end of a client's stream of messages.
func (c *call) readHeader() (messageHeader, error) {
	if !c.info.IsClientStream {
		defer c.closeIfStalled(c.server.manyCalls)()
	}
	var b [5]byte
	err := c.transport.ReadMessageHeader(b[:])
	if errors.Is(err, io.EOF) && !c.info.IsClientStream {
		err = errkind.Invalid.Errorf("the call has no request")
	}
	h := messageHeader{size: int64(binary.BigEndian.Uint32(b[1:])), compressed: b[0] != 0}
	if err == nil && h.size > c.maxBytes() {
		err = c.tooLarge()
	}
	return h, err
}

func (c *call) maxBytes() int64 {
	switch {
	case !strings.HasPrefix(c.info.FullMethod, "/tiercel."):
		return maxHealthRequestBytes
	case c.isRead():
		return maxReadRequestBytes
	}
	return maxRequestBytes
}

func (c *call) tooLarge() error {
	return errkind.Exhausted.Errorf("the request is larger than max: %s takes messages of at most %d bytes",
		c.info.FullMethod, c.maxBytes())
}

func (c *call) isCopy() bool {
	return c.info.FullMethod == pb.SegmentService_CopySegment_FullMethodName ||
		c.info.FullMethod == pb.SegmentService_UploadSegment_FullMethodName
}

func (c *call) isRead() bool { return c.server.isStreaming(c.info.FullMethod) && !c.isCopy() }

// receive reads the message that h announces, of which head has been read already.
func (c *call) receive(h messageHeader, head []byte, message proto.Message) error {
	needed := h.size
	if h.compressed {
		needed = c.maxBytes()
	}
	switch budget := c.server.Budget; {
	case c.isCopy():
		c.lane = budget.Copies
	case c.isRead():
		c.lane = budget.Reads
	default:
		c.lane = budget.Requests(needed)
	}
	release := func() {}
	c.unreserved = needed
	if needed > limit.SmallRequestBytes {
		var err error
		if release, err = c.reserve(c.lane.Received, needed); err != nil {
			return err
		}
		c.unreserved = 0
	}
	wire, freeWire, err := limit.NewBuffer(h.size)
	if err != nil {
		release()
		return err
	}
	free := func() { freeWire(); release() }
	request, isAppend := message.(*pb.AppendRequest)
	if isAppend {
		c.atEnd(free) // The request points into the buffer.
	} else {
		defer free()
	}

	err = c.readBody(wire[copy(wire, head):])
	if err == nil && h.compressed {
		wire, err = c.decompress(wire)
	}
	if err != nil {
		return err
	}
	if !isAppend {
		return c.decode(wire, message)
	}
	hasRecords, err := decodeAppend(wire, request)
	if hasRecords {
		c.records = wire
	}
	return err
}

func (c *call) reserve(pool *limit.Pool, n int64) (release func(), err error) {
	if !c.upload.started {
		return pool.Reserve(c.ctx, n)
	}
	// A running upload must not wait: those who hold the memory may be waiting for it to finish.
	release, ok := pool.TryReserve(n)
	if !ok {
		return nil, errkind.Exhausted.Errorf("there is no memory now for an upload's message of %d bytes "+
			"that is compressed, or holds more than plain data", n)
	}
	return release, nil
}

// readBody reads the rest of a message, and checks that no other follows unless the method takes several.
func (c *call) readBody(body []byte) error {
	lane, reserved := c.lane, c.unreserved == 0
	defer c.closeIfStalled(func() bool { return reserved && lane.Received.Contended() || c.server.manyCalls() })()
	if err := c.readFull(body); err != nil || c.info.IsClientStream {
		return err
	}
	err := c.transport.ReadMessageHeader(make([]byte, 1))
	if err == nil {
		return errkind.Invalid.Errorf("the call has more than one request")
	} else if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func (c *call) readFull(p []byte) error {
	for len(p) > 0 {
		n := min(len(p), readStepBytes)
		err := c.transport.ReadMessageHeader(p[:n])
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return errkind.Invalid.Errorf("the call ends in the middle of a message")
		} else if err != nil {
			return err
		}
		p = p[n:]
	}
	return nil
}

// closeIfStalled closes the connection if the stall timeout passes before stop is
// called, and short says that others need what the call holds. That also ends the
// client's other requests in the queue, which would each stall in their turn.
func (c *call) closeIfStalled(short func() bool) (stop func()) {
	return c.server.closeIfStalled(connectionOf(c.ctx), "does not finish sending its request", short)
}

// decompress serves programs that embed the sidecar and register a gRPC
// compressor. Tiercel itself registers none.
func (c *call) decompress(wire []byte) ([]byte, error) {
	compressor := encoding.GetCompressor(c.transport.RecvCompress())
	if compressor == nil {
		return nil, errkind.Invalid.Errorf("the request is marked as compressed, but the call names no compressor")
	}
	reader, err := compressor.Decompress(bytes.NewReader(wire))
	if err == nil {
		wire, err = io.ReadAll(io.LimitReader(reader, c.maxBytes()+1))
	}
	if err != nil {
		return nil, malformed(err)
	}
	if int64(len(wire)) > c.maxBytes() {
		return nil, c.tooLarge()
	}
	return wire, nil
}

func (c *call) decode(wire []byte, message proto.Message) error {
	size, err := decodedSize(wire, message.ProtoReflect().Descriptor())
	if err == nil {
		err = c.reserveDecoded(size)
	}
	if err != nil {
		return err
	}
	if err := proto.Unmarshal(wire, message); err != nil {
		return malformed(err)
	}
	return nil
}

// reserveDecoded waits for the n bytes that the latest message needs beside its encoded form.
func (c *call) reserveDecoded(n int64) error {
	n += c.unreserved
	isFetch := c.info.FullMethod == pb.LogService_Fetch_FullMethodName
	if n <= freeFetchBytes || n <= limit.FreeRequestBytes && !isFetch {
		return nil
	}
	release, err := c.reserve(c.lane.Decoded, n)
	if err != nil {
		return err
	}
	if c.upload.started {
		c.upload.hold(release)
		return nil
	}
	c.atEnd(release)
	if isFetch {
		c.hurryWhenContended()
	}
	return nil
}

// hurryWhenContended keeps a long poll from holding memory that another fetch waits for.
func (c *call) hurryWhenContended() {
	ctx, hurry := context.WithCancel(c.server.Stopping)
	c.hurry = ctx.Done()
	c.atEnd(hurry)
	c.atEnd(whenTrue(pollCheckInterval, c.lane.Contended, hurry))
}
