package aiven

import (
	"context"
	"io"
	"slices"
	"time"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/store"
)

// overlay is Tiercel's own bucket with a source's segments in its listings.
type overlay struct {
	store.Bucket
	source *Source
}

var _ segment.Overlay = overlay{}

// Over lays the source over Tiercel's own bucket. If s is nil, it returns that bucket itself.
func (s *Source) Over(own store.Bucket) store.Bucket {
	if s == nil {
		return own
	}
	return overlay{own, s}
}

func (o overlay) Own() store.Bucket { return o.Bucket }

func (o overlay) ReadForeign(ctx context.Context, id ids.SegmentID, startOffset int64) (*segment.Manifest, error) {
	if startOffset != segment.UnknownOffset {
		return location{o.source, id, startOffset}.readManifest(ctx)
	}
	l, ok, err := o.source.find(ctx, id)
	if err != nil {
		return nil, err
	} else if !ok {
		return nil, store.ErrNotFound
	}
	return l.readManifest(ctx)
}

func (o overlay) DeleteForeign(ctx context.Context, id ids.SegmentID) error {
	l, ok, err := o.source.find(ctx, id)
	if !ok {
		return err
	}
	return l.remove(ctx)
}

func (o overlay) DeleteUnfinished(ctx context.Context, p ids.Partition) error {
	var unfinished []entry
	err := o.source.withListing(ctx, p, time.Now(), func(entries []entry) {
		unfinished = slices.DeleteFunc(slices.Clone(entries), entry.published)
	})
	if err != nil {
		return err
	}
	return storeclient.InParallel(unfinished, func(e entry) error { return o.source.locationOf(p, e).remove(ctx) })
}

// DeleteUnfinished deletes the copies without a manifest in every partition of a topic. s may be nil.
func (s *Source) DeleteUnfinished(ctx context.Context, topic ids.Partition) error {
	if s == nil {
		return nil
	}
	partitions, err := s.listPartitions(ctx, topic)
	for i := 0; err == nil && i < len(partitions); i++ {
		err = overlay{source: s}.DeleteUnfinished(ctx, partitions[i])
	}
	return err
}

// Alone returns the source over an empty, read-only bucket, for tools that are given no store.url.
func (s *Source) Alone() store.Bucket {
	return s.Over(storeclient.Wrap(emptyDriver{}, storeclient.Options{ReadOnly: true}))
}

// emptyDriver has only the methods that read. The read-only wrapper never calls the others.
type emptyDriver struct{ store.Bucket }

func (emptyDriver) Get(context.Context, store.GetRequest) (io.ReadCloser, error) {
	return nil, store.ErrNotFound
}

func (emptyDriver) List(context.Context, store.ListRequest) (store.Listing, error) {
	return store.Listing{}, nil
}

func (emptyDriver) ListParts(context.Context, store.ListPartsRequest) ([]store.Part, error) {
	return nil, store.ErrNoUpload
}

func (emptyDriver) ListUploads(context.Context, store.ListUploadsRequest) ([]store.Upload, error) {
	return nil, nil
}
