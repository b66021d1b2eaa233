package ids

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
)

// EpochStart is the first offset written in a leader epoch.
type EpochStart struct {
	Epoch  int32 `json:"epoch"`
	Offset int64 `json:"start_offset"`
}

// History is a log's leader epochs, oldest first.
type History []EpochStart

// HistoryOf orders a segment's epochs.
func HistoryOf(epochs map[int32]int64) History {
	h := make(History, 0, len(epochs))
	for _, epoch := range slices.Sorted(maps.Keys(epochs)) {
		h = append(h, EpochStart{epoch, epochs[epoch]})
	}
	return h
}

// End returns the offset at which entry i gives way to the next.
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

// ParseCheckpoint reads a leader-epoch-checkpoint file.
func ParseCheckpoint(text []byte) (History, error) {
	fields := strings.Fields(strings.TrimPrefix(string(text), "\ufeff"))
	if len(fields) == 0 {
		return nil, nil
	}
	if len(fields)%2 != 0 || fields[0] != "0" || fields[1] != strconv.Itoa(len(fields)/2-1) {
		return nil, fmt.Errorf("want version 0, a count, and that many lines of an epoch and an offset")
	}
	var h History
	for pair := range slices.Chunk(fields[2:], 2) {
		epoch, epochErr := strconv.ParseInt(pair[0], 10, 32)
		offset, offsetErr := strconv.ParseInt(pair[1], 10, 64)
		if epochErr != nil || offsetErr != nil {
			return nil, fmt.Errorf("%.60q is not an epoch and an offset", strings.Join(pair, " "))
		}
		h = append(h, EpochStart{int32(epoch), offset})
	}
	if !h.Ascends() {
		return nil, fmt.Errorf("its epochs and offsets do not ascend")
	}
	return h, nil
}

// Checkpoint returns the text of a leader-epoch-checkpoint file.
func (h History) Checkpoint() []byte {
	text := fmt.Appendf(nil, "0\n%d\n", len(h))
	for _, e := range h {
		text = fmt.Appendf(text, "%d %d\n", e.Epoch, e.Offset)
	}
	return text
}
