package catalog

import (
	"context"
	"slices"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/metadata"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// Get returns a segment's metadata as the bucket has it now. If the store does
// not answer, it returns what is recorded.
func (c *Catalog) Get(ctx context.Context, id ids.SegmentID) (*pb.RemoteLogSegmentMetadata, error) {
	record, _ := c.Record(id)
	known := record.Metadata
	if known != nil && (known.State == metadata.DeleteStarted || c.options.Health.Down()) {
		return known, nil
	}
	checkCtx := ctx
	if known != nil {
		var cancel context.CancelFunc
		checkCtx, cancel = context.WithTimeout(ctx, storeclient.ShortTimeout)
		defer cancel()
	}
	err := c.WhenIdle(checkCtx, id, func(now metadata.Segment) (err error) {
		record, err = c.index(checkCtx, id, now)
		return err
	})
	if err == nil && record.Metadata == nil {
		// The segment has no record yet, because a copy or a delete has only just begun.
		var m *segment.Manifest
		m, err = segment.ReadManifest(ctx, c.bucket, id)
		if err == nil {
			record = RecordOf(m)
		}
	}
	switch {
	case err == nil:
		return record.Metadata, nil
	case known != nil && errkind.KindOf(err) == "":
		return known, ctx.Err()
	}
	return nil, err
}

// List returns a page of segments. Only the first page checks the bucket, unless the metadata is being
// rebuilt.
func (c *Catalog) List(ctx context.Context, query metadata.Query) (metadata.Page, error) {
	s, want := scope{topic: query.Topic}, recent
	if query.Partition != nil {
		s.partition, s.onePartition = *query.Partition, true
	}
	if query.After != nil {
		want = indexed
	}
	generation := c.meta.Generation()
	if query.After == nil || !c.meta.Complete() {
		if _, err := c.catchUp(ctx, s, want); err != nil {
			return metadata.Page{}, err
		}
	}
	page, err := c.meta.List(query)
	if err == nil && generation != c.meta.Generation() {
		err = metadata.ErrDamaged
	}
	// Leave out pending deletes of segments whose manifest was never read: their records have only an id.
	page.Segments = slices.DeleteFunc(page.Segments, func(s metadata.Segment) bool {
		return s.Metadata.State == metadata.DeleteStarted && s.Metadata.SegmentSizeInBytes == 0 && !s.ExactRange
	})
	return page, err
}

// Find returns the finished segment that holds an offset, in the given epoch or
// else in the surviving history.
func (c *Catalog) Find(ctx context.Context, p ids.Partition, offset int64, epoch *int32) (*pb.RemoteLogSegmentMetadata, error) {
	for _, want := range []freshness{indexed, current} {
		v, err := c.view(ctx, p, want)
		if errkind.NotFound.Has(err) && want != current {
			continue
		} else if err != nil && (epoch == nil || len(v.History) == 0) {
			return nil, err
		}
		if epoch != nil {
			v.History = ids.History{{Epoch: *epoch}}
		}
		if place, ok, err := c.Seek(v, offset); err != nil {
			return nil, err
		} else if ok && place.From == offset && (!v.Hosted || offset < v.End) {
			return place.Metadata, nil
		}
	}
	if err := c.Unreadable(p); err != nil {
		return nil, err
	}
	if epoch != nil {
		return nil, errkind.NotFound.Errorf("no remote segment of %s holds offset %d in leader epoch %d", p, offset, *epoch)
	}
	return nil, errkind.NotFound.Errorf("no remote segment of %s holds offset %d", p, offset)
}

// Description sums up a partition's finished segments.
type Description struct {
	*metadata.Summary
	// View has a range only if there are segments.
	View View
}

// Describe sums up a partition, whose topic id may be zero.
func (c *Catalog) Describe(ctx context.Context, p ids.Partition) (Description, error) {
	var summary *metadata.Summary
	var err error
	for _, want := range []freshness{recent, current} {
		summary, _, err = c.chooseCurrent(ctx, p, want)
		if !errkind.NotFound.Has(err) {
			break
		}
	}
	if err != nil {
		return Description{}, err
	}
	v, err := c.viewOf(summary)
	return Description{summary, v}, err
}

// Recorded sums up a partition by the metadata alone.
func (c *Catalog) Recorded(p ids.Partition, hosted bool) (Description, error) {
	summary, err := c.meta.Summary(KeyOf(p, hosted))
	if err != nil {
		return Description{}, err
	}
	v, err := c.viewOf(summary)
	return Description{summary, v}, err
}

// Partitions returns the partitions of a topic, or of all topics for "", that have records in the metadata
// or an unreadable manifest. The value is true for a partition with hosted segments.
func (c *Catalog) Partitions(topic string) (map[ids.Partition]bool, error) {
	keys, err := c.meta.Partitions(topic)
	if err != nil {
		return nil, err
	}
	found := map[ids.Partition]bool{}
	for _, key := range keys {
		if summary, err := c.meta.Summary(key); err != nil {
			return nil, err
		} else if summary.Records > 0 {
			found[PartitionOf(key)] = key.Hosted
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for id := range c.unreadable {
		if _, ok := found[id.Partition]; !ok && (topic == "" || id.Topic == topic) {
			found[id.Partition] = false
		}
	}
	return found, nil
}

// EnsureIndexed makes sure that a partition has been read from the bucket once.
func (c *Catalog) EnsureIndexed(ctx context.Context, p ids.Partition) error {
	if c.meta.Complete() {
		return nil
	}
	_, err := c.catchUp(ctx, scopeOf(p), indexed)
	return err
}

// Deleting returns the segments whose delete is not yet carried out.
func (c *Catalog) Deleting() ([]metadata.Segment, error) {
	pending, err := c.meta.Pending(metadata.Partition{})
	return slices.DeleteFunc(pending, func(s metadata.Segment) bool { return s.Metadata.State != metadata.DeleteStarted }), err
}
