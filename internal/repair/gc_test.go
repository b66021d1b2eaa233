package repair

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/store"
)

const (
	day      = 24 * time.Hour
	oldProbe = "!probe/ABCDEFGHIJKLMNOPQRSTUVWXYZ"
)

// twoParts is a log that needs a multipart upload.
var twoParts = sync.OnceValue(func() []byte { return encode(0, 0, make([]byte, store.MinPartBytes+100)) })

func minioRig(t *testing.T, s3 testenv.S3, prefix string, settings ...string) *rig {
	s3.Setenv(t)
	r := newRig(t, append(settings, "store.url=s3://"+s3.Bucket+"/"+prefix, "store.endpoint="+s3.Endpoint)...)
	r.uploader.ChunkBytes = 0
	return r
}

func (r *rig) gc(grace time.Duration, remove bool) GCReport {
	report, err := r.GC(r.t.Context(), GCOptions{Grace: grace, Delete: remove})
	require.NoError(r.t, err)
	require.Empty(r.t, report.Failed)
	return report
}

func (r *rig) uploads(id ids.SegmentID) []store.Upload {
	uploads, err := segment.Uploads(r.t.Context(), r.bucket, id)
	require.NoError(r.t, err)
	return uploads
}

// killedAfter lets that many writes through, and after them nothing.
func killedAfter(b store.Bucket, writes int) store.Bucket {
	var mu sync.Mutex
	return hooked{b, func(operation, _ string) error {
		mu.Lock()
		defer mu.Unlock()
		if writes == 0 {
			return store.ErrUnavailable
		} else if operation == "write" {
			writes--
		}
		return nil
	}}
}

// halfCopy leaves a marker, and an upload with one part.
func (r *rig) halfCopy() ids.SegmentID {
	src, id := sourceOf(events, twoParts())
	require.Error(r.t, r.copy(r.t.Context(), killedAfter(r.writable, 3), src))
	require.Len(r.t, r.uploads(id), 1)
	return id
}

// age moves the times of everything in a directory's store back.
func (r *rig) age(by time.Duration) {
	require.NoError(r.t, filepath.Walk(r.dir, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		return os.Chtimes(path, time.Time{}, info.ModTime().Add(-by))
	}))
}

func objectsOf(id ids.SegmentID) []string {
	return []string{id.Dir() + "indexes", id.Dir() + "manifest.json", id.Dir() + "segment.log"}
}

func TestGCAfterAKillAtEachWrite(t *testing.T) {
	for _, driver := range []string{"aws", "minio"} {
		t.Run(driver, func(t *testing.T) {
			s3 := testenv.MinIO(t)
			r := minioRig(t, s3, "ours", "store.driver="+driver)
			others := map[*rig]ids.SegmentID{}
			for _, prefix := range []string{"ours2", "ours/nested", "our"} {
				other := minioRig(t, s3, prefix)
				other.putObject(oldProbe)
				others[other] = other.halfCopy()
			}
			base := r.keys()
			requireClean := func(id ids.SegmentID, published bool) {
				t.Helper()
				before := r.keys()
				require.Empty(t, r.gc(time.Hour, true).Leftovers)
				listed := r.gc(0, false).Leftovers
				require.Equal(t, before, r.keys())
				require.Len(t, r.gc(0, true).Leftovers, len(listed))
				want := base
				if published {
					want = slices.Concat(base, objectsOf(id))
				}
				require.ElementsMatch(t, want, r.keys())
				require.Empty(t, r.uploads(id))
			}
			for writes, done := 1, false; !done; writes++ {
				src, id := sourceOf(events, twoParts())
				done = r.copy(t.Context(), killedAfter(r.writable, writes), src) == nil
				published := slices.Contains(r.keys(), id.Dir()+"manifest.json")
				require.True(t, published || !done)
				requireClean(id, published)
				if published {
					require.True(t, r.verify(true).Sound())
					r.delete(id)
				}
			}
			for writes, done := 1, false; !done; writes++ {
				id := r.put(batches(0, 0, 2))
				done = segment.Delete(t.Context(), killedAfter(r.writable, writes), id) == nil
				requireClean(id, false)
			}
			for other, id := range others {
				require.Equal(t, []string{oldProbe, id.Dir() + "uploading"}, other.keys())
				require.Len(t, other.uploads(id), 1)
			}
		})
	}
}

func TestGCFindsUploadsWithoutAMarkerAndAfterMinIORestarts(t *testing.T) {
	server := testenv.OwnMinIO(t)
	r := minioRig(t, server.S3, "ours")
	marked := r.halfCopy()
	server.Stop()
	server.Start()
	unmarked := ids.SegmentID{Partition: events, ID: ids.NewID()}
	for _, key := range []string{unmarked.Dir() + "segment.log", unmarked.Dir() + "manifest.json", "backup.tar"} {
		_, err := r.writable.CreateUpload(t.Context(), store.CreateUploadRequest{Key: key})
		require.NoError(t, err)
	}
	var bytes int64
	for _, l := range r.gc(0, true).Leftovers {
		require.True(t, l.Removed)
		bytes += l.Bytes
	}
	require.Greater(t, bytes, store.MinPartBytes)
	require.Empty(t, r.uploads(marked))
	var left []string
	for upload := range server.Client(t).ListIncompleteUploads(t.Context(), server.Bucket, "", true) {
		left = append(left, filepath.Base(upload.Key))
	}
	require.ElementsMatch(t, []string{"manifest.json", "backup.tar"}, left)
	for object := range server.Client(t).ListObjects(t.Context(), server.Bucket, minio.ListObjectsOptions{Recursive: true}) {
		t.Errorf("%s is left", object.Key)
	}
}

func TestGCAfterTheSameCopyTwiceWithOneCancelled(t *testing.T) {
	r := minioRig(t, testenv.MinIO(t), "ours")
	for n := 1; n <= 8; n++ {
		src, id := sourceOf(events, twoParts())
		ctx, cancel := context.WithCancel(t.Context())
		var other sync.WaitGroup
		err := r.copy(ctx, atRequest(r.writable, n, func() {
			other.Go(func() { assert.NoError(t, r.copy(t.Context(), r.writable, src)) })
			cancel()
		}), src)
		require.Error(t, err)
		other.Wait()
		r.gc(0, true)
		require.Equal(t, objectsOf(id), r.keys())
		require.Empty(t, r.uploads(id))
		require.True(t, r.verify(true).Sound())
		r.delete(id)
	}
}

// A copy is overtaken by gc at each request, and gc by a second gc and a whole
// copy at each of its own.
func TestGCWithoutGraceNeverRemovesACopyThatSucceeded(t *testing.T) {
	t.Parallel()
	requireHonest := func(r *rig, id ids.SegmentID, copyErr error) {
		r.gc(0, true)
		require.True(t, r.verify(true).Sound())
		if copyErr == nil {
			require.Equal(t, objectsOf(id), r.keys())
		}
	}
	for n, crossed := 0, true; crossed; n++ {
		r := newRig(t)
		r.uploader.ChunkBytes, crossed = 0, false
		src, id := sourceOf(events, twoParts())
		requireHonest(r, id, r.copy(t.Context(), atRequest(r.writable, n, func() { crossed = true; r.gc(0, true) }), src))
	}
	for n, crossed := 0, true; crossed; n++ {
		r := newRig(t)
		src, id := sourceOf(events, batches(0, 0, 2))
		require.Error(t, r.copy(t.Context(), killedAfter(r.writable, 1), src))
		first, copyErr := openStore(t, "store.url=file://"+r.dir), context.Canceled
		crossed = false
		first.writable = atRequest(first.writable, n, func() {
			crossed = true
			r.gc(0, true)
			copyErr = r.copy(t.Context(), r.writable, src)
		})
		_, err := first.GC(t.Context(), GCOptions{Delete: true})
		require.NoError(t, err)
		requireHonest(r, id, copyErr)
	}
}

func TestGCKeepsACollectorsMarkerAsLongAsCopiesHeedIt(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	src, id := sourceOf(events, batches(0, 0, 2))
	_, err := segment.Collect(t.Context(), killedAfter(r.writable, 1), id)
	require.Error(t, err)
	r.age(segment.MarkerLifetime - 5*time.Minute)
	require.Len(t, r.gc(0, true).Recent, 1)
	require.ErrorContains(t, r.copy(t.Context(), r.writable, src), "examined by gc")
	r.age(5 * time.Minute)
	require.NoError(t, r.copy(t.Context(), r.writable, src))
	require.Equal(t, Scraps, r.gc(0, true).Leftovers[0].Kind)
	require.Equal(t, objectsOf(id), r.keys())
}

func TestAKilledSidecarsMarkerHoldsOffOnlyOthers(t *testing.T) {
	t.Parallel()
	for _, log := range [][]byte{batches(0, 0, 2), twoParts()} {
		r := newRig(t)
		src, id := sourceOf(events, log)
		killed := segment.Uploader{Bucket: killedAfter(r.writable, 1), ID: ids.NewID()}
		_, err := killed.Collect(t.Context(), id)
		require.Error(t, err)
		r.uploader.ID, r.uploader.ChunkBytes = ids.NewID(), 0
		require.ErrorContains(t, r.copy(t.Context(), r.writable, src), "examined by gc")
		r.uploader.ID = killed.ID
		require.ErrorIs(t, r.copy(t.Context(), r.writable, src), segment.ErrAgain)
		require.NoError(t, r.copy(t.Context(), r.writable, src))
		require.Equal(t, objectsOf(id), r.keys())
	}
}

// oldUploads makes uploads seem begun long ago, whatever their parts' times.
type oldUploads struct{ store.Bucket }

func (o oldUploads) ListUploads(ctx context.Context, request store.ListUploadsRequest) ([]store.Upload, error) {
	uploads, err := o.Bucket.ListUploads(ctx, request)
	for i := range uploads {
		uploads[i].Started = time.Now().Add(-30 * day)
	}
	return uploads, err
}

func TestGCGraceCountsFromTheLastObjectOrPart(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.uploader.ChunkBytes, r.bucket = 0, oldUploads{r.bucket}
	dead, slow, resumed := r.halfCopy(), r.halfCopy(), r.halfCopy()
	r.putObject(oldProbe)
	r.age(8 * day)
	_, err := r.writable.UploadPart(t.Context(), store.UploadPartRequest{Upload: r.uploads(slow)[0], Number: 2, Body: segment.InMemory(nil)})
	require.NoError(t, err)
	r.putObject(resumed.Dir() + "indexes")

	report := r.gc(7*day, true)
	require.Len(t, report.Recent, 2)
	require.Len(t, report.Leftovers, 2)
	require.Equal(t, []string{oldProbe, Probe, dead.Dir(), FailedCopy},
		[]string{report.Leftovers[0].Key, report.Leftovers[0].Kind, report.Leftovers[1].Key, report.Leftovers[1].Kind})
	require.ElementsMatch(t, []string{slow.Dir() + "uploading", resumed.Dir() + "uploading", resumed.Dir() + "indexes"}, r.keys())
	require.Empty(t, r.uploads(dead))
	require.Len(t, r.uploads(slow), 1)
}

func TestGCTouchesOnlyWhatItRecognises(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	id := ids.SegmentID{Partition: events, ID: ids.NewID()}
	damaged := r.put(batches(0, 0, 2))
	flip(t, r.path(damaged.Dir()+"manifest.json"), 0)
	require.NoError(t, os.Remove(r.path(damaged.Dir()+"indexes")))
	r.putState(1, 0, -1)
	for _, key := range []string{
		"notes.txt", "!probe/notes.txt", id.Dir() + "notes.txt", id.Dir() + "segment.log.bak", id.Dir() + "collecting-dust", id.Dir() + "old/segment.log",
		"copy/" + id.Dir() + "segment.log", strings.Replace(id.Dir(), "/0/", "/00/", 1) + "segment.log", "events/a/0/b/segment.log",
	} {
		r.putObject(key)
	}
	want := r.keys()
	r.putObject(id.Dir() + "segment.log")
	r.age(8 * day)
	require.Len(t, r.gc(7*day, true).Leftovers, 1)
	require.Equal(t, want, r.keys())
}

func TestGCSaysWhatItCannotRemove(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	key := ids.SegmentID{Partition: events, ID: ids.NewID()}.Dir() + "segment.log"
	r.putObject(key)
	readOnly := openStore(t, "store.url=file://"+r.dir, "store.read.only=true")
	_, err := readOnly.GC(t.Context(), GCOptions{Delete: true})
	require.ErrorContains(t, err, "store.read.only")
	report, err := readOnly.GC(t.Context(), GCOptions{})
	require.NoError(t, err)
	require.Len(t, report.Leftovers, 1)

	r.writable = hooked{r.writable, func(operation, _ string) error {
		if operation == "write" {
			return store.ErrUnavailable
		}
		return nil
	}}
	report, err = r.GC(t.Context(), GCOptions{Delete: true})
	require.NoError(t, err)
	require.Len(t, report.Failed, 1)
	require.False(t, report.Leftovers[0].Removed)
	require.Equal(t, []string{key}, r.keys())
}

func TestGCRemovesOnlyTheSummaryOfAPartitionWithNoSegments(t *testing.T) {
	r := newRig(t)
	id := r.put(batches(0, 0, 5))
	emptied := id.Partition
	emptied.Number++
	kept, orphan := "!summary/"+id.Prefix()+"summary.json.zst", "!summary/"+emptied.Prefix()+"summary.json.zst"
	r.putObject(kept)
	r.putObject(orphan)
	report, err := r.GC(t.Context(), GCOptions{Delete: true})
	require.NoError(t, err)
	require.Len(t, report.Leftovers, 1)
	require.Equal(t, []string{orphan, Summary}, []string{report.Leftovers[0].Key, report.Leftovers[0].Kind})
	require.Contains(t, r.keys(), kept)
	require.NotContains(t, r.keys(), orphan)
}
