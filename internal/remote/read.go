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

// ReportRead reports a read by segment id. Retention often deletes a segment just
// as a broker reads it, so the first read after a delete here is no failure.
func (t *Tier) ReportRead(id ids.SegmentID, bytes int64, err error) {
	if !errkind.NotFound.Has(err) || !t.deleted.Remove(id) {
		t.Report(Attempt{Reading, id, bytes, err})
	}
}

// Open returns a segment to read, whether or not it is indexed here.
func (t *Tier) Open(ctx context.Context, id ids.SegmentID) (*cache.Segment, error) {
	if record, _ := t.Catalog.Record(id); record.Metadata.GetState() == metadata.DeleteStarted {
		return nil, errkind.NotFound.Errorf("segment %s has been deleted", id)
	}
	return t.cache.Open(ctx, id)
}

// Confirm checks in the bucket that a segment's three objects are there, and are
// not about to be deleted. It returns the manifest if that can be read, even beside an error.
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

// HasHandedIn reports whether a broker uses this store. It knows any broker whose
// segments are recorded here, and asks the store briefly about one topic, unless that is "".
func (t *Tier) HasHandedIn(ctx context.Context, topic string) bool {
	if topic != "" {
		ctx, cancel := context.WithTimeout(ctx, storeclient.ShortTimeout)
		defer cancel()
		_, _ = t.Catalog.List(ctx, metadata.Query{Topic: topic, Limit: 1}) // Without the store, what is recorded must do.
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
