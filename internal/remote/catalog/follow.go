package catalog

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/metadata"
	"github.com/tiercel/tiercel/store"
)

// Readers that wait at a partition's end share one periodic check of the bucket. Each check makes one
// listing request, whatever the partition's size. For a hosted log, it lists the log's states. For a
// broker's partition, it takes the next page of the partition's listing; if the partition is large, every
// second check instead asks whether its summary has changed.

const (
	minFollowInterval = 1250 * time.Millisecond
	maxFollowInterval = 10 * time.Second
	// A quiet partition is checked less often: the interval is the time since its last change, divided by
	// idleDivisor.
	idleDivisor = 60
)

// follower is the state of one partition's check. The catalog's mutex guards started, changed and latest.
// Only the running followStep uses the other fields.
type follower struct {
	started, changed time.Time
	latest           *background.Result[struct{}]

	// listings has the listings that remain in the current round.
	listings []func(context.Context) (done bool, _ error)
	// listsNext alternates with each step. After a step that leaves it true, the next one lists the
	// partition.
	listsNext bool
	summary   store.Object
}

// follow is catchUp for a reader that waits. It starts a check if one is due, and fails if the latest check
// failed.
func (c *Catalog) follow(ctx context.Context, name ids.Partition) (*LogState, error) {
	if !c.WasListed(name) {
		return c.catchUp(ctx, scopeOf(name), current)
	}
	c.mu.Lock()
	known, ok := c.scopes.Get(scopeOf(name))
	if !ok {
		c.mu.Unlock()
		return c.catchUp(ctx, scopeOf(name), current)
	}
	f, now := &known.follower, time.Now()
	if f.changed.Before(known.started) {
		f.changed = known.started
	}
	interval := min(max(now.Sub(f.changed)/idleDivisor, minFollowInterval), maxFollowInterval)
	due := now.Sub(f.started) >= interval && now.Sub(known.started) >= minFollowInterval
	if due && (f.latest == nil || f.latest.Done()) {
		f.started = now
		f.latest = background.Start(c.work, func(ctx context.Context) (struct{}, error) {
			return struct{}{}, c.followStep(ctx, name, known)
		})
	}
	latest := f.latest
	c.mu.Unlock()
	if latest != nil {
		soon, cancel := context.WithTimeout(ctx, storeclient.ShortTimeout)
		defer cancel()
		_, err := latest.Wait(soon)
		switch {
		case errors.Is(err, ErrConflict):
			c.expire(name)
			return c.catchUp(ctx, scopeOf(name), current)
		case err != nil && soon.Err() != nil && ctx.Err() == nil:
			return nil, errkind.Unavailable.Errorf("the store has not said within %v whether %s has grown", storeclient.ShortTimeout, name)
		case err != nil:
			return nil, err
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return known.state, nil
}

// followStep makes one check. It fails with ErrConflict if the hosted log of that name has a new state.
func (c *Catalog) followStep(ctx context.Context, name ids.Partition, known *catchUp) error {
	c.mu.Lock()
	state, f := known.state, &known.follower
	c.mu.Unlock()
	if state.Live() {
		return c.confirm(ctx, name, known, state)
	}
	before, err := c.largestOf(name)
	if err != nil {
		return err
	}
	f.listsNext = !f.listsNext
	switch {
	case f.listsNext && before.Segments >= minSummarySegments:
		err = c.checkSummary(ctx, PartitionOf(before.Partition), f)
	case len(f.listings) == 0:
		f.listings, err = c.planListings(ctx, name, state)
	default:
		var done bool
		done, err = f.listings[0](ctx)
		if done {
			f.listings = f.listings[1:]
		}
	}
	if after, _ := c.largestOf(name); after.Bytes != before.Bytes {
		c.mu.Lock()
		defer c.mu.Unlock()
		f.changed = time.Now()
	}
	return err
}

// largestOf returns the metadata's totals for a partition. If several topics have had its name, it takes
// the one with the most segments.
func (c *Catalog) largestOf(name ids.Partition) (*metadata.Summary, error) {
	largest := new(metadata.Summary)
	keys, err := c.meta.Partitions(name.Topic)
	for _, key := range keys {
		if key.Number != name.Number {
			continue
		}
		summary, err := c.meta.Summary(key)
		if err != nil {
			return largest, err
		} else if summary.Segments > largest.Segments {
			largest = summary
		}
	}
	return largest, err
}

// planListings starts a round: it lists the topic's directories, and returns the listings that remain to be
// made.
func (c *Catalog) planListings(
	ctx context.Context, name ids.Partition, state *LogState,
) (requests []func(context.Context) (bool, error), _ error) {
	dirs, err := c.listDirs(ctx, name.Topic+"/")
	if err != nil {
		return nil, err
	}
	topicIDs, err := c.topicIDsOf(name, dirs)
	for _, id := range slices.SortedFunc(maps.Keys(topicIDs), func(a, b ids.ID) int { return slices.Compare(a[:], b[:]) }) {
		crawl := c.newCrawl(ids.Partition{Topic: name.Topic, TopicID: id, Number: name.Number}.Prefix())
		requests = append(requests, func(ctx context.Context) (bool, error) {
			err := crawl.step(ctx)
			return crawl.done(), err
		})
	}
	if slices.Contains(dirs, hostedDir) {
		requests = append(requests, func(ctx context.Context) (bool, error) {
			numbers, err := c.numbers(ctx, statesOf(name))
			if len(numbers) > 0 && (state == nil || numbers[len(numbers)-1] != state.Number) {
				err = ErrConflict
			}
			return err == nil, err
		})
	}
	return requests, err
}

// checkSummary indexes the segments that a changed summary has and the metadata lacks.
// It reads their manifests, since the summary does not show that they exist.
func (c *Catalog) checkSummary(ctx context.Context, p ids.Partition, f *follower) error {
	listing, err := c.bucket.List(ctx, store.ListRequest{Prefix: SummaryPrefix + p.Prefix()})
	if err != nil || len(listing.Objects) == 0 || listing.Objects[0] == f.summary {
		return err
	}
	entries, err := c.readSummary(ctx, p)
	if err != nil {
		return err
	}
	recorded, err := c.meta.States(p.Prefix(), p.Prefix()+"\xff")
	if err != nil {
		return err
	}
	// A stale summary may list many segments that retention has deleted. Only those past the end matter here.
	known, err := c.Recorded(p, false)
	if err != nil && !errkind.Unavailable.Has(err) {
		return err
	}
	var added []segment.Objects
	for id, entry := range entries {
		segmentID := ids.SegmentID{Partition: p, ID: id}
		if _, ok := recorded[segmentID.Dir()]; !ok && entry.EndOffset >= known.View.End {
			added = append(added, segment.Objects{ID: segmentID})
		}
	}
	if err := c.indexEach(ctx, added); err != nil {
		return err
	}
	f.summary = listing.Objects[0]
	return nil
}

// WasListed reports whether this process has read a partition from the bucket.
func (c *Catalog) WasListed(p ids.Partition) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	known, ok := c.scopes.Peek(scopeOf(p))
	return ok && known.succeeded && known.generation == c.meta.Generation()
}
