package hosted

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"sync/atomic"

	"google.golang.org/protobuf/proto"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/partitiondir"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	stored "github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// ship copies the sealed segments that are not yet tiered, oldest first.
func (l *Log) ship(ctx context.Context) error {
	for _, segment := range l.segments() {
		if !segment.Synced || !l.logs.Settings.Topic(l.Partition.Topic).RemoteStorageEnable {
			break
		}
		if segment.NextOffset <= l.View().End {
			continue
		}
		if err := l.copy(ctx, segment); err != nil && segment.NextOffset > l.View().Start {
			return err
		}
		err := l.changeInTurn(ctx, func(s *catalog.LogState) { s.HighestTieredOffset = max(s.HighestTieredOffset, segment.NextOffset-1) })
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

func (l *Log) changeInTurn(ctx context.Context, edit func(*catalog.LogState)) error {
	return l.inTurn(ctx, func(ctx context.Context) error { return l.change(ctx, edit) })
}

// idOf depends only on the owner's epoch and the base offset. So a copy is
// resumed, not repeated, whatever was lost; and two sidecars on copies of one
// disk collide on the id, where only one can win.
func (l *Log) idOf(segment localog.SegmentInfo) ids.SegmentID {
	epochs := l.claim.Load().State.Epochs
	seed := fmt.Appendf(nil, "hosted %s %d %d %d", l.Partition.TopicID, l.Partition.Number, epochs[len(epochs)-1].Epoch, segment.BaseOffset)
	return ids.SegmentID{Partition: l.Partition, ID: ids.HashID(seed)}
}

func (l *Log) copy(ctx context.Context, segment localog.SegmentInfo) error {
	return l.logs.slots.runLong(ctx, func(ctx context.Context) error { return l.upload(ctx, segment) })
}

func (l *Log) upload(ctx context.Context, segment localog.SegmentInfo) error {
	m := &pb.RemoteLogSegmentMetadata{
		RemoteLogSegmentId: l.idOf(segment).Proto(), StartOffset: segment.BaseOffset, EndOffset: segment.NextOffset - 1,
		SegmentSizeInBytes: segment.Size, BrokerId: l.logs.Settings.Config().BrokerID,
	}
	src := l.standIn(m)
	if segment.Size > 0 {
		files, err := partitiondir.Open(partitiondir.Anywhere, segment.LogPath, m, nil)
		if err != nil {
			return err
		}
		defer files.Close()
		src = files.Source()
	}
	src.Hosted = true
	_, err := l.logs.Tier.Copy(ctx, src, new(atomic.Int64))
	if errkind.Exists.Has(err) {
		// Someone else may be writing this log.
		return errors.Join(err, l.inTurn(ctx, func(ctx context.Context) error { l.agreed = false; return l.agree(ctx) }))
	}
	return err
}

// standIn is what a segment whose records were all cut out is tiered as: one
// batch with no records, as compaction leaves. A hole would mean a lost segment.
func (l *Log) standIn(m *pb.RemoteLogSegmentMetadata) *stored.Source {
	var epoch int32
	if history := l.claim.Load().State.Epochs.Until(m.StartOffset); len(history) > 0 {
		epoch = history[len(history)-1].Epoch
	}
	const crcAt, timestampsAt, countAt = 17, 27, 57
	be := binary.BigEndian
	empty := be.AppendUint32(be.AppendUint32(be.AppendUint64(nil, uint64(m.StartOffset)), batch.HeaderSize-12), uint32(epoch))
	empty = append(append(empty, 2), make([]byte, batch.HeaderSize-crcAt)...)
	for i := timestampsAt; i < countAt; i++ {
		empty[i] = 0xff // no timestamps and no producer
	}
	be.PutUint32(empty[crcAt:], crc32.Checksum(empty[crcAt+4:], crc32.MakeTable(crc32.Castagnoli)))
	m = proto.CloneOf(m)
	m.SegmentSizeInBytes = batch.HeaderSize
	return &stored.Source{Name: "an empty segment", Metadata: m, File: stored.InMemory(empty)}
}
