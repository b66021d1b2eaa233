package ids

import (
	"maps"
	"math"
	"slices"

	"github.com/tiercel/tiercel/internal/kafkafile"
)

// EpochStart is the first offset written in a leader epoch.
type EpochStart = kafkafile.EpochStart

// History is a log's leader epochs, oldest first.
type History []EpochStart

// HistoryOf orders a segment's epochs.
func HistoryOf(epochs map[int32]int64) History {
	h := make(History, 0, len(epochs))
	for _, epoch := range slices.Sorted(maps.Keys(epochs)) {
		h = append(h, EpochStart{Epoch: epoch, Offset: epochs[epoch]})
	}
	return h
}

// End returns the offset at which the epoch after entry i starts, or math.MaxInt64 for the last entry.
func (h History) End(i int) int64 {
	if i+1 < len(h) {
		return h[i+1].Offset
	}
	return math.MaxInt64
}

// Until returns the epochs that began at or before offset.
func (h History) Until(offset int64) History {
	n := 0
	for n < len(h) && h[n].Offset <= offset {
		n++
	}
	return h[:n:n]
}

// Ascends reports whether epochs rise and their offsets never fall.
func (h History) Ascends() bool {
	for i, e := range h {
		if e.Epoch < 0 || e.Offset < 0 || i > 0 && (e.Epoch <= h[i-1].Epoch || e.Offset < h[i-1].Offset) {
			return false
		}
	}
	return true
}

// At returns the epoch in force at an offset. Before the first epoch, ok is false.
func (h History) At(offset int64) (epoch int32, ok bool) {
	h = h.Until(offset)
	if len(h) == 0 {
		return 0, false
	}
	return h[len(h)-1].Epoch, true
}

// Within returns the epochs that overlap the offsets from first to last, with their starts raised to at least first.
func (h History) Within(first, last int64) (within History) {
	for i, e := range h {
		if start := max(e.Offset, first); start <= last && start < h.End(i) {
			within = append(within, EpochStart{Epoch: e.Epoch, Offset: start})
		}
	}
	return within
}
