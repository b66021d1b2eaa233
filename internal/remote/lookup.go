package remote

import (
	"context"
	"slices"

	"github.com/tiercel/tiercel/internal/cache"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/metadata"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// Open returns a segment to read, whether or not it is indexed here.
func (t *Tier) Open(ctx context.Context, id ids.SegmentID) (*cache.Segment, error) {
	if record, _ := t.record(id); record.Metadata.GetState() == metadata.DeleteStarted {
		return nil, errkind.NotFound.Errorf("segment %s has been deleted", id)
	}
	return t.cache.Open(ctx, id)
}

// Get returns a segment's metadata as the bucket has it now. If the store does
// not answer, it returns what is recorded.
func (t *Tier) Get(ctx context.Context, id ids.SegmentID) (*pb.RemoteLogSegmentMetadata, error) {
	record, _ := t.record(id)
	known := record.Metadata
	if known != nil && (known.State == metadata.DeleteStarted || t.options.Health.down()) {
		return known, nil
	}
	look := ctx
	if known != nil {
		var cancel context.CancelFunc
		look, cancel = context.WithTimeout(ctx, patience)
		defer cancel()
	}
	err := t.whenIdle(look, id, func(now metadata.Segment) (err error) {
		record, err = t.index(look, id, now)
		return err
	})
	if err == nil && record.Metadata == nil {
		// A copy or a delete has only just begun.
		var m *segment.Manifest
		if m, err = segment.ReadManifest(ctx, t.bucket, id); err == nil {
			record = recordOf(m)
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

// List returns a page of segments. Only the first page looks in the bucket.
func (t *Tier) List(ctx context.Context, query metadata.Query) (metadata.Page, error) {
	s, want := scope{topic: query.Topic}, recent
	if query.Partition != nil {
		s.partition, s.onePartition = *query.Partition, true
	}
	if query.After != nil {
		want = indexed
	}
	generation := t.meta.Generation()
	if query.After == nil || !t.meta.Complete() {
		if _, err := t.catchUp(ctx, s, want); err != nil {
			return metadata.Page{}, err
		}
	}
	page, err := t.meta.List(query)
	if err == nil && generation != t.meta.Generation() {
		err = metadata.ErrDamaged
	}
	// A delete of a segment that was never seen has nothing to show.
	page.Segments = slices.DeleteFunc(page.Segments, func(s metadata.Segment) bool { return s.Metadata.SegmentSizeInBytes == 0 })
	return page, err
}

// Find returns the finished segment that holds an offset, in the given epoch or
// else in the surviving history.
func (t *Tier) Find(ctx context.Context, p ids.Partition, offset int64, epoch *int32) (*pb.RemoteLogSegmentMetadata, error) {
	for _, want := range []freshness{indexed, current} {
		v, err := t.view(ctx, p, want)
		if errkind.NotFound.Has(err) && want != current {
			continue
		} else if err != nil && (epoch == nil || len(v.History) == 0) {
			return nil, err
		}
		if epoch != nil {
			v.History = ids.History{{Epoch: *epoch}}
		}
		if place, ok, err := t.Seek(v, offset); err != nil {
			return nil, err
		} else if ok && place.From == offset {
			return place.Metadata, nil
		}
	}
	if err := t.damage(p); err != nil {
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
func (t *Tier) Describe(ctx context.Context, p ids.Partition) (Description, error) {
	var summary *metadata.Summary
	var err error
	for _, want := range []freshness{recent, current} {
		var state *LogState
		if state, err = t.catchUp(ctx, scopeOf(p), want); err != nil {
			return Description{}, err
		}
		if summary, err = t.choose(p, state); !errkind.NotFound.Has(err) {
			break
		}
	}
	if err != nil {
		return Description{}, err
	}
	v, err := t.viewOf(summary)
	return Description{summary, v}, err
}

// Recorded sums up a partition by the metadata alone.
func (t *Tier) Recorded(p ids.Partition, hosted bool) (Description, error) {
	summary, err := t.meta.Summary(keyOf(p, hosted))
	if err != nil {
		return Description{}, err
	}
	v, err := t.viewOf(summary)
	return Description{summary, v}, err
}

// Partitions returns those of a topic, or for "" of all, that the metadata has
// records of or that have failed. Each says whether it has hosted segments.
func (t *Tier) Partitions(topic string) (map[ids.Partition]bool, error) {
	keys, err := t.meta.Partitions(topic)
	if err != nil {
		return nil, err
	}
	found := map[ids.Partition]bool{}
	for _, key := range keys {
		if summary, err := t.meta.Summary(key); err != nil {
			return nil, err
		} else if summary.Records > 0 {
			found[partitionOf(key)] = key.Hosted
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	add := func(p ids.Partition) {
		if _, ok := found[p]; !ok && (topic == "" || p.Topic == topic) {
			found[p] = false
		}
	}
	for p := range t.failures {
		add(p)
	}
	for id := range t.unreadable {
		add(id.Partition)
	}
	return found, nil
}

// Index makes sure that a partition has been read from the bucket once.
func (t *Tier) Index(ctx context.Context, p ids.Partition) error {
	if t.meta.Complete() {
		return nil
	}
	_, err := t.catchUp(ctx, scopeOf(p), indexed)
	return err
}

// Survey reads a partition's name from the bucket now. It returns the state of
// the hosted log, which may be nil, and the view of a live one. Without a live
// one, it fails if the name has segments that belong to something else.
func (t *Tier) Survey(ctx context.Context, name ids.Partition) (*LogState, View, error) {
	t.expire(name)
	defer t.expire(name)
	state, err := t.catchUp(ctx, scopeOf(name), current)
	if err != nil {
		return nil, View{}, err
	}
	if state.Live() {
		v, err := t.extend(HostedView(name, state))
		return state, v, err
	}
	summary, err := t.choose(name.Name(), state)
	if errkind.NotFound.Has(err) || err == nil && summary.Records == 0 {
		return state, View{}, nil
	} else if err == nil || errkind.Invalid.Has(err) {
		err = errkind.Precondition.Errorf("the store has segments of %s that belong to no hosted log, so it cannot be hosted", name)
	}
	return state, View{}, err
}

// Deleting returns the segments whose delete is not yet carried out.
func (t *Tier) Deleting() ([]metadata.Segment, error) {
	pending, err := t.meta.Pending(metadata.Partition{})
	return slices.DeleteFunc(pending, func(s metadata.Segment) bool { return s.Metadata.State != metadata.DeleteStarted }), err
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
