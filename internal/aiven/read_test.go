package aiven

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"testing"
	"testing/iotest"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tiercel/tiercel/internal/cache"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/testenv/testaiven"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/store"
)

func TestEveryFormatReadsBackAtAnyPosition(t *testing.T) {
	log, batchBytes := logOf(3.2)
	for _, chunkBytes := range []int{10_007, 3 * mib / 2, 4 * mib} {
		for name, format := range testaiven.Formats(chunkBytes) {
			r, random := newRig(t), rand.New(rand.NewPCG(1, 2))
			w := r.write(format, log)
			s := r.open(w)
			for range 10 {
				start := random.Int64N(s.Size)
				end := start + random.Int64N(s.Size-start+1)
				got, err := read(t, s, start, end)
				require.NoError(t, err, name)
				require.True(t, bytes.Equal(log[start:end], got), "%s, %d: bytes %d to %d", name, chunkBytes, start, end)

				offset := s.StartOffset + random.Int64N(s.EndOffset-s.StartOffset)
				want := (offset - s.StartOffset) / 3 * int64(batchBytes)
				byTime := segment.Timestamp(testlog.FirstTimestamp + 10*offset)
				for _, target := range []segment.Target{segment.Offset(offset), byTime} {
					position, err := s.Seek(t.Context(), target)
					require.NoError(t, err)
					require.Zero(t, position%int64(batchBytes))
					require.LessOrEqual(t, position, want)
					require.Less(t, want-position, int64(mib+2*batchBytes))
				}
			}
			for kind, field := range map[pb.IndexType]string{
				pb.IndexType_INDEX_TYPE_OFFSET: "offset", pb.IndexType_INDEX_TYPE_TIMESTAMP: "timestamp",
				pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT: "producerSnapshot",
				pb.IndexType_INDEX_TYPE_LEADER_EPOCH:      "leaderEpoch",
			} {
				index, err := s.Index(t.Context(), kind)
				require.NoError(t, err)
				got, err := io.ReadAll(io.NewSectionReader(index, 0, index.Size()))
				require.NoError(t, err)
				require.Equal(t, string(w.Indexes[field]), string(got), "%s: %s", name, field)
			}
			_, err := s.Index(t.Context(), pb.IndexType_INDEX_TYPE_TRANSACTION)
			require.ErrorIs(t, err, segment.ErrNoIndex)
			require.NoError(t, s.Verify(t.Context(), nil), name)
		}
	}
}

func TestAnIndexOfSeveralPiecesReadsBack(t *testing.T) {
	aborts := testlog.Value(0, 0, 5*mib/2, false)
	for name, format := range testaiven.Formats(mib) {
		r := newRig(t)
		w := testaiven.Segment{Format: format, Partition: orders, Log: small, Aborts: aborts}.Write(t, r.prefix)
		index, err := r.open(w).Index(t.Context(), pb.IndexType_INDEX_TYPE_TRANSACTION)
		require.NoError(t, err)
		for _, start := range []int64{2 * mib, 0} {
			got, err := io.ReadAll(io.NewSectionReader(index, start, index.Size()-start))
			require.NoError(t, err)
			require.True(t, bytes.Equal(aborts[start:], got), name)
		}
	}
}

func TestNoByteOfADamagedBatchIsServed(t *testing.T) {
	log, batchBytes := logOf(2.2)
	// The third of these batches lies in two chunks of the cache. The CRC covers neither offsets nor lengths.
	for _, number := range []int{0, 20, mib / batchBytes, mib/batchBytes + 1, len(log)/batchBytes - 1} {
		for field, at := range map[string]int{"offset": 7, "high offset": 3, "length": 10, "record": batchBytes - 9} {
			r, start := newRig(t), number*batchBytes
			w := r.write(testaiven.Format{ChunkBytes: 4 * mib}, log)
			w.Flip(t, ".log", start+at)
			s := r.open(w)
			got, err := read(t, s, 0, s.Size)
			require.True(t, errkind.DataLoss.Has(err), "batch %d, %s: %v", number, field, err)
			require.ErrorContains(t, err, w.Path+".log is damaged")
			require.True(t, bytes.HasPrefix(log[:start], got), "batch %d, %s", number, field)
			require.GreaterOrEqual(t, len(got), start-batchBytes, "what comes before the damage is served")

			got, err = read(t, r.open(w), int64(start+100), int64(start+101))
			require.True(t, errkind.DataLoss.Has(err), "inside batch %d, %s: %v", number, field, err)
			require.Empty(t, got)
			require.True(t, errkind.DataLoss.Has(s.Verify(t.Context(), nil)))
		}
	}
}

func TestDamageIsToldFromAFailingStore(t *testing.T) {
	log, _ := logOf(0.5)
	for name, format := range testaiven.Formats(100_000) {
		r := newRig(t)
		w := r.write(format, log)
		s := r.open(w)
		r.wrapBody = func(body io.Reader) io.Reader {
			return io.MultiReader(io.LimitReader(body, 150_000), iotest.ErrReader(store.ErrUnavailable))
		}
		_, err := read(t, s, 0, s.Size)
		require.ErrorIs(t, err, store.ErrUnavailable, name)
		require.False(t, errkind.DataLoss.Has(err), name)

		// Damage in transit does not stay in the cache.
		r.wrapBody = func(body io.Reader) io.Reader {
			data, _ := io.ReadAll(body)
			data[150_000] ^= 1
			return bytes.NewReader(data)
		}
		_, err = read(t, s, 0, s.Size)
		require.True(t, errkind.DataLoss.Has(err), "%s: %v", name, err)
		r.wrapBody = nil
		got, err := read(t, s, 0, s.Size)
		require.NoError(t, err, name)
		require.True(t, bytes.Equal(log, got))

		w.Edit(t, ".log", func(content []byte) []byte { return content[:len(content)-1] })
		_, err = read(t, r.open(w), 0, s.Size)
		require.True(t, errkind.DataLoss.Has(err), "%s, cut short: %v", name, err)
	}
}

func TestAChunkThatChangesAfterItsCheckIsNotServed(t *testing.T) {
	r := newRig(t)
	log := testlog.Batch(0, 0, 1, make([]byte, 6*mib))
	w := r.write(testaiven.Format{ChunkBytes: mib}, log)
	s, err := r.newCache(cache.Options{MemoryBytes: 4 * mib}).Open(t.Context(), w.SegmentID)
	require.NoError(t, err)
	cursor := s.Log(t.Context(), 0, 1)
	_, err = cursor.ReadAt(make([]byte, 1), 0)
	require.NoError(t, err)
	for chunk := range 6 {
		w.Flip(t, ".log", chunk*mib+1000)
	}
	_, err = cursor.ReadAt(make([]byte, len(log)), 0)
	require.ErrorContains(t, err, "gave different bytes")
}

func TestADamagedOffsetIndexSkipsNoRecord(t *testing.T) {
	log, batchBytes := logOf(3.2)
	for field, change := range map[string]func(entry []byte){
		"offsets too low":     func(e []byte) { binary.BigEndian.PutUint32(e, binary.BigEndian.Uint32(e)/2) },
		"positions mid-batch": func(e []byte) { e[7] ^= 4 },
		"zeros":               func(e []byte) { clear(e) },
	} {
		r := newRig(t)
		w := r.write(testaiven.Format{ChunkBytes: mib}, log)
		w.Edit(t, ".indexes", func(content []byte) []byte {
			for entry := range slices.Chunk(content[:len(w.Indexes["offset"])], 8) {
				change(entry)
			}
			return content
		})
		s := r.open(w)
		for offset := s.StartOffset; offset <= s.EndOffset; offset += 17 {
			cached, err := s.Seek(t.Context(), segment.Offset(offset))
			require.NoError(t, err)
			require.Zero(t, cached%int64(batchBytes), field)
			require.LessOrEqual(t, cached, (offset-s.StartOffset)/3*int64(batchBytes), field)
			direct, err := s.Reader.Seek(t.Context(), segment.Offset(offset))
			require.NoError(t, err)
			require.Equal(t, cached, direct)
		}
		if field != "zeros" {
			require.ErrorIs(t, s.Verify(t.Context(), nil), segment.ErrIndexesDamaged, field)
		}
	}
}

func TestASequentialReaderDownloadsEachChunkOnceInFewRequests(t *testing.T) {
	r := newRig(t)
	log, _ := logOf(24)
	w := r.write(testaiven.Format{ChunkBytes: 5 * mib, Encrypted: true}, log)
	c := r.newCache(cache.Options{ReadAheadBytes: 16 * mib})
	s, err := c.Open(t.Context(), w.SegmentID)
	require.NoError(t, err)
	for start := int64(0); start < s.Size; start += 700_000 {
		end := min(start+700_000, s.Size)
		got, err := read(t, s, start, end)
		require.NoError(t, err)
		require.True(t, bytes.Equal(log[start:end], got))
	}
	requests, size := r.downloads()
	require.Equal(t, s.DataBytes, size)
	require.LessOrEqual(t, requests, 4)
	require.Equal(t, int64(1), c.Stats().Misses, "the rest was read ahead")
}

func TestTheDiskCacheOutlivesARestartAndHoldsNoPlainText(t *testing.T) {
	log, _ := logOf(1.5)
	for name, format := range testaiven.Formats(300_000) {
		r, options := newRig(t), cache.Options{DiskBytes: 8 * mib, DiskDir: t.TempDir()}
		w := r.write(format, log)
		readAll := func() int {
			c := r.newCache(options)
			defer c.Close()
			s, err := c.Open(t.Context(), w.SegmentID)
			require.NoError(t, err)
			got, err := read(t, s, 0, s.Size)
			require.NoError(t, err)
			require.True(t, bytes.Equal(log, got), name)
			requests, _ := r.downloads()
			return requests
		}
		require.Positive(t, readAll())
		require.Zero(t, readAll(), name)
		for path, content := range testaiven.Files(t, options.DiskDir) {
			require.NotContains(t, content, string(log[1000:1032]))
			require.NoError(t, os.WriteFile(path, []byte("x"+content[1:len(content)-2]+"xx"), 0o600))
		}
		require.Positive(t, readAll(), "damaged files are not used")
	}
}

func allocatedBy(work func()) int64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	work()
	runtime.ReadMemStats(&after)
	return int64(after.TotalAlloc - before.TotalAlloc)
}

func TestClaimedSizesTakeNoMemory(t *testing.T) {
	const huge = 1<<31 - 100
	log, _ := logOf(0.1)
	wide, err := zstd.NewWriter(nil, zstd.WithSingleSegment(false), zstd.WithEncoderConcurrency(1))
	require.NoError(t, err)
	wideFrame := wide.EncodeAll(log, nil)
	wideFrame[5] = 19 << 3 // The frame's header now asks for a window of 512 MiB.
	variable := func(chunkBytes, fileBytes int, packed []byte) map[string]any {
		return map[string]any{
			"type": "variable", "originalChunkSize": chunkBytes, "originalFileSize": fileBytes, "transformedChunks": packed,
		}
	}
	for name, test := range map[string]struct {
		format     testaiven.Format
		chunkIndex map[string]any
		log        []byte
		want       string
	}{
		"one encrypted chunk": {testaiven.Format{Encrypted: true}, map[string]any{
			"type": "fixed", "originalChunkSize": huge, "originalFileSize": huge, "finalTransformedChunkSize": huge + 28,
		}, nil, "raise memory.budget.bytes"},
		"chunks of one byte": {testaiven.Format{}, map[string]any{
			"type": "fixed", "originalChunkSize": 1, "originalFileSize": huge,
			"transformedChunkSize": 1, "finalTransformedChunkSize": 1,
		}, nil, "passes the end"},
		"too many compressed chunks": {testaiven.Format{Compressed: true}, variable(1, huge, nil), nil, "the limit is 262144"},
		"an index that inflates": {
			testaiven.Format{Compressed: true}, variable(mib, huge, testaiven.Compress(make([]byte, 64*mib))),
			nil, "does not hold the sizes",
		},
		"a wide window": {
			testaiven.Format{Compressed: true}, variable(huge, huge, testaiven.PackSizes([]int{len(wideFrame)})),
			wideFrame, "cannot be decoded",
		},
	} {
		r := newRig(t)
		test.format.ChunkBytes = mib
		w := r.write(test.format, log)
		w.EditManifest(t, func(m map[string]any) { m["chunkIndex"] = test.chunkIndex })
		if test.log != nil {
			w.Edit(t, ".log", func([]byte) []byte { return test.log })
		}
		c := r.newCache(cache.Options{})
		allocated := allocatedBy(func() {
			s, err := c.Open(t.Context(), w.SegmentID)
			if err == nil {
				_, err = read(t, s, 0, 100)
			}
			require.ErrorContains(t, err, test.want, name)
		})
		require.Less(t, allocated, int64(16*mib), name)
	}
}

func TestManyReadersShareASmallBudget(t *testing.T) {
	r := newRig(t, "memory.budget.bytes=16MiB")
	log, _ := logOf(1.2)
	c := r.newCache(cache.Options{MemoryBytes: 4 * mib})
	r.wrapBody = func(body io.Reader) io.Reader {
		if r.budget.Used() <= 3*mib {
			return iotest.ErrReader(errors.New("the decoder's memory is not reserved"))
		}
		return body
	}
	var segments []*cache.Segment
	for range 12 {
		w := r.write(testaiven.Format{ChunkBytes: mib / 2, Compressed: true, Encrypted: true}, log)
		s, err := c.Open(t.Context(), w.SegmentID)
		require.NoError(t, err)
		segments = append(segments, s)
	}
	var readers errgroup.Group
	for _, s := range segments {
		readers.Go(func() error {
			got, err := read(t, s, 0, s.Size)
			if err == nil && !bytes.Equal(log, got) {
				err = errors.New("wrong bytes")
			}
			return err
		})
	}
	require.NoError(t, readers.Wait())
}
