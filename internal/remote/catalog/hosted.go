package catalog

import (
	"context"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/metadata"
)

// HostedView is the view that a hosted log's state describes.
func HostedView(name ids.Partition, state *LogState) View {
	name.TopicID = state.TopicID
	return View{Partition: name, Hosted: true, History: state.Epochs, Start: state.StartOffset, End: state.End()}
}

// Survey reads a partition's name from the bucket now. It returns the state of the
// hosted log, which may be nil, and for a live log the offset at which an adoption
// continues it. Without a live log, it fails if the name has segments that belong
// to something else.
func (c *Catalog) Survey(ctx context.Context, name ids.Partition) (_ *LogState, end int64, _ error) {
	c.expire(name)
	defer c.expire(name)
	state, err := c.catchUp(ctx, scopeOf(name), current)
	if err != nil {
		return nil, 0, err
	}
	if state.Live() {
		end, err := state.Salvage(func(offset int64) (*logstate.Summary, error) {
			place, ok, err := c.Seek(HostedView(name, state), offset)
			if !ok || place.From != offset {
				return nil, err
			}
			return &logstate.Summary{BaseOffset: place.Metadata.StartOffset, NextOffset: place.Until}, err
		})
		return state, end, err
	}
	summary, err := c.choose(name.Name(), state)
	if errkind.NotFound.Has(err) || err == nil && summary.Records == 0 {
		return state, 0, nil
	} else if err == nil || errkind.Invalid.Has(err) {
		err = errkind.Precondition.Errorf(
			"the store has segments of %s that belong to no hosted log, so it cannot be hosted", name)
	}
	return state, 0, err
}

// find is the metadata's Find, which prefers the segment that reaches furthest.
// In a hosted log, a segment that begins before the start offset may be a stale
// writer's, so there logstate.Supersedes decides.
func (c *Catalog) find(v View, epoch int32, offset int64) (metadata.Found, error) {
	key := KeyOf(v.Partition, v.Hosted)
	found, err := c.meta.Find(key, epoch, offset)
	if err != nil || !v.Hosted || found.Metadata.StartOffset >= v.Start {
		return found, err
	}
	overlapping, err := c.meta.Overlapping(key, epoch, offset, offset)
	for _, other := range overlapping {
		if logstate.Supersedes(other.Metadata.StartOffset, found.Metadata.StartOffset) {
			found = other
		}
	}
	return found, err
}

// explainHole returns an error if the owner has deleted an offset of a hosted log
// since the view was made, so that a missing segment is no loss.
func (c *Catalog) explainHole(ctx context.Context, v View, offset int64) error {
	state, err := c.ReadState(ctx, v.Partition)
	switch {
	case state.HasDeleted(v.Partition.TopicID):
		c.expire(v.Partition)
		return c.noPartition(v.Partition)
	case state.Live() && state.TopicID == v.Partition.TopicID && offset < state.StartOffset:
		c.expire(v.Partition)
		return errkind.OutOfRange.Errorf("offset %d of %s has been deleted, and the log now starts at %d",
			offset, v.Partition, state.StartOffset)
	}
	return err
}

// chooseCurrent is choose, with the state that the choice rests on. The background
// crawl finds segments but reads no states, so it may have indexed those of a log
// that the remembered state does not know yet. Then the state is read again.
func (c *Catalog) chooseCurrent(
	ctx context.Context, p ids.Partition, want freshness,
) (*metadata.Summary, *LogState, error) {
	for again := false; ; again = true {
		state, err := c.catchUpWithState(ctx, p, want)
		if err != nil {
			return nil, nil, err
		}
		summary, err := c.choose(p, state)
		ambiguous := errkind.Invalid.Has(err)
		unknown := err == nil && summary.Partition.Hosted && !describes(state, summary)
		if again || !ambiguous && (!unknown || want != current) {
			return summary, state, err
		}
		newest, readErr := c.ReadState(ctx, p)
		if readErr != nil && unknown {
			return nil, nil, readErr
		} else if newest == nil || state != nil && newest.Number == state.Number {
			return summary, state, err
		}
		c.expire(p)
		want = current
	}
}

func describes(state *LogState, summary *metadata.Summary) bool {
	return summary.Partition.Hosted && state.Live() && state.TopicID == PartitionOf(summary.Partition).TopicID
}
