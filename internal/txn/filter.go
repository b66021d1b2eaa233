package txn

import (
	"slices"

	"github.com/tiercel/tiercel/localog/batch"
)

// Filter does what a read_committed client does with the aborted transactions of a reply. It
// has, by producer, the first offsets of those whose markers it has not yet seen.
type Filter map[int64][]int64

// Add takes an aborted transaction, no later than its first batch.
func (f Filter) Add(producerID, firstOffset int64) {
	f[producerID] = append(f[producerID], firstOffset)
	slices.Sort(f[producerID])
}

// Hides takes each batch in turn, and reports whether it is a marker or was aborted.
func (f Filter) Hides(h batch.Header) bool {
	starts := f[h.ProducerID]
	aborted := h.IsTransactional() && len(starts) > 0 && starts[0] <= h.LastOffset()
	if aborted && h.IsControl() && h.Count > 0 {
		f[h.ProducerID] = starts[1:]
	}
	return aborted || h.IsControl()
}
