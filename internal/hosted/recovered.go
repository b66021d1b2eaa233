package hosted

import (
	"context"
	"errors"
	"io"
	"os"
	"sync/atomic"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/internal/producers"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// storeRecovered copies the batches that download writes as the segment that follows a state's End.
// It returns the offset after them, or that End if it fails.
func (t tier) storeRecovered(
	ctx context.Context, p ids.Partition, state logstate.State, download func(io.Writer) (next int64, _ error),
) (int64, error) {
	base := state.End()
	before, err := t.producersAt(ctx, p, state)
	if err != nil {
		return base, err
	}
	// The file has no name, so a crash leaves nothing behind.
	file, err := os.CreateTemp(t.roomiestDir(), "tiercel-adoption-")
	if err != nil {
		return base, err
	}
	defer file.Close()
	if err := os.Remove(file.Name()); err != nil {
		return base, err
	}
	// Attempts within an hour make the same snapshot, so that a long copy is resumed.
	replay, first := producers.NewReplay(before, time.Now().Truncate(time.Hour)), base
	scanner := &batch.Scanner{OnBatch: func(_ int64, h batch.Header) error {
		first = min(first, h.BaseOffset)
		replay.Note(h)
		return nil
	}}
	next, err := download(io.MultiWriter(scanner, file))
	if err = errors.Join(err, scanner.Close()); err != nil || next == base {
		return base, err
	}
	snapshot := replay.Snapshot()
	id := state.RecoveredSegmentID(p, first, next, snapshot)
	m := t.describe(id, logstate.Summary{
		BaseOffset: first, NextOffset: next, Size: scanner.Verified(), Epochs: state.Epochs.Within(first, next-1),
	})
	src := &segment.Source{Name: "the tail of " + p.String(), Metadata: m, File: file, Hosted: true}
	if snapshot != nil {
		src.Indexes = []segment.Index{{Type: pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT, Data: segment.InMemory(snapshot)}}
	}
	_, err = t.Copy(ctx, src, new(atomic.Int64))
	// An adopter that was cut short may have left the same records under this id, with other compression or encryption.
	if errkind.Exists.Has(err) {
		id.ID = ids.NewID()
		m.RemoteLogSegmentId = id.Proto()
		_, err = t.Copy(ctx, src, new(atomic.Int64))
	}
	if err != nil {
		return base, err
	}
	return next, nil
}

// producersAt returns the idempotent producers of the records before a state's End as a snapshot, or nil.
func (t tier) producersAt(ctx context.Context, p ids.Partition, state logstate.State) ([]byte, error) {
	end := state.End()
	if end <= state.StartOffset {
		return nil, nil
	}
	var entries []kafkafile.ProducerState
	err := t.readProducers(ctx, catalog.HostedView(p, &state), func(e kafkafile.ProducerState) error {
		// A former owner's late copy may go on past the offset at which its log was adopted.
		if e.LastOffset < end {
			entries = append(entries, e)
		}
		return nil
	})
	switch {
	case errors.Is(err, kafkafile.ErrFormat), errkind.DataLoss.Has(err), errkind.Precondition.Has(err):
		// A lost segment must not block the adoption that gets a log going again.
		t.log.Warn("idempotent producers are forgotten, so a batch that is sent again may be repeated",
			"partition", p.String(), "error", err)
		return nil, nil
	case errors.Is(err, segment.ErrNoIndex), err == nil && len(entries) == 0:
		return nil, nil
	}
	return kafkafile.FormatSnapshot(entries), err
}

func (t tier) readProducers(ctx context.Context, v catalog.View, visit func(kafkafile.ProducerState) error) error {
	place, err := t.Locate(ctx, v, v.End-1)
	if err != nil {
		return err
	}
	stored, err := t.Open(ctx, place.ID)
	if errkind.NotFound.Has(err) {
		return errkind.DataLoss.Errorf("%w", err)
	} else if err != nil {
		return err
	}
	snapshot, err := stored.Index(ctx, pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT)
	if err != nil {
		return err
	}
	return kafkafile.ReadSnapshot(io.NewSectionReader(snapshot, 0, snapshot.Size()), visit)
}
