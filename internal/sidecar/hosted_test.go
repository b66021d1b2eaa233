package sidecar

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/testenv/testlog"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/store"
)

// keepLocal stops the old timestamps of test records from expiring local copies.
const keepLocal = "log.local.retention.ms=-1"

// passes waits until the background pass has run a few times.
func (r *rig) passes() {
	r.t.Helper()
	before := r.steps.count("list", "")
	r.eventually(func(t *assert.CollectT) { assert.Greater(t, r.steps.count("list", ""), before+5) })
}

func TestAHostedLogIsReadAcrossBothTiers(t *testing.T) {
	eachCoding(t, func(t *testing.T, r *rig) {
		r.fill("t", 0, 4)
		r.produce("t", hundred(4))
		r.awaitOffsets("t", 0, 300, 500)
		r.requireRecords("t", 0, 0, 500)
		r.restart()
		for _, offset := range []int64{0, 99, 102, 299, 300, 499} {
			r.requireRecords("t", 0, offset, 500)
			reply, err := r.ListOffsets(r.ctx, &pb.ListOffsetsRequest{Topic: "t", TimestampMs: new(testlog.FirstTimestamp + 10*offset - 3)})
			require.NoError(t, err)
			assert.Equal(t, &offset, reply.Offset)
		}
		reply, err := r.ListOffsets(r.ctx, &pb.ListOffsetsRequest{Topic: "t", TimestampMs: new(int64(testlog.FirstTimestamp + 5000))})
		require.NoError(t, err)
		assert.Nil(t, reply.Offset)
	}, keepLocal, "log.local.retention.bytes="+itoa(2*hundredBytes))
}

func TestAppendPacksRecords(t *testing.T) {
	t.Parallel()
	r := newRig(t, "message.max.bytes=1000")
	given := []*pb.Record{
		{Key: []byte("k"), Value: make([]byte, 600), TimestampMs: new(int64(0)), Headers: []*pb.RecordHeader{{Key: "h"}}},
		{Key: []byte{}, Value: make([]byte, 600)}, {},
	}
	reply, err := r.Append(r.ctx, &pb.AppendRequest{Topic: "t", Records: given})
	require.NoError(t, err)
	assert.Equal(t, []int64{0, 2}, []int64{reply.BaseOffset, reply.LastOffset})
	var got []batch.Record
	for rest := r.fetchOne(t, "t", 0, 0).batches; len(rest) > 0; {
		h, _ := batch.ParseHeader(rest)
		for record, err := range batch.Records(rest[:h.Size]) {
			require.NoError(t, err)
			got = append(got, record)
		}
		rest = rest[h.Size:]
	}
	require.Len(t, got, 3)
	assert.Equal(t, batch.Record{Key: []byte("k"), Value: make([]byte, 600), Headers: []batch.RecordHeader{{Key: "h"}}}, got[0])
	assert.Equal(t, []any{[]byte{}, []byte(nil), []byte(nil)}, []any{got[1].Key, got[2].Key, got[2].Value})
	assert.InDelta(t, time.Now().UnixMilli(), got[2].Timestamp, 600_000)
}

func TestARefusedAppendChangesNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	good := testlog.Batch(0, 0, 1, []byte("v"))
	damaged := slices.Clone(good)
	damaged[len(damaged)-2] ^= 1
	r.produce("old", hundred(0))
	for _, topic := range []string{"new", "old"} {
		for i, c := range []struct {
			want    codes.Code
			request *pb.AppendRequest
		}{
			{codes.InvalidArgument, &pb.AppendRequest{Batches: damaged}},
			{codes.InvalidArgument, &pb.AppendRequest{Batches: slices.Concat(good, good[:70%len(good)])}},
			{codes.InvalidArgument, &pb.AppendRequest{}},
			{codes.InvalidArgument, &pb.AppendRequest{Batches: good, Records: []*pb.Record{{}}}},
			{codes.InvalidArgument, &pb.AppendRequest{Records: []*pb.Record{{}, {Value: make([]byte, 2*mib)}}}},
			{codes.InvalidArgument, &pb.AppendRequest{Batches: good, Partition: -1}},
			{codes.FailedPrecondition, &pb.AppendRequest{Batches: good, ExpectedBaseOffset: new(int64(7))}},
		} {
			c.request.Topic = topic
			assert.Equal(t, c.want, status.Code(errOf(r.Append(r.ctx, c.request))), "case %d of %s", i, topic)
		}
	}
	for _, topic := range []string{"", ".", "..", "a/b", "../x", "é", "a\x1b[2J", strings.Repeat("x", 250)} {
		err := errOf(r.Append(r.ctx, &pb.AppendRequest{Topic: topic, Batches: good}))
		requireCode(t, codes.InvalidArgument, err, "topic")
		assert.NotContains(t, err.Error(), "\x1b")
	}
	assert.Equal(t, [3]int64{0, 0, 100}, r.offsets(t, "old"))
	requireCode(t, codes.NotFound, errOf(r.ListOffsets(r.ctx, &pb.ListOffsetsRequest{Topic: "new"})))
	assert.NoDirExists(t, filepath.Join(r.storeDir, "new"))
	assert.NoDirExists(t, filepath.Join(r.dataDir, "logs", "new-0"))
}

func TestAHostedTopicHasOneIdentity(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.produce("t", hundred(0))
	first := r.status(t, "t")
	require.NoError(t, errOf(r.Append(r.ctx, &pb.AppendRequest{Topic: "t", Partition: 4, Records: []*pb.Record{{}}})))
	require.NoError(t, errOf(r.DeleteLog(r.ctx, &pb.DeleteLogRequest{Topic: "t"})))
	r.produce("t", hundred(0))
	reply, err := r.neighbour().DescribePartition(r.ctx, &pb.DescribePartitionRequest{Topic: "t"})
	require.NoError(t, err)
	assert.NotEqual(t, first.TopicId, reply.TopicId)
	assert.Equal(t, []any{first.TopicId, first.TopicId, int64(5)},
		[]any{first.TopicIdentity, reply.TopicIdentity, reply.TopicPartitions})
}

func TestOnlyItsOwnerDeletesASegment(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.handIn("brokers", hundred(0))
	requireCode(t, codes.FailedPrecondition, r.tryProduce("brokers", hundred(0)))
	requireCode(t, codes.FailedPrecondition, errOf(r.DeleteRecords(r.ctx, &pb.DeleteRecordsRequest{Topic: "brokers", BeforeOffset: 50})))
	requireCode(t, codes.FailedPrecondition, errOf(r.DeleteLog(r.ctx, &pb.DeleteLogRequest{Topic: "brokers"})))

	r.fill("t", 0, 1)
	r.awaitOffsets("t", 0, 100, 100)
	id := r.list(t, "t")[0].RemoteLogSegmentId
	for _, sidecar := range []*rig{r, r.neighbour()} {
		requireCode(t, codes.FailedPrecondition, errOf(sidecar.DeleteSegment(r.ctx, &pb.DeleteSegmentRequest{SegmentId: id})), "DeleteRecords")
	}
	requireCode(t, codes.FailedPrecondition, errOf(r.DeletePartition(r.ctx, &pb.DeletePartitionRequest{Topic: "t", TopicId: id.TopicId})), "DeleteLog")

	// A segment handed in under the hosted log's own ids is neither read as part of it, nor deleted with it.
	other := hundred(0)
	other.Epoch, other.Batches = 1, 30
	duplicate, err := r.tryCopy(r.ctx, &pb.CopySegmentRequest{
		LogPath: r.writeLog("t", 0, other.Bytes()), Metadata: &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: &pb.RemoteLogSegmentId{TopicId: id.TopicId}},
	})
	require.NoError(t, err)
	r.requireRecords("t", 0, 0, 100)
	require.NoError(t, errOf(r.DeleteLog(r.ctx, &pb.DeleteLogRequest{Topic: "t"})))
	r.eventually(func(t *assert.CollectT) { assert.Len(t, r.list(t, "t"), 1) })
	r.requireContent(duplicate, other.Bytes())
}

func TestRetentionByTimeReachesTheActiveSegment(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.fill("t", 0, 2)
	r.produce("t", hundred(2))
	r.awaitOffsets("t", 0, 200, 300)
	r.alter("t", map[string]string{"retention.ms": "3600000"})
	r.awaitOffsets("t", 300, 300, 300)
	require.NoError(t, errOf(r.Append(r.ctx, &pb.AppendRequest{Topic: "t", Records: []*pb.Record{{}}})))
	r.roll("t")
	r.eventually(func(t *assert.CollectT) { assert.Len(t, r.objects(), 3) })
	r.passes()
	assert.Equal(t, [3]int64{300, 300, 301}, r.offsets(t, "t"))
}

func TestARecordDatedInTheFutureDoesNotKeepItsSegmentLocal(t *testing.T) {
	t.Parallel()
	r := newRig(t, "log.local.retention.ms=200", "log.roll.ms=300")
	future := time.Date(2099, 1, 1, 0, 0, 0, 0, time.UTC).UnixMilli()
	require.NoError(t, errOf(r.Append(r.ctx, &pb.AppendRequest{Topic: "t", Records: []*pb.Record{{TimestampMs: &future}}})))
	r.awaitOffsets("t", 0, 1, 1)
}

func TestTheStartOffsetMovesBeforeAnythingIsDeleted(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.fill("t", 0, 3)
	r.awaitOffsets("t", 0, 300, 300)
	deleteBefore := func(offset int64) error {
		return errOf(r.DeleteRecords(r.ctx, &pb.DeleteRecordsRequest{Topic: "t", BeforeOffset: offset}))
	}
	requireCode(t, codes.OutOfRange, deleteBefore(301), "0 to 300")
	r.steps.fail(errOutage, func(s step) bool { return s.is("put", ".json") })
	requireCode(t, codes.Unavailable, deleteBefore(150))
	r.passes()
	assert.Len(t, r.objects(), 9)

	r.steps.fail(errOutage, func(s step) bool { return s.op == "delete" })
	require.NoError(t, deleteBefore(150))
	require.NoError(t, deleteBefore(20))
	r.restart()
	for _, sidecar := range []*rig{r, r.neighbour("store.read.only=true")} {
		reply, err := sidecar.ListOffsets(r.ctx, &pb.ListOffsetsRequest{Topic: "t", TimestampMs: new(int64(0))})
		require.NoError(t, err)
		assert.Equal(t, []int64{150, 150}, []int64{reply.LogStartOffset, *reply.Offset})
		requireCode(t, codes.OutOfRange, sidecar.fetchOne(t, "t", 149, 0).err, "150 to 300")
		sidecar.requireRecords("t", 0, 150, 300)
	}
	r.steps.set(nil)
	r.eventually(func(t *assert.CollectT) { assert.Len(t, r.objects(), 6) })
}

func TestTieringCatchesUpAfterWritesWereDenied(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.produce("t", hundred(0))
	r.steps.fail(fmt.Errorf("injected: %w", store.ErrDenied), func(s step) bool { return s.op == "put" })
	r.roll("t")
	r.fill("t", 1, 10)
	for range 3 {
		r.passes()
		s := r.status(t, "t")
		assert.Equal(t, []int64{10, 10 * hundredBytes, 0}, []int64{s.LagSegments, s.LagBytes, *s.LocalLogStartOffset})
		assert.Contains(t, s.LastError, "access denied")
	}
	r.steps.set(nil)
	r.awaitOffsets("t", 0, 1000, 1000)
	r.eventually(func(t *assert.CollectT) { assert.Empty(t, r.status(t, "t").LastError) })
}

func TestAnOutageStopsOnlyWhatNeedsTheStore(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.fill("t", 0, 1)
	r.awaitOffsets("t", 0, 100, 100)
	r.stop()
	r.steps.fail(errOutage, func(s step) bool { return s.op != "metadata" })
	r.start()
	r.fill("t", 1, 2)
	r.requireRecords("t", 0, 100, 200)
	assert.EqualValues(t, 99, r.list(t, "t")[0].EndOffset)
	requireCode(t, codes.Unavailable, r.fetchOne(t, "t", 0, 0).err)
	requireCode(t, codes.Unavailable, r.fetchOne(t, "unknown", 0, 0).err)
	requireCode(t, codes.Unavailable, r.tryProduce("new", hundred(0)))
	r.steps.set(nil)
	r.awaitOffsets("t", 0, 200, 200)
}

func TestDeleteRecordsGetsALogPastADamagedSegment(t *testing.T) {
	t.Parallel()
	r := newRig(t, "remote.storage.enable=false")
	r.fill("t", 0, 2)
	r.passes()
	assert.Empty(t, r.objects())
	flipByte(t, filepath.Join(r.dataDir, "logs/t-0/00000000000000000000.log"), 2*hundredBytes/25+100)
	f := r.fetchOne(t, "t", 0, 0)
	requireCode(t, codes.DataLoss, f.err, "00000000000000000000.log", itoa(2*hundredBytes/25))
	assert.EqualValues(t, 8, f.last.NextOffset)

	r.alter("t", map[string]string{"remote.storage.enable": "true"})
	r.eventually(func(t *assert.CollectT) {
		assert.Contains(t, r.status(t, "t").LastError, "position "+itoa(2*hundredBytes/25))
	})
	require.NoError(t, errOf(r.DeleteRecords(r.ctx, &pb.DeleteRecordsRequest{Topic: "t", BeforeOffset: 100})))
	r.awaitOffsets("t", 100, 200, 200)
}

func TestADeletedLogIsGoneAndItsNameIsFree(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.fill("t", 0, 2)
	r.awaitOffsets("t", 0, 200, 200)
	old := r.status(t, "t").TopicId
	r.steps.fail(errOutage, func(s step) bool { return s.is("put", "deleting") })
	for range 2 {
		require.NoError(t, errOf(r.DeleteLog(r.ctx, &pb.DeleteLogRequest{Topic: "t"})))
	}
	r.restartWithoutMetadata()
	requireCode(t, codes.NotFound, r.fetchOne(t, "t", 0, 0).err)
	r.produce("t", hundred(0))
	r.steps.set(nil)
	r.eventually(func(t *assert.CollectT) {
		assert.Empty(t, r.objects())
		assert.NotEqual(t, old, r.status(t, "t").TopicId)
	})
	assert.Equal(t, [3]int64{0, 0, 100}, r.offsets(t, "t"))
}

func TestCuttingDamageOutKeepsEverythingElse(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.fill("t", 0, 1)
	r.awaitOffsets("t", 0, 100, 100)
	r.restart("remote.storage.enable=false")
	r.fill("t", 1, 3)
	r.stop()
	dir := filepath.Join(r.dataDir, "logs/t-0")
	require.NoError(t, os.Truncate(filepath.Join(dir, "00000000000000000100.log"), 2*hundredBytes/25))
	require.NoError(t, os.Remove(filepath.Join(dir, "tiercel.checkpoint")))
	r.start("remote.storage.enable=true")
	r.awaitOffsets("t", 0, 300, 300)
	f := r.fetchOne(t, "t", 0, 0)
	require.NoError(t, f.err)
	assert.Equal(t, slices.Concat(hundred(0).Bytes(), hundred(1).Bytes()[:2*hundredBytes/25], hundred(2).Bytes()), f.batches)
	r.damaged = true
}
