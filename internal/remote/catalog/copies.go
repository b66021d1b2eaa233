package catalog

import (
	"cmp"
	"slices"

	"github.com/tiercel/tiercel/metadata"
)

// The bucket can hold copies of the same offsets from before and after Kafka's compaction. Compaction drops
// a transaction's records first, and its marker in a later pass. So a reader that went from an earlier copy
// on to a later one could meet a record whose marker is gone, and mistake the producer's next marker for
// it. Going from a later copy to an earlier one is safe, so the latest copy is read.

// chooseCopy returns the copy to read at offset. Its LastOffset is lowered to the last offset before the
// choice could change. furthest is the copy that holds offset and ends last.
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
	order := preferFullest
	if slices.ContainsFunc(holding, isCleaned) {
		order = preferLatest
	}
	// A copy that merely ends early may have come from a directory with a missing file, so a whole copy
	// that was stored later is preferred to it. Gaps between batches prove compaction, so if a copy with an
	// exact range has them, only cleaned copies are considered.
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

// isCleaned reports whether a copy lacks some records, but is known to cover the whole range of its
// segment.
func isCleaned(f metadata.Found) bool { return f.ExactRange && lacksOffsets(f) }

// preferLatest ranks the newest copy highest, and of two equally new ones the smaller.
func preferLatest(a, b metadata.Found) int {
	return cmp.Or(
		cmp.Compare(a.Metadata.EventTimestampMs, b.Metadata.EventTimestampMs),
		cmp.Compare(b.Metadata.SegmentSizeInBytes, a.Metadata.SegmentSizeInBytes),
	)
}

// preferFullest orders copies when no compacted one has an exact range. Such a copy does not cover the
// records that compaction dropped from its end, so those are read from an earlier copy. Their markers must
// then come from an earlier copy too, so uncompacted and older copies rank highest.
func preferFullest(a, b metadata.Found) int {
	switch {
	case a.Compacted == b.Compacted:
		return cmp.Compare(b.Metadata.EventTimestampMs, a.Metadata.EventTimestampMs)
	case a.Compacted:
		return -1
	}
	return 1
}
