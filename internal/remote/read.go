package remote

import (
	"context"

	"github.com/tiercel/tiercel/internal/cache"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/metadata"
)

// Open returns a segment to read, whether or not it is indexed here.
func (t *Tier) Open(ctx context.Context, id ids.SegmentID) (*cache.Segment, error) {
	if record, _ := t.Catalog.Record(id); record.Metadata.GetState() == metadata.DeleteStarted {
		return nil, errkind.NotFound.Errorf("segment %s has been deleted", id)
	}
	return t.cache.Open(ctx, id)
}

// Confirm checks in the bucket that a segment's three objects are there.
func (t *Tier) Confirm(ctx context.Context, id ids.SegmentID) error {
	m, err := segment.ReadManifest(ctx, t.bucket, id)
	if err != nil {
		return err
	}
	found, err := segment.List(ctx, t.bucket, id)
	if err != nil {
		return err
	}
	if found.Deleting() || !found.Published() {
		return errkind.NotFound.Errorf("segment %s has been deleted", id)
	}
	return m.CheckObjects(found)
}
