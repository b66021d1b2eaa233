package metadata

import (
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	bolt "go.etcd.io/bbolt"
	"pgregory.net/rapid"

	"github.com/tiercel/tiercel/internal/ids"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func openStore(t *testing.T, options Options) *Store {
	if options.Path == "" {
		options.Path = filepath.Join(t.TempDir(), "metadata.db")
	}
	s, err := Open(options)
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.Close() })
	return s
}

func newPartition(topic string, number int32) Partition {
	return Partition{Topic: topic, TopicID: ids.NewID().String(), Number: number}
}

// segmentOf returns a function that gives one segment in any state.
func segmentOf(p Partition, start, end int64, epochs map[int32]int64) func(pb.RemoteLogSegmentState) Segment {
	id := &pb.RemoteLogSegmentId{Topic: p.Topic, TopicId: p.TopicID, Partition: p.Number, Id: ids.NewID().String()}
	return func(state pb.RemoteLogSegmentState) Segment {
		return Segment{Metadata: &pb.RemoteLogSegmentMetadata{
			RemoteLogSegmentId: id, StartOffset: start, EndOffset: end, SegmentLeaderEpochs: epochs, SegmentSizeInBytes: 5 << 30, State: state,
		}}
	}
}

func TestStatesFollowKafkasMachine(t *testing.T) {
	s := openStore(t, Options{})
	states := []pb.RemoteLogSegmentState{CopyStarted, CopyFinished, DeleteStarted, DeleteFinished}
	for steps, legal := range []string{"x..x", "xxx.", ".xx.", "..xx"} {
		for i, to := range states {
			in := segmentOf(newPartition("t", 0), 0, 9, map[int32]int64{0: 0})
			for _, state := range states[:steps] {
				require.NoError(t, s.Put(in(state)))
			}
			if err := s.Put(in(to)); legal[i] == 'x' {
				assert.NoError(t, err)
			} else {
				assert.ErrorIs(t, err, ErrTransition, "%d steps, then %v", steps, to)
			}
		}
	}
}

func TestARefusedWriteFailsNoOtherInItsCommit(t *testing.T) {
	s, p := openStore(t, Options{}), newPartition("t", 0)
	var writers sync.WaitGroup
	for i := range int64(40) {
		writers.Go(func() {
			in := segmentOf(p, i, i, map[int32]int64{0: i})
			if i%2 == 0 {
				assert.NoError(t, s.Put(in(CopyStarted), in(CopyFinished)))
			} else {
				assert.ErrorIs(t, s.Put(in(CopyStarted), in(DeleteFinished)), ErrTransition)
			}
		})
	}
	writers.Wait()
	summary, err := s.Summary(p)
	require.NoError(t, err)
	assert.Equal(t, []int64{20, 20, 100 << 30}, []int64{summary.Records, summary.Segments, summary.Bytes})
}

func TestFindAgreesWithAScan(t *testing.T) {
	s := openStore(t, Options{})
	rapid.Check(t, func(t *rapid.T) {
		p := newPartition("t", 0)
		var writes []Segment
		var live []span
		for range rapid.IntRange(0, 8).Draw(t, "segments") {
			start := rapid.Int64Range(0, 30).Draw(t, "start")
			end := start + rapid.Int64Range(0, 12).Draw(t, "length")
			change := rapid.Int64Range(start, end+1).Draw(t, "change")
			in := segmentOf(p, start, end, map[int32]int64{0: start, 1: change})
			states := []pb.RemoteLogSegmentState{CopyStarted, CopyFinished, DeleteStarted, DeleteFinished}[:rapid.SampledFrom([]int{1, 2, 2, 2, 3, 4}).Draw(t, "steps")]
			for _, state := range states {
				writes = append(writes, in(state))
			}
			if len(states) == 2 {
				live = append(live, span{0, start, change - 1}, span{1, change, end})
			}
		}
		require.NoError(t, s.Put(writes...))
		for epoch := range int32(2) {
			for offset := range int64(45) {
				want := span{first: 99}
				for _, c := range live {
					from, best := max(c.first, offset), max(want.first, offset)
					if c.epoch == epoch && c.last >= from && (from < best || from == best && c.last > want.last) {
						want = c
					}
				}
				got, err := s.Find(p, epoch, offset)
				if want.first == 99 {
					require.ErrorIs(t, err, ErrNotFound)
					continue
				}
				require.NoError(t, err)
				require.Equal(t, [2]int64{max(want.first, offset), want.last}, [2]int64{max(got.FirstOffset, offset), got.LastOffset})
			}
		}
	})
}

func TestListFiltersAndPages(t *testing.T) {
	s := openStore(t, Options{})
	first := newPartition("t", 2)
	tenth := first
	tenth.Number = 10
	for _, p := range []Partition{tenth, first, newPartition("t", 2), newPartition("t", 1), newPartition("t.x", 2)} {
		for _, start := range []int64{256, 1} {
			require.NoError(t, s.Put(segmentOf(p, start, start, map[int32]int64{0: start})(CopyStarted)))
		}
	}
	list := func(q Query) (got []int64) {
		for q.Limit = 3; ; {
			page, err := s.List(q)
			require.NoError(t, err)
			for _, segment := range page.Segments {
				got = append(got, 1000*int64(segment.Metadata.RemoteLogSegmentId.Partition)+segment.Metadata.StartOffset)
			}
			q.After = page.Next
			if page.Next == nil {
				return got
			}
		}
	}
	assert.Len(t, list(Query{}), 10)
	assert.Equal(t, []int64{2001, 2256, 10001, 10256}, list(Query{Topic: "t", TopicID: first.TopicID}))
	assert.Equal(t, slices.Repeat([]int64{2001, 2256}, 2), list(Query{Topic: "t", Partition: new(int32(2))}))
	assert.Empty(t, list(Query{LeaderEpoch: new(int32(1))}))
}

func TestAFileOfAnotherBucketOrANewerVersionIsNotUsed(t *testing.T) {
	options := Options{Path: filepath.Join(t.TempDir(), "metadata.db"), Source: "s3://a"}
	s := openStore(t, options)
	require.NoError(t, s.StartPartitionDelete(newPartition("t", 0)))
	require.NoError(t, s.SetComplete(s.Generation()))
	require.NoError(t, s.Close())

	options.Source = "s3://b"
	s = openStore(t, options)
	doomed, err := s.PartitionDeletes()
	require.NoError(t, err)
	assert.Empty(t, doomed)
	assert.False(t, s.Complete())
	assert.FileExists(t, options.Path+".other")

	require.NoError(t, s.db.Update(func(tx *bolt.Tx) error { return tx.Bucket(headerBucket).Put(versionKey, []byte("2")) }))
	require.NoError(t, s.Close())
	_, err = Open(options)
	require.ErrorContains(t, err, "version 2")
	assert.NoFileExists(t, options.Path+".damaged")
}
