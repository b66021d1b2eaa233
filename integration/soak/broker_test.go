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

// broker acts as Kafka does for one partition: it has segments copied, reads them back, and deletes the oldest.
type broker struct {
	soak      *soak
	partition ids.Partition
	next      int64
	// stored has the segments whose copy has succeeded. The calls for the segments in
	// copying and deleting have not succeeded yet, and will be repeated.
	stored   []*brokerSegment
	copying  *brokerSegment
	deleting []ids.SegmentID
}

type brokerSegment struct {
	id      ids.SegmentID
	path    string
	content []byte
}

func newBrokers(s *soak) (brokers []*broker) {
	for n := range int32(2) {
		brokers = append(brokers,
			&broker{soak: s, partition: ids.Partition{Topic: "handed", TopicID: ids.HashID(nil), Number: n}})
	}
	return brokers
}

func (b *broker) idle() bool { return b.copying == nil && len(b.deleting) == 0 }

func (b *broker) step(proc *process, r *rand.Rand) {
	switch {
	case len(b.stored) > 0 && r.IntN(3) == 0:
		b.list(proc)
		h := pick(r, b.stored...)
		b.read(proc, h, r.Int64N(int64(len(h.content))), 1<<(10+r.IntN(12)))
	case !b.idle():
		b.retry(proc, r)
	case len(b.stored) > retainedSegments:
		b.stored, b.deleting = b.stored[1:], []ids.SegmentID{b.stored[0].id}
	default:
		b.roll(r)
	}
}

func (b *broker) roll(r *rand.Rand) {
	dir := filepath.Join(b.soak.dir, b.partition.String())
	h := &brokerSegment{
		id:   ids.SegmentID{Partition: b.partition, ID: ids.NewID()},
		path: filepath.Join(dir, fmt.Sprintf("%020d.log", b.next)),
	}
	for size := pick(r, 1, 200<<10, 1500<<10, 12<<20); len(h.content) < size; b.next++ {
		at := len(h.content)
		h.content = batch.Encode(h.content,
			[]batch.Record{{Timestamp: b.next, Value: b.soak.value(b.partition.String(), b.next, 50<<10)}})
		binary.BigEndian.PutUint64(h.content[at:], uint64(b.next))
	}
	assert.NoError(b.soak.t, errors.Join(os.MkdirAll(dir, 0o700), os.WriteFile(h.path, h.content, 0o600)))
	b.copying = h
}

// retry repeats one delete or copy that has not succeeded yet.
func (b *broker) retry(proc *process, r *rand.Rand) {
	if len(b.deleting) > 0 {
		b.delete(proc)
		return
	}
	h := b.copying
	stream, err := proc.segments.CopySegment(
		proc,
		&pb.CopySegmentRequest{
			LogPath:  h.path,
			Metadata: &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: h.id.Proto()},
		},
	)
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
		// An earlier attempt left data that was written with other settings, or with a key that is now lost.
		b.soak.count("copies refused over an earlier try's data", 1)
	case proc.ok(err, "CopySegment %s", h.id) || r.IntN(3) > 0:
		return
	}
	// Like Kafka, delete the failed copy and try again under a new id.
	b.deleting, h.id.ID = append(b.deleting, h.id), ids.NewID()
}

// delete is repeated until the delete has finished in the store, because a sidecar that loses metadata.db forgets
// the deletes that it has accepted.
func (b *broker) delete(proc *process) {
	id := b.deleting[0]
	reply, err := proc.segments.DeleteSegment(proc, &pb.DeleteSegmentRequest{SegmentId: id.Proto()})
	if proc.ok(err, "DeleteSegment %s", id) &&
		reply.Metadata.State == pb.RemoteLogSegmentState_REMOTE_LOG_SEGMENT_STATE_DELETE_SEGMENT_FINISHED {
		b.deleting = b.deleting[1:]
		b.soak.count("segments deleted by their caller", 1)
	}
}

func (b *broker) list(proc *process) {
	reply, err := proc.segments.ListSegments(proc,
		&pb.ListSegmentsRequest{Topic: b.partition.Topic, Partition: &b.partition.Number})
	if !proc.ok(err, "ListSegments of %s", b.partition) {
		return
	}
	for _, h := range b.stored {
		if !slices.ContainsFunc(reply.Segments,
			func(m *pb.RemoteLogSegmentMetadata) bool { return m.RemoteLogSegmentId.Id == h.id.ID.String() }) {
			b.soak.t.Errorf("segment %s is not listed", h.id)
		}
	}
}

func (b *broker) read(proc *process, h *brokerSegment, position, length int64) bool {
	stream, err := proc.segments.ReadSegment(proc,
		&pb.ReadSegmentRequest{SegmentId: h.id.Proto(), StartPosition: position, Length: &length})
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
	return ended || proc.ok(err, "ReadSegment %s", h.id)
}
