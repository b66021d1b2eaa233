package soak

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const retainedSegments = 4

// broker hands in one partition's segments, reads them back, and deletes the oldest.
type broker struct {
	soak      *soak
	partition ids.Partition
	next      int64
	// stored are those whose copy has succeeded. The outcomes of copying and of
	// deleting are not known yet.
	stored   []*handed
	copying  *handed
	deleting []ids.SegmentID
}

type handed struct {
	id      ids.SegmentID
	path    string
	content []byte
}

func newBrokers(s *soak) (brokers []*broker) {
	for n := range int32(2) {
		brokers = append(brokers, &broker{soak: s, partition: ids.Partition{Topic: "handed", TopicID: ids.HashID(nil), Number: n}})
	}
	return brokers
}

func (b *broker) settled() bool { return b.copying == nil && len(b.deleting) == 0 }

func (b *broker) step(l *life, r *rand.Rand) {
	switch {
	case len(b.stored) > 0 && r.IntN(3) == 0:
		b.list(l)
		h := pick(r, b.stored...)
		b.read(l, h, r.Int64N(int64(len(h.content))), 1<<(10+r.IntN(12)))
	case !b.settled():
		b.settle(l, r)
	case len(b.stored) > retainedSegments:
		b.stored, b.deleting = b.stored[1:], []ids.SegmentID{b.stored[0].id}
	default:
		b.roll(r)
	}
}

func (b *broker) roll(r *rand.Rand) {
	dir := filepath.Join(b.soak.dir, b.partition.String())
	h := &handed{id: ids.SegmentID{Partition: b.partition, ID: ids.NewID()}, path: filepath.Join(dir, fmt.Sprintf("%020d.log", b.next))}
	for size := pick(r, 1, 200<<10, 1500<<10, 12<<20); len(h.content) < size; b.next++ {
		at := len(h.content)
		h.content = batch.Encode(h.content, []batch.Record{{Timestamp: b.next, Value: b.soak.value(b.partition.String(), b.next, 50<<10)}})
		binary.BigEndian.PutUint64(h.content[at:], uint64(b.next))
	}
	assert.NoError(b.soak.t, errors.Join(os.MkdirAll(dir, 0o700), os.WriteFile(h.path, h.content, 0o600)))
	b.copying = h
}

func (b *broker) settle(l *life, r *rand.Rand) {
	if len(b.deleting) > 0 {
		b.delete(l)
		return
	}
	h := b.copying
	stream, err := l.segments.CopySegment(l, &pb.CopySegmentRequest{LogPath: h.path, Metadata: &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: h.id.Proto()}})
	for err == nil {
		_, err = stream.Recv()
	}
	switch {
	case errors.Is(err, io.EOF):
		b.stored, b.copying = append(b.stored, h), nil
		b.soak.count("segments handed in", 1)
		assert.NoError(b.soak.t, os.Remove(h.path))
		return
	case status.Code(err) == codes.AlreadyExists:
		// An earlier try has left data under other settings, or a key that is lost.
		b.soak.count("copies refused over an earlier try's data", 1)
	case l.ok(err, "CopySegment %s", h.id) || r.IntN(3) > 0:
		return
	}
	// This is how Kafka tries again.
	b.deleting, h.id.ID = append(b.deleting, h.id), ids.NewID()
}

// delete asks until the store has carried it out, since an intent goes with metadata.db.
func (b *broker) delete(l *life) {
	id := b.deleting[0]
	reply, err := l.segments.DeleteSegment(l, &pb.DeleteSegmentRequest{SegmentId: id.Proto()})
	if l.ok(err, "DeleteSegment %s", id) && reply.Metadata.State == pb.RemoteLogSegmentState_REMOTE_LOG_SEGMENT_STATE_DELETE_SEGMENT_FINISHED {
		b.deleting = b.deleting[1:]
		b.soak.count("segments deleted by their caller", 1)
	}
}

func (b *broker) list(l *life) {
	reply, err := l.segments.ListSegments(l, &pb.ListSegmentsRequest{Topic: b.partition.Topic, Partition: &b.partition.Number})
	if !l.ok(err, "ListSegments of %s", b.partition) {
		return
	}
	for _, h := range b.stored {
		if !slices.ContainsFunc(reply.Segments, func(m *pb.RemoteLogSegmentMetadata) bool { return m.RemoteLogSegmentId.Id == h.id.ID.String() }) {
			b.soak.t.Errorf("segment %s is not listed", h.id)
		}
	}
}

func (b *broker) read(l *life, h *handed, position, length int64) bool {
	stream, err := l.segments.ReadSegment(l, &pb.ReadSegmentRequest{SegmentId: h.id.Proto(), StartPosition: position, Length: &length})
	var got []byte
	for err == nil {
		var frame *pb.ReadSegmentResponse
		frame, err = stream.Recv()
		got = append(got, frame.GetData()...)
	}
	want, ended := h.content[position:min(position+length, int64(len(h.content)))], errors.Is(err, io.EOF)
	if !bytes.HasPrefix(want, got) || ended && len(got) < len(want) {
		b.soak.t.Errorf("segment %s has other bytes in the %d from position %d", h.id, length, position)
	}
	return ended || l.ok(err, "ReadSegment %s", h.id)
}
