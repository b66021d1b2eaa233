package kafka_test

import (
	"encoding/base64"
	"io"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
)

func smallSegments() localog.Config {
	config := localog.DefaultConfig()
	config.SegmentBytes = 1 << 20
	return config
}

func openLog(t testing.TB, dir string, config localog.Config) *localog.Log {
	t.Helper()
	log, err := localog.Open(dir, localog.Options{Config: config, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	return log
}

// randomBatches returns batches that vary in size around the index interval. Their timestamps rise on
// the whole, but also repeat and fall back.
func randomBatches(count int) (batches [][]byte) {
	source := rand.NewChaCha8([32]byte{1})
	random := rand.New(source)
	now := time.Now().Add(-2*time.Hour).Unix() * 1000
	for range count {
		now += 1000 * (random.Int64N(4) - 1)
		records := make([]batch.Record, 1+random.IntN(8))
		for i := range records {
			value := make([]byte, random.IntN(1<<random.IntN(14)))
			_, _ = source.Read(value)
			records[i] = batch.Record{Timestamp: now - 1000*random.Int64N(3), Value: value}
		}
		batches = append(batches, batch.Encode(nil, records))
	}
	return batches
}

func uniformBatch(count, size int) []byte {
	source := rand.NewChaCha8([32]byte{2})
	records := make([]batch.Record, count)
	for i := range records {
		records[i] = batch.Record{Timestamp: time.Now().UnixMilli(), Value: make([]byte, size)}
		_, _ = source.Read(records[i].Value)
	}
	return batch.Encode(nil, records)
}

// writeLog replaces a stopped broker's empty partition with one that localog
// writes: the batches, repeated that many times. It returns their records.
func writeLog(t testing.TB, dir string, config localog.Config, batches [][]byte, times int) (records []record) {
	topicID, err := os.ReadFile(filepath.Join(dir, "partition.metadata"))
	require.NoError(t, err)
	id, err := base64.RawURLEncoding.DecodeString(string(topicID[len(topicID)-22:]))
	require.NoError(t, err)
	require.NoError(t, os.RemoveAll(dir))
	log, err := localog.Create(dir, localog.Origin{TopicID: [16]byte(id)}, localog.Options{Config: config, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	for range times {
		for _, b := range batches {
			appended, err := log.Append(b, localog.AppendOptions{Buffered: true})
			require.NoError(t, err)
			for _, r := range decode(t, b) {
				r.offset += appended.BaseOffset
				records = append(records, r)
			}
		}
	}
	require.NoError(t, log.Close())
	return records
}

// readLog returns the records that localog finds in a directory.
func readLog(t testing.TB, dir string) (records []record) {
	log := openLog(t, dir, localog.DefaultConfig())
	for offset := log.Offsets().LocalStart; offset < log.Offsets().End; {
		found, err := log.Read(offset, localog.ReadOptions{MaxBytes: 100_000, AtLeastOne: true})
		require.NoError(t, err)
		content, err := io.ReadAll(found)
		require.NoError(t, err)
		require.Greater(t, found.NextOffset(), offset)
		offset = found.NextOffset()
		require.NoError(t, found.Close())
		records = append(records, decode(t, content)...)
	}
	require.NoError(t, log.Close())
	return records
}

// decode leaves out transaction markers.
func decode(t testing.TB, content []byte) (records []record) {
	for _, b := range splitBatches(t, content) {
		if header, _ := batch.ParseHeader(b); header.IsControl() {
			continue
		}
		for r, err := range batch.Records(b) {
			require.NoError(t, err)
			records = append(records, record{r.Offset, r.Timestamp, checksum(r.Key), checksum(r.Value)})
		}
	}
	return records
}

func splitBatches(t testing.TB, content []byte) (batches [][]byte) {
	for len(content) > 0 {
		header, err := batch.ParseHeader(content)
		require.NoError(t, err)
		batches, content = append(batches, content[:header.Size]), content[header.Size:]
	}
	return batches
}
