package sidecar

import (
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tiercel/tiercel/internal/testenv/testlog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func oneRecord(offset int) testlog.Log { return testlog.Log{Start: int64(offset), Batches: 1} }

// handInMany stores a segment for each offset, and waits for the partition's summary.
func (r *rig) handInMany(from, until int) {
	var uploads errgroup.Group
	uploads.SetLimit(16)
	for offset := from; offset < until; offset++ {
		uploads.Go(func() error {
			log := oneRecord(offset).Bytes()
			return errOf(r.upload(&pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: newID("t"), SegmentSizeInBytes: int64(len(log))}, log))
		})
	}
	require.NoError(r.t, uploads.Wait())
	r.restart()
}

func (r *rig) summaryPath() string {
	return filepath.Join(r.storeDir, "!summary", "t", topicID, "0", "summary.json.zst")
}

// newReader starts a sidecar whose background passes are too rare to be counted.
func (r *rig) newReader() *rig {
	return r.neighbour("store.read.only=true", "remote.log.manager.task.interval.ms=30000")
}

func (r *rig) requests() int { return r.steps.count("get", "") + r.steps.count("list", "") }

func requireCheapToRead(t *testing.T, segments, mostRequests int) {
	r := newRig(t, "remote.log.manager.task.interval.ms=30000")
	r.damaged = true // The final check would read every segment.
	r.handInMany(0, segments)
	reader := r.newReader()
	first := reader.fetch(t, &pb.FetchRequest{
		Partitions: []*pb.FetchPartition{{Topic: "t"}}, MaxBytes: 1, IsolationLevel: pb.IsolationLevel_ISOLATION_LEVEL_READ_COMMITTED,
	})["t"]
	require.NoError(t, first.err)
	assert.Equal(t, oneRecord(0).Bytes(), first.batches)
	assert.EqualValues(t, segments, first.last.GetLastStableOffset())
	reader.eventually(func(t *assert.CollectT) {
		status, err := reader.GetStatus(r.ctx, &pb.GetStatusRequest{})
		require.NoError(t, err)
		require.False(t, status.Store.Rebuilding)
	})
	t.Logf("%d segments: %d requests after the start-up check", segments, reader.requests())
	const startUpCheck = 28 // at its longest; the rig does not count it
	assert.LessOrEqual(t, reader.requests()+startUpCheck, mostRequests)

	// Twenty readers wait at the end, with fetches as short as a Kafka consumer's.
	reader.steps.set(nil)
	began := time.Now()
	var readers sync.WaitGroup
	atEnd := &pb.FetchRequest{Partitions: []*pb.FetchPartition{{Topic: "t", Offset: int64(segments)}}, MaxWaitMs: new(int64(500))}
	for range 20 {
		readers.Go(func() {
			for range 12 {
				frames, err := drain(reader.Fetch(r.ctx, atEnd))
				if assert.NoError(t, err) {
					assert.Empty(t, frames[0].Error.GetMessage())
				}
			}
		})
	}
	readers.Wait()
	t.Logf("waiting: %d requests in %v", reader.requests(), time.Since(began))
	assert.LessOrEqual(t, reader.requests(), int(time.Since(began).Seconds()))

	r.handIn("t", oneRecord(segments))
	reader.steps.set(nil)
	atEnd.MaxWaitMs = new(int64(120_000))
	assert.Equal(t, oneRecord(segments).Bytes(), reader.fetch(t, atEnd)["t"].batches)
	assert.Less(t, reader.steps.count("get", ""), 10)
}

func TestAPartitionIsCheapToReadAndToWaitOn(t *testing.T) {
	t.Parallel()
	requireCheapToRead(t, 100, 50)
}

func TestLargePartitionIsCheapToReadAndToWaitOn(t *testing.T) {
	if testing.Short() {
		t.Skip("it stores thousands of segments")
	}
	requireCheapToRead(t, 1000, 50)
	if os.Getenv("TIERCEL_TEST_SCALE") != "" {
		requireCheapToRead(t, 10_000, 100)
	}
}

func TestAStaleOrDamagedSummaryCostsOnlyTime(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.handInMany(0, 40)
	stale, err := os.ReadFile(r.summaryPath())
	require.NoError(t, err)

	// The first segment goes, the last is replaced by a longer one under its id, and one more follows.
	all := r.list(t, "t")
	r.delete(all[0].RemoteLogSegmentId)
	r.delete(all[39].RemoteLogSegmentId)
	longer := testlog.Log{Start: 39, Batches: 2}.Bytes()
	_, err = r.upload(&pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: all[39].RemoteLogSegmentId, SegmentSizeInBytes: int64(len(longer))}, longer)
	require.NoError(t, err)
	r.handInMany(41, 42)
	for _, summary := range [][]byte{stale, stale[:len(stale)/2], nil} {
		require.NoError(t, os.WriteFile(r.summaryPath(), summary, 0o600))
		reader := r.newReader()
		assert.Equal(t, [3]int64{1, 42, 42}, reader.offsets(t, "t"))
		assert.Len(t, reader.consume(t, "t", 0, 1, 42), 41)
	}

	_, err = r.DeletePartition(r.ctx, &pb.DeletePartitionRequest{Topic: "t", TopicId: topicID})
	require.NoError(t, err)
	r.eventually(func(t *assert.CollectT) { assert.Empty(t, r.objects()) })
}

func TestAWaitingReaderFindsSegmentsThatNoSummaryAnnouncesAndIsToldOfAnOutage(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.handIn("t", oneRecord(0))
	reader := r.newReader()
	atEnd := &pb.FetchRequest{Partitions: []*pb.FetchPartition{{Topic: "t", Offset: 1}}, MaxWaitMs: new(int64(1))}
	require.NoError(t, reader.fetch(t, atEnd)["t"].err)
	r.handIn("t", oneRecord(1))
	atEnd.MaxWaitMs = new(int64(120_000))
	assert.Equal(t, oneRecord(1).Bytes(), reader.fetch(t, atEnd)["t"].batches)

	reader.steps.fail(errOutage, func(step) bool { return true })
	atEnd.Partitions[0].Offset = 2
	assert.ErrorContains(t, reader.fetch(t, atEnd)["t"].err, "injected")
}

// Each segment commits the transaction of the one before, and begins another. One more stays open from the middle on.
func TestTransactionsWithoutSnapshotsAreCheapToRead(t *testing.T) {
	t.Parallel()
	const segments, stuck = 60, 30
	r := newRig(t, quiet)
	r.damaged = true // The final check would read every segment.
	for n := range int64(segments) {
		third := testlog.Batch(3*n+2, 0, testlog.FirstTimestamp, nil)
		if n == stuck {
			third = testlog.Transactional(3*n+2, 0, 9, nil)
		}
		r.handInAs("t", topicID, 0, 3*n,
			slices.Concat(testlog.Marker(3*n, 0, 1+n%2, true), testlog.Transactional(3*n+1, 0, 2-n%2, nil), third))
	}
	r.restart()
	reader := r.newReader()
	first := reader.fetch(t, &pb.FetchRequest{
		Partitions: []*pb.FetchPartition{{Topic: "t"}}, MaxBytes: 1, IsolationLevel: pb.IsolationLevel_ISOLATION_LEVEL_READ_COMMITTED,
	})["t"]
	require.NoError(t, first.err)
	assert.EqualValues(t, 3*stuck+2, first.last.GetLastStableOffset())
	assert.Less(t, reader.steps.count("get", "manifest.json"), 10)
}
