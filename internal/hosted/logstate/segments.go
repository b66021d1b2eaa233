package logstate

import (
	"fmt"
	"slices"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
)

// SegmentID depends only on the owner's epoch and the base offset. So a copy is
// resumed rather than repeated, whatever was lost. And two sidecars that run on
// copies of one disk collide on the id, where only one can win.
func (s State) SegmentID(name ids.Partition, baseOffset int64) ids.SegmentID {
	name.TopicID = s.TopicID
	seed := fmt.Appendf(nil, "hosted %s %d %d %d", s.TopicID, name.Number, s.Epoch(), baseOffset)
	return ids.SegmentID{Partition: name, ID: ids.HashID(seed)}
}

// RecoveredSegmentID is for a segment that an adopter makes of the tail. It follows from the
// content, so an attempt resumes the one before it, and never collides with the former owner's copy.
func (s State) RecoveredSegmentID(name ids.Partition, baseOffset, nextOffset int64, snapshot []byte) ids.SegmentID {
	name.TopicID = s.TopicID
	seed := fmt.Appendf(nil, "recovered %s %d %d %d %d ", s.TopicID, name.Number, s.Epoch(), baseOffset, nextOffset)
	return ids.SegmentID{Partition: name, ID: ids.HashID(append(seed, snapshot...))}
}

// Lacks reports whether a local segment has offsets that are neither tiered nor deleted.
func (s State) Lacks(segment localog.SegmentInfo) bool { return segment.NextOffset > s.End() }

// Summary is what a segment's manifest says about its records.
type Summary struct {
	BaseOffset, NextOffset, Size, MaxTimestamp int64
	Epochs                                     ids.History
}

// Summarize returns what the manifest of a local segment must say. The epochs are
// the state's, since no checksum covers the epoch in a batch's header.
func (s State) Summarize(segment localog.SegmentInfo) Summary {
	epochs := s.Epochs.Within(segment.BaseOffset, segment.NextOffset-1)
	summary := Summary{segment.BaseOffset, segment.NextOffset, segment.Size, segment.MaxTimestamp, epochs}
	if segment.Size == 0 {
		// All its records were cut out. An empty batch stands in for them.
		summary.Size, summary.MaxTimestamp = batch.HeaderSize, -1
	}
	return summary
}

// Fate is what happens to a local segment that local retention no longer wants.
type Fate int

const (
	// Keep means that the bucket has other records under the segment's id. Neither copy may go.
	Keep Fate = iota
	// Release means that the bucket has the segment, so the local copy goes.
	Release
	// Replace means that the bucket's copy cannot be read. It is made again, once
	// the local copy has been verified.
	Replace
)

// JudgeCopy compares a local segment with its copy in the bucket. stored is nil
// if no manifest can be read, and whole says whether the other objects are there.
func JudgeCopy(local Summary, stored *Summary, whole bool) Fate {
	switch {
	case stored == nil:
		return Replace
	case stored.BaseOffset != local.BaseOffset, stored.NextOffset != local.NextOffset,
		stored.Size != local.Size, stored.MaxTimestamp != local.MaxTimestamp:
		return Keep
	case !whole, !slices.Equal(stored.Epochs, local.Epochs):
		return Replace
	}
	return Release
}

// Supersedes chooses between two segments of one epoch, by their base offsets,
// when both begin at or before the offset that is to be read.
//
// They overlap only if a stale copy of the owner's disk has copied a segment whose
// id was free because the owner's own had been deleted. The owner's segments that
// remain all begin later than that one.
func Supersedes(baseOffset, otherBaseOffset int64) bool { return baseOffset > otherBaseOffset }

// Salvage returns where an adoption continues the log. That is past End if the
// former owner copied segments and had no time to record them. find returns the
// stored segment that holds an offset, or nil.
func (s State) Salvage(find func(offset int64) (*Summary, error)) (int64, error) {
	for {
		next, err := find(s.End())
		// One that begins earlier is a stale writer's: see Supersedes.
		if err != nil || next == nil || next.BaseOffset <= s.HighestTieredOffset {
			return s.End(), err
		}
		s = s.TieredUntil(next.NextOffset)
	}
}
