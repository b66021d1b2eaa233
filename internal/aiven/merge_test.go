package aiven

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/testenv/testaiven"
	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/fs"
)

func touch(t *testing.T, path string) {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, nil, 0o600))
}

func (r *rig) touchSegment(id ids.SegmentID, startOffset int, suffixes ...string) {
	for _, suffix := range suffixes {
		touch(r.t, fmt.Sprintf("%s%s-%s/%d/%020d-%s%s", r.prefix, id.Topic, id.TopicID, id.Number, startOffset, id.ID, suffix))
	}
}

func listAll(t *testing.T, bucket store.Bucket, request store.ListRequest) (keys []string) {
	for {
		listing, err := bucket.List(t.Context(), request)
		require.NoError(t, err)
		page := listing.Prefixes
		for _, object := range listing.Objects {
			page = append(page, object.Key)
		}
		slices.Sort(page)
		require.True(t, request.Limit == 0 || len(page) <= request.Limit)
		keys, request.Token = append(keys, page...), listing.Next
		if listing.Next == "" {
			return keys
		}
	}
}

// The model is one directory that holds both kinds of segment under Tiercel's keys.
func TestAMergedListingIsThatOfOneBucket(t *testing.T) {
	for seed := range uint64(6) {
		r, random := newRig(t), rand.New(rand.NewPCG(seed, 0))
		ownDir, modelDir := t.TempDir()+"/", t.TempDir()+"/"
		r.own, _ = fs.Open(ownDir)
		model, _ := fs.Open(modelDir)
		prefixes := []string{"", "absent/", "a/hosted/", "!summary/"}
		for _, key := range []string{"a/hosted/0/1.json", "!summary/x"}[:seed%3] {
			touch(t, ownDir+key)
			touch(t, modelDir+key)
		}
		touch(t, r.prefix+"not-a-topic/0/file")
		for i := range 40 {
			id := ids.SegmentID{ID: ids.HashID([]byte{byte(i), byte(seed)}), Partition: ids.Partition{
				Topic: []string{"a", "a-b", "a.b"}[random.IntN(3)], TopicID: ids.ID{byte(1 + 60*random.IntN(2))},
				Number: []int32{0, 1, 2, 10}[random.IntN(4)],
			}}
			isOwn := random.Uint64N(5) < seed
			for _, object := range objects {
				touch(t, modelDir+id.Dir()+object.name)
				if isOwn {
					touch(t, ownDir+id.Dir()+object.name)
				} else {
					r.touchSegment(id, i, object.suffix)
				}
			}
			if !isOwn {
				r.touchSegment(ids.SegmentID{Partition: id.Partition, ID: ids.NewID()}, i, ".log", ".indexes", ".other")
			}
			if names := strings.SplitAfter(id.Dir(), "/"); i < 12 {
				prefixes = append(prefixes, strings.Join(names[:1+i%4], ""))
			}
		}
		for _, prefix := range prefixes {
			for _, request := range []store.ListRequest{{}, {Limit: 2}, {Limit: 17}, {Shallow: true}, {Shallow: true, Limit: 1}} {
				request.Prefix = prefix
				require.Equal(t, listAll(t, model, store.ListRequest{Prefix: prefix, Shallow: request.Shallow}),
					listAll(t, r.overlay(), request), "seed %d, %+v", seed, request)
			}
		}
	}
}

func TestRequestsGrowWithThePagesAndNotWithTheSegments(t *testing.T) {
	for segments, pages := range map[int]int{100: 1, 1000: 3} {
		r := newRig(t)
		var all []ids.SegmentID
		for i := range segments {
			all = append(all, ids.SegmentID{Partition: orders, ID: ids.NewID()})
			r.touchSegment(all[i], i, ".log", ".indexes", ".rsm-manifest")
		}
		require.Len(t, listAll(t, r.overlay(), store.ListRequest{Prefix: orders.Prefix()}), 3*segments)
		require.Equal(t, pages, r.lists)
		for _, id := range all {
			_, err := segment.ReadManifest(t.Context(), r.overlay(), id)
			require.ErrorContains(t, err, "is damaged", "the empty manifest is found")
		}
		absent := ids.SegmentID{Partition: orders, ID: ids.NewID()}
		_, err := segment.ReadManifestAt(t.Context(), r.overlay(), absent, 5)
		require.True(t, errkind.NotFound.Has(err))
		require.NoError(t, segment.Delete(t.Context(), r.overlay(), all[0]))
		require.Equal(t, pages, r.lists)
	}
}

func TestASegmentIsAbsentOnlyAfterANewListing(t *testing.T) {
	r := newRig(t)
	require.Empty(t, listAll(t, r.overlay(), store.ListRequest{Prefix: orders.Prefix()}))
	w := r.write(testaiven.Format{ChunkBytes: 1000}, small)
	_, err := segment.ReadManifest(t.Context(), r.overlay(), w.SegmentID)
	require.NoError(t, err)
}

func TestOnlyADeleteRemovesAivensObjects(t *testing.T) {
	r, format := newRig(t), testaiven.Format{ChunkBytes: 1000}
	kept, unfinished := r.write(format, small), r.write(format, small)
	require.NoError(t, os.Remove(unfinished.Path+".rsm-manifest"))
	before := testaiven.Files(t, filepath.Dir(r.prefix))
	for _, w := range []testaiven.Written{kept, unfinished} {
		_, err := segment.Collect(t.Context(), r.overlay(), w.SegmentID)
		require.NoError(t, err)
	}
	require.Equal(t, before, testaiven.Files(t, filepath.Dir(r.prefix)))

	// Kafka deletes a copy that failed, too. Any sidecar finishes a delete whose marker it finds.
	require.NoError(t, segment.Delete(t.Context(), r.overlay(), unfinished.SegmentID))
	require.Len(t, testaiven.Files(t, filepath.Dir(r.prefix)), 3)
	require.NoError(t, r.own.Put(t.Context(), store.PutRequest{Key: kept.Dir() + "deleting", Body: segment.InMemory(nil)}))
	_, err := segment.Collect(t.Context(), r.overlay(), kept.SegmentID)
	require.NoError(t, err)
	require.Empty(t, testaiven.Files(t, filepath.Dir(r.prefix)))
	require.Empty(t, listAll(t, r.overlay(), store.ListRequest{}))
}
