package hosted

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/tiercel/tiercel/internal/fault"
	"github.com/tiercel/tiercel/internal/kafka"
	"github.com/tiercel/tiercel/internal/remote"
	"github.com/tiercel/tiercel/internal/source"
	"github.com/tiercel/tiercel/localog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// ship copies the sealed segments that are not yet tiered, oldest first.
func (l *Log) ship(ctx context.Context) error {
	for _, segment := range l.segments() {
		if !segment.Synced || !l.logs.Settings.Topic(l.Partition.Topic).RemoteStorageEnable {
			break
		}
		if segment.Size == 0 || segment.NextOffset <= l.View().End {
			continue
		}
		if err := l.copy(ctx, segment); err != nil && segment.NextOffset > l.View().Start {
			return err
		}
		err := l.changeInTurn(ctx, func(s *remote.LogState) { s.HighestTieredOffset = max(s.HighestTieredOffset, segment.NextOffset-1) })
		if err == nil {
			// A backlog frees the disk as it goes.
			err = l.release(ctx)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (l *Log) changeInTurn(ctx context.Context, edit func(*remote.LogState)) error {
	return l.inTurn(ctx, func(ctx context.Context) error { return l.change(ctx, edit) })
}

// idOf depends only on the owner's epoch and the base offset. So a copy is
// resumed, not repeated, whatever was lost; and two sidecars on copies of one
// disk collide on the id, where only one can win.
func (l *Log) idOf(segment localog.SegmentInfo) kafka.SegmentID {
	epochs := l.claim.Load().State.Epochs
	seed := fmt.Appendf(nil, "hosted %s %d %d %d", l.Partition.TopicID, l.Partition.Number, epochs[len(epochs)-1].Epoch, segment.BaseOffset)
	return kafka.SegmentID{Partition: l.Partition, ID: kafka.HashID(seed)}
}

func (l *Log) copy(ctx context.Context, segment localog.SegmentInfo) error {
	files, err := source.Open(source.Anywhere, segment.LogPath, &pb.RemoteLogSegmentMetadata{
		RemoteLogSegmentId: l.idOf(segment).Proto(), StartOffset: segment.BaseOffset, EndOffset: segment.NextOffset - 1,
		SegmentSizeInBytes: segment.Size, BrokerId: l.logs.Settings.Config().BrokerID,
	}, nil)
	if err != nil {
		return err
	}
	defer files.Close()
	src := files.Source()
	src.Hosted = true
	if _, err = l.logs.Tier.Copy(ctx, src, new(atomic.Int64)); fault.Exists.Has(err) {
		// Someone else may be writing this log.
		return errors.Join(err, l.inTurn(ctx, func(ctx context.Context) error { l.agreed = false; return l.agree(ctx) }))
	}
	return err
}
