package catalog

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/metadata"
	"github.com/tiercel/tiercel/store"
)

// crawl compares the segments under a prefix with the metadata, a page at a time.
type crawl struct {
	catalog *Catalog
	prefix  string
	walk    *segment.Walk
	// after is the last directory that has been compared.
	after string
	// page was listed, and could not be compared yet.
	page    []segment.Objects
	listed  bool
	started time.Time
	// forgotten is the catalog's count from before page was listed.
	forgotten int64
}

func (c *Catalog) newCrawl(prefix string) *crawl {
	return &crawl{catalog: c, prefix: prefix, walk: segment.NewWalk(c.bucket, prefix), after: prefix, started: time.Now()}
}

func (w *crawl) done() bool { return w.walk.Done() && !w.listed }

// step may be called again after an error.
func (w *crawl) step(ctx context.Context) (err error) {
	if !w.listed {
		w.forgotten = w.catalog.forgotten.Load()
		if w.page, err = w.walk.Next(ctx); err != nil {
			return err
		}
		w.listed = true
	}
	through := w.after
	if w.walk.Done() {
		through = w.prefix + "\xff"
	} else if len(w.page) > 0 {
		through = w.page[len(w.page)-1].ID.Dir()
	}
	if err := w.catalog.compare(ctx, w.page, w.after, through, w.forgotten); err != nil {
		return err
	}
	w.after, w.listed = through, false
	if w.prefix == "" && w.done() {
		w.catalog.viewTime.Store(&w.started)
	}
	return nil
}

// toEnd returns how many pages it took.
func (w *crawl) toEnd(ctx context.Context) (pages int, err error) {
	for ; err == nil && !w.done(); pages++ {
		err = w.step(ctx)
	}
	return pages, err
}

// compare picks the segments on which a page and the metadata disagree. The page
// may be out of date by now, so each is checked again under its lock.
func (c *Catalog) compare(ctx context.Context, page []segment.Objects, after, through string, forgotten int64) error {
	known, err := c.meta.States(after, through)
	if err != nil {
		return err
	}
	c.mu.Lock()
	for id := range c.unreadable {
		if dir := id.Dir(); dir > after && dir <= through {
			known[dir] = metadata.CopyFinished
		}
	}
	c.mu.Unlock()
	var added, differing []segment.Objects
	for _, found := range page {
		state := known[found.ID.Dir()]
		delete(known, found.ID.Dir())
		// If a delete overlaps a copy of ours, the manifest is there for a moment without its data.
		unfinished := state == metadata.CopyStarted && !found.Whole()
		disagrees := found.Published() != (state == metadata.CopyFinished) && !unfinished
		switch {
		case state == 0 && found.Whole() && !found.Deleting() && !c.marked(found):
			added = append(added, found)
		case state != metadata.DeleteStarted && (disagrees || found.Deleting() || c.marked(found) || c.isUnreadable(found.ID)):
			differing = append(differing, found)
		}
	}
	for dir, state := range known {
		if id, ok := ids.ParseDir(dir); ok && state == metadata.CopyFinished {
			differing = append(differing, segment.Objects{ID: id})
		}
	}
	if added, err = c.fromSummaries(ctx, added, forgotten); err != nil {
		return err
	}
	if err := c.indexEach(ctx, append(differing, added...)); err != nil {
		return err
	}
	// So many manifests were read that the next sidecar should be spared them.
	for i := minSummarySegments; i <= len(added); i++ {
		if p := added[i-1].ID.Partition; p == added[i-minSummarySegments].ID.Partition {
			c.summarizeSoon(p)
		}
	}
	return nil
}

// indexEach reads each segment's manifest, and finishes what its markers show to be unfinished.
func (c *Catalog) indexEach(ctx context.Context, listed []segment.Objects) error {
	return storeclient.InParallel(listed, func(found segment.Objects) error {
		return c.WhenIdle(ctx, found.ID, func(record metadata.Segment) error {
			if found.Deleting() {
				return c.finishOthersDelete(ctx, found.ID)
			}
			if c.marked(found) {
				if err := c.options.Uploader.Unmark(ctx, found.ID); err != nil {
					c.options.Log.Debug("a marker is left for a later pass", "error", err)
				}
			}
			_, err := c.index(ctx, found.ID, record)
			if errkind.NotFound.Has(err) || c.isUnreadable(found.ID) {
				return nil
			}
			return err
		})
	})
}

func (c *Catalog) marked(found segment.Objects) bool {
	return !c.options.ReadOnly && c.options.Uploader.Marked(found)
}

func (c *Catalog) isUnreadable(id ids.SegmentID) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.unreadable[id] != nil
}

// WhenIdle runs work under a segment's lock, unless this sidecar is copying or
// deleting it, which will set its record right.
func (c *Catalog) WhenIdle(ctx context.Context, id ids.SegmentID, work func(metadata.Segment) error) error {
	if c.options.Writer != nil && c.options.Writer.Copying(id) {
		return nil
	}
	release, err := c.locks.Lock(ctx, id)
	if err != nil {
		return err
	}
	defer release()
	record, err := c.Record(id)
	if err != nil || record.Metadata.GetState() == metadata.DeleteStarted {
		return err
	}
	return work(record)
}

// index makes the record agree with the manifest, and returns it. The caller
// holds the segment's lock.
func (c *Catalog) index(ctx context.Context, id ids.SegmentID, record metadata.Segment) (metadata.Segment, error) {
	m, err := segment.ReadManifestAt(ctx, c.bucket, id, StartOffsetOf(record))
	switch {
	case err == nil:
		if proto.Equal(m.Metadata(), record.Metadata) {
			c.noteUnreadable(id, nil)
			return RecordOf(m), nil
		}
		if err := m.LearnEpochBefore(ctx); err != nil {
			return record, err
		}
		found := RecordOf(m)
		return found, c.Move(found)
	case errkind.NotFound.Has(err) && record.Metadata.GetState() == metadata.CopyStarted:
		return record, nil
	case errkind.NotFound.Has(err):
		if forgetErr := c.Forget(id); forgetErr != nil {
			return record, forgetErr
		}
	case Unusable(err):
		c.noteUnreadable(id, err)
	}
	return record, err
}

// StartOffsetOf returns the start offset of a finished segment, and otherwise segment.UnknownOffset.
func StartOffsetOf(record metadata.Segment) int64 {
	if record.Metadata.GetState() != metadata.CopyFinished {
		return segment.UnknownOffset
	}
	return record.Metadata.StartOffset
}

// finishOthersDelete completes a delete that another sidecar began, and may never
// finish. The segment is hidden here even if the store refuses.
func (c *Catalog) finishOthersDelete(ctx context.Context, id ids.SegmentID) error {
	if c.options.ReadOnly {
		return c.Forget(id)
	}
	removed, err := c.options.Uploader.Collect(ctx, id)
	if err != nil {
		c.options.Log.Warn("an interrupted delete could not be finished", "segment", id.String(), "error", err)
	} else if !removed {
		return nil
	}
	return c.Forget(id)
}

// Refresh rebuilds the metadata if it is incomplete, and otherwise goes on with
// an endless crawl of the bucket.
func (c *Catalog) Refresh(ctx context.Context) error {
	if err := c.Ready(ctx); err != nil {
		return err
	}
	if !c.meta.Complete() {
		_, err := c.catchUp(ctx, scope{}, current)
		return err
	}
	if c.crawl == nil || c.crawl.done() {
		c.crawl = c.newCrawl("")
	}
	for i := 0; i < c.options.RefreshPages && !c.crawl.done(); i++ {
		if err := c.crawl.step(ctx); err != nil {
			return err
		}
	}
	return nil
}

// crawlAll reads the whole bucket. After a rebuild it also finishes the deletes
// of hosted logs, whose intents were lost with the old metadata.
func (c *Catalog) crawlAll(ctx context.Context) (int, error) {
	generation, complete := c.meta.Generation(), c.meta.Complete()
	pages, err := c.newCrawl("").toEnd(ctx)
	if err != nil || complete {
		return pages, err
	}
	keys, err := c.meta.Partitions("")
	if err != nil {
		return pages, err
	}
	err = storeclient.InParallel(keys, func(key metadata.Partition) error {
		if !key.Hosted {
			return nil
		}
		name := PartitionOf(key).Name()
		state, err := c.ReadState(ctx, name)
		if Unusable(err) {
			return nil // Whoever asks about that log is told.
		}
		return cmp.Or(err, c.reap(name, state))
	})
	if err != nil {
		return pages, err
	}
	return pages, c.Write(func() error { return c.meta.SetComplete(generation) })
}

// crawlPartition reads one partition of every topic that has had its name.
func (c *Catalog) crawlPartition(ctx context.Context, name ids.Partition) (state *LogState, pages int, err error) {
	dirs, err := c.listDirs(ctx, name.Topic+"/")
	if err != nil {
		return nil, 0, err
	}
	topicIDs, err := c.topicIDsOf(name, dirs)
	if err != nil {
		return nil, 0, err
	}
	// The state is read first, so that the listing has every segment that it confirms.
	if slices.Contains(dirs, hostedDir) {
		if state, err = c.ReadState(ctx, name); err != nil {
			return nil, 0, err
		}
	}
	if state.Live() && state.End() > state.StartOffset {
		topicIDs[state.TopicID] = true
	}
	for id := range topicIDs {
		n, err := c.newCrawl(ids.Partition{Topic: name.Topic, TopicID: id, Number: name.Number}.Prefix()).toEnd(ctx)
		if pages += n; err != nil {
			return nil, pages, err
		}
	}
	return state, pages, c.reap(name, state)
}

// topicIDsOf returns the ids under which the metadata, or a topic's directories, may have a partition.
func (c *Catalog) topicIDsOf(name ids.Partition, dirs []string) (map[ids.ID]bool, error) {
	keys, err := c.meta.Partitions(name.Topic)
	topicIDs := map[ids.ID]bool{}
	for _, key := range keys {
		if key.Number == name.Number {
			topicIDs[PartitionOf(key).TopicID] = true
		}
	}
	for _, dir := range dirs {
		if id, err := ids.ParseID(dir); err == nil {
			topicIDs[id] = true
		}
	}
	return topicIDs, err
}

// listDirs returns the names of the directories right below prefix.
func (c *Catalog) listDirs(ctx context.Context, prefix string) (names []string, err error) {
	err = c.listAll(ctx, prefix, func(listing store.Listing) {
		for _, dir := range listing.Prefixes {
			names = append(names, strings.TrimSuffix(strings.TrimPrefix(dir, prefix), "/"))
		}
	})
	return names, err
}

func (c *Catalog) listAll(ctx context.Context, prefix string, each func(store.Listing)) error {
	for request := (store.ListRequest{Prefix: prefix, Shallow: true}); ; {
		listing, err := c.bucket.List(ctx, request)
		if err != nil {
			return err
		}
		if each(listing); listing.Next == "" {
			return nil
		}
		request.Token = listing.Next
	}
}
