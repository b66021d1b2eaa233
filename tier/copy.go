package tier

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// idsPerSegment is how many ids a copy tries. An id can be taken by another replica's unfinished copy of the same
// records, if that was compressed or encrypted differently.
const idsPerSegment = 3

// copyCommitted makes sure, on a leader, that the bucket has each segment that is committed now.
func (l *Log) copyCommitted(ctx context.Context) error {
	t, highWatermark := l.currentTerm(), l.local.Offsets().HighWatermark
	for releasing := true; t != nil && t == l.currentTerm(); {
		s, err := l.completeSnapshot(ctx)
		if err != nil {
			return err
		}
		waiting := t.uncopied(s)
		if len(waiting) == 0 || waiting[0].until > highWatermark {
			return nil
		}
		next := waiting[0]
		if err := l.copyIfMissing(ctx, t, s.history, next); err == nil {
			t.setCopied(next.until, s.epochAt(next.until-1))
		} else if !l.changedSince(s.history, next) {
			return fmt.Errorf("copying %s: %w", next.LogPath, err)
		}
		// A backlog frees the disk as it goes. After a failure that is left to the end of the pass, which reports it.
		if releasing && len(waiting) > 1 {
			releasing = l.release(ctx) == nil
		}
	}
	return nil
}

func (l *Log) copyIfMissing(ctx context.Context, t *term, h history, s segment) error {
	if !t.caughtUp {
		err := step(ctx, func(ctx context.Context) error { return l.prove(ctx, h, s.from, s.until) })
		if !errors.Is(err, ErrMissing) {
			return err
		}
	}
	m, err := l.copy(ctx, t, h, s)
	if err != nil {
		return err
	}
	t.caughtUp = true
	places := l.places.add(m)
	if len(places) > 0 && !l.history().has(s.until-1, h.epochAt(s.until-1)) {
		return l.discardIfRewritten(ctx, places[len(places)-1], s)
	}
	return nil
}

func (l *Log) copy(ctx context.Context, t *term, h history, s segment) (m *pb.RemoteLogSegmentMetadata, err error) {
	epochs := h.epochs.Within(s.from, s.until-1)
	given := &pb.RemoteLogSegmentMetadata{
		StartOffset: s.BaseOffset, SegmentSizeInBytes: s.Size, BrokerId: l.options.BrokerID,
		SegmentLeaderEpochs: map[int32]int64{}, CustomMetadata: startNote{h.Start, t.epoch}.encode(),
	}
	for _, e := range epochs {
		given.SegmentLeaderEpochs[e.Epoch] = e.Offset
	}
	for n := range idsPerSegment {
		// The id is the same after a restart, so that the sidecar resumes the copy.
		given.RemoteLogSegmentId = l.hashID("segment", l.options.BrokerID, s.BaseOffset, s.until, s.Size, epochs, n)
		if l.options.SharedDisk {
			m, err = l.copyByPath(ctx, given, s)
		} else {
			m, err = l.upload(ctx, given, s, h.epochs.Until(s.until-1))
		}
		if code := status.Code(err); code == codes.NotFound {
			return nil, err // That is about the local file, so it is no ErrMissing.
		} else if code != codes.AlreadyExists {
			break
		}
	}
	return m, remoteError(ctx, err)
}

func (l *Log) hashID(parts ...any) *pb.RemoteLogSegmentId {
	return l.segmentID(ids.HashID(fmt.Appendln(nil, l.topicID, l.partition.Index, parts)).String())
}

// copyByPath lets the sidecar find the indexes, the epochs and the next segment's base offset beside the file.
func (l *Log) copyByPath(
	ctx context.Context, given *pb.RemoteLogSegmentMetadata, s segment,
) (*pb.RemoteLogSegmentMetadata, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := l.sidecar.CopySegment(ctx, &pb.CopySegmentRequest{LogPath: s.LogPath, Metadata: given})
	var progress *pb.CopySegmentResponse
	for err == nil && progress.GetMetadata() == nil {
		progress, err = stream.Recv()
	}
	return progress.GetMetadata(), err
}

// discardIfRewritten checks a copy whose source was truncated meanwhile. The file may have been refilled before it
// was read, and then the copy has other epochs than its metadata says. A true copy stays, because another replica
// may already rely on its first records.
func (l *Log) discardIfRewritten(ctx context.Context, last place, s segment) error {
	last.from = max(last.from, s.NextOffset-1)
	b, _, err := l.readPlace(ctx, last, anyTime, oneBatch)
	if h, _ := batch.ParseHeader(b); err != nil || len(b) == 0 || max(h.LeaderEpoch, 0) == last.epoch {
		return err
	}
	return l.deleteSegment(ctx, last.id)
}
