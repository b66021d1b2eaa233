package remote

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/metadata"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const (
	copyAttempts   = 3
	cleanUpTimeout = 10 * time.Second
)

var errDeletedDuringCopy = errors.New("was deleted while it was copied")

// Copy is a copy in flight.
type Copy struct {
	ID      ids.SegmentID
	Size    int64
	Started time.Time
	// Done counts the bytes of the log that the store has.
	Done   *atomic.Int64
	cancel context.CancelCauseFunc
}

// Copies returns the copies in flight or waiting, oldest first.
func (t *Tier) Copies() []Copy {
	t.mu.Lock()
	defer t.mu.Unlock()
	var copies []Copy
	for c := range t.copies {
		copies = append(copies, *c)
	}
	slices.SortFunc(copies, func(a, b Copy) int { return a.Started.Compare(b.Started) })
	return copies
}

func (t *Tier) copying(id ids.SegmentID) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	for c := range t.copies {
		if c.ID == id {
			return true
		}
	}
	return false
}

func (t *Tier) cancelCopies(id ids.SegmentID) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for c := range t.copies {
		if c.ID == id {
			c.cancel(errkind.Precondition.Errorf("segment %s %w", id, errDeletedDuringCopy))
		}
	}
}

// Copy stores a segment, resuming an earlier attempt, and counts its progress
// in done. It succeeds for a segment that is there with the same content.
func (t *Tier) Copy(ctx context.Context, src *segment.Source, done *atomic.Int64) (*pb.RemoteLogSegmentMetadata, error) {
	id, err := src.Check()
	if err != nil {
		t.Report(Attempt{Operation: Copying, Segment: id, Err: err})
		return nil, err
	}
	copyCtx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	c := &Copy{ID: id, Size: src.Metadata.SegmentSizeInBytes, Started: time.Now(), Done: done, cancel: cancel}
	t.mu.Lock()
	t.copies[c] = struct{}{}
	t.mu.Unlock()

	var m *segment.Manifest
	err = errkind.Catch(func() (err error) { m, err = t.copyLocked(copyCtx, c, src); return err })

	t.mu.Lock()
	delete(t.copies, c)
	t.mu.Unlock()
	if err != nil && copyCtx.Err() != nil {
		err = context.Cause(copyCtx)
	}
	attempt := Attempt{Copying, id, c.Size, err}
	if errors.Is(err, errDeletedDuringCopy) {
		attempt.Err = context.Canceled
	}
	if src.Hosted {
		t.options.Observe(attempt) // A hosted log reports its own failures.
	} else {
		t.Report(attempt)
	}
	if err != nil {
		return nil, err
	}
	t.options.Log.Info("segment copied", "partition", id.Partition.String(), "id", id.ID.String(),
		"start_offset", m.StartOffset, "end_offset", m.EndOffset, "bytes", m.FileBytes(), "took", time.Since(c.Started).Round(time.Millisecond))
	return m.Metadata(), nil
}

func (t *Tier) copyLocked(ctx context.Context, c *Copy, src *segment.Source) (*segment.Manifest, error) {
	if err := t.Catalog.ReadyToWrite(ctx); err != nil {
		return nil, err
	}
	release, err := t.Catalog.Lock(ctx, c.ID)
	if err != nil {
		return nil, err
	}
	defer release()
	if err := t.slots.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer t.slots.Release(1)
	budget, memory := t.options.Cache.Budget, t.options.Uploader.MemoryBytes()
	if err := budget.Acquire(ctx, memory); err != nil {
		return nil, err
	}
	defer budget.Release(memory)

	if m := src.Metadata; m.SegmentSizeInBytes == 0 && len(m.SegmentLeaderEpochs) == 0 {
		// An empty segment has no batch to give its leader epoch, so it takes the epoch of the segment
		// before it.
		v, err := t.Catalog.View(ctx, c.ID.Partition, false)
		if err != nil && !errkind.NotFound.Has(err) {
			return nil, err
		}
		src.LeaderEpoch, _ = v.History.At(m.StartOffset)
	}
	finished, err := t.recordIntent(ctx, c.ID, src)
	if err != nil {
		return nil, err
	}
	attempt := segment.Attempt{Journal: journal{t.meta.Journal(c.ID.Proto()), t}, Finished: finished, Sent: func(n int64) { c.Done.Add(n) }}
	var m *segment.Manifest
	for range copyAttempts {
		c.Done.Store(0)
		m, err = t.options.Uploader.Upload(ctx, src, attempt)
		if !errors.Is(err, segment.ErrAgain) || src.Stream != nil {
			break
		}
		attempt.Finished = false
	}
	if err != nil {
		if !finished {
			t.abandon(ctx, c.ID, src.Hosted, err)
		}
		return nil, err
	}
	defer t.Catalog.Changed(c.ID.Partition, src.Hosted)
	return m, t.Catalog.Move(catalog.RecordOf(m))
}

// recordIntent records that a copy has started, after finishing any pending delete of the same id. It
// returns true, and records nothing, if the segment is already recorded as copied.
func (t *Tier) recordIntent(ctx context.Context, id ids.SegmentID, src *segment.Source) (bool, error) {
	if deleting, err := t.meta.PartitionDeletes(); err != nil {
		return false, err
	} else if slices.Contains(deleting, catalog.KeyOf(id.Partition, src.Hosted)) {
		return false, errkind.Unavailable.Errorf("partition %s is being deleted", id.Partition)
	}
	old, err := t.Catalog.Record(id)
	if err != nil {
		return false, err
	}
	switch old.Metadata.GetState() {
	case metadata.CopyFinished:
		return true, nil
	case metadata.DeleteStarted:
		if err := t.removeObjects(ctx, old); err != nil {
			return false, err
		}
	}
	intent := catalog.InState(metadata.Segment{Metadata: src.Metadata, Hosted: src.Hosted}, metadata.CopyStarted)
	intent.Metadata.RemoteLogSegmentId = id.Proto()
	return false, t.Catalog.Move(intent)
}

// abandon cleans up after a copy that failed in a way that a retry would not fix. After any other failure
// the objects stay, so that the copy can resume. If the clean-up fails, they stay until gc removes them.
func (t *Tier) abandon(ctx context.Context, id ids.SegmentID, hosted bool, cause error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTimeout)
	defer cancel()
	var err error
	switch kind := errkind.KindOf(cause); {
	case kind == errkind.Exists && !hosted:
		// Other content is stored under this id, and only the caller may delete it.
		err = segment.DropUploads(ctx, t.bucket, id)
	case kind == errkind.DataLoss && hosted:
		// The local file is damaged, so what an earlier copy stored may be the only sound data.
		err = segment.DropUploads(ctx, t.bucket, id)
	case kind == errkind.Exists, kind == errkind.Invalid, kind == errkind.DataLoss, kind == errkind.Precondition:
		_, err = t.options.Uploader.Collect(ctx, id)
	default:
		return
	}
	if err == nil {
		err = t.Catalog.Forget(id)
	}
	if err != nil {
		t.options.Log.Warn("a failed copy could not be undone", "segment", id.String(), "error", err)
	}
}

// journal is a segment's journal in the metadata.
type journal struct {
	metadata.Journal
	tier *Tier
}

func (j journal) Put(name string, value []byte) error {
	return j.tier.Catalog.Write(func() error { return j.Journal.Put(name, value) })
}

func (j journal) Clear() error { return j.tier.Catalog.Write(j.Journal.Clear) }
