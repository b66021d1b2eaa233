package catalog

import (
	"cmp"
	"slices"

	"github.com/tiercel/tiercel/metadata"
)

// The bucket can hold copies of the same offsets from before and after Kafka's
// compaction. Compaction drops a transaction's records first, and its marker in a
// later pass. A reader that went from an earlier copy on to a later one could so
// meet a record whose marker is gone, and take the producer's next marker for it.
// Going from a later copy to an earlier one is safe, so the latest copy is read.

// chooseCopy returns the copy to read at offset, cut short where another may be
// the better one. furthest is the copy that holds offset and reaches furthest.
func (c *Catalog) chooseCopy(p metadata.Partition, epoch int32, offset int64, furthest metadata.Found) (metadata.Found, error) {
	overlapping, err := c.meta.Overlapping(p, epoch, offset, furthest.LastOffset)
	if err != nil {
		return furthest, err
	}
	return choose(overlapping, offset, furthest), nil
}

func choose(overlapping []metadata.Found, offset int64, furthest metadata.Found) metadata.Found {
	if !slices.ContainsFunc(overlapping, lacksOffsets) {
		return furthest
	}
	holding, last := []metadata.Found{furthest}, furthest.LastOffset
	for _, other := range overlapping {
		if other.FirstOffset > offset {
			last = min(last, other.FirstOffset-1)
		} else {
			holding, last = append(holding, other), min(last, other.LastOffset)
		}
	}
	order := fullestLast
	if slices.ContainsFunc(holding, isCleaned) {
		order = latestLast
	}
	// A copy that only ends early may come from a directory that lacked a file, so a
	// whole copy that was stored later beats it. Gaps between batches leave no doubt.
	if slices.ContainsFunc(holding, func(f metadata.Found) bool { return f.ExactRange && f.Compacted }) {
		holding = slices.DeleteFunc(holding, func(f metadata.Found) bool { return !isCleaned(f) })
	}
	best := slices.MaxFunc(holding, func(a, b metadata.Found) int {
		return cmp.Or(order(a, b), cmp.Compare(a.Metadata.RemoteLogSegmentId.Id, b.Metadata.RemoteLogSegmentId.Id))
	})
	best.LastOffset = last
	return best
}

func lacksOffsets(f metadata.Found) bool { return f.Compacted || f.EndsEarly }

// isCleaned reports whether a copy stands for every offset of a compacted segment.
func isCleaned(f metadata.Found) bool { return f.ExactRange && lacksOffsets(f) }

func latestLast(a, b metadata.Found) int {
	return cmp.Or(
		cmp.Compare(a.Metadata.EventTimestampMs, b.Metadata.EventTimestampMs),
		cmp.Compare(b.Metadata.SegmentSizeInBytes, a.Metadata.SegmentSizeInBytes),
	)
}

// fullestLast is for compacted copies whose range is not exact. Such a copy does not
// cover the records that were dropped from its end, so those would come from the
// earlier copy. Their markers must then come from an earlier copy too.
func fullestLast(a, b metadata.Found) int {
	switch {
	case a.Compacted == b.Compacted:
		return cmp.Compare(b.Metadata.EventTimestampMs, a.Metadata.EventTimestampMs)
	case a.Compacted:
		return -1
	}
	return 1
}
