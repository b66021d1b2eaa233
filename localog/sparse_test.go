package localog

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"
	"math"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/vfs"
	"github.com/tiercel/tiercel/localog/batch"
)

// sparseFS leaves holes in place of long runs of zeros, so that real files of
// many GiB cost almost no disk. Such a run must lie past the end of the file.
type sparseFS struct{ vfs.OS }

type sparseFile struct{ vfs.File }

const holeBytes = 64 << 10

var zeros = make([]byte, holeBytes)

func (f sparseFS) Open(path string, flag int) (vfs.File, error) {
	file, err := f.OS.Open(path, flag)
	return sparseFile{file}, err
}

func (f sparseFile) WriteAt(buffers [][]byte, position int64) error {
	for _, b := range buffers {
		for len(b) > 0 {
			n := min(len(b), holeBytes)
			if piece := b[:n]; !bytes.Equal(piece, zeros) {
				if err := f.File.WriteAt([][]byte{piece}, position); err != nil {
					return err
				}
			} else if n == len(b) {
				return f.Truncate(position + int64(n))
			}
			b, position = b[n:], position+int64(n)
		}
	}
	return nil
}

const hollowBytes = 32 << 20

// hollowLog is a log of large batches whose records are all zeros, with a note of where each went.
type hollowLog struct {
	*Log
	t       *testing.T
	opts    Options
	buffer  []byte
	records int32 // in each batch
	sizes   []int64
}

func newHollowLog(t *testing.T, segmentBytes int64, records int32) *hollowLog {
	skipIfShort(t)
	h := &hollowLog{t: t, buffer: make([]byte, hollowBytes), records: records}
	h.opts = quiet(configWith(func(c *Config) { c.SegmentBytes, c.MaxMessageBytes = segmentBytes, hollowBytes }))
	h.opts.fs, h.opts.limits = sparseFS{}, defaultLimits
	h.opts.limits.checkpointBytes, h.opts.limits.recoveryBytes = 1<<30, 2<<30
	h.Log = open(t, partitionDir(t), h.opts)
	return h
}

// add appends batches of that many bytes in all. Each has its number as its timestamp.
func (h *hollowLog) add(total int64) {
	for total > 0 {
		size := min(total, hollowBytes)
		if rest := total - size; rest > 0 && rest < batch.HeaderSize {
			size -= batch.HeaderSize
		}
		b := h.buffer[:size]
		copy(b, makeBatch(int64(len(h.sizes)), 1, 0)[:batch.HeaderSize])
		binary.BigEndian.PutUint32(b[8:], uint32(size-12))
		binary.BigEndian.PutUint32(b[23:], uint32(h.records-1))
		binary.BigEndian.PutUint32(b[57:], uint32(h.records))
		binary.BigEndian.PutUint32(b[17:], crc32.Checksum(b[21:], castagnoli))
		appendAll(h.t, h.Log, AppendOptions{Buffered: true, TrustRecords: true}, b)
		h.sizes, total = append(h.sizes, size), total-size
	}
}

func (h *hollowLog) setLimit(segmentBytes int64) {
	h.opts.Config.SegmentBytes = segmentBytes
	require.NoError(h.t, h.SetConfig(h.opts.Config))
}

// check finds every batch by its last offset, before and after a restart.
func (h *hollowLog) check(segmentSizes ...int64) {
	h.t.Helper()
	for range 2 {
		var sizes []int64
		for _, s := range h.Segments() {
			sizes = append(sizes, s.Size)
			require.Equal(h.t, s.Size > math.MaxInt32, s.WideIndexes)
		}
		require.Equal(h.t, segmentSizes, sizes)
		for i, size := range h.sizes {
			next := int64(i+1) * int64(h.records)
			r, err := h.Read(next-1, ReadOptions{MaxBytes: size + 60})
			require.NoError(h.t, err)
			raw := make([]byte, batch.HeaderSize)
			_, err = r.ReadAt(raw, 0)
			require.NoError(h.t, err)
			header, err := batch.ParseHeader(raw)
			require.NoError(h.t, err)
			require.Equal(h.t, []int64{size, next, next - 1, int64(i)}, []int64{r.Size(), r.NextOffset(), header.LastOffset(), header.MaxTimestamp})
			if i == len(h.sizes)-1 {
				_, err = r.WriteTo(io.Discard)
				require.NoError(h.t, err)
			}
			require.NoError(h.t, r.Close())
		}
		checkFiles(h.t, h.Log)
		h.Log = open(h.t, h.Dir(), h.opts)
		require.Zero(h.t, h.Stats().BytesScanned)
	}
}

func TestLargeLimitsAround2And4GiB(t *testing.T) {
	for _, limit := range []int64{1<<31 - 1, 1 << 31, 1<<31 + 1, 1 << 32, 1<<32 + 1} {
		t.Run(fmt.Sprint(limit), func(t *testing.T) {
			t.Parallel()
			h := newHollowLog(t, limit, 10)
			h.add(limit - 200)
			h.add(200)
			h.check(limit) // a batch that ends on the limit stays
			h.add(100)
			h.check(limit, 100)

			h.sizes = h.sizes[:len(h.sizes)-2]
			require.NoError(t, h.Truncate(int64(len(h.sizes))*10))
			h.check(limit - 200)
			h.add(201)
			h.check(limit-200, 201) // one that would straddle it rolls
		})
	}
}

func TestLargeBatchesEndOnAndStraddleEachBoundary(t *testing.T) {
	h := newHollowLog(t, 5<<30, 10)
	var size int64
	for _, boundary := range []int64{1<<31 - 1, 1 << 31, 1<<31 + 1, 1 << 32, 1<<32 + 1} {
		h.add(boundary - 10000 - size)
		size = boundary - 10000
		kept := len(h.sizes)
		for _, last := range []int64{10000, 15000} {
			h.add(last)
			h.check(size + last)
			h.add(5000) // its index entry points at or past the boundary
			h.check(size + last + 5000)
			require.NoError(t, h.Truncate(int64(kept)*10))
			h.sizes = h.sizes[:kept]
			h.check(size)
		}
		require.NoError(t, h.Truncate(int64(kept-1)*10))
		size, h.sizes = size-h.sizes[kept-1], h.sizes[:kept-1]
	}
}

func TestLarge64GiBSegmentWithMoreThan2To31OffsetsDoesNotRollEarly(t *testing.T) {
	t.Parallel()
	h := newHollowLog(t, 64<<30, 1<<22)
	h.add(64 << 30)
	require.Equal(t, int64(1<<33), h.Offsets().End)
	require.Empty(t, h.Stats().Rolls)
	h.add(100)
	h.check(64<<30, 100)
}

func TestLargeAndSmallSegmentsMixAsTheLimitIsRaisedAndLowered(t *testing.T) {
	t.Parallel()
	h := newHollowLog(t, 1<<30, 10)
	h.add(1<<30 + 1000)
	h.setLimit(3 << 30)
	h.add(3<<30 - 1000)
	h.add(2<<30 + 5000)
	h.check(1<<30, 3<<30, 2<<30+5000)
	sealed := h.Segments()[1]
	before, err := os.Stat(sealed.LogPath)
	require.NoError(t, err)

	h.setLimit(64 << 20)
	h.add(96 << 20)
	h.check(1<<30, 3<<30, 2<<30+5000, 64<<20, 32<<20)
	after, err := os.Stat(sealed.LogPath)
	require.NoError(t, err)
	require.Equal(t, before.ModTime(), after.ModTime(), "a sealed segment is never rewritten")
}

func TestLargeRollbackSplitsSegmentsForKafka(t *testing.T) {
	t.Parallel()
	const piece = 63 * hollowBytes
	h := newHollowLog(t, 4<<30+1000, 10)
	h.add(4<<30 + 1000)
	h.add(5000)
	require.NoError(t, h.Close())
	blockers, err := DowngradeBlockers(h.Dir())
	require.NoError(t, err)
	require.Equal(t, []Blocker{{segmentFile(h.Dir(), 0, logSuffix), "4294968296 bytes, above Kafka's limit of 2147483647"}}, blockers)

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	require.ErrorIs(t, Downgrade(ctx, h.Dir(), DowngradeOptions{h.opts, func(done, total int64) {
		if done > total/10 {
			cancel()
		}
	}}), context.Canceled)
	_, err = Open(h.Dir(), h.opts)
	require.ErrorContains(t, err, "is unfinished: run it again")

	require.NoError(t, Downgrade(t.Context(), h.Dir(), DowngradeOptions{Options: h.opts}))
	blockers, err = DowngradeBlockers(h.Dir())
	require.NoError(t, err)
	require.Empty(t, blockers)
	require.Len(t, snapshot(t, h.Dir(), "*index*"), 2, "only the small segment has indexes")
	h.Log = open(t, h.Dir(), h.opts)
	h.check(piece, piece, 2*hollowBytes+1000, 5000)
}

func TestRollbackWithoutLargeSegmentsChangesNothing(t *testing.T) {
	dir := threeSegments(t)
	before := snapshot(t, dir, "*")
	blockers, err := DowngradeBlockers(dir)
	require.NoError(t, err)
	require.Empty(t, blockers)
	require.NoError(t, Downgrade(t.Context(), dir, DowngradeOptions{}))
	require.Equal(t, before, snapshot(t, dir, "*"))
	require.ErrorIs(t, Downgrade(t.Context(), t.TempDir(), DowngradeOptions{}), ErrNotFound)
}

func TestDowngradeRefusesADamagedSegmentBeforeChangingIt(t *testing.T) {
	opts := denseIndex
	opts.limits = smallLimits
	l := open(t, partitionDir(t), opts)
	fill(t, l, buffered, 20)
	require.NoError(t, l.Close())
	path := segmentFile(l.Dir(), 0, logSuffix)
	editFile(t, path, flipByte(500))
	before := snapshot(t, l.Dir(), "*")
	requireDamage(t, Downgrade(t.Context(), l.Dir(), DowngradeOptions{Options: opts}), path, 400)
	require.Equal(t, before, snapshot(t, l.Dir(), "*"))
}

func TestDowngradeKeepsEachPiecesOffsetsWithinKafkasReach(t *testing.T) {
	opts := denseIndex
	opts.limits = smallLimits
	l := open(t, partitionDir(t), opts)
	fill(t, l, buffered, 8)
	_, err := l.AppendAsFollower(stamped(sizedBatch(9, 200), 1<<33, 0), synced)
	require.NoError(t, err)
	want := readAll(t, l)
	require.NoError(t, l.Close())
	require.NoError(t, Downgrade(t.Context(), l.Dir(), DowngradeOptions{Options: opts}))
	l = open(t, l.Dir(), opts)
	require.Equal(t, []int64{0, 7, 1 << 33}, baseOffsets(l))
	require.Equal(t, want, readAll(t, l))
}
