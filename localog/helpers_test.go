package localog

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/tiercel/tiercel/internal/testenv/crashfs"
	"github.com/tiercel/tiercel/localog/batch"
)

func TestMain(m *testing.M) {
	if job := os.Getenv(childJobVariable); job != "" {
		runChild(job, os.Args[1:])
	}
	goleak.VerifyTestMain(m)
}

const memDir = "/logs/events-0"

var (
	synced   = AppendOptions{}
	buffered = AppendOptions{Buffered: true}
	// smallLimits bring every threshold within reach of a few batches.
	smallLimits = limits{narrowBytes: 1500, writebackBytes: 300, checkpointBytes: 900, recoveryBytes: 2500}
)

func configWith(change func(*Config)) Config {
	config := DefaultConfig()
	change(&config)
	return config
}

func segmentsOf(size int64) Config { return configWith(func(c *Config) { c.SegmentBytes = size }) }

func quiet(config Config) Options {
	return Options{Config: config, Logger: slog.New(slog.DiscardHandler)}
}

func inMemory(fs *crashfs.FS, config Config) Options {
	opts := quiet(config)
	opts.fs = fs
	return opts
}

func partitionDir(t testing.TB) string { return filepath.Join(t.TempDir(), "events-0") }

func open(t testing.TB, dir string, opts Options) *Log {
	t.Helper()
	l, err := Open(dir, opts)
	require.NoError(t, err)
	t.Cleanup(l.abandon)
	return l
}

// makeBatch returns a batch of count records, each with a value of valueBytes.
func makeBatch(timestamp int64, count, valueBytes int) []byte {
	records := make([]batch.Record, count)
	for i := range records {
		records[i] = batch.Record{Timestamp: timestamp + int64(i), Value: bytes.Repeat([]byte{byte('a' + (timestamp+int64(i))%26)}, valueBytes)}
	}
	return batch.Encode(nil, records)
}

// sizedBatch returns a batch of one record, with exactly that size, from 134 to 8,000 bytes.
func sizedBatch(timestamp int64, size int) []byte {
	b := makeBatch(timestamp, 1, size-70)
	if len(b) != size {
		panic("no batch has that size")
	}
	return b
}

// stamped returns a copy of a batch as a leader would store it.
func stamped(b []byte, offset int64, epoch int32) []byte {
	b = bytes.Clone(b)
	binary.BigEndian.PutUint64(b, uint64(offset))
	binary.BigEndian.PutUint32(b[12:], uint32(epoch))
	return b
}

// resealed returns a changed copy of a batch, with a CRC to match.
func resealed(b []byte, change func([]byte)) []byte {
	b = bytes.Clone(b)
	change(b)
	binary.BigEndian.PutUint32(b[17:], crc32.Checksum(b[21:], castagnoli))
	return b
}

func appendAll(t testing.TB, l *Log, opts AppendOptions, batches ...[]byte) {
	t.Helper()
	for _, b := range batches {
		_, err := l.Append(b, opts)
		require.NoError(t, err)
	}
}

// fill appends count batches of 200 bytes, each with its offset as its timestamp.
func fill(t testing.TB, l *Log, opts AppendOptions, count int) {
	t.Helper()
	for range count {
		appendAll(t, l, opts, sizedBatch(l.Offsets().End, 200))
	}
}

// filled returns what fill leaves from one offset to another.
func filled(from, to int64) (content []byte) {
	for offset := from; offset < to; offset++ {
		content = append(content, stamped(sizedBatch(offset, 200), offset, 0)...)
	}
	return content
}

func readOnce(l *Log, offset int64, opts ReadOptions) (content []byte, next int64, err error) {
	r, err := l.Read(offset, opts)
	if err != nil {
		return nil, 0, err
	}
	defer r.Close()
	var buffer bytes.Buffer
	_, err = r.WriteTo(&buffer)
	return buffer.Bytes(), r.NextOffset(), err
}

func readFrom(l *Log, offset int64) (content []byte, err error) {
	for {
		more, next, err := readOnce(l, offset, ReadOptions{MaxBytes: math.MaxInt64, Uncommitted: true})
		content = append(content, more...)
		if err != nil || len(more) == 0 {
			return content, err
		}
		offset = next
	}
}

func readAll(t require.TestingT, l *Log) []byte {
	content, err := readFrom(l, l.Offsets().LocalStart)
	require.NoError(t, err)
	return content
}

func baseOffsets(l *Log) (bases []int64) {
	for _, s := range l.Segments() {
		bases = append(bases, s.BaseOffset)
	}
	return bases
}

func segmentFile(dir string, base int64, suffix string) string {
	return segmentStem(dir, base) + suffix
}

func readFile(t testing.TB, path string) []byte {
	t.Helper()
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	return content
}

func editFile(t testing.TB, path string, edit func([]byte) []byte) {
	t.Helper()
	require.NoError(t, os.WriteFile(path, edit(readFile(t, path)), 0o600))
}

func flipByte(position int) func([]byte) []byte {
	return func(b []byte) []byte { b[position] ^= 0x10; return b }
}

// snapshot returns the content of the files in dir that match a pattern.
func snapshot(t testing.TB, dir, pattern string) map[string]string {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(dir, pattern))
	require.NoError(t, err)
	contents := map[string]string{}
	for _, path := range paths {
		contents[filepath.Base(path)] = string(readFile(t, path))
	}
	return contents
}
