package tier

import (
	"slices"
	"sort"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/localog"
)

// history is the local log's offsets and leader epochs at one moment.
type history struct {
	localog.Offsets
	// epochs begin at Start, unless incomplete is set.
	epochs ids.History
	// incomplete means that the log lacks the epochs of its oldest remote records.
	incomplete bool
}

func (l *Log) history() history {
	for {
		epochs, offsets := l.local.Epochs(), l.local.Offsets()
		if slices.Equal(epochs, l.local.Epochs()) {
			return newHistory(offsets, epochs)
		}
	}
}

func newHistory(offsets localog.Offsets, epochs []localog.EpochStart) history {
	h := history{Offsets: offsets}
	for _, e := range epochs {
		h.epochs = append(h.epochs, ids.EpochStart(e))
	}
	switch {
	case len(epochs) > 0 && epochs[0].Offset <= h.Start:
	case h.Start < h.LocalStart:
		h.incomplete = true
	// Local offsets before the first epoch hold nothing, or batches from before epochs existed. As in the
	// sidecar, they count as epoch 0.
	case len(epochs) > 0 && epochs[0].Epoch == 0:
		h.epochs[0].Offset = h.Start
	default:
		h.epochs = slices.Insert(h.epochs, 0, ids.EpochStart{Offset: h.Start})
	}
	return h
}

func (h history) epochAt(offset int64) int32 {
	epoch, _ := h.epochs.At(offset)
	return epoch
}

// has reports whether the log has committed an offset in this epoch, and not deleted it.
func (h history) has(offset int64, epoch int32) bool {
	return h.Start <= offset && offset < h.HighWatermark && h.epochAt(offset) == epoch
}

// segment is a local segment that is committed.
type segment struct {
	localog.SegmentInfo
	// It stands for the offsets from from up to until. That leaves out deleted records, and takes in any gap before
	// the next segment, so that the bucket has no holes.
	from, until int64
}

// snapshot is a history with the local segments.
type snapshot struct {
	history
	committed  []segment
	localBytes int64
	// committedBytes leaves out each segment that has a record which may still be lost.
	committedBytes int64
}

func (l *Log) snapshot() snapshot {
	// The committed segments are listed first. If a truncation follows, localog.Log.ReleaseSegment refuses them.
	committed, all := l.local.CommittedSegments(), l.local.Segments()
	s := snapshot{history: l.history()}
	for _, info := range all {
		s.localBytes += info.Size
		if info.NextOffset <= s.HighWatermark {
			s.committedBytes += info.Size
		}
	}
	for _, info := range committed {
		next := sort.Search(len(all), func(i int) bool { return all[i].BaseOffset > info.BaseOffset })
		if next == len(all) {
			break
		}
		if until := all[next].BaseOffset; s.LocalStart < until && until <= s.HighWatermark {
			s.committed = append(s.committed, segment{info, max(info.BaseOffset, s.LocalStart), until})
		}
	}
	return s
}
