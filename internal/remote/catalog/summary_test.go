package catalog

import (
	"encoding/json"
	"math"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/txn"
)

func fullManifest() *segment.Manifest {
	return &segment.Manifest{
		Topic: "t", TopicID: ids.ID{1}, ID: ids.ID{2}, Owner: segment.OwnerHosted, StartOffset: 1 << 61, EndOffset: 1 << 62,
		MaxTimestampMs: math.MaxInt64, BrokerID: math.MaxInt32, EventTimestampMs: math.MaxInt64, Size: 1 << 40,
		LeaderEpochs: ids.History{{Epoch: math.MaxInt32, Offset: 1 << 61}}, CustomMetadata: []byte("custom"),
		EpochBefore: &segment.EpochEnd{Epoch: 7, Offset: 1 << 60}, MaxBatchBytes: 1 << 30,
		Compacted: true, ExactRange: true, EndsEarly: true, Transactions: new(txn.Summary),
	}
}

func TestASummaryGivesTheRecordThatTheManifestWould(t *testing.T) {
	m := fullManifest()
	want := RecordOf(m)
	text, err := json.Marshal(entryOf(want))
	require.NoError(t, err)
	var entry summaryEntry
	require.NoError(t, json.Unmarshal(text, &entry))
	require.Less(t, len(text), entry.bytes())
	got := entry.record(m.SegmentID().Partition)
	require.True(t, proto.Equal(want.Metadata, got.Metadata))
	got.Metadata = want.Metadata
	require.Equal(t, want, got)
}

func FuzzSummary(f *testing.F) {
	seed, _ := json.Marshal(storedSummary{[]summaryEntry{entryOf(RecordOf(fullManifest()))}})
	f.Add(seed)
	encoder, _ := zstd.NewWriter(nil)
	f.Fuzz(func(t *testing.T, content []byte) {
		_, _ = decodeSummary("raw", content)
		text, err := SummaryFormat.Encode(json.RawMessage(content))
		if err != nil {
			return
		}
		entries, _ := decodeSummary("sealed", encoder.EncodeAll(text, nil))
		for _, e := range entries {
			require.LessOrEqual(t, e.StartOffset, e.EndOffset)
			require.NotEmpty(t, e.Epochs)
		}
	})
}
