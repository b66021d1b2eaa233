package remote

import (
	"context"

	"github.com/tiercel/tiercel/internal/cache"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/metadata"
)

const rememberedDeletes = 10_000

// ReportRead reports a read by segment id. Retention often deletes a segment just as a broker reads it, so
// the first "not found" after this sidecar has deleted a segment does not count as a failure.
func (t *Tier) ReportRead(id ids.SegmentID, bytes int64, err error) {
	if !errkind.NotFound.Has(err) || !t.deleted.Remove(id) {
		t.Report(Attempt{Reading, id, bytes, err})
	}
}

// Open returns a segment to read, whether or not the metadata has a record of it.
func (t *Tier) Open(ctx context.Context, id ids.SegmentID) (*cache.Segment, error) {
	if record, _ := t.Catalog.Record(id); record.Metadata.GetState() == metadata.DeleteStarted {
		return nil, errkind.NotFound.Errorf("segment %s has been deleted", id)
	}
	return t.cache.Open(ctx, id)
}

// Confirm checks in the bucket that a segment's three objects are there, and are not about to be deleted.
// If the manifest could be read, Confirm returns it even when it also returns an error.
func (t *Tier) Confirm(ctx context.Context, id ids.SegmentID) (*segment.Manifest, error) {
	m, err := segment.ReadManifest(ctx, t.bucket, id)
	if err != nil {
		return nil, err
	}
	found, err := segment.List(ctx, t.bucket, id)
	if err != nil {
		return m, err
	}
	record, err := t.Catalog.Record(id)
	if err != nil {
		return m, err
	}
	if found.Deleting() || !found.Published() || record.Metadata.GetState() == metadata.DeleteStarted {
		return m, errkind.NotFound.Errorf("segment %s has been deleted", id)
	}
	return m, m.CheckObjects(found)
}

// HasHandedIn reports whether the metadata has a partition of a broker. Unless topic is "", it first lists
// that topic in the bucket, with a short timeout.
func (t *Tier) HasHandedIn(ctx context.Context, topic string) bool {
	if topic != "" {
		ctx, cancel := context.WithTimeout(ctx, storeclient.ShortTimeout)
		defer cancel()
		_, _ = t.Catalog.List(ctx, metadata.Query{Topic: topic, Limit: 1}) // On failure, use what is recorded.
	}
	partitions, _ := t.Partitions("")
	for _, hosted := range partitions {
		if !hosted {
			return true
		}
	}
	return false
}

// Recheck makes the cache and the metadata agree with the bucket about one segment.
// If the store fails, the next read of the segment says so.
func (t *Tier) Recheck(ctx context.Context, id ids.SegmentID) {
	t.cache.Forget(id)
	_, _ = t.Catalog.Get(ctx, id)
}
