package catalog

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/metadata"
)

// This file decides when summaries are written, and fills the metadata from them.

const (
	// summaryDelay lets one write of a summary cover a burst of changes.
	summaryDelay = time.Second
	// parallelSummaries bounds the memory of the summaries that are being written.
	parallelSummaries = 4
	// summaryLifetime is how long crawls of one partition share a summary that has been read.
	summaryLifetime   = time.Minute
	summaryCacheBytes = 32 << 20
)

// Changed schedules a write of a partition's summary. Call it after one of its segments has been copied,
// and before the record of a deleted one is forgotten.
func (c *Catalog) Changed(p ids.Partition, hosted bool) {
	if known, err := c.meta.Summary(KeyOf(p, hosted)); err == nil && known.Records >= minSummarySegments {
		c.summarizeSoon(p)
	}
}

func (c *Catalog) summarizeSoon(p ids.Partition) {
	if c.options.ReadOnly {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.changed) == 0 {
		time.AfterFunc(summaryDelay, c.summarizing.Kick)
	}
	c.changed[p] = true
}

// SummaryErr returns why summaries could not be written at the last try.
func (c *Catalog) SummaryErr() error { return c.summarizing.Err() }

func (c *Catalog) writeSummaries(ctx context.Context) error {
	c.mu.Lock()
	changed := slices.Collect(maps.Keys(c.changed))
	clear(c.changed)
	c.mu.Unlock()
	var writers errgroup.Group
	writers.SetLimit(parallelSummaries)
	failures := make([]error, len(changed))
	for i, p := range changed {
		writers.Go(func() error {
			// Other sidecars may have copied the partition's earlier segments.
			if !c.WasListed(p) && !c.work.Stopped() {
				_, failures[i] = c.catchUp(ctx, scopeOf(p), indexed)
			}
			if failures[i] == nil {
				failures[i] = c.writeSummary(ctx, p)
			}
			return failures[i]
		})
	}
	err := writers.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	for i, p := range changed {
		if failures[i] != nil {
			c.changed[p] = true // The pass runs again after a failure.
		}
	}
	return err
}

// flushSummaries writes the pending summaries at shutdown, with a short timeout.
func (c *Catalog) flushSummaries() {
	ctx, cancel := context.WithTimeout(context.Background(), storeclient.ShortTimeout)
	defer cancel()
	if err := c.writeSummaries(ctx); err != nil {
		c.options.Log.Warn("summaries are left stale, which only slows other sidecars' first reads", "error", err)
	}
}

type summaryRead struct {
	partition ids.Partition
	period    time.Time
}

// fromSummaries fills in the records of listed segments from their partitions' summaries, and returns the
// segments whose manifests must still be read. forgotten is the value of c.forgotten from before the
// listing.
func (c *Catalog) fromSummaries(ctx context.Context, listed []segment.Objects, forgotten int64) (rest []segment.Objects, _ error) {
	for len(listed) > 0 {
		p := listed[0].ID.Partition
		count := len(listed)
		if i := slices.IndexFunc(listed, func(found segment.Objects) bool { return found.ID.Partition != p }); i >= 0 {
			count = i
		}
		left := listed[:count]
		listed = listed[count:]
		// The repair tools, which have no Writer, verify the manifests, so they must read each one.
		if c.options.Writer != nil && len(left) >= minSummarySegments/4 {
			entries, err := c.summaries.Get(ctx, summaryRead{p, time.Now().Truncate(summaryLifetime)},
				func(ctx context.Context) (map[ids.ID]summaryEntry, error) { return c.readSummary(ctx, p) })
			if err == nil {
				left, err = c.recordEntries(ctx, left, entries, forgotten)
			}
			if err != nil {
				return nil, err
			}
		}
		rest = append(rest, left...)
	}
	return rest, nil
}

// recordEntries records the listed segments that entries has, in one write of the metadata, and returns the
// others. The segments are in key order, so two callers take their locks in the same order.
func (c *Catalog) recordEntries(
	ctx context.Context, listed []segment.Objects, entries map[ids.ID]summaryEntry, forgotten int64,
) (rest []segment.Objects, _ error) {
	var steps []metadata.Segment
	for _, found := range listed {
		entry, ok := entries[found.ID.ID]
		if !ok || c.options.Writer.Copying(found.ID) {
			rest = append(rest, found)
			continue
		}
		unlock, err := c.locks.Lock(ctx, found.ID)
		if err != nil {
			return nil, err
		}
		defer unlock()
		if _, err := c.meta.Get(found.ID.Proto()); errors.Is(err, metadata.ErrNotFound) {
			record := entry.record(found.ID.Partition)
			steps = append(steps, InState(record, metadata.CopyStarted), record)
		} else if err != nil {
			return nil, err
		}
	}
	// A delete has finished since the listing. It may have removed one of these segments, so read the
	// manifests.
	if c.forgotten.Load() != forgotten {
		return listed, nil
	} else if len(steps) == 0 {
		return rest, nil
	}
	return rest, c.Write(func() error { return c.meta.Put(steps...) })
}
