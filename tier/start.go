package tier

import (
	"context"
	"fmt"
	"slices"

	"github.com/tiercel/tiercel/internal/ids"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// A replica that misses records in the bucket must tell a deletion from a loss, or a sidecar with the wrong bucket
// could make it give up its log. So every copy notes the leader's start offset. Before a leader deletes any segment,
// it stores a start marker: an empty segment, below the start offset, that carries such a note.

const startNoteFormat = "tiercel-log-start 1 %d %d\n"

// startNote says that the leader of an epoch had deleted the records below an offset.
type startNote struct {
	offset int64
	epoch  int32
}

func (n startNote) encode() []byte { return fmt.Appendf(nil, startNoteFormat, n.offset, n.epoch) }

// noteOf returns the zero note for a segment that has none of this version.
func noteOf(m *pb.RemoteLogSegmentMetadata) (n startNote) {
	if _, err := fmt.Sscanf(string(m.CustomMetadata), startNoteFormat, &n.offset, &n.epoch); err != nil {
		return startNote{}
	}
	return n
}

func isStartMarker(m *pb.RemoteLogSegmentMetadata) bool { return noteOf(m).offset > m.EndOffset }

// eachSegment visits the finished remote segments, by start offset, until visit returns false.
func (l *Log) eachSegment(ctx context.Context, visit func(*pb.RemoteLogSegmentMetadata) bool) error {
	request := &pb.ListSegmentsRequest{Topic: l.partition.Topic, Partition: &l.partition.Index, TopicId: l.topicID}
	for {
		page, err := l.sidecar.ListSegments(ctx, request)
		if err != nil {
			return fmt.Errorf("listing segments: %w", remoteError(ctx, err))
		}
		for _, m := range page.Segments {
			if m.State == pb.RemoteLogSegmentState_REMOTE_LOG_SEGMENT_STATE_COPY_SEGMENT_FINISHED && !visit(m) {
				return nil
			}
		}
		if page.NextPageToken == "" {
			return nil
		}
		request.PageToken = page.NextPageToken
	}
}

// notedStart returns the highest start offset that the bucket's notes give for a log with these epochs. A note
// does not apply to later epochs than its own, since an unclean election can use the same offsets again.
func (l *Log) notedStart(ctx context.Context, epochs ids.History) (start int64, err error) {
	err = l.eachSegment(ctx, func(m *pb.RemoteLogSegmentMetadata) bool {
		note := noteOf(m)
		if later := slices.IndexFunc(epochs, func(e ids.EpochStart) bool { return e.Epoch > note.epoch }); later >= 0 {
			note.offset = min(note.offset, epochs[later].Offset)
		}
		start = max(start, note.offset)
		return true
	})
	return start, err
}

// learnStart deletes here what a leader has deleted.
func (l *Log) learnStart(ctx context.Context) error {
	h := l.history()
	start, err := l.notedStart(ctx, h.epochs)
	start = min(start, h.HighWatermark)
	if err != nil || start <= h.Start || !l.history().has(start-1, h.epochAt(start-1)) {
		return err
	}
	return l.local.AdvanceStartOffset(start)
}

// deleteRemote deletes, on a leader, the remote segments that end below the log start offset.
func (l *Log) deleteRemote(ctx context.Context) error {
	t, h := l.currentTerm(), l.history()
	l.places.drop(func(p place) bool { return p.until <= h.Start })
	if t == nil || h.Start <= t.deletedBelow {
		return nil
	}
	if err := l.deleteBelow(ctx, startNote{h.Start, t.epoch}, h.epochAt(h.Start)); err != nil {
		return fmt.Errorf("deleting remote segments below offset %d: %w", h.Start, err)
	}
	t.deletedBelow = h.Start
	return nil
}

// deleteBelow spares what a later leader has written. firstEpoch is the log's epoch at the start offset.
func (l *Log) deleteBelow(ctx context.Context, start startNote, firstEpoch int32) error {
	var markers, expired []string
	firstKept := start.offset
	err := l.eachSegment(ctx, func(m *pb.RemoteLogSegmentMetadata) bool {
		note, epochs := noteOf(m), epochsOf(m)
		switch {
		case len(epochs) == 0:
		case isStartMarker(m):
			if note.offset <= start.offset && note.epoch <= start.epoch {
				markers = append(markers, m.RemoteLogSegmentId.Id)
			}
		case m.EndOffset < start.offset && epochs[len(epochs)-1].Epoch <= start.epoch:
			expired = append(expired, m.RemoteLogSegmentId.Id)
		case m.StartOffset < start.offset:
			firstKept, firstEpoch = min(firstKept, m.StartOffset), min(firstEpoch, epochs[0].Epoch)
		}
		return m.StartOffset < start.offset
	})
	if err != nil || len(expired) == 0 {
		return err
	}
	// The marker lies just before the segments that stay, so that the bucket's other readers see no hole.
	marker, err := l.writeStartMarker(ctx, start, max(firstKept-1, 0), firstEpoch)
	for _, id := range slices.Concat(markers, expired) {
		if err == nil && id != marker {
			err = l.deleteSegment(ctx, id)
		}
	}
	return err
}

func (l *Log) writeStartMarker(ctx context.Context, note startNote, offset int64, epoch int32) (id string, _ error) {
	m, err := l.send(ctx, &pb.RemoteLogSegmentMetadata{
		RemoteLogSegmentId: l.hashID("start", l.options.BrokerID, note, offset, epoch), BrokerId: l.options.BrokerID,
		StartOffset: offset, SegmentLeaderEpochs: map[int32]int64{epoch: offset}, CustomMetadata: note.encode(),
	}, offset+1, func(uploadStream) error { return nil })
	return m.GetRemoteLogSegmentId().GetId(), remoteError(ctx, err)
}

func (l *Log) deleteSegment(ctx context.Context, id string) error {
	l.places.drop(func(p place) bool { return p.id == id })
	_, err := l.sidecar.DeleteSegment(ctx, &pb.DeleteSegmentRequest{SegmentId: l.segmentID(id)})
	return remoteError(ctx, err)
}
