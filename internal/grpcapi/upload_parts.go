package grpcapi

import (
	"sync"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/tiercel/tiercel/internal/limit"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// The field numbers of UploadSegmentRequest and IndexData.
const (
	uploadIndexField, uploadDataField protowire.Number = 2, 3
	indexTypeField, indexDataField    protowire.Number = 1, 2
)

// uploadHeadBytes is enough for the tags and lengths before a message's data.
const uploadHeadBytes = 32

// upload is the state of an UploadSegment call. A large message of data is handed
// to the handler as several smaller ones, each as large as the budget allows at
// that moment. So an upload never waits for memory while it holds one of the
// slots for copies, and one that waits for a slot holds little.
type upload struct {
	// started is set once the first message, the metadata, has been read.
	started bool

	// These describe the message that is being split.
	index     *pb.IndexType // nil for the log's data
	head      []byte        // data that was read with the tags
	remaining int64         // data that has not been handed on, head included

	mu sync.Mutex
	// held has the releases of the last two messages: the handler works on one while the next is read.
	held  [2]func()
	ended bool
}

// hold keeps a message's memory charged until two more have been read.
func (u *upload) hold(release func()) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.ended {
		release()
	} else {
		u.held[1] = release
	}
}

// advance releases the message before the last.
func (u *upload) advance() {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.held[0] != nil {
		u.held[0]()
	}
	u.held = [2]func(){u.held[1]}
}

func (u *upload) end() {
	u.mu.Lock()
	u.ended = true
	u.mu.Unlock()
	for range u.held {
		u.advance()
	}
}

func (c *call) receiveUploadPart(part *pb.UploadSegmentRequest) error {
	u := &c.upload
	if !u.started {
		c.atEnd(u.end)
		defer func() { u.started = true }()
	}
	u.advance()
	if u.remaining == 0 {
		h, err := c.readHeader()
		if err != nil {
			return err
		}
		if h.compressed || h.size <= uploadHeadBytes {
			return c.receive(h, nil, part)
		}
		head := make([]byte, uploadHeadBytes)
		if err := c.readFull(head); err != nil {
			return err
		}
		if !u.split(head, h.size) {
			return c.receive(h, head, part)
		}
	}

	// The frame is never returned to its pool, since only the handler knows when it has finished with the data.
	frame := c.server.Budget.NewFrame(min(u.remaining, limit.MaxFrameBytes))
	u.hold(frame.Abandon)
	if err := c.readFull(frame.Data[copy(frame.Data, u.head):]); err != nil {
		return err
	}
	u.head, u.remaining = nil, u.remaining-int64(len(frame.Data))
	if u.index == nil {
		part.Part = &pb.UploadSegmentRequest_Data{Data: frame.Data}
	} else {
		part.Part = &pb.UploadSegmentRequest_Index{Index: &pb.IndexData{Type: *u.index, Data: frame.Data}}
	}
	return nil
}

// split starts on a message of that size that begins with head. It reports false
// unless the message is only data, or only an index's type followed by its data.
func (u *upload) split(head []byte, size int64) bool {
	unread := size - int64(len(head))
	// enter passes the tag and length of a field, if that field fills the rest of the message.
	enter := func(want protowire.Number) bool {
		length, rest, ok := cutVarintField(head, want, protowire.BytesType)
		if !ok || length != uint64(int64(len(rest))+unread) {
			return false
		}
		head = rest
		return true
	}
	var index *pb.IndexType
	if enter(uploadIndexField) {
		kind, rest, ok := cutVarintField(head, indexTypeField, protowire.VarintType)
		head, index = rest, new(pb.IndexType(kind))
		if !ok || !enter(indexDataField) {
			return false
		}
	} else if !enter(uploadDataField) {
		return false
	}
	u.index, u.head, u.remaining = index, head, int64(len(head))+unread
	return true
}

// cutVarintField reads the given tag and the varint after it, which is a value or a length.
func cutVarintField(wire []byte, number protowire.Number, kind protowire.Type) (v uint64, rest []byte, ok bool) {
	tag, tagBytes := protowire.ConsumeVarint(wire)
	if tagBytes < 0 || tag != protowire.EncodeTag(number, kind) {
		return 0, nil, false
	}
	v, n := protowire.ConsumeVarint(wire[tagBytes:])
	if n < 0 {
		return 0, nil, false
	}
	return v, wire[tagBytes+n:], true
}
