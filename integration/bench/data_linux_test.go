package bench

import (
	"io"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
)

// A batch is just under 16 KiB, the default batch.size of Kafka's producer.
const batchRecords, recordBytes = 16, 1000

// batches returns a source of batches of random records. Each overwrites the last.
func batches() func() []byte {
	noise := make([]byte, 8*mib)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	random, records := rand.New(rand.NewPCG(1, 1)), make([]batch.Record, batchRecords)
	timestamp, encoded := int64(1_700_000_000_000), []byte(nil)
	return func() []byte {
		timestamp++
		for i := range records {
			records[i] = batch.Record{Timestamp: timestamp, Value: noise[random.IntN(len(noise)-recordBytes):][:recordBytes]}
		}
		encoded = batch.Encode(encoded[:0], records)
		return encoded
	}
}

// partition is partition 0 of a topic.
type partition struct {
	topic, dir string
	// logs are the paths of its .log files.
	logs            []string
	size, endOffset int64
}

// writePartition makes a directory under root, with that many segments of just
// under segmentBytes, and their indexes.
func writePartition(b *testing.B, root, topic string, segments, segmentBytes int64) partition {
	p := partition{topic: topic, dir: filepath.Join(root, topic+"-0")}
	config := localog.DefaultConfig()
	config.SegmentBytes = segmentBytes
	log, err := localog.Open(p.dir, localog.Options{Config: config, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(b, err)
	next := batches()
	batchBytes := int64(len(next()))
	count := segments * ((segmentBytes - 1) / batchBytes)
	for i := range count {
		if i > 0 && i%(count/segments) == 0 {
			_, err = log.Roll()
		}
		if err == nil {
			_, err = log.Append(next(), localog.AppendOptions{Buffered: true})
		}
		require.NoError(b, err)
	}
	require.NoError(b, log.Close())
	p.size, p.endOffset, p.logs = count*batchBytes, count*batchRecords, glob(b, p.dir, "*.log")
	require.Len(b, p.logs, int(segments))
	return p
}

func glob(b *testing.B, dir, pattern string) []string {
	paths, err := filepath.Glob(filepath.Join(dir, pattern))
	require.NoError(b, err)
	return paths
}

func (p partition) eachFile(b *testing.B, do func(*os.File) error) {
	for _, path := range glob(b, p.dir, "0*") {
		file, err := os.Open(path)
		require.NoError(b, err)
		require.NoError(b, do(file))
		require.NoError(b, file.Close())
	}
}

// warm brings the files into the page cache.
func (p partition) warm(b *testing.B) {
	p.eachFile(b, func(file *os.File) error { _, err := io.Copy(io.Discard, file); return err })
}

// evict drops the files, which are synced, from the page cache.
func (p partition) evict(b *testing.B) {
	p.eachFile(b, func(file *os.File) error { return unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED) })
}
