package segment

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/tiercel/tiercel/internal/envelope"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/internal/keyring"
	"github.com/tiercel/tiercel/internal/txn"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/store"
)

// Limits of the format.
const (
	MaxBytes        int64 = 1 << 40
	MaxIndexesBytes int64 = 64 << 30
	// ChunkBytes is the size of a chunk before compression and encryption, and the most that a reader
	// accepts.
	ChunkBytes             = 1 << 20
	pageChunks             = 1024
	maxCustomMetadataBytes = 64 << 10
	maxEpochs              = 100_000
)

// Format covers the manifest and everything that it points to.
var Format = envelope.Format{Name: "segment manifest", Version: 1, MaxBytes: 16 << 20}

// The values of a manifest's Owner, which says who may delete the segment.
const (
	OwnerCaller = "caller"
	OwnerHosted = "hosted"
)

// Manifest describes a stored segment. It does not change once written.
type Manifest struct {
	Topic     string `json:"topic"`
	TopicID   ids.ID `json:"topic_id"`
	Partition int32  `json:"partition"`
	ID        ids.ID `json:"id"`
	Owner     string `json:"owner"`

	StartOffset      int64       `json:"start_offset"`
	EndOffset        int64       `json:"end_offset"`
	MaxTimestampMs   int64       `json:"max_timestamp_ms"`
	BrokerID         int32       `json:"broker_id"`
	EventTimestampMs int64       `json:"event_timestamp_ms"`
	LeaderEpochs     ids.History `json:"leader_epochs"`
	Size             int64       `json:"segment_size_in_bytes"`
	CustomMetadata   []byte      `json:"custom_metadata,omitempty"`
	TxnIdxEmpty      bool        `json:"txn_idx_empty"`

	// EpochBefore is known when a leader-epoch checkpoint was handed in.
	EpochBefore   *EpochEnd `json:"epoch_before,omitempty"`
	MaxBatchBytes int64     `json:"max_batch_bytes"`
	// Compacted is true if some offsets in the range have no record.
	Compacted bool `json:"compacted,omitempty"`
	// ExactRange is true if the next segment of the log is known to begin at EndOffset + 1.
	ExactRange bool `json:"exact_range,omitempty"`
	// EndsEarly is true if compaction has removed the batches at the end of the range.
	EndsEarly bool `json:"ends_early,omitempty"`
	// Empty is true if the log file had no bytes. Size and the stored log are then
	// those of a batch with no records, since older releases refuse a size of 0.
	Empty bool `json:"empty,omitempty"`
	// Transactions is nil if there were too many, or if an older release made the copy.
	Transactions *txn.Summary `json:"transactions,omitempty"`
	// Digest identifies the content, so that two copies can be compared even if they are compressed or
	// encrypted differently.
	Digest []byte `json:"digest"`

	Layout
	DataBytes    int64         `json:"data_object_bytes"`
	IndexesBytes int64         `json:"indexes_object_bytes"`
	Indexes      []StoredIndex `json:"indexes"`
	Pages        []PageRef     `json:"pages"`

	// Foreign is set for a segment in another plugin's format, whose manifest this one only stands for.
	Foreign *Foreign `json:"-"`
}

// Layout says how one copy of a segment is split into chunks, compressed and encrypted.
type Layout struct {
	// CopyID differs between two copies under one segment id.
	CopyID      ids.ID           `json:"copy_id"`
	ChunkBytes  int64            `json:"chunk_bytes"`
	PageChunks  int64            `json:"page_chunks"`
	Compression string           `json:"compression"`
	Encryption  *keyring.Wrapped `json:"encryption,omitempty"`
}

// EpochEnd names the leader epoch before a segment's first, and the offset at which that epoch ended.
type EpochEnd struct {
	Epoch  int32 `json:"epoch"`
	Offset int64 `json:"end_offset"`
}

// Block is a chunk as it is stored.
type Block struct {
	Position   int64  `json:"position"`
	Size       int64  `json:"size"`
	CRC32C     uint32 `json:"crc32c"`
	Compressed bool   `json:"compressed,omitempty"`
}

// StoredIndex locates an index in the indexes object.
type StoredIndex struct {
	Type   string  `json:"type"`
	Size   int64   `json:"size"`
	Blocks []Block `json:"blocks"`
}

// PageRef locates a page of the chunk table, and repeats its first entry's keys.
type PageRef struct {
	Block
	NextOffset         int64 `json:"next_offset"`
	MaxTimestampBefore int64 `json:"max_timestamp_before"`
}

// IndexNames are the stored names of the index types, which are also their
// files' suffixes or names.
var IndexNames = map[pb.IndexType]string{
	pb.IndexType_INDEX_TYPE_OFFSET:            "index",
	pb.IndexType_INDEX_TYPE_TIMESTAMP:         "timeindex",
	pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT: "snapshot",
	pb.IndexType_INDEX_TYPE_TRANSACTION:       "txnindex",
	pb.IndexType_INDEX_TYPE_LEADER_EPOCH:      kafkafile.LeaderEpochs,
	pb.IndexType_INDEX_TYPE_OFFSET_64:         "index64",
	pb.IndexType_INDEX_TYPE_TIMESTAMP_64:      "timeindex64",
}

// CheckIndexType refuses a type that the format has no name for.
func CheckIndexType(kind pb.IndexType) error {
	if IndexNames[kind] == "" {
		return errkind.Invalid.Errorf("index type %v: want one of the %d INDEX_TYPE values after UNSPECIFIED", kind, len(IndexNames))
	}
	return nil
}

// ReadManifest fails with errkind.NotFound if the segment does not exist.
func ReadManifest(ctx context.Context, bucket store.Bucket, id ids.SegmentID) (*Manifest, error) {
	return ReadManifestAt(ctx, bucket, id, UnknownOffset)
}

// ReadManifestAt is ReadManifest for a caller that may know the start offset, which saves a listing of the partition
// if the segment is foreign or gone.
func ReadManifestAt(ctx context.Context, bucket store.Bucket, id ids.SegmentID, startOffset int64) (*Manifest, error) {
	m, key := new(Manifest), id.Dir()+ManifestName
	err := Format.Get(ctx, bucket, key, m)
	if overlay, ok := bucket.(Overlay); ok && errors.Is(err, store.ErrNotFound) {
		m, err = overlay.ReadForeign(ctx, id, startOffset)
	}
	if errors.Is(err, store.ErrNotFound) {
		return nil, errkind.NotFound.Errorf("segment %s does not exist", id)
	} else if err != nil {
		return nil, err
	} else if m.Foreign != nil {
		return m, nil
	}
	if err := m.check(id); err != nil {
		return nil, errkind.DataLoss.Errorf("%s is damaged: %w", key, err)
	}
	return m, nil
}

// SegmentID returns the segment's whole id.
func (m *Manifest) SegmentID() ids.SegmentID {
	return ids.SegmentID{Partition: ids.Partition{Topic: m.Topic, TopicID: m.TopicID, Number: m.Partition}, ID: m.ID}
}

// Metadata returns the segment as callers see it.
func (m *Manifest) Metadata() *pb.RemoteLogSegmentMetadata {
	epochs := make(map[int32]int64, len(m.LeaderEpochs))
	for _, e := range m.LeaderEpochs {
		epochs[e.Epoch] = e.Offset
	}
	return &pb.RemoteLogSegmentMetadata{
		RemoteLogSegmentId: m.SegmentID().Proto(), StartOffset: m.StartOffset, EndOffset: m.EndOffset,
		MaxTimestampMs: m.MaxTimestampMs, BrokerId: m.BrokerID, EventTimestampMs: m.EventTimestampMs,
		SegmentLeaderEpochs: epochs, SegmentSizeInBytes: m.FileBytes(), CustomMetadata: m.CustomMetadata, TxnIdxEmpty: m.TxnIdxEmpty,
		State: pb.RemoteLogSegmentState_REMOTE_LOG_SEGMENT_STATE_COPY_SEGMENT_FINISHED,
	}
}

// FileBytes is the size of the log file that was handed in.
func (m *Manifest) FileBytes() int64 {
	if m.Empty {
		return 0
	}
	return m.Size
}

// Chunks is the number of chunks in the log.
func (m *Manifest) Chunks() int64 { return ceilDiv(m.Size, m.ChunkBytes) }

// CheckObjects compares a listing with what the manifest promises.
func (m *Manifest) CheckObjects(found Objects) error {
	return cmp.Or(m.CheckObject(found, DataName), m.CheckObject(found, IndexesName))
}

// CheckObject returns a DataLoss error unless a listing has the data or the indexes, with the size that they should have.
func (m *Manifest) CheckObject(found Objects, name string) error {
	want := m.DataBytes
	if name == IndexesName {
		want = m.IndexesBytes
	}
	if object, ok := found.ByName[name]; !ok {
		return errkind.DataLoss.Errorf("%s is missing", m.Key(name))
	} else if object.Size != want {
		return errkind.DataLoss.Errorf("%s has %d bytes, and its manifest says %d", m.Key(name), object.Size, want)
	}
	return nil
}

// check validates every number that a reader uses as an index or as the size of an allocation.
func (m *Manifest) check(id ids.SegmentID) error {
	switch {
	case m.SegmentID() != id:
		return errors.New("it describes another segment")
	case m.Owner != OwnerCaller && m.Owner != OwnerHosted:
		return fmt.Errorf("unknown owner %.40q", m.Owner)
	case m.Compression != CompressionNone && m.Compression != CompressionZstd:
		return fmt.Errorf("unknown compression %.40q", m.Compression)
	case m.Size < 1 || m.Size > MaxBytes || m.MaxBatchBytes < 1 || m.MaxBatchBytes > m.Size:
		return fmt.Errorf("size %d with batches of up to %d bytes", m.Size, m.MaxBatchBytes)
	case m.ChunkBytes < batch.HeaderSize || m.ChunkBytes > ChunkBytes || m.PageChunks < 1 || m.PageChunks > pageChunks:
		return fmt.Errorf("chunks of %d bytes in pages of %d", m.ChunkBytes, m.PageChunks)
	case int64(len(m.Pages)) != ceilDiv(m.Chunks(), m.PageChunks):
		return fmt.Errorf("%d pages for %d chunks", len(m.Pages), m.Chunks())
	case m.CopyID.IsZero():
		return errors.New("it has no copy_id")
	}
	if err := CheckRange(m.StartOffset, m.EndOffset, m.LeaderEpochs); err != nil {
		return err
	}
	var next int64
	follows := func(b Block) bool {
		ok := b.Position == next && b.Size > 0 && b.Size <= BufferBytes
		next += b.Size
		return ok
	}
	for _, index := range m.Indexes {
		if index.Size < 0 || index.Size > MaxIndexesBytes || int64(len(index.Blocks)) != ceilDiv(index.Size, m.ChunkBytes) {
			return fmt.Errorf("%d blocks for an index of %d bytes", len(index.Blocks), index.Size)
		}
		for _, block := range index.Blocks {
			if !follows(block) {
				return errors.New("an index block is out of place")
			}
		}
	}
	for _, page := range m.Pages {
		if !follows(page.Block) {
			return errors.New("a page of the chunk table is out of place")
		}
	}
	return nil
}

func ceilDiv(n, by int64) int64 { return (n + by - 1) / by }
