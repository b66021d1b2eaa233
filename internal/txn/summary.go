// Package txn summarizes the transactions in a run, which is a range of consecutive batches of a log. From
// the summaries, a read_committed reader learns how each transaction ended without reading ahead for its
// marker. The package does no I/O.
package txn

import (
	"cmp"
	"encoding/binary"
	"maps"
	"slices"

	"github.com/tiercel/tiercel/localog/batch"
)

// Aborted is a transaction that ended with an abort marker.
type Aborted struct {
	ProducerID int64 `json:"producer_id"`
	// FirstOffset is the offset of its first batch in the run, or of its marker if the run has no such
	// batch.
	FirstOffset  int64 `json:"first_offset"`
	MarkerOffset int64 `json:"marker_offset"`
	// Leading is true for a producer's first marker in the run. Its transaction may have begun before the run.
	Leading bool `json:"leading,omitempty"`
}

// Open is a transaction that has no marker yet.
type Open struct {
	ProducerID  int64 `json:"producer_id"`
	FirstOffset int64 `json:"first_offset"`
}

// Summary describes the transactions in a run of batches.
type Summary struct {
	Aborted []Aborted `json:"aborted,omitempty"`
	// Open has the transactions that are open at the run's end, by producer id.
	Open []Open `json:"open,omitempty"`
	// Ended has the ids of the producers with a marker in the run, ascending.
	Ended []int64 `json:"ended,omitempty"`
	// Global is true if the summary comes from a broker that saw the whole log. Open then includes
	// transactions with no batch in the run, a FirstOffset may lie before the run, and Ended and Leading
	// are not needed.
	Global bool `json:"-"`
}

// Len is the number of entries. It is 0 for a run with no transactions.
func (s *Summary) Len() int { return len(s.Aborted) + len(s.Open) + len(s.Ended) }

// Outcome reports whether a producer's transaction, which was open just before an offset in the run, ends
// in the run. If it does, abort is nil for a commit.
func (s *Summary) Outcome(producerID, offset int64) (ended bool, abort *Aborted) {
	for i, a := range s.Aborted {
		if a.ProducerID == producerID && a.MarkerOffset >= offset && (a.Leading || a.FirstOffset < offset) {
			return true, &s.Aborted[i]
		}
	}
	i, isOpen := slices.BinarySearchFunc(s.Open, producerID, func(o Open, id int64) int { return cmp.Compare(o.ProducerID, id) })
	if isOpen && s.Open[i].FirstOffset < offset {
		return false, nil
	}
	_, hasMarker := slices.BinarySearch(s.Ended, producerID)
	return hasMarker || s.Global, nil
}

// Advance updates a set of open transactions, which maps producer ids to first offsets. On entry it has
// those that are open just before an offset in the run, and on return those that are open at the run's end.
func (s *Summary) Advance(open map[int64]int64, offset int64) {
	maps.DeleteFunc(open, func(producerID, _ int64) bool {
		ended, _ := s.Outcome(producerID, offset)
		return ended
	})
	for _, o := range s.Open {
		if _, earlier := open[o.ProducerID]; !earlier {
			open[o.ProducerID] = o.FirstOffset
		}
	}
}

// MarkerBytes is how many bytes after a control batch's header are needed to read its marker's type.
const MarkerBytes = 32

// Builder makes a summary from batches. The zero value is ready.
type Builder struct {
	aborted []Aborted
	open    map[int64]int64
	ended   map[int64]bool
}

// Add takes the next batch. For a control batch, records has what follows its
// header, or at least MarkerBytes of that.
func (b *Builder) Add(h batch.Header, records []byte) {
	// Compaction leaves batches with no records, which neither begin nor end a transaction.
	if !h.IsTransactional() || h.Count == 0 {
		return
	}
	if b.open == nil {
		b.open, b.ended = map[int64]int64{}, map[int64]bool{}
	}
	first, begun := b.open[h.ProducerID]
	if !begun {
		first = h.BaseOffset
	}
	if !h.IsControl() {
		b.open[h.ProducerID] = first
		return
	}
	kind := markerType(records)
	if kind != abortMarker && kind != commitMarker {
		return
	}
	if leading := !b.ended[h.ProducerID]; kind == abortMarker && (begun || leading) {
		b.aborted = append(b.aborted, Aborted{h.ProducerID, first, h.LastOffset(), leading})
	}
	delete(b.open, h.ProducerID)
	b.ended[h.ProducerID] = true
}

// Len is the number of entries that the summary has so far.
func (b *Builder) Len() int { return len(b.aborted) + len(b.open) + len(b.ended) }

// Summary describes the batches so far.
func (b *Builder) Summary() *Summary {
	s := &Summary{Aborted: slices.Clip(b.aborted), Ended: slices.Sorted(maps.Keys(b.ended))}
	for _, producerID := range slices.Sorted(maps.Keys(b.open)) {
		s.Open = append(s.Open, Open{producerID, b.open[producerID]})
	}
	return s
}

const (
	abortMarker  = 0
	commitMarker = 1
)

// markerType reads the key of a control record: a version and a type. It returns -1 if there is none.
func markerType(record []byte) int {
	// Before the key come the length, one byte of attributes, two deltas and the key's length.
	var keyLength int64
	for range 5 {
		var width int
		keyLength, width = binary.Varint(record)
		if width <= 0 {
			return -1
		}
		record = record[width:]
	}
	if keyLength < 4 || len(record) < 4 {
		return -1
	}
	return int(binary.BigEndian.Uint16(record[2:]))
}
