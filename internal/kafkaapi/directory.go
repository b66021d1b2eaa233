package kafkaapi

import (
	"context"
	"slices"

	"github.com/tiercel/tiercel/internal/cluster"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
)

// directory is the bucket's topics as the cluster's snapshot corrects them: a deleted topic
// is left out, and a live one has its true id and partition count.
type directory struct {
	*catalog.Directory
	snapshots *cluster.Stored
}

func (d directory) corrected(ctx context.Context, name string, layoutOf layoutFunc) (catalog.Layout, error) {
	layout, err := layoutOf(ctx, name)
	if err != nil || layout.Hosted {
		return layout, err
	}
	snapshot, err := d.snapshots.Current(ctx)
	switch live := snapshot.Current(name); {
	case live != nil && live.Tiered && live.ID == layout.ID:
		layout.Partitions = max(layout.Partitions, int64(len(live.Partitions)))
	case live != nil && live.Tiered:
		layout = catalog.Layout{ID: live.ID, Partitions: int64(len(live.Partitions))}
	case snapshot.Topic(name, layout.ID).Orphaned():
		layout = catalog.Layout{}
	}
	return layout, err
}

func (d directory) Layout(ctx context.Context, name string) (catalog.Layout, error) {
	return d.corrected(ctx, name, d.Directory.Layout)
}

func (d directory) Overview(ctx context.Context, name string) (catalog.Layout, error) {
	return d.corrected(ctx, name, d.Directory.Overview)
}

func (d directory) Recheck(ctx context.Context, name string) (catalog.Layout, error) {
	return d.corrected(ctx, name, d.Directory.Recheck)
}

func (d directory) Locating(ctx context.Context, p ids.Partition) (catalog.Layout, error) {
	// A partition that the snapshot vouches for needs no new listing, though it may have no segment.
	if live := d.snapshots.Last().Current(p.Topic); live != nil && live.Tiered && int(p.Number) < len(live.Partitions) {
		p.Number = 0
	}
	return d.corrected(ctx, p.Topic, func(ctx context.Context, _ string) (catalog.Layout, error) {
		return d.Directory.Locating(ctx, p)
	})
}

// Names may be out of order, and may repeat a name.
func (d directory) Names(ctx context.Context) ([]string, error) {
	names, err := d.Directory.Names(ctx)
	if err != nil {
		return nil, err
	}
	names = slices.Clone(names)
	snapshot, _ := d.snapshots.Current(ctx) // Describing each topic reports a failure.
	for _, t := range snapshot.AllTopics() {
		names = append(names, t.Name)
	}
	return names, nil
}

// inCluster reports whether a name belongs to a topic that the cluster has, or whose history it has left.
func (d directory) inCluster(ctx context.Context, name string) (bool, error) {
	snapshot, err := d.snapshots.Current(ctx)
	return len(snapshot.Named(name)) > 0, err
}
