package remote

import (
	"context"
	"errors"
	"time"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/metadata"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// abandonedAfter is the age at which an unfinished copy is no longer expected to resume.
const abandonedAfter = 7 * 24 * time.Hour

var errOtherOwner = errors.New("its log's retention deletes it: use DeleteRecords or DeleteLog")

func otherOwnerError(id ids.SegmentID) error {
	return errkind.Precondition.Errorf("segment %s is hosted, and %w", id, errOtherOwner)
}

// Delete deletes a broker's segment. It succeeds once the intent is durable, and the returned state says
// whether the objects are gone yet. allow, if set, is given the segment's metadata first, and may refuse
// the delete.
func (t *Tier) Delete(ctx context.Context, id ids.SegmentID, allow func(*pb.RemoteLogSegmentMetadata) error) (*pb.RemoteLogSegmentMetadata, error) {
	if err := t.Catalog.Writable(); err != nil {
		return nil, err
	}
	record, err := t.startDelete(ctx, id, false, allow)
	if err != nil {
		return nil, err
	}
	done, err := t.startAndWait(ctx, func(ctx context.Context) error { return t.finishDelete(ctx, id) })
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

// startAndWait starts work whose intent is already recorded, and waits for it for a short timeout. If the
// work fails, or the store is down, a background pass retries it.
func (t *Tier) startAndWait(ctx context.Context, work func(context.Context) error) (done bool, err error) {
	if t.options.Health.Down() {
		t.Kick()
		return false, nil
	}
	ctx, cancel := context.WithTimeout(ctx, storeclient.ShortTimeout)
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
	record, err := t.Catalog.Record(id)
	if err != nil {
		return record, err
	}
	if record.Metadata == nil {
		record = t.recordFromBucket(ctx, id, hosted)
	}
	if record.Hosted != hosted {
		return record, otherOwnerError(id)
	}
	if allow != nil {
		err = allow(record.Metadata)
	}
	if err != nil || record.Metadata.State == metadata.DeleteStarted {
		return record, err
	}
	t.cancelCopies(id)
	release, err := t.Catalog.Lock(ctx, id)
	if err != nil {
		return record, err
	}
	defer release()
	record = catalog.InState(record, metadata.DeleteStarted)
	t.deleted.Add(id, struct{}{})
	return record, t.Catalog.Move(record)
}

// recordFromBucket builds the record of a segment that the metadata lacks. If the manifest cannot be read,
// the record has only the id, and removeObjects checks later whether the segment is a hosted one.
func (t *Tier) recordFromBucket(ctx context.Context, id ids.SegmentID, hosted bool) metadata.Segment {
	if !t.options.Health.Down() {
		ctx, cancel := context.WithTimeout(ctx, storeclient.ShortTimeout)
		defer cancel()
		if m, err := segment.ReadManifest(ctx, t.bucket, id); err == nil {
			return catalog.RecordOf(m)
		}
	}
	return metadata.Segment{Metadata: &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: id.Proto()}, Hosted: hosted}
}

func (t *Tier) finishDelete(ctx context.Context, id ids.SegmentID) error {
	if err := t.Catalog.ReadyToWrite(ctx); err != nil {
		return err
	}
	release, err := t.Catalog.Lock(ctx, id)
	if err != nil {
		return err
	}
	defer release()
	record, err := t.Catalog.Record(id)
	if err != nil || record.Metadata.GetState() != metadata.DeleteStarted {
		return err
	}
	return t.removeObjects(ctx, record)
}

// removeObjects removes a segment from the bucket, and then its record. The caller holds the segment's
// lock.
func (t *Tier) removeObjects(ctx context.Context, record metadata.Segment) (err error) {
	id, size := catalog.IDOf(record), record.Metadata.SegmentSizeInBytes
	defer func() { t.Report(Attempt{Deleting, id, size, err}) }()
	if size == 0 {
		m, err := segment.ReadManifest(ctx, t.bucket, id)
		if err == nil && catalog.RecordOf(m).Hosted != record.Hosted {
			return errors.Join(t.Catalog.Forget(id), otherOwnerError(id))
		} else if err != nil && !errkind.NotFound.Has(err) && !errkind.DataLoss.Has(err) {
			return err
		}
	}
	if err := segment.Delete(ctx, t.bucket, id); err != nil {
		return err
	}
	t.options.Log.Info("segment deleted", "partition", id.Partition.String(), "id", id.ID.String(), "bytes", size)
	t.Catalog.Changed(id.Partition, record.Hosted)
	return t.Catalog.Forget(id)
}

// DeleteHandedIn is DeletePartition for a broker. It refuses a partition that is only a hosted log, because
// that log's state must be deleted along with its segments.
func (t *Tier) DeleteHandedIn(ctx context.Context, p ids.Partition, hostedHere bool) error {
	handedIn, err := t.Catalog.Recorded(p, false)
	if err != nil {
		return err
	}
	hosted, err := t.Catalog.Recorded(p, true)
	if err != nil {
		return err
	}
	if handedIn.Records == 0 && (hostedHere || hosted.Segments > 0) {
		return errkind.Precondition.Errorf("%s is a hosted log: use DeleteLog", p)
	}
	return t.DeletePartition(ctx, p, false)
}

// DeletePartition deletes either a partition's hosted segments or those of a broker, including any that the
// metadata lacks. It succeeds once the intent is durable.
func (t *Tier) DeletePartition(ctx context.Context, p ids.Partition, hosted bool) error {
	if err := t.Catalog.Writable(); err != nil {
		return err
	}
	if err := t.Catalog.Write(func() error { return t.meta.StartPartitionDelete(catalog.KeyOf(p, hosted)) }); err != nil {
		return err
	}
	if err := t.startDeletes(ctx, p, hosted); err != nil {
		return err
	}
	t.failures.forget(p)
	_, _ = t.startAndWait(ctx, func(ctx context.Context) error { return t.finishPartition(ctx, p, hosted) })
	return nil
}

// eachPage passes a partition's records to visit in pages, by start offset, until visit returns false or
// fails.
func (t *Tier) eachPage(p ids.Partition, pageSize int, visit func([]metadata.Segment) (more bool, err error)) error {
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
	return t.eachPage(p, 0, func(records []metadata.Segment) (bool, error) {
		return true, storeclient.InParallel(records, func(record metadata.Segment) (err error) {
			if record.Hosted == hosted {
				_, err = t.startDelete(ctx, catalog.IDOf(record), hosted, nil)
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
		err = storeclient.InParallel(page, func(found segment.Objects) error {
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
	if err := t.finishRecords(ctx, catalog.KeyOf(p, hosted)); err != nil {
		return err
	}
	if !hosted {
		if err := segment.DeleteUnfinishedForeign(ctx, t.bucket, p); err != nil {
			return err
		}
	}
	return t.Catalog.Write(func() error { return t.meta.FinishPartitionDelete(catalog.KeyOf(p, hosted)) })
}

// Trim deletes a hosted log's segments that end before its start offset.
func (t *Tier) Trim(ctx context.Context, p ids.Partition, startOffset int64) error {
	return t.eachPage(p, storeclient.ParallelRequests, func(records []metadata.Segment) (bool, error) {
		more := len(records) > 0 && records[len(records)-1].Metadata.StartOffset < startOffset
		return more, storeclient.InParallel(records, func(record metadata.Segment) error {
			if !record.Hosted || record.Metadata.SegmentSizeInBytes == 0 || record.Metadata.EndOffset >= startOffset {
				return nil
			}
			return t.DeleteHosted(ctx, catalog.IDOf(record))
		})
	})
}

func (t *Tier) finishPending(ctx context.Context) error {
	if t.options.ReadOnly {
		return nil
	}
	deleting, err := t.meta.PartitionDeletes()
	for _, key := range deleting {
		err = errors.Join(err, t.finishPartition(ctx, catalog.PartitionOf(key), key.Hosted))
	}
	return errors.Join(err, t.finishRecords(ctx, metadata.Partition{}))
}

func (t *Tier) finishRecords(ctx context.Context, key metadata.Partition) error {
	pending, err := t.meta.Pending(key)
	if err != nil {
		return err
	}
	return storeclient.InParallel(pending, func(record metadata.Segment) error {
		if record.Metadata.State == metadata.DeleteStarted {
			return t.finishDelete(ctx, catalog.IDOf(record))
		}
		if time.Since(time.UnixMilli(record.Metadata.EventTimestampMs)) < abandonedAfter {
			return nil
		}
		return t.Catalog.WhenIdle(ctx, catalog.IDOf(record), func(now metadata.Segment) error {
			if now.Metadata.GetState() != metadata.CopyStarted {
				return nil
			}
			return t.Catalog.Forget(catalog.IDOf(record))
		})
	})
}
