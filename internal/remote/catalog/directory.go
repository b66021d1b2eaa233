package catalog

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/storeclient"
)

const (
	// recheckAge is how old a listing may be that shows something to be absent. It
	// bounds what any number of questions about unknown names cost.
	recheckAge = 2 * time.Second
	// overviewIntervals is for how many background intervals a layout serves a list of all topics.
	overviewIntervals = 10
	// parallelLayouts is how many topics are read at once. Reads go on after their callers have given up.
	parallelLayouts = 32
)

// Directory says which topics and partitions the bucket has, from listings that all
// callers share. It makes requests only when asked. While the store fails, it answers
// with what it last knew, and never with "there is none".
type Directory struct {
	catalog *Catalog
	// owns reports whether this sidecar hosts a log, whose state then need not be read.
	owns  func(ids.Partition) bool
	slots *semaphore.Weighted

	mu      sync.Mutex
	names   listed[[]string]
	layouts map[string]*listed[Layout]
}

// NewDirectory returns the catalog's directory. Call it once.
func (c *Catalog) NewDirectory(owns func(ids.Partition) bool) *Directory {
	d := &Directory{catalog: c, owns: owns, layouts: map[string]*listed[Layout]{}}
	d.slots = semaphore.NewWeighted(parallelLayouts)
	c.directory.Store(d)
	return d
}

// listed is something that was read from the bucket. The directory's mutex guards it.
type listed[V any] struct {
	value V
	known bool
	// latest is the last attempt to read it, which ended at the time given.
	latest *background.Result[V]
	ended  time.Time
	failed bool
	// outdated is true if the bucket is known to have changed since that attempt began.
	outdated bool
}

// refresh returns the attempt to wait for, after starting one if the last is too old.
func (l *listed[V]) refresh(
	d *Directory, maxAge time.Duration, read func(ctx context.Context, before V) (V, error),
) *background.Result[V] {
	if l.failed {
		maxAge = min(maxAge, recheckAge)
	}
	if l.latest != nil && (!l.latest.Done() || !l.outdated && time.Since(l.ended) < maxAge) {
		return l.latest
	}
	before := l.value
	l.outdated = false
	l.latest = background.Start(d.catalog.work, func(ctx context.Context) (V, error) {
		value, err := read(ctx, before)
		d.mu.Lock()
		defer d.mu.Unlock()
		l.ended, l.failed = time.Now(), err != nil
		if err == nil {
			l.value, l.known = value, true
		}
		return value, err
	})
	return l.latest
}

// awaitOr returns an attempt's value if the store gives it soon, and otherwise the fallback.
func awaitOr[V any](ctx context.Context, d *Directory, attempt *background.Result[V], fallback V) V {
	if !attempt.Done() && d.catalog.options.Health.Down() {
		return fallback
	}
	ctx, cancel := context.WithTimeout(ctx, storeclient.ShortTimeout)
	defer cancel()
	if value, err := attempt.Wait(ctx); err == nil {
		return value
	}
	return fallback
}

func (d *Directory) interval() time.Duration { return d.catalog.options.Interval() }

// listNames needs the directory's mutex.
func (d *Directory) listNames() *background.Result[[]string] {
	return d.names.refresh(d, min(recheckAge, d.interval()), func(ctx context.Context, _ []string) ([]string, error) {
		names, err := d.catalog.listDirs(ctx, "")
		if err != nil {
			return nil, err
		}
		names = slices.DeleteFunc(names, func(name string) bool { return ids.CheckTopic(name) != nil })
		slices.Sort(names)
		d.mu.Lock()
		defer d.mu.Unlock()
		maps.DeleteFunc(d.layouts, func(name string, _ *listed[Layout]) bool { return !hasName(names, name) })
		return names, nil
	})
}

func hasName(sorted []string, name string) bool {
	_, ok := slices.BinarySearch(sorted, name)
	return ok
}

// Names returns the names that may be topics, in order. Callers must not change the slice.
func (d *Directory) Names(ctx context.Context) ([]string, error) {
	d.mu.Lock()
	attempt, last, known := d.listNames(), d.names.value, d.names.known
	d.mu.Unlock()
	if known {
		return awaitOr(ctx, d, attempt, last), nil
	}
	if !d.catalog.meta.Complete() {
		return attempt.Wait(ctx)
	}
	// After a restart during an outage, the metadata store has the last names that were known.
	keys, err := d.catalog.meta.Partitions("")
	for _, key := range keys {
		last = append(last, key.Topic)
	}
	slices.Sort(last)
	return awaitOr(ctx, d, attempt, slices.Compact(last)), err
}

// Layout returns a topic as it was at most one background interval ago. It has no
// partitions if there is no such topic.
func (d *Directory) Layout(ctx context.Context, topic string) (Layout, error) {
	return d.layout(ctx, topic, d.interval())
}

// Overview is Layout for a caller that asks about every topic, and so accepts an older answer.
func (d *Directory) Overview(ctx context.Context, topic string) (Layout, error) {
	return d.layout(ctx, topic, overviewIntervals*d.interval())
}

func (d *Directory) layout(ctx context.Context, topic string, maxAge time.Duration) (Layout, error) {
	if last, attempt := d.remembered(topic, maxAge); last.Partitions > 0 {
		return awaitOr(ctx, d, attempt, last), nil
	}
	if maxAge > d.interval() {
		return d.read(ctx, topic, maxAge)
	}
	return d.Recheck(ctx, topic)
}

// Locating returns a layout by which to find a partition. It waits for the store
// only if the last layout lacks that partition.
func (d *Directory) Locating(ctx context.Context, p ids.Partition) (Layout, error) {
	if last, _ := d.remembered(p.Topic, d.interval()); int64(p.Number) < last.Partitions {
		return last, nil
	}
	return d.Recheck(ctx, p.Topic)
}

// Recheck returns a layout that is recent enough to say that something is absent.
func (d *Directory) Recheck(ctx context.Context, topic string) (Layout, error) {
	return d.read(ctx, topic, min(recheckAge, d.interval()))
}

// remembered returns the last layout of a topic that has partitions, and sees to a newer one.
func (d *Directory) remembered(topic string, maxAge time.Duration) (Layout, *background.Result[Layout]) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if l := d.layouts[topic]; l != nil && l.value.Partitions > 0 {
		return l.value, d.listLayout(topic, maxAge)
	}
	return Layout{}, nil
}

// read asks about a name only if the listing of all names has it.
func (d *Directory) read(ctx context.Context, topic string, maxAge time.Duration) (Layout, error) {
	d.mu.Lock()
	if !hasName(d.names.value, topic) {
		attempt := d.listNames()
		d.mu.Unlock()
		if names, err := attempt.Wait(ctx); err != nil || !hasName(names, topic) {
			return Layout{}, err
		}
		d.mu.Lock()
	}
	attempt := d.listLayout(topic, maxAge)
	d.mu.Unlock()
	return attempt.Wait(ctx)
}

// listLayout needs the directory's mutex.
func (d *Directory) listLayout(topic string, maxAge time.Duration) *background.Result[Layout] {
	if d.layouts[topic] == nil {
		d.layouts[topic] = new(listed[Layout])
	}
	return d.layouts[topic].refresh(d, maxAge, func(ctx context.Context, before Layout) (Layout, error) {
		if err := d.slots.Acquire(ctx, 1); err != nil {
			return Layout{}, err
		}
		defer d.slots.Release(1)
		return d.readLayout(ctx, topic, before)
	})
}

// Doubt has the next question about a topic read it again, unless its layout
// accounts for what the caller has seen. d may be nil.
func (d *Directory) Doubt(topic string, accountsFor func(Layout) bool) {
	if d == nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if !hasName(d.names.value, topic) {
		d.names.outdated = true
	}
	if l := d.layouts[topic]; l != nil && !accountsFor(l.value) {
		l.outdated = true
	}
}

// noteSegment makes a partition visible as soon as this sidecar knows of a segment in it.
func (d *Directory) noteSegment(p ids.Partition) {
	d.Doubt(p.Topic, func(l Layout) bool {
		if p.TopicID == l.ID {
			return int64(p.Number) < l.Partitions
		}
		return l.Hosted || !l.copied[p.TopicID].IsZero()
	})
}

// noteState does the same for a hosted log that this sidecar creates or deletes.
func (d *Directory) noteState(name ids.Partition, state *LogState) {
	d.Doubt(name.Topic, func(l Layout) bool { return state.Live() && l.Hosted && int64(name.Number) < l.Partitions })
}
