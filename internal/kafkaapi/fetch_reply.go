package kafkaapi

import (
	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/limit"
)

// inlineBytes is the most data that is copied in among the fields, to save a write of its own.
const inlineBytes = 4 << 10

// fetchReply is written by hand, because kmsg would copy every batch.
type fetchReply struct {
	// FetchResponse has the version and the error code. Its topics are not used.
	kmsg.FetchResponse
	committed bool
	topics    []fetchedTopic
	// partitions are those of all topics, and size is that of their batches.
	partitions []*fetched
	size       int64
	memory     *limit.Reply
}

type fetchedTopic struct {
	name       string
	partitions []fetched
}

// newFetchReply names exactly the partitions of the request, in its order.
func newFetchReply(request *kmsg.FetchRequest, memory *limit.Reply) *fetchReply {
	r := &fetchReply{committed: request.IsolationLevel == readCommitted, memory: memory}
	r.Version = request.Version
	for _, topic := range request.Topics {
		partitions := make([]fetched, len(topic.Partitions))
		for i := range partitions {
			asked := &topic.Partitions[i]
			partitions[i] = fetched{Partition: ids.Partition{Topic: topic.Topic, Number: asked.Partition}, asked: asked}
			r.partitions = append(r.partitions, &partitions[i])
		}
		r.topics = append(r.topics, fetchedTopic{topic.Topic, partitions})
	}
	return r
}

// free is for a reply that is not going to be sent.
func (r *fetchReply) free() {
	for _, p := range r.partitions {
		for _, piece := range p.pieces {
			piece.free()
		}
	}
	r.memory.Keep(0)
}

// encoder turns a reply into pieces, of which the batches are not copied.
type encoder struct {
	flexible bool
	pieces   []piece
	// fields is the piece that is being written.
	fields []byte
}

// encode returns the header, followed by the reply.
func (r *fetchReply) encode(header []byte) []piece {
	e := &encoder{flexible: r.IsFlexible(), fields: header}
	e.int32(0) // throttle time
	if r.Version >= 7 {
		e.fields = kbin.AppendInt16(e.fields, r.ErrorCode)
		e.int32(0) // session id
	}
	e.length(len(r.topics))
	for _, topic := range r.topics {
		if e.flexible {
			e.fields = kbin.AppendCompactString(e.fields, topic.name)
		} else {
			e.fields = kbin.AppendString(e.fields, topic.name)
		}
		e.length(len(topic.partitions))
		for i := range topic.partitions {
			r.encodePartition(e, &topic.partitions[i])
		}
		e.noTags()
	}
	e.noTags()
	return append(e.pieces, piece{data: e.fields})
}

func (r *fetchReply) encodePartition(e *encoder, p *fetched) {
	start, lastStable, end := p.start, p.lastStable, p.end
	if p.code != 0 {
		start, lastStable, end = -1, -1, -1
	}
	e.int32(p.Number)
	e.fields = kbin.AppendInt16(e.fields, p.code)
	e.int64(end)
	e.int64(lastStable)
	if r.Version >= 5 {
		e.int64(start)
	}
	if r.committed && p.code == 0 {
		e.length(len(p.aborted))
		for _, aborted := range p.aborted {
			e.int64(aborted.ProducerID)
			e.int64(aborted.FirstOffset)
			e.noTags()
		}
	} else {
		e.length(-1)
	}
	if r.Version >= 11 {
		e.int32(-1) // preferred read replica
	}
	// No batches are an empty set, never a null one, on which librdkafka loops.
	e.length(int(p.size))
	for _, batches := range p.pieces {
		e.data(batches)
	}
	if p.diverging == nil || !e.flexible {
		e.noTags()
		return
	}
	e.fields = append(e.fields, 1, 0, 4+8+1) // one tag: its number and its size
	e.int32(p.diverging.Epoch)
	e.int64(p.diverging.Offset)
	e.noTags()
}

func (e *encoder) int32(n int32) { e.fields = kbin.AppendInt32(e.fields, n) }
func (e *encoder) int64(n int64) { e.fields = kbin.AppendInt64(e.fields, n) }

// length starts an array or a run of bytes. -1 is null.
func (e *encoder) length(n int) {
	if e.flexible {
		e.fields = kbin.AppendUvarint(e.fields, uint32(n+1))
	} else {
		e.int32(int32(n))
	}
}

func (e *encoder) noTags() {
	if e.flexible {
		e.fields = append(e.fields, 0)
	}
}

func (e *encoder) data(p piece) {
	if len(p.data) <= inlineBytes {
		e.fields = append(e.fields, p.data...)
		p.free()
		return
	}
	if len(e.fields) > 0 {
		e.pieces, e.fields = append(e.pieces, piece{data: e.fields}), nil
	}
	e.pieces = append(e.pieces, p)
}
