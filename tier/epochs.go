package tier

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/localog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// restoreEpochs gives the log the epochs of its remote records, if it lacks them.
func (l *Log) restoreEpochs(ctx context.Context) error {
	return l.withHistory(ctx, func(history) error { return nil })
}

// completeSnapshot is snapshot, after restoring any epochs that the log lacks.
func (l *Log) completeSnapshot(ctx context.Context) (snapshot, error) {
	for {
		s := l.snapshot()
		if !s.incomplete {
			return s, nil
		}
		if err := step(ctx, l.restoreEpochs); err != nil {
			return s, err
		}
	}
}

func (l *Log) completeHistory(ctx context.Context) (history, error) {
	for {
		h := l.history()
		if !h.incomplete {
			return h, nil
		}
		until := h.LocalStart
		if len(h.epochs) > 0 {
			until = min(until, h.epochs[0].Offset)
		}
		epochs, start, err := l.remoteEpochs(ctx, h.Start, until, nil, h.epochs)
		if err == nil {
			err = l.local.AdvanceStartOffset(start)
		}
		if err == nil {
			err = l.local.RestoreEpochs(epochs)
		}
		if err != nil {
			return h, fmt.Errorf("restoring the leader epochs of offsets %d to %d: %w", h.Start, until-1, err)
		}
	}
}

// remoteEpochs reads from the bucket the epochs of the offsets from start up to until. lastEpoch, if it is known, is
// that of the last offset. later has the epochs that are known to follow. The start is returned too, raised if
// the bucket shows that records were deleted.
//
// One segment is usually enough, because each is stored with the log's epochs up to its end.
func (l *Log) remoteEpochs(
	ctx context.Context, start, until int64, lastEpoch *int32, later ids.History,
) (epochs []localog.EpochStart, _ int64, _ error) {
	for start < until {
		m, err := l.findBefore(ctx, until, lastEpoch, later)
		if errors.Is(err, ErrMissing) {
			if noted, listErr := l.notedStart(ctx, nil); listErr == nil && noted >= until {
				return epochs, until, nil
			}
		}
		if err != nil {
			return nil, 0, err
		}
		start = min(max(start, noteOf(m).offset), until)
		part, err := l.epochsUpTo(ctx, m, until-1)
		if err != nil {
			return nil, 0, err
		}
		if len(part) == 0 || len(later) > 0 && part[len(part)-1].Epoch > later[0].Epoch {
			return nil, 0, fmt.Errorf("%w: remote segment %s has the leader epochs %v, which %v cannot follow",
				ErrConflict, m.RemoteLogSegmentId.Id, part, later)
		}
		for _, e := range slices.Backward(part) {
			if len(epochs) > 0 && epochs[0].Epoch == e.Epoch {
				epochs = epochs[1:]
			}
			epochs = slices.Insert(epochs, 0, localog.EpochStart(e))
		}
		until, lastEpoch, later = part[0].Offset, nil, part
	}
	return epochs, start, nil
}

// findBefore returns the segment with the offset before until.
func (l *Log) findBefore(
	ctx context.Context, until int64, epoch *int32, later ids.History,
) (*pb.RemoteLogSegmentMetadata, error) {
	if epoch == nil && len(later) > 0 {
		if m, err := l.find(ctx, until-1, &later[0].Epoch); !errors.Is(err, ErrMissing) {
			return m, err
		}
	}
	return l.find(ctx, until-1, epoch)
}

// epochsUpTo returns the history that ends at one of a segment's offsets. That is the checkpoint that was stored with
// the segment if it agrees with the segment there, and otherwise the segment's own epochs.
func (l *Log) epochsUpTo(ctx context.Context, m *pb.RemoteLogSegmentMetadata, last int64) (ids.History, error) {
	request := &pb.ReadIndexRequest{SegmentId: m.RemoteLogSegmentId, Type: pb.IndexType_INDEX_TYPE_LEADER_EPOCH}
	stream, err := l.sidecar.ReadIndex(ctx, request)
	var text []byte
	for err == nil {
		var frame *pb.ReadIndexResponse
		frame, err = stream.Recv()
		text = append(text, frame.GetData()...)
	}
	if !errors.Is(err, io.EOF) && status.Code(err) != codes.NotFound {
		return nil, remoteError(ctx, err)
	}
	own := epochsOf(m).Within(0, last)
	parsed, err := kafkafile.ParseEpochs(text)
	stored := ids.History(parsed).Within(0, last)
	if err == nil && len(own) > 0 && len(stored) > 0 && stored[len(stored)-1].Epoch == own[len(own)-1].Epoch {
		own = stored
	}
	return own, nil
}
