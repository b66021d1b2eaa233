package segment

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/kafkafile"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// MaxCheckpointBytes is the largest leader-epoch checkpoint that is parsed.
const MaxCheckpointBytes = 4 << 20

// Index is an index to be stored.
type Index struct {
	Type pb.IndexType
	Data *io.SectionReader
}

// Source is a segment to be uploaded.
type Source struct {
	// Name says where the log comes from, in errors.
	Name string
	// Metadata needs the id and the size. What it leaves at zero is worked out
	// from the log, and the rest is checked against it.
	Metadata *pb.RemoteLogSegmentMetadata
	Hosted   bool
	// Either File or Stream has the log.
	File   io.ReaderAt
	Stream io.Reader
	// Unchanged, if set, is asked once the log has been read, and again before
	// the data is made an object.
	Unchanged func() error
	// BaseOffset is the offset in the file's name, if it has one.
	BaseOffset *int64
	Indexes    []Index
	// IndexesAt, if set, returns more indexes once the end offset is known.
	IndexesAt func(endOffset int64) ([]Index, error)
}

// Check refuses what is plainly wrong before anything is read or written.
func (s *Source) Check() (ids.SegmentID, error) {
	m := s.Metadata
	id, err := ids.ParseSegmentID(m.GetRemoteLogSegmentId())
	switch {
	case err != nil:
		return id, err
	case m.SegmentSizeInBytes < 1 || m.SegmentSizeInBytes > MaxBytes:
		return id, errkind.Invalid.Errorf("segment_size_in_bytes %d: want 1 to %d", m.SegmentSizeInBytes, MaxBytes)
	case len(m.CustomMetadata) > maxCustomMetadataBytes:
		return id, errkind.Invalid.Errorf("custom_metadata has %d bytes, and the limit is %d", len(m.CustomMetadata), maxCustomMetadataBytes)
	case m.StartOffset < 0 || m.EndOffset < 0 || m.EndOffset != 0 && m.EndOffset < m.StartOffset:
		return id, errkind.Invalid.Errorf("start_offset %d and end_offset %d: want 0 or more, in that order", m.StartOffset, m.EndOffset)
	}
	var total int64
	for i, index := range s.Indexes {
		if err := CheckIndexType(index.Type); err != nil {
			return id, err
		}
		if findIndex(s.Indexes[:i], index.Type) != nil {
			return id, errkind.Invalid.Errorf("indexes: %v is given twice", index.Type)
		}
		if total += index.Data.Size(); total > MaxIndexesBytes {
			return id, errkind.Invalid.Errorf("indexes: the limit is %d bytes in all", MaxIndexesBytes)
		}
	}
	return id, nil
}

func findIndex(indexes []Index, kinds ...pb.IndexType) *io.SectionReader {
	if i := slices.IndexFunc(indexes, func(index Index) bool { return slices.Contains(kinds, index.Type) }); i >= 0 {
		return indexes[i].Data
	}
	return nil
}

// describe joins what the caller said with what the log showed, and returns a
// manifest that lacks only the stored places, with the indexes to store.
func describe(id ids.SegmentID, src *Source, seen *scan) (*Manifest, []Index, error) {
	given := src.Metadata
	m := &Manifest{
		Topic: id.Topic, TopicID: id.TopicID, Partition: id.Number, ID: id.ID, Owner: OwnerCaller,
		MaxTimestampMs: cmp.Or(given.MaxTimestampMs, seen.maxTimestamp), BrokerID: given.BrokerId,
		EventTimestampMs: cmp.Or(given.EventTimestampMs, time.Now().UnixMilli()),
		Size:             given.SegmentSizeInBytes, CustomMetadata: given.CustomMetadata, MaxBatchBytes: seen.maxBatchBytes,
	}
	if src.Hosted {
		m.Owner = OwnerHosted
	}
	if m.MaxTimestampMs < seen.maxTimestamp {
		return nil, nil, errkind.Invalid.Errorf("max_timestamp_ms is %d, but %s has a record dated %d", m.MaxTimestampMs, src.Name, seen.maxTimestamp)
	}
	if err := m.describeOffsets(src, seen); err != nil {
		return nil, nil, err
	}
	indexes := src.Indexes
	if src.IndexesAt != nil {
		more, err := src.IndexesAt(m.EndOffset)
		if err != nil {
			return nil, nil, err
		}
		indexes = slices.Concat(indexes, more)
	}
	aborts := findIndex(indexes, pb.IndexType_INDEX_TYPE_TRANSACTION)
	m.TxnIdxEmpty = aborts == nil || aborts.Size() == 0
	m.EpochBefore = epochBefore(findIndex(indexes, pb.IndexType_INDEX_TYPE_LEADER_EPOCH), m.LeaderEpochs[0])
	return m, indexes, nil
}

// describeOffsets accepts a range wider than the batches', as compaction leaves,
// only with evidence: a false one would hide other segments from readers.
func (m *Manifest) describeOffsets(src *Source, seen *scan) error {
	given := src.Metadata
	m.StartOffset, m.EndOffset = given.StartOffset, cmp.Or(given.EndOffset, seen.lastOffset)
	named := src.BaseOffset != nil && *src.BaseOffset == m.StartOffset
	indexed := findIndex(src.Indexes, pb.IndexType_INDEX_TYPE_OFFSET, pb.IndexType_INDEX_TYPE_OFFSET_64) != nil
	proven := named || src.BaseOffset == nil && (indexed || seen.legacy)
	if m.StartOffset == 0 && !proven {
		m.StartOffset = seen.firstOffset
	}
	if m.StartOffset > seen.firstOffset || m.StartOffset < seen.firstOffset && !proven {
		return errkind.Invalid.Errorf("start_offset is %d, but %s begins at offset %d", m.StartOffset, src.Name, seen.firstOffset)
	}
	m.Compacted = seen.compacted || m.StartOffset < seen.firstOffset && !seen.legacy
	snapshot := findIndex(src.Indexes, pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT) != nil
	if m.EndOffset < seen.lastOffset || m.EndOffset > seen.lastOffset && !m.Compacted && !snapshot && !src.Hosted {
		return errkind.Invalid.Errorf("end_offset is %d, but %s ends at offset %d", m.EndOffset, src.Name, seen.lastOffset)
	}
	if m.LeaderEpochs = ids.HistoryOf(given.SegmentLeaderEpochs); len(m.LeaderEpochs) == 0 {
		m.LeaderEpochs = seen.epochs
		m.LeaderEpochs[0].Offset = m.StartOffset
	}
	if err := checkRange(m.StartOffset, m.EndOffset, m.LeaderEpochs); err != nil {
		return errkind.Invalid.Errorf("%w", err)
	}
	return nil
}

func checkRange(start, end int64, epochs ids.History) error {
	switch {
	case start < 0 || end < start || end == math.MaxInt64:
		return fmt.Errorf("start_offset %d and end_offset %d are not a range of offsets", start, end)
	case len(epochs) == 0 || len(epochs) > maxEpochs:
		return fmt.Errorf("segment_leader_epochs: want 1 to %d epochs", maxEpochs)
	case !epochs.Ascends() || epochs[0].Offset > end || epochs[len(epochs)-1].Offset > end+1:
		return fmt.Errorf("segment_leader_epochs: want epochs of 0 or more whose offsets ascend within %d to %d", start, end)
	}
	return nil
}

// epochBefore finds in a checkpoint the last epoch with records before first.
// The checkpoint is the caller's own, so one that does not parse is no error.
func epochBefore(checkpoint *io.SectionReader, first ids.EpochStart) *EpochEnd {
	if checkpoint == nil || checkpoint.Size() > MaxCheckpointBytes {
		return nil
	}
	text := make([]byte, checkpoint.Size())
	if n, _ := checkpoint.ReadAt(text, 0); n < len(text) {
		return nil
	}
	history, _ := kafkafile.ParseEpochs(text)
	i := slices.IndexFunc(history, func(e ids.EpochStart) bool { return e.Epoch == first.Epoch && e.Offset <= first.Offset })
	for before := i - 1; before >= 0; before-- {
		if history[before].Offset < history[i].Offset {
			return &EpochEnd{history[before].Epoch, history[i].Offset}
		}
	}
	return nil
}
