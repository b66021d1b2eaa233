package catalog

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"strings"

	"github.com/klauspost/compress/zstd"

	"github.com/tiercel/tiercel/internal/envelope"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/metadata"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/store"
)

// A partition's summary is one object with the records of its segments. It saves
// reading their manifests, and nothing else: listings still decide what exists, and
// a reader checks each record against the manifest when it opens the segment. So a
// summary that is missing, stale or damaged costs only time.

// SummaryFormat is the format of a partition's summary, before it is compressed with zstd.
var SummaryFormat = envelope.Format{Name: "partition summary", Version: 1, MaxBytes: 16 << 20}

const (
	// SummaryPrefix holds all summaries. No topic can have this name.
	SummaryPrefix = "!summary/"
	summaryName   = "summary.json.zst"
	// minSummarySegments is the fewest segments for which a summary is worth its requests.
	minSummarySegments = 32
	// maxSummaryBytes limits the estimated size of the entries, and leaves room within the format's limit.
	maxSummaryBytes = 12 << 20
)

func summaryKey(p ids.Partition) string {
	return SummaryPrefix + p.Prefix() + summaryName
}

// ParseSummaryKey returns the partition whose summary is at a key.
func ParseSummaryKey(key string) (ids.Partition, bool) {
	dir := strings.TrimSuffix(strings.TrimPrefix(key, SummaryPrefix), summaryName)
	id, ok := ids.ParseDir(dir + ids.ID{1}.String() + "/")
	return id.Partition, ok && summaryKey(id.Partition) == key
}

type storedSummary struct {
	Segments []summaryEntry `json:"segments"`
}

// summaryEntry has the manifest's fields that the metadata store keeps.
type summaryEntry struct {
	ID               ids.ID            `json:"id"`
	StartOffset      int64             `json:"start"`
	EndOffset        int64             `json:"end"`
	MaxTimestampMs   int64             `json:"max_ms"`
	EventTimestampMs int64             `json:"event_ms"`
	BrokerID         int32             `json:"broker,omitempty"`
	Epochs           map[int32]int64   `json:"epochs"`
	EpochBefore      *segment.EpochEnd `json:"epoch_before,omitempty"`
	Size             int64             `json:"size"`
	MaxBatchBytes    int64             `json:"max_batch"`
	CustomMetadata   []byte            `json:"custom,omitempty"`
	HasTxnIndex      bool              `json:"txn_index,omitempty"`
	Hosted           bool              `json:"hosted,omitempty"`
	Compacted        bool              `json:"compacted,omitempty"`
	ExactRange       bool              `json:"exact_range,omitempty"`
	EndsEarly        bool              `json:"ends_early,omitempty"`
	NoTransactions   bool              `json:"no_txn,omitempty"`
	Outline          []byte            `json:"txn_outline,omitempty"`
}

func entryOf(s metadata.Segment) summaryEntry {
	m := s.Metadata
	e := summaryEntry{
		ID: IDOf(s).ID, StartOffset: m.StartOffset, EndOffset: m.EndOffset, MaxTimestampMs: m.MaxTimestampMs,
		EventTimestampMs: m.EventTimestampMs, BrokerID: m.BrokerId, Epochs: m.SegmentLeaderEpochs, Size: m.SegmentSizeInBytes,
		MaxBatchBytes: s.MaxBatchBytes, CustomMetadata: m.CustomMetadata, HasTxnIndex: !m.TxnIdxEmpty, Hosted: s.Hosted,
		Compacted: s.Compacted, ExactRange: s.ExactRange, EndsEarly: s.EndsEarly, NoTransactions: s.NoTransactions,
		Outline: []byte(s.TransactionOutline),
	}
	if s.EpochBeforeEnd > 0 {
		e.EpochBefore = &segment.EpochEnd{Epoch: s.EpochBefore, Offset: s.EpochBeforeEnd}
	}
	return e
}

// bytes is an upper bound on the size of the entry's JSON.
func (e summaryEntry) bytes() int {
	return 440 + 36*len(e.Epochs) + 2*(len(e.CustomMetadata)+len(e.Outline))
}

func (e summaryEntry) record(p ids.Partition) metadata.Segment {
	s := metadata.Segment{
		Metadata: &pb.RemoteLogSegmentMetadata{
			RemoteLogSegmentId: ids.SegmentID{Partition: p, ID: e.ID}.Proto(), StartOffset: e.StartOffset, EndOffset: e.EndOffset,
			MaxTimestampMs: e.MaxTimestampMs, EventTimestampMs: e.EventTimestampMs, BrokerId: e.BrokerID,
			SegmentLeaderEpochs: e.Epochs, SegmentSizeInBytes: e.Size, CustomMetadata: e.CustomMetadata,
			TxnIdxEmpty: !e.HasTxnIndex, State: metadata.CopyFinished,
		},
		MaxBatchBytes: e.MaxBatchBytes, Hosted: e.Hosted, Compacted: e.Compacted, ExactRange: e.ExactRange,
		EndsEarly: e.EndsEarly, NoTransactions: e.NoTransactions, TransactionOutline: string(e.Outline),
	}
	if e.EpochBefore != nil {
		s.EpochBefore, s.EpochBeforeEnd = e.EpochBefore.Epoch, e.EpochBefore.Offset
	}
	return s
}

// readSummary returns no entries for a summary that is missing or unusable.
func (c *Catalog) readSummary(ctx context.Context, p ids.Partition) (map[ids.ID]summaryEntry, error) {
	key := summaryKey(p)
	body, err := c.bucket.Get(ctx, store.GetRequest{Key: key})
	if errors.Is(err, store.ErrNotFound) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer body.Close()
	compressed, err := io.ReadAll(io.LimitReader(body, SummaryFormat.MaxBytes))
	if err != nil {
		return nil, err
	}
	entries, err := decodeSummary(key, compressed)
	if err != nil {
		c.options.Log.Warn("a partition's summary is unusable, so its manifests are read", "error", err)
	}
	return entries, nil
}

func decodeSummary(key string, compressed []byte) (map[ids.ID]summaryEntry, error) {
	decoder, err := zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(uint64(SummaryFormat.MaxBytes)))
	if err != nil {
		return nil, err
	}
	defer decoder.Close()
	text, err := decoder.DecodeAll(compressed, nil)
	if err != nil {
		return nil, fmt.Errorf("%s is damaged: %w", key, err)
	}
	var summary storedSummary
	if err := SummaryFormat.Decode(key, text, &summary); err != nil {
		return nil, err
	}
	entries := make(map[ids.ID]summaryEntry, len(summary.Segments))
	for _, e := range summary.Segments {
		if segment.CheckRange(e.StartOffset, e.EndOffset, ids.HistoryOf(e.Epochs)) == nil {
			entries[e.ID] = e
		}
	}
	return entries, nil
}

// writeSummary replaces a partition's summary, or deletes it if the partition has few segments. Segments
// that do not fit are left out, so readers get those from their manifests.
func (c *Catalog) writeSummary(ctx context.Context, p ids.Partition) error {
	var summary storedSummary
	query := metadata.Query{Topic: p.Topic, TopicID: p.TopicID.String(), Partition: &p.Number}
	for size, more := 0, true; more; more = query.After != nil && size < maxSummaryBytes {
		page, err := c.meta.List(query)
		if err != nil {
			return err
		}
		for _, s := range page.Segments {
			if e := entryOf(s); s.Metadata.State == metadata.CopyFinished && size < maxSummaryBytes {
				summary.Segments, size = append(summary.Segments, e), size+e.bytes()
			}
		}
		query.After = page.Next
	}
	if len(summary.Segments) < minSummarySegments {
		return c.bucket.Delete(ctx, store.DeleteRequest{Key: summaryKey(p)})
	}
	text, err := SummaryFormat.Encode(summary)
	if err != nil {
		return err
	}
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1))
	if err != nil {
		return err
	}
	compressed := encoder.EncodeAll(text, nil)
	return c.bucket.Put(ctx, store.PutRequest{
		Key: summaryKey(p), Body: segment.InMemory(compressed), CRC32C: crc32.Checksum(compressed, crc32.MakeTable(crc32.Castagnoli)),
	})
}
