package catalog

import (
	"cmp"
	"slices"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/metadata"
)

// The bucket can hold copies of the same offsets from before and after Kafka's compaction. Compaction drops
// a transaction's records before its marker, and a key's values before its tombstone. So a reader that went
// from an earlier copy on to a later one could meet a record whose marker or tombstone is gone. Going from a
// later copy to an earlier one is safe. Readers therefore get the latest copies up to the last offset that
// the bucket has only in compacted form, and the whole copies from there on.

// candidates are the copies that hold an offset.
type candidates struct {
	// all begins with the copy that ends last.
	all []metadata.Found
	// last is the last offset before the choice among them could change.
	last int64
}

func (c *Catalog) candidatesAt(v View, epoch int32, offset int64, furthest metadata.Found) (candidates, error) {
	overlapping, err := c.meta.Overlapping(KeyOf(v.Partition, false), epoch, offset, furthest.LastOffset)
	found := candidates{[]metadata.Found{furthest}, furthest.LastOffset}
	if !slices.ContainsFunc(overlapping, lacksOffsets) {
		return found, err
	}
	for _, other := range overlapping {
		if other.FirstOffset > offset {
			found.last = min(found.last, other.FirstOffset-1)
		} else if IDOf(other.Segment) != IDOf(furthest.Segment) {
			found.all, found.last = append(found.all, other), min(found.last, other.LastOffset)
		}
	}
	return found, err
}

func (found candidates) hasCleaned() bool { return slices.ContainsFunc(found.all, isCleaned) }

func (found candidates) whole() []metadata.Found {
	return slices.DeleteFunc(slices.Clone(found.all), lacksOffsets)
}

// best returns the latest cleaned copy, or else the fullest of all.
func (found candidates) best(latest bool) metadata.Found {
	among, order := found.all, preferFullest
	if latest {
		among = slices.DeleteFunc(slices.Clone(among), func(f metadata.Found) bool { return !isCleaned(f) })
		order = preferLatest
	}
	best := slices.MaxFunc(among, func(a, b metadata.Found) int {
		return cmp.Or(order(a, b), cmp.Compare(a.Metadata.RemoteLogSegmentId.Id, b.Metadata.RemoteLogSegmentId.Id))
	})
	best.LastOffset = found.last
	return best
}

// chooseCopy returns the copy to read at offset, and a whole copy if one was passed over for it.
func (c *Catalog) chooseCopy(v View, found candidates, offset int64) (best metadata.Found, whole ids.SegmentID, err error) {
	wholeCopies := found.whole()
	if !found.hasCleaned() || len(wholeCopies) == 0 {
		return found.best(found.hasCleaned()), whole, nil
	}
	cleanedUntil, err := c.cleanedUntil(v)
	if offset < cleanedUntil {
		whole = IDOf(wholeCopies[0].Segment)
	}
	return found.best(offset < cleanedUntil), whole, err
}

// cleanedKey changes whenever a partition's segments do.
type cleanedKey struct {
	partition       ids.Partition
	segments, bytes int64
	epochs          int
}

// cleanedUntil returns the offset after the last that the bucket has only in cleaned copies, or 0.
func (c *Catalog) cleanedUntil(v View) (until int64, _ error) {
	summary, err := c.meta.Summary(KeyOf(v.Partition, false))
	if err != nil {
		return 0, err
	}
	key := cleanedKey{v.Partition, summary.Segments, summary.Bytes, len(v.History)}
	if known, ok := c.cleaned.Get(key); ok {
		return known, nil
	}
	for offset, more := int64(0), true; more; {
		var place Place
		onlyCleaned := false
		place, more, err = c.seek(v, offset, func(found candidates, _ int64) (metadata.Found, ids.SegmentID, error) {
			onlyCleaned = found.hasCleaned() && len(found.whole()) == 0
			return found.best(false), ids.SegmentID{}, nil
		})
		if err != nil {
			return 0, err
		}
		if more && onlyCleaned {
			until = place.Until
		}
		offset = place.Until
	}
	c.cleaned.Add(key, until)
	return until, nil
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

// preferFullest ranks whole copies highest, and then older ones. A compacted copy whose range is not exact
// does not cover the records that were dropped from its end, so those are read from an earlier copy, and
// their markers must be too.
func preferFullest(a, b metadata.Found) int {
	switch {
	case lacksOffsets(a) == lacksOffsets(b):
		return cmp.Compare(b.Metadata.EventTimestampMs, a.Metadata.EventTimestampMs)
	case lacksOffsets(a):
		return -1
	}
	return 1
}
