package remote

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/metadata"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/store"
)

const (
	// patience is how long a caller waits for the store when an answer can be
	// given without it.
	patience = 3 * time.Second
	// parallelRequests bounds work on many segments at once.
	parallelRequests = 16
	// abandonedAfter is when an unfinished copy is no longer expected to resume.
	abandonedAfter = 7 * 24 * time.Hour
)

var errOtherOwner = errors.New("its log's retention deletes it: use DeleteRecords or DeleteLog")

// Delete deletes a segment that was handed in. It succeeds once the intent is
// durable; the state returned says whether the store has carried it out. allow,
// if set, may refuse once the segment is known.
func (t *Tier) Delete(ctx context.Context, id ids.SegmentID, allow func(*pb.RemoteLogSegmentMetadata) error) (*pb.RemoteLogSegmentMetadata, error) {
	if err := t.Writable(); err != nil {
		return nil, err
	}
	record, err := t.startDelete(ctx, id, false, allow)
	if err != nil {
		return nil, err
	}
	done, err := t.tryNow(ctx, func(ctx context.Context) error { return t.finishDelete(ctx, id) })
	if errors.Is(err, errOtherOwner) {
		return nil, err
	}
	if done {
		record.Metadata.State = metadata.DeleteFinished
	}
	return record.Metadata, nil
}

// DeleteHosted deletes a segment of a hosted log.
func (t *Tier) DeleteHosted(ctx context.Context, id ids.SegmentID) error {
	if _, err := t.startDelete(ctx, id, true, nil); err != nil {
		return err
	}
	return t.finishDelete(ctx, id)
}

// tryNow starts recorded work, and waits a little for it. A pass retries what
// fails.
func (t *Tier) tryNow(ctx context.Context, work func(context.Context) error) (done bool, err error) {
	if t.options.Health.down() {
		t.Kick()
		return false, nil
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	_, err = background.Start(t.work, func(ctx context.Context) (struct{}, error) {
		err := work(ctx)
		if err != nil {
			t.Kick()
		}
		return struct{}{}, err
	}).Wait(ctx)
	return err == nil, err
}

func (t *Tier) startDelete(ctx context.Context, id ids.SegmentID, hosted bool, allow func(*pb.RemoteLogSegmentMetadata) error) (metadata.Segment, error) {
	record, err := t.record(id)
	if err != nil {
		return record, err
	}
	if record.Metadata == nil {
		record = t.learn(ctx, id, hosted)
	}
	if record.Hosted != hosted {
		return record, errkind.Precondition.Errorf("segment %s is hosted, and %w", id, errOtherOwner)
	}
	if allow != nil {
		err = allow(record.Metadata)
	}
	if err != nil || record.Metadata.State == metadata.DeleteStarted {
		return record, err
	}
	t.cancelCopies(id)
	release, err := t.turns.Take(ctx, id)
	if err != nil {
		return record, err
	}
	defer release()
	record = inState(record, metadata.DeleteStarted)
	return record, t.move(record)
}

// learn returns the record of a segment that is not indexed. Without a manifest
// it has only the id, and the owner is checked when the delete is carried out.
func (t *Tier) learn(ctx context.Context, id ids.SegmentID, hosted bool) metadata.Segment {
	if !t.options.Health.down() {
		ctx, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		if m, err := segment.ReadManifest(ctx, t.bucket, id); err == nil {
			return recordOf(m)
		}
	}
	return metadata.Segment{Metadata: &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: id.Proto()}, Hosted: hosted}
}

func (t *Tier) finishDelete(ctx context.Context, id ids.SegmentID) error {
	if err := t.readyToWrite(ctx); err != nil {
		return err
	}
	release, err := t.turns.Take(ctx, id)
	if err != nil {
		return err
	}
	defer release()
	record, err := t.record(id)
	if err != nil || record.Metadata.GetState() != metadata.DeleteStarted {
		return err
	}
	return t.carryOut(ctx, record)
}

// carryOut needs the segment's turn.
func (t *Tier) carryOut(ctx context.Context, record metadata.Segment) (err error) {
	id, size := idOf(record), record.Metadata.SegmentSizeInBytes
	defer func() {
		if t.noteOutcome(id.Partition, err); t.options.OnDelete != nil {
			t.options.OnDelete(id, size, err)
		}
	}()
	if size == 0 {
		m, err := segment.ReadManifest(ctx, t.bucket, id)
		if err == nil && recordOf(m).Hosted != record.Hosted {
			return errors.Join(t.forget(id), errkind.Precondition.Errorf("segment %s is hosted, and %w", id, errOtherOwner))
		} else if err != nil && !errkind.NotFound.Has(err) && !errkind.DataLoss.Has(err) {
			return err
		}
	}
	if err := segment.Delete(ctx, t.bucket, id); err != nil {
		return err
	}
	t.options.Log.Info("segment deleted", "partition", id.Partition.String(), "id", id.ID.String(), "bytes", size)
	return t.forget(id)
}

// DeletePartition deletes a partition's segments of one owner, known here or
// not. It succeeds once the intent is durable.
func (t *Tier) DeletePartition(ctx context.Context, p ids.Partition, hosted bool) error {
	if err := t.Writable(); err != nil {
		return err
	}
	if err := t.write(func() error { return t.meta.StartPartitionDelete(keyOf(p, hosted)) }); err != nil {
		return err
	}
	if err := t.startDeletes(ctx, p, hosted); err != nil {
		return err
	}
	_, _ = t.tryNow(ctx, func(ctx context.Context) error { return t.finishPartition(ctx, p, hosted) })
	return nil
}

// eachRecord visits a partition's records by start offset until visit says no more.
func (t *Tier) eachRecord(p ids.Partition, pageSize int, visit func([]metadata.Segment) (more bool, err error)) error {
	query := metadata.Query{Topic: p.Topic, TopicID: p.TopicID.String(), Partition: &p.Number, Limit: pageSize}
	for {
		page, err := t.meta.List(query)
		if err != nil {
			return err
		}
		if more, err := visit(page.Segments); err != nil || !more || page.Next == nil {
			return err
		}
		query.After = page.Next
	}
}

func (t *Tier) startDeletes(ctx context.Context, p ids.Partition, hosted bool) error {
	return t.eachRecord(p, 0, func(records []metadata.Segment) (bool, error) {
		return true, inParallel(records, func(record metadata.Segment) (err error) {
			if record.Hosted == hosted {
				_, err = t.startDelete(ctx, idOf(record), hosted, nil)
			}
			return err
		})
	})
}

func (t *Tier) finishPartition(ctx context.Context, p ids.Partition, hosted bool) error {
	for walk := segment.NewWalk(t.bucket, p.Prefix()); !walk.Done(); {
		page, err := walk.Next(ctx)
		if err != nil {
			return err
		}
		err = inParallel(page, func(found segment.Objects) error {
			_, err := t.startDelete(ctx, found.ID, hosted, nil)
			if err == nil {
				err = t.finishDelete(ctx, found.ID)
			}
			if errors.Is(err, errOtherOwner) {
				return nil
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	if err := t.startDeletes(ctx, p, hosted); err != nil {
		return err
	}
	if err := t.finishRecords(ctx, keyOf(p, hosted)); err != nil {
		return err
	}
	return t.write(func() error { return t.meta.FinishPartitionDelete(keyOf(p, hosted)) })
}

// Trim deletes a hosted log's segments that end before its start offset.
func (t *Tier) Trim(ctx context.Context, p ids.Partition, startOffset int64) error {
	return t.eachRecord(p, parallelRequests, func(records []metadata.Segment) (bool, error) {
		more := len(records) > 0 && records[len(records)-1].Metadata.StartOffset < startOffset
		return more, inParallel(records, func(record metadata.Segment) error {
			if !record.Hosted || record.Metadata.SegmentSizeInBytes == 0 || record.Metadata.EndOffset >= startOffset {
				return nil
			}
			return t.DeleteHosted(ctx, idOf(record))
		})
	})
}

func (t *Tier) finishPending(ctx context.Context) error {
	if t.options.ReadOnly {
		return nil
	}
	doomed, err := t.meta.PartitionDeletes()
	for _, key := range doomed {
		err = errors.Join(err, t.finishPartition(ctx, partitionOf(key), key.Hosted))
	}
	return errors.Join(err, t.finishRecords(ctx, metadata.Partition{}))
}

func (t *Tier) finishRecords(ctx context.Context, key metadata.Partition) error {
	pending, err := t.meta.Pending(key)
	if err != nil {
		return err
	}
	return inParallel(pending, func(record metadata.Segment) error {
		if record.Metadata.State == metadata.DeleteStarted {
			return t.finishDelete(ctx, idOf(record))
		}
		if time.Since(time.UnixMilli(record.Metadata.EventTimestampMs)) < abandonedAfter {
			return nil
		}
		return t.whenIdle(ctx, idOf(record), func(now metadata.Segment) error {
			if now.Metadata.GetState() != metadata.CopyStarted {
				return nil
			}
			return t.forget(idOf(record))
		})
	})
}

// inParallel returns the first failure. It starts no more work once the store
// has failed, and goes on past a failure of any other kind.
func inParallel[T any](items []T, work func(T) error) error {
	var group errgroup.Group
	group.SetLimit(parallelRequests)
	outage, stop := context.WithCancel(context.Background())
	defer stop()
	for i := 0; i < len(items) && outage.Err() == nil; i++ {
		group.Go(func() error {
			err := errkind.Catch(func() error { return work(items[i]) })
			if errors.Is(err, store.ErrUnavailable) || errors.Is(err, context.Canceled) {
				stop()
			}
			return err
		})
	}
	return group.Wait()
}
