package catalog

import (
	"context"
	"encoding/binary"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/metadata"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/store"
)

// listedBucket lists the objects of segments that it does not hold.
type listedBucket struct {
	store.Bucket
	dirs []string
}

func (b listedBucket) List(_ context.Context, r store.ListRequest) (listing store.Listing, _ error) {
	first, _ := strconv.Atoi(r.Token)
	end := min(first+1000, 3*len(b.dirs))
	for i := first; i < end; i++ {
		listing.Objects = append(listing.Objects, store.Object{Key: b.dirs[i/3] + []string{segment.IndexesName, segment.ManifestName, segment.DataName}[i%3]})
	}
	if end < 3*len(b.dirs) {
		listing.Next = strconv.Itoa(end)
	}
	return listing, nil
}

const scalePartitions = 100

func scalePartition(n int) ids.Partition {
	return ids.Partition{Topic: "t", TopicID: ids.ID{1}, Number: int32(n)}
}

func populate(b *testing.B, path string, segments int) (bucket listedBucket) {
	meta, err := metadata.Open(metadata.Options{Path: path})
	require.NoError(b, err)
	for p := range scalePartitions {
		var writes []metadata.Segment
		for n := range int64(segments / scalePartitions) {
			id := ids.SegmentID{Partition: scalePartition(p), ID: ids.HashID(binary.BigEndian.AppendUint64(nil, uint64(n)))}
			record := metadata.Segment{Metadata: &pb.RemoteLogSegmentMetadata{
				RemoteLogSegmentId: id.Proto(), StartOffset: 100 * n, EndOffset: 100*n + 99, SegmentSizeInBytes: 1 << 30, SegmentLeaderEpochs: map[int32]int64{0: 100 * n},
			}}
			writes = append(writes, InState(record, metadata.CopyStarted), InState(record, metadata.CopyFinished))
			bucket.dirs = append(bucket.dirs, id.Dir())
		}
		require.NoError(b, meta.Put(writes...))
	}
	require.NoError(b, meta.SetComplete(0))
	require.NoError(b, meta.Close())
	slices.Sort(bucket.dirs)
	return bucket
}

// BenchmarkScale compares 1,000,000 segments with 100,000, taking turns.
func BenchmarkScale(b *testing.B) {
	sizes := []int{100_000, 1_000_000}
	medians := map[string][2][]time.Duration{}
	var paths []string
	var buckets []listedBucket
	for _, size := range sizes {
		paths = append(paths, filepath.Join(b.TempDir(), "metadata.db"))
		buckets = append(buckets, populate(b, paths[len(paths)-1], size))
	}
	for round := range 2 * 9 {
		side, random := round%2, rand.New(rand.NewPCG(uint64(round), 0))
		measure := func(name string, times int, work func()) {
			start := time.Now()
			for range times {
				work()
			}
			all := medians[name]
			all[side] = append(all[side], time.Since(start)/time.Duration(times))
			medians[name] = all
		}
		var meta *metadata.Store
		var known *Catalog
		measure("start-up", 1, func() {
			var err error
			meta, err = metadata.Open(metadata.Options{Path: paths[side]})
			require.NoError(b, err)
			known = New(Options{
				Uploader: segment.Uploader{Bucket: buckets[side]}, Metadata: meta,
				Check: func(context.Context) (bool, error) { return true, nil }, Health: new(storeclient.Health), RefreshPages: 2, Log: slog.New(slog.DiscardHandler),
			})
		})
		// The first lookups also pay for mapping the file's pages into the process.
		for _, name := range []string{"first lookups", "lookup"} {
			random := rand.New(rand.NewPCG(uint64(round), 1))
			measure(name, 20_000, func() {
				_, err := meta.Find(KeyOf(scalePartition(random.IntN(scalePartitions)), false), 0, random.Int64N(int64(sizes[side])))
				require.NoError(b, err)
			})
		}
		measure("page of a listing", 50, func() {
			page, err := meta.List(metadata.Query{Topic: "t", Partition: new(random.Int32N(scalePartitions))})
			require.NoError(b, err)
			require.Len(b, page.Segments, 1000)
		})
		measure("idle pass", 30, func() {
			_, err := meta.PartitionDeletes()
			require.NoError(b, err)
			_, err = meta.Pending(metadata.Partition{})
			require.NoError(b, err)
			require.NoError(b, known.Refresh(b.Context()))
		})
		known.Close()
		require.NoError(b, meta.Close())
	}
	for _, name := range []string{"start-up", "first lookups", "lookup", "page of a listing", "idle pass"} {
		small, large := slices.Sorted(slices.Values(medians[name][0]))[4], slices.Sorted(slices.Values(medians[name][1]))[4]
		fmt.Printf("%-18s %12v with 100,000 %12v with 1,000,000   ratio %.2f\n", name, small, large, float64(large)/float64(small))
	}
}
