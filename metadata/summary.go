package metadata

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"slices"

	bolt "go.etcd.io/bbolt"

	"github.com/tiercel/tiercel/internal/ids"
)

// Summary sums up a partition, whatever the number of its segments.
type Summary struct {
	Partition Partition `json:"-"`
	// Records counts segments in any state; Segments and Bytes, finished ones.
	Records  int64 `json:"records"`
	Segments int64 `json:"segments"`
	Bytes    int64 `json:"bytes"`
	// Compacted is true if compaction may have left offsets between two segments:
	// some segment was compacted, and its range is not known to be exact.
	Compacted bool `json:"compacted"`
	// Epochs are in ascending order. An epoch stays listed after its segments are deleted.
	Epochs []Epoch `json:"epochs"`
	// MaxSpan is the most offsets that any segment has covered.
	MaxSpan int64 `json:"max_span"`
}

// Epoch sums up one leader epoch of a partition.
type Epoch struct {
	Epoch int32 `json:"epoch"`
	// StartOffset is the lowest offset known to belong to it.
	StartOffset int64 `json:"start_offset"`
	// HighestOffset is the highest that was ever copied.
	HighestOffset int64 `json:"highest_offset"`
	// Before is the epoch that it followed, or -1 if that is unknown.
	Before int32 `json:"before"`
	// Segments counts the finished segments with records in it.
	Segments int64 `json:"segments"`
}

// summaries holds the summaries that one transaction has changed, until it saves them.
type summaries map[Partition]*Summary

func (all summaries) load(tx *bolt.Tx, p Partition) (summary *Summary, err error) {
	if all[p] == nil {
		if all[p], err = loadSummary(tx, p); err != nil {
			return nil, err
		}
	}
	return all[p], nil
}

func (all summaries) save(tx *bolt.Tx) error {
	for p, summary := range all {
		value, err := json.Marshal(summary)
		if summary.Records == 0 && len(summary.Epochs) == 0 {
			err = tx.Bucket(partitionsBucket).Delete(p.key())
		} else if err == nil {
			err = tx.Bucket(partitionsBucket).Put(p.key(), seal(p.key(), value))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func loadSummary(tx *bolt.Tx, p Partition) (*Summary, error) {
	summary := &Summary{Partition: p}
	sealed, err := lookUp(tx, partitionsBucket, p.key())
	if sealed == nil {
		return summary, err
	}
	value, err := unseal(p.key(), sealed)
	if err == nil && json.Unmarshal(value, summary) != nil {
		err = fmt.Errorf("%w: the summary of %s-%d does not decode", ErrDamaged, p.Topic, p.Number)
	}
	return summary, err
}

// span is the part of a segment that lies in one epoch.
type span struct {
	epoch       int32
	first, last int64
}

func spansOf(s Segment) []span {
	m := s.Metadata
	if m.State != CopyFinished {
		return nil
	}
	var spans []span
	history := ids.HistoryOf(m.SegmentLeaderEpochs)
	for i, e := range history {
		first, last := max(e.Offset, m.StartOffset), min(history.End(i)-1, m.EndOffset)
		if len(spans) == 0 {
			first = m.StartOffset
		}
		if first <= last {
			spans = append(spans, span{e.Epoch, first, last})
		}
	}
	return spans
}

func (s span) key(p Partition, id string) []byte {
	return append(be.AppendUint64(epochKey(p, s.epoch), uint64(s.last)), id...)
}

func (summary *Summary) epoch(s span) *Epoch {
	i, known := slices.BinarySearchFunc(summary.Epochs, s.epoch, func(e Epoch, epoch int32) int { return cmp.Compare(e.Epoch, epoch) })
	if !known {
		summary.Epochs = slices.Insert(summary.Epochs, i, Epoch{Epoch: s.epoch, StartOffset: s.first, Before: -1})
	}
	return &summary.Epochs[i]
}

func (summary *Summary) count(s Segment, sign int64) {
	summary.Records += sign
	if s.Metadata.State == CopyFinished {
		summary.Segments += sign
		summary.Bytes += sign * s.Metadata.SegmentSizeInBytes
	}
}

func (summary *Summary) add(tx *bolt.Tx, s Segment) error {
	summary.count(s, 1)
	spans := spansOf(s)
	for i, span := range spans {
		summary.Compacted = summary.Compacted || s.Compacted && !s.ExactRange
		summary.MaxSpan = max(summary.MaxSpan, span.last-span.first+1)
		e := summary.epoch(span)
		e.Segments++
		e.StartOffset, e.HighestOffset = min(e.StartOffset, span.first), max(e.HighestOffset, span.last)
		if i > 0 {
			e.Before = spans[i-1].epoch
		} else if s.EpochBeforeEnd > 0 && s.EpochBefore < e.Epoch {
			e.Before, e.StartOffset = s.EpochBefore, min(e.StartOffset, s.EpochBeforeEnd)
		}
		key := span.key(summary.Partition, s.Metadata.RemoteLogSegmentId.Id)
		value := be.AppendUint64(be.AppendUint64(nil, uint64(span.first)), uint64(s.Metadata.StartOffset))
		if err := tx.Bucket(epochsBucket).Put(key, seal(key, value)); err != nil {
			return err
		}
	}
	return nil
}

func (summary *Summary) remove(tx *bolt.Tx, s Segment) error {
	summary.count(s, -1)
	for _, span := range spansOf(s) {
		summary.epoch(span).Segments--
		if err := tx.Bucket(epochsBucket).Delete(span.key(summary.Partition, s.Metadata.RemoteLogSegmentId.Id)); err != nil {
			return err
		}
	}
	return nil
}

// Summary returns a partition's summary, which is empty for an unknown one.
func (s *Store) Summary(p Partition) (summary *Summary, err error) {
	err = s.view(func(tx *bolt.Tx) error {
		summary, err = loadSummary(tx, p)
		return err
	})
	return summary, err
}

// Partitions returns the partitions of a topic, or for "" of all, in the order
// of List.
func (s *Store) Partitions(topic string) (partitions []Partition, err error) {
	prefix := topicKey(topic)
	err = s.view(func(tx *bolt.Tx) error {
		cursor := newCursor(tx, partitionsBucket)
		for key, _ := cursor.seek(prefix); key != nil && bytes.HasPrefix(key, prefix); key, _ = cursor.next() {
			partitions = append(partitions, parsePartitionKey(key))
		}
		return cursor.err
	})
	return partitions, err
}
