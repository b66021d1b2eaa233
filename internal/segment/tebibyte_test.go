package segment

import (
	"context"
	"encoding/binary"
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/store"
)

// endlessLog repeats one batch of exactly a chunk's size, with rising offsets.
type endlessLog []byte

func (l endlessLog) ReadAt(p []byte, position int64) (int, error) {
	copy(p, l)
	binary.BigEndian.PutUint64(p, uint64(position/ChunkBytes))
	return len(p), nil
}

// countingBucket enforces S3's limits on parts, and keeps only their sizes.
type countingBucket struct {
	store.Bucket
	t     testing.TB
	mu    sync.Mutex
	sizes map[string]int64
	parts int
	heap  uint64
}

func (b *countingBucket) Put(_ context.Context, r store.PutRequest) error {
	b.sizes[r.Key] = r.Body.Size()
	return nil
}

func (b *countingBucket) Delete(_ context.Context, r store.DeleteRequest) error {
	delete(b.sizes, r.Key)
	return nil
}

func (b *countingBucket) List(context.Context, store.ListRequest) (listing store.Listing, _ error) {
	for key, size := range b.sizes {
		listing.Objects = append(listing.Objects, store.Object{Key: key, Size: size})
	}
	return listing, nil
}

func (b *countingBucket) CreateUpload(_ context.Context, r store.CreateUploadRequest) (store.Upload, error) {
	return store.Upload{Key: r.Key, ID: "upload"}, nil
}

func (b *countingBucket) ListUploads(context.Context, store.ListUploadsRequest) ([]store.Upload, error) {
	return nil, nil
}

func (b *countingBucket) UploadPart(_ context.Context, r store.UploadPartRequest) (store.Part, error) {
	return store.Part{Number: r.Number, Size: r.Body.Size(), ETag: "etag"}, nil
}

func (b *countingBucket) CompleteUpload(_ context.Context, r store.CompleteUploadRequest) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	require.LessOrEqual(b.t, len(r.Parts), store.MaxParts)
	for i, part := range r.Parts {
		require.True(b.t, part.Number == i+1 && part.Size <= store.MaxPartBytes && (part.Size >= store.MinPartBytes || i == len(r.Parts)-1))
		b.sizes[r.Upload.Key] += part.Size
	}
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	b.parts, b.heap = max(b.parts, len(r.Parts)), max(b.heap, stats.HeapAlloc)
	return nil
}

type forgetfulJournal struct{ memoryJournal }

func (*forgetfulJournal) Put(string, []byte) error { return nil }

// BenchmarkUploadTebibyte checks every batch of a 1 TiB segment, in some minutes.
func BenchmarkUploadTebibyte(b *testing.B) {
	log := testlog.Batch(0, 0, 0, make([]byte, ChunkBytes-72))
	require.Len(b, log, ChunkBytes)
	for b.Loop() {
		bucket := &countingBucket{t: b, sizes: map[string]int64{}}
		up := Uploader{Bucket: bucket, PartBytes: 16 << 20, Concurrency: 4, SpoolDir: b.TempDir(), Quota: new(limit.Quota)}
		src := &Source{Metadata: &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: testID.Proto(), SegmentSizeInBytes: MaxBytes}, File: endlessLog(log)}
		m, err := up.Upload(b.Context(), src, Attempt{Journal: &forgetfulJournal{}, Sent: func(int64) {}})
		require.NoError(b, err)
		require.NoError(b, m.check(testID))
		require.Equal(b, MaxBytes, bucket.sizes[testID.Dir()+DataName])
		b.ReportMetric(float64(bucket.parts), "parts")
		b.ReportMetric(float64(bucket.heap>>20), "heap-MiB")
		b.ReportMetric(float64(bucket.sizes[testID.Dir()+ManifestName]>>10), "manifest-KiB")
	}
}
