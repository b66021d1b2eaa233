package cache

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
)

var roomy = Options{MemoryBytes: 1 << 20}

func flipByte(t *testing.T, path string, position int) {
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	content[position] ^= 1
	require.NoError(t, os.WriteFile(path, content, 0o600))
}

func TestConcurrentMissesShareOneDownload(t *testing.T) {
	withRig(t, roomy, func(t *testing.T, r *rig) {
		s, release := r.put(0, 8), r.holdDownloads()
		var reads []<-chan error
		for range 10 {
			reads = append(reads, r.startRead(t.Context(), s, 2, 1))
		}
		r.requireDownloads(1, 1)
		release()
		for _, done := range reads {
			require.NoError(t, <-done)
		}
		r.mustRead(s, 2, 1)
		r.requireDownloads(0, 0)
		require.EqualValues(t, 11, r.cache.Stats().Hits+r.cache.Stats().Misses)
	})
}

func TestADownloadOutlivesTheCallerThatGaveUp(t *testing.T) {
	withRig(t, roomy, func(t *testing.T, r *rig) {
		s, release := r.put(0, 8), r.holdDownloads()
		ctx, giveUp := context.WithCancel(t.Context())
		first := r.startRead(ctx, s, 0, 4)
		r.requireDownloads(1, 4)
		second := r.startRead(t.Context(), s, 0, 4)
		synctest.Wait()
		giveUp()
		require.ErrorIs(t, <-first, context.Canceled)
		require.Positive(t, r.options.Budget.Used())
		release()
		require.NoError(t, <-second)
		r.requireDownloads(0, 0)
	})
}

func TestCloseEndsADownloadAndItsReaders(t *testing.T) {
	withRig(t, roomy, func(t *testing.T, r *rig) {
		s := r.put(0, 8)
		r.holdDownloads()
		done := r.startRead(t.Context(), s, 0, 4)
		r.requireDownloads(1, 4)
		r.cache.Close()
		require.Error(t, <-done)
	})
}

func TestAFailedDownloadIsNotCached(t *testing.T) {
	withRig(t, roomy, func(t *testing.T, r *rig) {
		s, outage := r.put(0, 8), errors.New("outage")
		r.beforeGet = func(context.Context) error {
			// Fail only once the reader waits. Otherwise its read-ahead may ask for the other chunks again.
			time.Sleep(time.Millisecond)
			return outage
		}
		require.ErrorIs(t, r.read(t.Context(), s, 0, 4), outage)
		r.requireDownloads(1, 4)
		r.beforeGet = nil
		r.mustRead(s, 0, 4)
		r.requireDownloads(1, 4)
	})
}

func TestTheLeastRecentlyUsedChunkIsEvicted(t *testing.T) {
	// There is room for 112 small chunks.
	withRig(t, Options{MemoryBytes: 64 << 10}, func(_ *testing.T, r *rig) {
		s := r.put(0, 120)
		r.mustRead(s, 0, 112)
		r.mustRead(s, 0, 112) // The downloads ended in any order, and this read puts the chunks in order of use.
		r.requireDownloads(14, 112)
		r.mustRead(s, 0, 1)
		r.mustRead(s, 112, 1)
		r.requireDownloads(1, 1)
		r.mustRead(s, 0, 1)
		r.mustRead(s, 2, 111)
		r.requireDownloads(0, 0)
		r.mustRead(s, 1, 1)
		r.requireDownloads(1, 1)
	})
}

// Full-sized chunks stay in pooled buffers, which must not be reused while a reader needs them.
func TestReadersGetTheirBytesFromACacheThatKeepsNoChunk(t *testing.T) {
	withRig(t, Options{MemoryBytes: 1 << 20}, func(t *testing.T, r *rig) {
		r.chunkBytes = segment.ChunkBytes
		s := r.put(0, 4)
		var reads []<-chan error
		for i := range int64(12) {
			reads = append(reads, r.startRead(t.Context(), s, i%3, 2))
		}
		for _, done := range reads {
			require.NoError(t, <-done)
		}
		require.Zero(t, r.cache.chunks.size())
	})
}

func TestOnlyASequentialReaderIsReadAheadOf(t *testing.T) {
	withRig(t, Options{MemoryBytes: 1 << 20, ReadAheadBytes: 8 * smallChunk}, func(t *testing.T, r *rig) {
		s := r.put(0, 64)
		for _, chunk := range []int64{50, 30, 60, 40, 55, 0, 1, 2, 3} {
			r.mustRead(s, chunk, 1)
			r.requireDownloads(1, 1)
		}
		r.mustRead(s, 4, 1)
		misses := r.cache.Stats().Misses
		for chunk := int64(5); chunk < 20; chunk++ {
			r.mustRead(s, chunk, 1)
		}
		require.Equal(t, misses, r.cache.Stats().Misses)
		r.requireDownloads(3, 24)
	})
}

func TestChunksThatWereReadAheadOutlastThoseThatWereRead(t *testing.T) {
	const chunkBytes = 1 << 20
	withRig(t, Options{MemoryBytes: 32 * chunkBytes, ReadAheadBytes: 8 * chunkBytes}, func(t *testing.T, r *rig) {
		r.chunkBytes = chunkBytes
		history, other := r.put(0, 24), r.put(1, 80)
		var elsewhere int64
		for chunk := range int64(24) {
			r.mustRead(history, chunk, 1)
			for range 3 {
				elsewhere++
				r.mustRead(other, 80-elsewhere, 1)
			}
		}
		var downloaded int64
		for _, get := range r.gets {
			downloaded += get.Length
		}
		require.Equal(t, 24+elsewhere, downloaded/chunkBytes)
	})
}

func TestReadAheadGoesOnIntoTheNextSegment(t *testing.T) {
	var first, second stored
	options := Options{MemoryBytes: 1 << 20, ReadAheadBytes: 8 * smallChunk}
	options.Next = func(m *segment.Manifest) (ids.SegmentID, bool) { return second.id, m.SegmentID() == first.id }
	withRig(t, options, func(_ *testing.T, r *rig) {
		first, second = r.put(0, 8), r.put(1, 4)
		for chunk := range int64(8) {
			r.mustRead(first, chunk, 1)
		}
		r.requireDownloads(6, 12)
		r.mustRead(second, 0, 4)
		r.requireDownloads(0, 0)
	})
}

func TestTheDiskCacheSurvivesARestartAndReplacesADamagedFile(t *testing.T) {
	withRig(t, Options{MemoryBytes: 1 << 20, DiskBytes: 1 << 20}, func(t *testing.T, r *rig) {
		s := r.put(0, 4)
		r.mustRead(s, 0, 4)
		r.requireDownloads(1, 4)
		r.restart()
		r.mustRead(s, 0, 4)
		r.requireDownloads(0, 0)
		require.EqualValues(t, 4, r.cache.Stats().DiskHits)

		files, _ := filepath.Glob(filepath.Join(r.options.DiskDir, diskVersionDir, "*"))
		require.Len(t, files, 4)
		flipByte(t, files[3], 10)
		for _, downloads := range []int{1, 0} {
			r.restart()
			r.mustRead(s, 0, 4)
			r.requireDownloads(downloads, int64(downloads))
		}
	})
}

func TestTheDiskCacheKeepsTheNewestChunksWithinItsLimit(t *testing.T) {
	withRig(t, Options{MemoryBytes: 1 << 20, DiskBytes: 3 * diskBlockBytes}, func(t *testing.T, r *rig) {
		s := r.put(0, 8)
		r.mustRead(s, 0, 8)
		r.requireDownloads(1, 8)
		files, _ := filepath.Glob(filepath.Join(r.options.DiskDir, diskVersionDir, "*"))
		require.Len(t, files, 3)
		r.restart()
		r.mustRead(s, 5, 3)
		r.requireDownloads(0, 0)
	})
}

func TestADamagedChunkFailsOnlyItsOwnReaders(t *testing.T) {
	withRig(t, Options{MemoryBytes: 1 << 20, DiskBytes: 1 << 20}, func(t *testing.T, r *rig) {
		s, release := r.put(0, 8), r.holdDownloads()
		path := filepath.Join(r.dir, s.id.Dir(), segment.DataName)
		flipByte(t, path, 2*smallChunk)
		across := r.startRead(t.Context(), s, 0, 8)
		r.requireDownloads(1, 8)
		before, after := r.startRead(t.Context(), s, 0, 2), r.startRead(t.Context(), s, 3, 5)
		r.requireDownloads(0, 0)
		release()
		require.Equal(t, errkind.DataLoss, errkind.KindOf(<-across))
		require.NoError(t, <-before)
		require.NoError(t, <-after)

		flipByte(t, path, 2*smallChunk)
		r.mustRead(s, 0, 8)
	})
}

func TestADeletedOrReplacedSegmentIsNotReportedAsDamaged(t *testing.T) {
	withRig(t, roomy, func(t *testing.T, r *rig) {
		s := r.put(0, 8)
		r.mustRead(s, 0, 1)
		require.NoError(t, segment.Delete(t.Context(), r.Bucket, s.id))
		require.Equal(t, errkind.NotFound, errkind.KindOf(r.read(t.Context(), s, 1, 1)))

		r.upload(s)
		r.mustRead(s, 0, 1)
		require.NoError(t, segment.Delete(t.Context(), r.Bucket, s.id))
		replacement := stored{s.id, r.put(1, 8).log}
		r.upload(replacement)
		require.Equal(t, errkind.Unavailable, errkind.KindOf(r.read(t.Context(), s, 1, 1)))
		r.mustRead(replacement, 0, 8)
	})
}
