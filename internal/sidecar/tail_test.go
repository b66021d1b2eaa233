package sidecar

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"google.golang.org/grpc/codes"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/hosted"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/repair"
	"github.com/tiercel/tiercel/internal/tail"
	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/store"
)

const withoutTail = "log.remote.tail.ms=-1"

func writesTail(s step) bool { return s.writes() && strings.HasPrefix(s.key, tail.Prefix) }

func (r *rig) appendAt(topic string, offset int64, durability pb.Durability) error {
	return errOf(r.Append(r.ctx, &pb.AppendRequest{
		Topic: topic, Batches: testlog.Log{Start: offset, Batches: 1}.Bytes(), Durability: durability, ExpectedBaseOffset: &offset,
	}))
}

func (r *rig) adoptAll() []*pb.AdoptLogsResponse {
	conn := r.dial()
	defer conn.Close()
	adopted, err := drain(pb.NewAdoptionServiceClient(conn).AdoptLogs(r.ctx, &pb.AdoptLogsRequest{}))
	require.NoError(r.t, err)
	for _, one := range adopted {
		require.Empty(r.t, one.Error)
	}
	return adopted
}

func TestBufferedRecordsReachTheStoreBesideASlowCopy(t *testing.T) {
	t.Parallel()
	r := newRig(t, "log.remote.tail.ms=200")
	copying, release := r.steps.hold(func(s step) bool { return s.writes() && strings.HasSuffix(s.key, "segment.log") })
	defer release()
	r.produce("t", testlog.Log{Batches: 1})
	r.roll("t")
	<-copying
	require.NoError(t, r.appendAt("t", 1, pb.Durability_DURABILITY_BUFFERED))
	r.eventually(func(t *assert.CollectT) {
		status := r.status(t, "t")
		assert.Equal(t, []int64{2, 0, 0}, []int64{status.GetStoredEndOffset(), status.TailAgeMs, status.RemoteSegments})
	})
}

func TestAnOutageHidesAndRefusesOnlyWhatWaitsForTheStore(t *testing.T) {
	t.Parallel()
	r := newRig(t, "log.remote.tail.ms=100")
	r.alter("acked", map[string]string{"remote.tail.ack": "true"})
	for _, topic := range []string{"acked", "plain"} {
		require.NoError(t, r.appendAt(topic, 0, pb.Durability_DURABILITY_REMOTE))
	}
	r.steps.fail(store.ErrUnavailable, writesTail)
	// The second try is a mismatch of offsets, which must not pass for proof that the first has succeeded.
	for range 2 {
		requireCode(t, codes.Unavailable, r.appendAt("acked", 1, pb.Durability_DURABILITY_SYNCED), "does not have the newest")
	}
	require.NoError(t, r.appendAt("plain", 1, pb.Durability_DURABILITY_SYNCED))
	requireCode(t, codes.Unavailable, r.appendAt("plain", 2, pb.Durability_DURABILITY_REMOTE))
	r.eventually(func(t *assert.CollectT) {
		status, err := r.GetStatus(r.ctx, &pb.GetStatusRequest{Topic: "plain"})
		require.NoError(t, err)
		assert.Positive(t, status.Partitions[0].TailOverdueMs)
		assert.Contains(t, status.TailError, "unavailable")
	})
	for range 2 {
		assert.EqualValues(t, 3, r.offsets(t, "plain")[2])
		assert.EqualValues(t, 1, r.offsets(t, "acked")[2])
		assert.Len(t, r.consume(t, "acked", 0, 0, 1), 1)
		for offset, count := range []int{1, 0, 0} {
			found := r.fetchOne(t, "acked", int64(offset), mib)
			records, _ := testlog.Decode(found.batches)
			assert.NoError(t, found.err)
			assert.Len(t, records, count)
		}
		found, err := r.ListOffsets(r.ctx, &pb.ListOffsetsRequest{Topic: "acked", TimestampMs: new(int64(testlog.FirstTimestamp + 1))})
		require.NoError(t, err)
		assert.Nil(t, found.Offset)
		r.restart()
		assert.ErrorIs(t, r.exit, hosted.ErrNotShipped)
	}
	r.steps.set(nil)
	requireCode(t, codes.FailedPrecondition, r.appendAt("acked", 1, pb.Durability_DURABILITY_SYNCED), "the log ends at 2")
	assert.EqualValues(t, 2, r.offsets(t, "acked")[2])

	r.alter("local", map[string]string{"remote.storage.enable": "false"})
	requireCode(t, codes.FailedPrecondition, r.appendAt("local", 0, pb.Durability_DURABILITY_REMOTE), "remote.storage.enable")
}

func TestAPlannedMoveKeepsRecordsProducersSettingsAndOffsets(t *testing.T) {
	t.Parallel()
	c := newGroupClient(t)
	w := c.wire()
	w.requireCode(nil, w.create("t", 2, "remote.tail.ms", "3600000").ErrorCode)
	for sequence := range int32(3) {
		if w.requireCode(nil, w.produce(sequenced("t", sequence)).ErrorCode); sequence == 0 {
			c.roll("t")
			c.awaitOffsets("t", 0, 1, 1)
		}
	}
	require.NoError(t, c.commit(commitOf("behind", "t", 2)))
	require.NoError(t, c.commit(commitOf("ahead", "t", 9)))
	c.stop()
	require.NoError(t, c.exit)
	c.damaged = true // It is not started again.

	// The first adopter has no listener, and loses its disk before it writes anything more.
	first := (&rig{t: t, storeDir: c.storeDir, src: c.src}).neighbour()
	adopted := first.adoptAll()
	require.Len(t, adopted, 2)
	assert.Equal(t, []int64{1, 3}, []int64{adopted[0].Adopted.RecoveredStartOffset, adopted[0].Adopted.RecoveredEndOffset})
	assert.NotNil(t, adopted[0].Adopted.FormerOwnerIdleMs)
	first.steps.fail(store.ErrUnavailable, step.writes)
	first.stop()
	first.damaged = true

	n := &groupClient{listener: testenv.ReserveAddress(t)}
	n.rig = (&rig{t: t, storeDir: c.storeDir, src: c.src}).neighbour("kafka.listen=" + n.listener)
	n.connect()
	require.Len(t, n.adoptAll(), 2)
	assert.Empty(t, n.adoptAll())
	assert.Equal(t, []string{"t=2"}, n.committed("behind", nil))
	assert.Equal(t, []string{"t=3"}, n.committed("ahead", nil))
	w = n.wire()
	for sequence := range int32(4) {
		assert.EqualValues(t, sequence, w.produce(sequenced("t", sequence)).BaseOffset, "a repeat keeps its offset")
	}
	w.requireCode(kerr.OutOfOrderSequenceNumber, w.produce(sequenced("t", 9)).ErrorCode)
	settings, err := n.DescribeConfigs(n.ctx, &pb.DescribeConfigsRequest{Topic: "t"})
	require.NoError(t, err)
	assert.Contains(t, settings.String(), "3600000")
}

func TestAnAdopterWithoutTheKeyLeavesTheOwnerAlone(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.encrypt()
	require.NoError(t, r.appendAt("t", 0, pb.Durability_DURABILITY_REMOTE))
	n := r.neighbour()
	n.damaged = true // It cannot read the log.
	requireCode(t, codes.FailedPrecondition, errOf(n.AdoptLog(n.ctx, &pb.AdoptLogRequest{Topic: "t"})), "keyring")
	require.NoError(t, r.appendAt("t", 1, pb.Durability_DURABILITY_REMOTE))
}

func TestADuplicateWaitsForTheStoreAsItsOriginalDoes(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener, "log.remote.tail.ack=true")
	w := r.wire()
	w.requireCode(nil, w.create("t", 1).ErrorCode)
	r.steps.fail(store.ErrUnavailable, writesTail)
	for range 2 {
		w.requireCode(kerr.KafkaStorageError, w.produce(sequenced("t", 0)).ErrorCode)
	}
	r.steps.set(nil)
	r.eventually(func(t *assert.CollectT) { assert.Zero(t, w.produce(sequenced("t", 0)).ErrorCode) })
	assert.EqualValues(t, 1, r.offsets(t, "t")[2])
}

func TestRestoreVerifyAndGCKnowTheTail(t *testing.T) {
	t.Parallel()
	r := newRig(t, "remote.log.manager.task.interval.ms=3600000")
	r.produce("t", testlog.Log{Batches: 1})
	r.roll("t")
	r.awaitTiered("t", 1)
	// The first of these goes to a piece.
	large := sized(1, 9)
	r.produce("t", large)
	for offset := large.End(); offset < large.End()+2; offset++ {
		require.NoError(t, r.appendAt("t", offset, pb.Durability_DURABILITY_REMOTE))
	}
	r.stop()
	r.damaged = true
	static, err := config.Load(config.Sources{Set: []string{"store.url=file://" + r.storeDir}})
	require.NoError(t, err)
	tools, err := repair.Open(r.ctx, static.Config())
	require.NoError(t, err)
	defer tools.Close()
	restore := func(to *int64) (offsets []int64, _ error) {
		options := repair.RestoreOptions{Partition: ids.Partition{Topic: "t"}, To: t.TempDir(), ToOffset: to}
		restored, err := tools.Restore(r.ctx, options)
		paths, _ := filepath.Glob(filepath.Join(restored.Dir, "*.log"))
		for _, path := range paths {
			content, _ := os.ReadFile(path)
			records, err := testlog.Decode(content)
			require.NoError(t, err)
			for _, record := range records {
				require.EqualValues(t, len(offsets), record.Offset)
				offsets = append(offsets, record.Offset)
			}
		}
		return offsets, err
	}
	damaged := func(deep bool) []repair.Finding {
		report, err := tools.Verify(r.ctx, repair.VerifyOptions{Deep: deep})
		require.NoError(t, err)
		require.Empty(t, report.Unchecked)
		return report.Damaged
	}
	collect := func(remove bool) int {
		report, err := tools.GC(r.ctx, repair.GCOptions{Delete: remove})
		require.NoError(t, err)
		require.Empty(t, report.Failed)
		return len(report.Leftovers)
	}
	collect(true)
	for to, count := range map[*int64]int64{nil: large.End() + 2, new(int64(5)): 6} {
		offsets, err := restore(to)
		require.NoError(t, err)
		assert.Len(t, offsets, int(count))
	}
	assert.Empty(t, damaged(true))

	pieces, _ := filepath.Glob(filepath.Join(r.storeDir, tail.Prefix, "*/pieces/t/*/0/0/*"))
	require.NotEmpty(t, pieces)
	flipByte(t, pieces[0], 1000)
	assert.Empty(t, damaged(false))
	assert.Len(t, damaged(true), 1)
	require.ErrorContains(t, errOf(restore(nil)), "is damaged")
	require.NoError(t, os.Remove(pieces[0]))
	assert.Len(t, damaged(false), 1)
	require.ErrorContains(t, errOf(restore(nil)), "--to-offset 0")

	// An adopter that cannot delete leaves the former owner's entries.
	n := (&rig{t: t, storeDir: r.storeDir, src: r.src}).neighbour()
	n.steps.fail(store.ErrDenied, func(s step) bool { return writesTail(s) && s.op == "delete" })
	require.NoError(t, errOf(n.AdoptLog(n.ctx, &pb.AdoptLogRequest{Topic: "t", SkipDamaged: true})))
	assert.Positive(t, collect(false))
	assert.Positive(t, collect(true))
	assert.Zero(t, collect(false))
}
