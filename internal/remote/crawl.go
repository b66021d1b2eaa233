package remote

import (
	"context"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/metadata"
	"github.com/tiercel/tiercel/store"
)

// crawl compares the segments under a prefix with the metadata, a page at a time.
type crawl struct {
	tier   *Tier
	prefix string
	walk   *segment.Walk
	// after is the last directory that has been compared.
	after string
	// page was listed, and could not be compared yet.
	page   []segment.Objects
	listed bool
}

func (t *Tier) newCrawl(prefix string) *crawl {
	return &crawl{tier: t, prefix: prefix, walk: segment.NewWalk(t.bucket, prefix), after: prefix}
}

func (c *crawl) done() bool { return c.walk.Done() && !c.listed }

// step may be called again after an error.
func (c *crawl) step(ctx context.Context) (err error) {
	if !c.listed {
		if c.page, err = c.walk.Next(ctx); err != nil {
			return err
		}
		c.listed = true
	}
	through := c.after
	if c.walk.Done() {
		through = c.prefix + "\xff"
	} else if len(c.page) > 0 {
		through = c.page[len(c.page)-1].ID.Dir()
	}
	if err := c.tier.compare(ctx, c.page, c.after, through); err != nil {
		return err
	}
	c.after, c.listed = through, false
	return nil
}

// toEnd returns how many pages it took.
func (c *crawl) toEnd(ctx context.Context) (pages int, err error) {
	for ; err == nil && !c.done(); pages++ {
		err = c.step(ctx)
	}
	return pages, err
}

// compare only picks the segments that look different. The listing may be out of
// date by now, so each is looked at again in its turn.
func (t *Tier) compare(ctx context.Context, page []segment.Objects, after, through string) error {
	known, err := t.meta.States(after, through)
	if err != nil {
		return err
	}
	t.mu.Lock()
	for id := range t.unreadable {
		if dir := id.Dir(); dir > after && dir <= through {
			known[dir] = metadata.CopyFinished
		}
	}
	t.mu.Unlock()
	var differing []segment.Objects
	for _, found := range page {
		state := known[found.ID.Dir()]
		delete(known, found.ID.Dir())
		// A copy of ours that a delete has crossed publishes a manifest for a moment.
		unfinished := state == metadata.CopyStarted && !found.Whole()
		disagrees := found.Published() != (state == metadata.CopyFinished) && !unfinished
		if state != metadata.DeleteStarted && (disagrees || found.Deleting() || t.marked(found) || t.isUnreadable(found.ID)) {
			differing = append(differing, found)
		}
	}
	for dir, state := range known {
		if id, ok := ids.ParseDir(dir); ok && state == metadata.CopyFinished {
			differing = append(differing, segment.Objects{ID: id})
		}
	}
	return inParallel(differing, func(found segment.Objects) error {
		return t.whenIdle(ctx, found.ID, func(record metadata.Segment) error {
			if found.Deleting() {
				return t.finishOthersDelete(ctx, found.ID)
			}
			if t.marked(found) {
				if err := t.options.Uploader.Unmark(ctx, found.ID); err != nil {
					t.options.Log.Debug("a marker is left for a later pass", "error", err)
				}
			}
			_, err := t.index(ctx, found.ID, record)
			if errkind.NotFound.Has(err) || t.isUnreadable(found.ID) {
				return nil
			}
			return err
		})
	})
}

func (t *Tier) marked(found segment.Objects) bool {
	return !t.options.ReadOnly && t.options.Uploader.Marked(found)
}

func (t *Tier) isUnreadable(id ids.SegmentID) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.unreadable[id] != nil
}

// whenIdle runs work in a segment's turn, unless this sidecar is copying or
// deleting it, which will set its record right.
func (t *Tier) whenIdle(ctx context.Context, id ids.SegmentID, work func(metadata.Segment) error) error {
	if t.copying(id) {
		return nil
	}
	release, err := t.turns.Take(ctx, id)
	if err != nil {
		return err
	}
	defer release()
	record, err := t.record(id)
	if err != nil || record.Metadata.GetState() == metadata.DeleteStarted {
		return err
	}
	return work(record)
}

// index makes the record agree with the manifest, and returns it. It needs the
// segment's turn.
func (t *Tier) index(ctx context.Context, id ids.SegmentID, record metadata.Segment) (metadata.Segment, error) {
	m, err := segment.ReadManifest(ctx, t.bucket, id)
	switch {
	case err == nil:
		found := recordOf(m)
		if proto.Equal(found.Metadata, record.Metadata) {
			t.noteUnreadable(id, nil)
			return found, nil
		}
		return found, t.move(found)
	case errkind.NotFound.Has(err) && record.Metadata.GetState() == metadata.CopyStarted:
		return record, nil
	case errkind.NotFound.Has(err):
		if forgetErr := t.forget(id); forgetErr != nil {
			return record, forgetErr
		}
	case errkind.DataLoss.Has(err) || errkind.Precondition.Has(err):
		t.noteUnreadable(id, err)
	}
	return record, err
}

// finishOthersDelete goes on with a delete that may have lost its sidecar. The
// segment is hidden even if the store refuses.
func (t *Tier) finishOthersDelete(ctx context.Context, id ids.SegmentID) error {
	if t.options.ReadOnly {
		return t.forget(id)
	}
	removed, err := t.options.Uploader.Collect(ctx, id)
	if err != nil {
		t.options.Log.Warn("an interrupted delete could not be finished", "segment", id.String(), "error", err)
	} else if !removed {
		return nil
	}
	return t.forget(id)
}

// refresh rebuilds the metadata if it is incomplete, and otherwise goes on with
// an endless crawl of the bucket.
func (t *Tier) refresh(ctx context.Context) error {
	if err := t.Ready(ctx); err != nil {
		return err
	}
	if !t.meta.Complete() {
		_, err := t.catchUp(ctx, scope{}, current)
		return err
	}
	if t.crawl == nil || t.crawl.done() {
		t.crawl = t.newCrawl("")
	}
	for i := 0; i < t.options.RefreshPages && !t.crawl.done(); i++ {
		if err := t.crawl.step(ctx); err != nil {
			return err
		}
	}
	return nil
}

// crawlAll reads the whole bucket. After a rebuild it also finishes the deletes
// of hosted logs, whose intents were lost with the old metadata.
func (t *Tier) crawlAll(ctx context.Context) (int, error) {
	generation, complete := t.meta.Generation(), t.meta.Complete()
	pages, err := t.newCrawl("").toEnd(ctx)
	if err != nil || complete {
		return pages, err
	}
	keys, err := t.meta.Partitions("")
	if err != nil {
		return pages, err
	}
	err = inParallel(keys, func(key metadata.Partition) error {
		if !key.Hosted {
			return nil
		}
		_, err := t.readStateAndReap(ctx, partitionOf(key).Name())
		if errkind.DataLoss.Has(err) || errkind.Precondition.Has(err) {
			return nil // Whoever asks about that log is told.
		}
		return err
	})
	if err != nil {
		return pages, err
	}
	return pages, t.write(func() error { return t.meta.SetComplete(generation) })
}

// crawlPartition reads one partition of every topic that has had its name.
func (t *Tier) crawlPartition(ctx context.Context, name ids.Partition) (state *LogState, pages int, err error) {
	dirs, err := t.listDirs(ctx, name.Topic+"/")
	if err != nil {
		return nil, 0, err
	}
	keys, err := t.meta.Partitions(name.Topic)
	if err != nil {
		return nil, 0, err
	}
	topicIDs, anyHosted := map[ids.ID]bool{}, false
	for _, key := range keys {
		if key.Number == name.Number {
			topicIDs[partitionOf(key).TopicID] = true
		}
	}
	for _, dir := range dirs {
		if id, err := ids.ParseID(dir); err == nil {
			topicIDs[id] = true
		}
		anyHosted = anyHosted || dir == hostedDir
	}
	for id := range topicIDs {
		n, err := t.newCrawl(ids.Partition{Topic: name.Topic, TopicID: id, Number: name.Number}.Prefix()).toEnd(ctx)
		if pages += n; err != nil {
			return nil, pages, err
		}
	}
	if anyHosted {
		state, err = t.readStateAndReap(ctx, name)
	}
	return state, pages, err
}

// listDirs returns the names of the directories right below prefix.
func (t *Tier) listDirs(ctx context.Context, prefix string) (names []string, err error) {
	err = t.listAll(ctx, prefix, func(listing store.Listing) {
		for _, dir := range listing.Prefixes {
			names = append(names, strings.TrimSuffix(strings.TrimPrefix(dir, prefix), "/"))
		}
	})
	return names, err
}

func (t *Tier) listAll(ctx context.Context, prefix string, each func(store.Listing)) error {
	for request := (store.ListRequest{Prefix: prefix, Shallow: true}); ; {
		listing, err := t.bucket.List(ctx, request)
		if err != nil {
			return err
		}
		if each(listing); listing.Next == "" {
			return nil
		}
		request.Token = listing.Next
	}
}
