package catalog

import (
	"context"
	"errors"
	"slices"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/metadata"
)

// View is a partition's remote segments as one log.
type View struct {
	Partition ids.Partition
	Hosted    bool
	// History has the leader epochs that survived every change of leader. Records of other epochs are not
	// in the log.
	History ids.History
	// Start is the first offset, and End the one after the last.
	Start, End int64
	// Compacted is true if compaction may have left offsets that no segment holds, so that a gap is not a
	// loss.
	Compacted bool
}

// Place is a range of offsets, and the segment from which to read it.
type Place struct {
	metadata.Segment
	ID ids.SegmentID
	// From is the first offset to read here, and Until the first to read elsewhere.
	From, Until int64
	// WholeCopy, unless it is zero, has these offsets as they were before compaction.
	WholeCopy ids.SegmentID
}

// Seek returns the first place at or after an offset, by the metadata alone.
func (c *Catalog) Seek(v View, offset int64) (place Place, ok bool, err error) {
	return c.seek(v, offset, func(found candidates, at int64) (metadata.Found, ids.SegmentID, error) {
		return c.chooseCopy(v, found, at)
	})
}

func (c *Catalog) seek(
	v View, offset int64, choose func(candidates, int64) (metadata.Found, ids.SegmentID, error),
) (place Place, ok bool, _ error) {
	for i, epoch := range v.History {
		from, end := max(offset, epoch.Offset), v.History.End(i)
		if from >= end {
			continue
		}
		found, err := c.find(v, epoch.Epoch, from)
		if errors.Is(err, metadata.ErrNotFound) || err == nil && found.FirstOffset >= end {
			continue
		}
		from = max(from, found.FirstOffset)
		if err == nil && !v.Hosted {
			var copies candidates
			if copies, err = c.candidatesAt(v, epoch.Epoch, from, found); err == nil {
				found, place.WholeCopy, err = choose(copies, from)
			}
		}
		if err != nil {
			return place, false, err
		}
		place.Segment, place.ID = found.Segment, IDOf(found.Segment)
		place.From, place.Until = from, min(found.LastOffset+1, end)
		return place, true, nil
	}
	return place, false, nil
}

// ErrHole matches the error for an offset that is in a log's range, and in none of its segments.
var ErrHole = errors.New("no segment")

// Locate returns the place of an offset in the view's range. It checks the bucket before it reports a hole.
func (c *Catalog) Locate(ctx context.Context, v View, offset int64) (Place, error) {
	place, ok, err := c.Seek(v, offset)
	if err != nil || ok && place.From == offset {
		return place, err
	}
	if _, err := c.catchUp(ctx, scopeOf(v.Partition), current); err != nil {
		return place, err
	}
	place, ok, err = c.Seek(v, offset)
	if err != nil || ok && place.From == offset {
		return place, err
	}
	if err := c.Unreadable(v.Partition); err != nil {
		return place, err
	}
	summary, err := c.meta.Summary(KeyOf(v.Partition, v.Hosted))
	if err != nil || ok && summary.Compacted && !v.Hosted {
		return place, err
	}
	kind, end := errkind.OutOfRange, v.End
	if v.Hosted {
		if err := c.explainHole(ctx, v, offset); err != nil {
			return place, err
		}
		kind = errkind.DataLoss
	}
	if ok {
		end = place.From
	}
	return place, kind.Errorf("%w under %s holds offsets %d to %d of %s, whose range is %d to %d",
		ErrHole, v.Partition.Prefix(), offset, end-1, v.Partition, v.Start, v.End)
}

// View returns the log that the bucket holds of a partition, whose topic id may be zero. With toEnd, it
// checks the bucket so that Start and End are current, and fails if it cannot.
func (c *Catalog) View(ctx context.Context, p ids.Partition, toEnd bool) (View, error) {
	if !toEnd {
		if v, err := c.view(ctx, p, indexed); !errkind.NotFound.Has(err) && c.Unreadable(p) == nil {
			return v, err
		}
	}
	return c.view(ctx, p, current)
}

// Listed returns a partition's view as far as it is known, with no request to the store.
func (c *Catalog) Listed(p ids.Partition) (_ View, ok bool) {
	if !c.WasListed(p) {
		return View{}, false
	}
	var state *LogState
	c.mu.Lock()
	if known, ok := c.scopes.Peek(scopeOf(p)); ok {
		state = known.state
	}
	c.mu.Unlock()
	summary, err := c.choose(p, state)
	if err != nil {
		return View{}, false
	} else if describes(state, summary) {
		return HostedView(p, state), true
	}
	v, err := c.viewOf(summary)
	return v, err == nil && summary.Segments > 0
}

// Follow is View for a reader that waits at a partition's end, or for the partition
// to exist. All such readers share one check, so the view may be a few seconds old.
func (c *Catalog) Follow(ctx context.Context, p ids.Partition) (View, error) {
	return c.view(ctx, p, following)
}

func (c *Catalog) view(ctx context.Context, p ids.Partition, want freshness) (View, error) {
	summary, state, err := c.chooseCurrent(ctx, p, want)
	switch {
	case err != nil:
		return View{}, err
	case describes(state, summary):
		return HostedView(p, state), nil
	case summary.Partition.Hosted && want != current:
		return c.view(ctx, p, current)
	case summary.Segments == 0:
		return View{}, c.noPartition(p)
	}
	v, err := c.viewOf(summary)
	if err == nil {
		// An unreadable manifest may be the one that ends the log, or that shows an epoch to be lost.
		err = c.Unreadable(v.Partition)
	}
	return v, err
}

func (c *Catalog) viewOf(summary *metadata.Summary) (View, error) {
	v := View{Partition: PartitionOf(summary.Partition), Hosted: summary.Partition.Hosted, History: survivors(summary.Epochs), Compacted: summary.Compacted}
	first, ok, err := c.Seek(v, 0)
	if err != nil || !ok {
		return v, err
	}
	last, err := c.meta.Last(summary.Partition, v.History[len(v.History)-1].Epoch)
	if errors.Is(err, metadata.ErrNotFound) {
		err = errkind.Unavailable.Errorf("the segments of %s are being deleted", v.Partition)
	}
	v.Start, v.End = first.From, last.LastOffset+1
	return v, err
}

// survivors returns the leader epochs that are part of the log, by walking back from the newest. Where no
// segment names an epoch's predecessor, it takes an epoch that ends exactly where that one begins, or else
// the latest earlier epoch.
func survivors(epochs []metadata.Epoch) ids.History {
	var history ids.History
	at := len(epochs) - 1
	for at >= 0 && epochs[at].Segments == 0 {
		at--
	}
	for at >= 0 {
		now, latest, adjacent := epochs[at], -1, -1
		history = append(history, ids.EpochStart{Epoch: now.Epoch, Offset: now.StartOffset})
		for i := at - 1; i >= 0 && adjacent < 0; i-- {
			if e := epochs[i]; e.StartOffset < now.StartOffset && (now.Before < 0 || e.Epoch <= now.Before) {
				latest = max(latest, i)
				if e.Epoch == now.Before || e.HighestOffset+1 == now.StartOffset {
					adjacent = i
				}
			}
		}
		at = adjacent
		if adjacent < 0 {
			at = latest
		}
	}
	slices.Reverse(history)
	return history
}

// choose returns the metadata's totals for a partition. Without a topic id, it picks among the topics that
// have had the name, and fails if several of them have data.
func (c *Catalog) choose(p ids.Partition, state *LogState) (*metadata.Summary, error) {
	keys := []metadata.Partition{KeyOf(p, false), KeyOf(p, true)}
	if p.TopicID.IsZero() {
		var err error
		keys, err = c.meta.Partitions(p.Topic)
		if err != nil {
			return nil, err
		}
	}
	var live metadata.Partition
	if state.Live() && (p.TopicID.IsZero() || p.TopicID == state.TopicID) {
		live = KeyOf(ids.Partition{Topic: p.Topic, TopicID: state.TopicID, Number: p.Number}, true)
		keys = append(keys, live)
	}
	byID := map[string]*metadata.Summary{}
	var topicIDs []string
	var emptied *metadata.Summary
	for _, key := range keys {
		if key.Number != p.Number || key.Hosted && state.HasDeleted(PartitionOf(key).TopicID) {
			continue
		}
		summary, err := c.meta.Summary(key)
		switch {
		case err != nil:
			return nil, err
		case summary.Segments > 0 || key == live:
			if byID[key.TopicID] == nil {
				topicIDs = append(topicIDs, key.TopicID)
			}
			byID[key.TopicID] = summary
		case summary.Records > 0 || len(summary.Epochs) > 0:
			emptied = summary
		}
	}
	switch {
	case len(topicIDs) > 1:
		return nil, errkind.Invalid.Errorf("topic_id is needed, since several topics have been named %s: give one of %v", p.Topic, topicIDs)
	case len(topicIDs) == 1:
		return byID[topicIDs[0]], nil
	case emptied != nil:
		return emptied, nil
	}
	return nil, c.noPartition(p)
}

func (c *Catalog) noPartition(p ids.Partition) error {
	if err := c.Unreadable(p); err != nil {
		return err
	}
	if p.TopicID.IsZero() {
		return errkind.NotFound.Errorf("partition %s does not exist", p)
	}
	return errkind.NotFound.Errorf("partition %s of the topic with id %s does not exist", p, p.TopicID)
}

// Next tells the cache which segment to read ahead into.
func (c *Catalog) Next(m *segment.Manifest) (ids.SegmentID, bool) {
	v := View{Partition: m.SegmentID().Partition, Hosted: m.Owner == segment.OwnerHosted}
	summary, err := c.meta.Summary(KeyOf(v.Partition, v.Hosted))
	if err != nil {
		return ids.SegmentID{}, false
	}
	v.History = survivors(summary.Epochs)
	place, ok, _ := c.Seek(v, m.EndOffset+1)
	return place.ID, ok && place.Metadata.StartOffset == m.EndOffset+1
}
