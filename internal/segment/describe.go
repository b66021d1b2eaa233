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

// describe checks the caller's metadata against the scan of the log, and combines them into a manifest. The
// manifest does not yet say where anything is stored. describe also returns the indexes to store.
func describe(id ids.SegmentID, src *Source, seen *scan) (*Manifest, []Index, error) {
	given := src.Metadata
	m := &Manifest{
		Topic: id.Topic, TopicID: id.TopicID, Partition: id.Number, ID: id.ID, Owner: OwnerCaller,
		MaxTimestampMs: cmp.Or(given.MaxTimestampMs, seen.maxTimestamp), BrokerID: given.BrokerId,
		EventTimestampMs: cmp.Or(given.EventTimestampMs, time.Now().UnixMilli()),
		Size:             given.SegmentSizeInBytes, CustomMetadata: given.CustomMetadata, MaxBatchBytes: seen.maxBatchBytes,
	}
	if seen.transactions.Len() <= maxManifestTransactions {
		m.Transactions = seen.transactions.Summary()
	}
	if src.Hosted {
		m.Owner = OwnerHosted
	}
	if m.MaxTimestampMs < seen.maxTimestamp {
		return nil, nil, errkind.Invalid.Errorf("max_timestamp_ms is %d, but %s has a record dated %d", m.MaxTimestampMs, src.Name, seen.maxTimestamp)
	}
	if src.empty {
		m.StartOffset, m.EndOffset = given.StartOffset, given.EndOffset
		m.Empty, m.EndsEarly, m.ExactRange = true, true, true
	} else if err := m.describeOffsets(src, seen); err != nil {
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
	checkpoint := readCheckpoint(findIndex(indexes, pb.IndexType_INDEX_TYPE_LEADER_EPOCH))
	m.LeaderEpochs = ids.HistoryOf(given.SegmentLeaderEpochs)
	if len(m.LeaderEpochs) == 0 {
		m.LeaderEpochs = m.inferEpochs(src, seen, checkpoint)
	}
	if err := CheckRange(m.StartOffset, m.EndOffset, m.LeaderEpochs); err != nil {
		return nil, nil, errkind.Invalid.Errorf("%w", err)
	}
	m.EpochBefore = epochBefore(checkpoint, m.LeaderEpochs[0])
	return m, indexes, nil
}

// describeOffsets sets the manifest's range. Compaction can leave a range wider than the batches', but such
// a range is accepted only with evidence, because a false one would hide other segments from readers.
func (m *Manifest) describeOffsets(src *Source, seen *scan) error {
	given := src.Metadata
	next := src.nextOffset(seen.lastOffset)
	m.StartOffset, m.EndOffset = given.StartOffset, cmp.Or(given.EndOffset, max(seen.lastOffset, next-1))
	named := src.BaseOffset != nil && *src.BaseOffset == m.StartOffset
	indexed := findIndex(src.Indexes, pb.IndexType_INDEX_TYPE_OFFSET, pb.IndexType_INDEX_TYPE_OFFSET_64) != nil
	proven := named || src.BaseOffset == nil && (indexed || seen.legacy || next > 0)
	if m.StartOffset == 0 && !proven {
		m.StartOffset = seen.firstOffset
	}
	if m.StartOffset > seen.firstOffset || m.StartOffset < seen.firstOffset && !proven {
		return errkind.Invalid.Errorf("start_offset is %d, but %s begins at offset %d", m.StartOffset, src.Name, seen.firstOffset)
	}
	m.Compacted = seen.compacted || m.StartOffset < seen.firstOffset && !seen.legacy
	snapshot := findIndex(src.Indexes, pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT) != nil
	// A producer snapshot is taken where the next segment begins.
	m.ExactRange, m.EndsEarly = next > 0 || snapshot && given.EndOffset > 0, m.EndOffset > seen.lastOffset
	if m.EndOffset < seen.lastOffset || m.EndsEarly && !m.Compacted && !m.ExactRange && !src.Hosted {
		return errkind.Invalid.Errorf("end_offset is %d, but %s ends at offset %d", m.EndOffset, src.Name, seen.lastOffset)
	}
	return nil
}

// inferEpochs returns the leader epochs of a segment whose caller gave none. They normally come from the
// batches. Compaction may have removed an epoch's first batches, or all of them, so for a compacted segment
// the checkpoint is preferred if it agrees with the batches that are left.
func (m *Manifest) inferEpochs(src *Source, seen *scan, checkpoint ids.History) ids.History {
	epochs := checkpoint.Within(m.StartOffset, m.EndOffset)
	contradicts := func(e ids.EpochStart) bool {
		epoch, _ := epochs.At(e.Offset)
		return epoch != e.Epoch
	}
	switch {
	case m.Empty && len(epochs) == 0:
		epochs = ids.History{{Epoch: src.LeaderEpoch}}
	case m.Empty:
	case len(epochs) == 0 || !m.Compacted && !m.EndsEarly || slices.ContainsFunc(seen.epochs, contradicts):
		epochs = seen.epochs
	}
	epochs[0].Offset = m.StartOffset
	return epochs
}

// CheckRange refuses offsets and leader epochs that no segment can have.
func CheckRange(start, end int64, epochs ids.History) error {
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

// readCheckpoint returns nil for a leader-epoch checkpoint that does not parse.
// That is no error, since an index is the caller's own, and is stored unchanged.
func readCheckpoint(checkpoint *io.SectionReader) ids.History {
	if checkpoint == nil || checkpoint.Size() > MaxCheckpointBytes {
		return nil
	}
	text := make([]byte, checkpoint.Size())
	if n, _ := checkpoint.ReadAt(text, 0); n < len(text) {
		return nil
	}
	history, _ := kafkafile.ParseEpochs(text)
	return history
}

// epochBefore finds in a checkpoint the last epoch with records before first.
func epochBefore(history ids.History, first ids.EpochStart) *EpochEnd {
	i := slices.IndexFunc(history, func(e ids.EpochStart) bool { return e.Epoch == first.Epoch && e.Offset <= first.Offset })
	for before := i - 1; before >= 0; before-- {
		if history[before].Offset < history[i].Offset {
			return &EpochEnd{history[before].Epoch, history[i].Offset}
		}
	}
	return nil
}
