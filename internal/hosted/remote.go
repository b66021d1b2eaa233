package hosted

import (
	"context"
	"io"
	"log/slog"
	"os"
	"slices"
	"sync/atomic"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/internal/partitiondir"
	"github.com/tiercel/tiercel/internal/remote"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// remoteSegments is what this package needs of the segments in the bucket.
type remoteSegments interface {
	View(ctx context.Context, p ids.Partition, toEnd bool) (catalog.View, error)
	Survey(context.Context, ids.Partition) (_ *logstate.State, end int64, _ error)
	EnsureIndexed(context.Context, ids.Partition) error
	Locate(ctx context.Context, v catalog.View, offset int64) (catalog.Place, error)
	Recorded(p ids.Partition, hosted bool) (catalog.Description, error)
	Confirm(context.Context, ids.SegmentID) (*segment.Manifest, error)
	DeleteHosted(context.Context, ids.SegmentID) error
	Trim(ctx context.Context, p ids.Partition, startOffset int64) error
	DeletePartition(ctx context.Context, p ids.Partition, hosted bool) error
	// down reports whether the store is known not to answer.
	down() bool
	upload(context.Context, ids.SegmentID, localog.SegmentInfo, logstate.Summary) error
	// verifySource reads a local segment whole, and fails if upload would find it damaged.
	verifySource(context.Context, localog.SegmentInfo) error
	storeRecovered(context.Context, ids.Partition, logstate.State, func(io.Writer) (int64, error)) (int64, error)
	producersAt(context.Context, ids.Partition, logstate.State) (snapshot []byte, _ error)
}

// tier is the real remote tier.
type tier struct {
	*remote.Tier
	*catalog.Catalog
	brokerID    int32
	log         *slog.Logger
	roomiestDir func() string
}

func (t tier) down() bool { return t.Status().Err != nil }

func (t tier) describe(id ids.SegmentID, want logstate.Summary) *pb.RemoteLogSegmentMetadata {
	m := &pb.RemoteLogSegmentMetadata{
		RemoteLogSegmentId: id.Proto(), StartOffset: want.BaseOffset, EndOffset: want.NextOffset - 1,
		SegmentSizeInBytes: want.Size, BrokerId: t.brokerID, SegmentLeaderEpochs: map[int32]int64{},
	}
	for _, e := range want.Epochs {
		m.SegmentLeaderEpochs[e.Epoch] = e.Offset
	}
	return m
}

func (t tier) upload(ctx context.Context, id ids.SegmentID, local localog.SegmentInfo, want logstate.Summary) error {
	m := t.describe(id, want)
	var src *segment.Source
	if local.Size == 0 {
		// Its records were all cut out. Leaving it out would look like a lost segment.
		empty := batch.Empty(want.BaseOffset, want.Epochs[0].Epoch)
		src = &segment.Source{Name: "an empty segment", Metadata: m, File: segment.InMemory(empty)}
	} else {
		files, err := partitiondir.Open(partitiondir.Anywhere, local.LogPath, m, nil)
		if err != nil {
			return err
		}
		defer files.Close()
		src = files.Source()
		src.IndexesAt = func(endOffset int64) ([]segment.Index, error) {
			indexes, err := files.IndexesAt(endOffset)
			return slices.DeleteFunc(indexes, isEmptySnapshot), err
		}
	}
	src.Hosted = true
	_, err := t.Copy(ctx, src, new(atomic.Int64))
	return err
}

// isEmptySnapshot finds a log's first snapshot. That can appear between two attempts
// at the copy of a segment, which must both store the same indexes.
func isEmptySnapshot(index segment.Index) bool {
	return index.Type == pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT && index.Data.Size() == kafkafile.EmptySnapshotBytes
}

func (tier) verifySource(ctx context.Context, local localog.SegmentInfo) error {
	file, err := os.Open(local.LogPath)
	if err != nil {
		return err
	}
	defer file.Close()
	scanner := batch.Scanner{OnBatch: func(position int64, h batch.Header) error {
		if h.BaseOffset < local.BaseOffset || h.LastOffset() >= local.NextOffset {
			return errkind.DataLoss.Errorf("the batch at position %d has offsets of another segment", position)
		}
		return ctx.Err()
	}}
	if _, err = io.CopyN(&scanner, file, local.Size); err == nil {
		err = scanner.Close()
	}
	if err != nil && ctx.Err() == nil {
		err = errkind.DataLoss.Errorf("%q is damaged: %w", local.LogPath, err)
	}
	return err
}
