package hosted

import (
	"context"
	"errors"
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
	for _, segment := range l.Local.Segments() {
		if !segment.Synced || !l.logs.Settings.Topic(l.Partition.Topic).RemoteStorageEnable {
			break
		}
		if segment.Size == 0 || segment.NextOffset <= l.View().End {
			continue
		}
		if err := l.copy(ctx, segment); err != nil && segment.NextOffset > l.Local.Offsets().Start {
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
	_, err := l.dropUnfinished(ctx, localog.SegmentInfo{BaseOffset: -1})
	return err
}

func (l *Log) changeInTurn(ctx context.Context, edit func(*remote.LogState)) error {
	return l.inTurn(ctx, func(ctx context.Context) error { return l.change(ctx, edit) })
}

// tiered returns the id of the finished copy of a local segment, if one is recorded.
func (l *Log) tiered(segment localog.SegmentInfo) (kafka.SegmentID, bool, error) {
	place, ok, err := l.logs.Tier.Seek(l.View(), segment.NextOffset-1)
	return place.ID, ok && place.Metadata.StartOffset == segment.BaseOffset && place.Metadata.SegmentSizeInBytes == segment.Size, err
}

// dropUnfinished deletes the unfinished copies but for one of segment, whose id
// it returns, or else a new id.
func (l *Log) dropUnfinished(ctx context.Context, segment localog.SegmentInfo) (kafka.SegmentID, error) {
	unfinished, err := l.logs.Tier.Unfinished(l.Partition)
	keep, kept := kafka.SegmentID{Partition: l.Partition, ID: kafka.NewID()}, false
	for _, m := range unfinished {
		id, _ := kafka.ParseSegmentID(m.RemoteLogSegmentId)
		if !kept && m.StartOffset == segment.BaseOffset && m.SegmentSizeInBytes == segment.Size {
			keep, kept = id, true
		} else {
			err = errors.Join(err, l.logs.Tier.DeleteHosted(ctx, id))
		}
	}
	return keep, err
}

// copy goes on with an earlier copy of the segment if there is one, which for a
// finished one proves that it has these very bytes.
func (l *Log) copy(ctx context.Context, segment localog.SegmentInfo) error {
	id, finished, err := l.tiered(segment)
	if err == nil && !finished {
		id, err = l.dropUnfinished(ctx, segment)
	}
	if err != nil {
		return err
	}
	files, err := source.Open(source.Anywhere, segment.LogPath, &pb.RemoteLogSegmentMetadata{
		RemoteLogSegmentId: id.Proto(), StartOffset: segment.BaseOffset, EndOffset: segment.NextOffset - 1,
		SegmentSizeInBytes: segment.Size, BrokerId: l.logs.Settings.Config().BrokerID,
	}, nil)
	if err != nil {
		return err
	}
	defer files.Close()
	src := files.Source()
	src.Hosted = true
	_, err = l.logs.Tier.Copy(ctx, src, new(atomic.Int64))
	if fault.Exists.Has(err) && !finished {
		return errors.Join(err, l.logs.Tier.DeleteHosted(ctx, id))
	}
	return err
}
