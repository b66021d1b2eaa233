package index

import "sort"

// blockEntries is how many entries one step of a search reads.
const blockEntries = 64

// Query selects the last entry whose key, or value, is at most Target.
type Query struct {
	Target  int64
	ByValue bool
	// Low and High estimate the least and the greatest value in the column searched. They affect only speed.
	Low, High int64
}

func (q Query) column(e Entry) int64 {
	if q.ByValue {
		return e.Value
	}
	return e.Key
}

// Admits reports whether the entry is at most the target.
func (q Query) Admits(e Entry) bool { return q.column(e) <= q.Target }

// count returns how many of the entries are at most the target.
func (q Query) count(entries []Entry) int {
	return sort.Search(len(entries), func(i int) bool { return !q.Admits(entries[i]) })
}

// Floor returns the entry that q selects and its number, which is -1 if there is none.
//
// This is an interpolation search. Logs grow evenly, so it usually ends in a read or two at any size. Every third step
// bisects instead, which bounds the worst case.
func (x *Index) Floor(q Query) (n int64, e Entry, err error) {
	stored, pending := x.view()
	if i := q.count(pending); i > 0 {
		return stored + int64(i) - 1, pending[i-1], nil
	}
	if len(pending) > 0 {
		q.High = q.column(pending[0])
	}
	var buffer [blockEntries]Entry
	n = -1
	for low, high, step := int64(0), stored, 1; low < high; step++ {
		share := 0.5
		if span := float64(q.High) - float64(q.Low); step%3 != 0 && span > 0 {
			share = min(max((float64(q.Target)-float64(q.Low))/span, 0), 1)
		}
		block := buffer[:min(blockEntries, high-low)]
		size := int64(len(block))
		first := min(max(low+int64(share*float64(high-low))-size/2, low), high-size)
		if err := x.Read(x.file, x.base, first, block); err != nil {
			return -1, Entry{}, err
		}
		i := q.count(block)
		if i == 0 {
			high, q.High = first, q.column(block[0])
			continue
		}
		n, e = first+int64(i)-1, block[i-1]
		if i < len(block) {
			break
		}
		low, q.Low = n+1, q.column(e)
	}
	return n, e, nil
}
