package sidecar

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// rival is segment number n with other values than hundred(n) has.
func rival(n int) testlog.Log {
	log := hundred(n)
	log.Epoch = 7
	return log
}

func (r *rig) adopt(topic string) [2]int64 {
	r.t.Helper()
	reply, err := r.AdoptLog(r.ctx, &pb.AdoptLogRequest{Topic: topic})
	require.NoError(r.t, err)
	return [2]int64{reply.LogStartOffset, reply.LogEndOffset}
}

func (r *rig) setting(topic, name string) string {
	reply, err := r.DescribeConfigs(r.ctx, &pb.DescribeConfigsRequest{Topic: topic})
	require.NoError(r.t, err)
	for _, entry := range reply.Configs {
		if entry.Name == name {
			return entry.Value
		}
	}
	return ""
}

func (r *rig) awaitLost(topic string) {
	r.t.Helper()
	r.eventually(func(t *assert.CollectT) { assert.Contains(t, r.status(t, topic).LastError, "another writer") })
}

func TestALogOutlivesItsDisk(t *testing.T) {
	t.Parallel()
	r := newRig(t, withoutTail)
	r.alter("t", map[string]string{"retention.bytes": "1GiB"})
	r.fill("t", 0, 3)
	r.awaitTiered("t", 3)
	require.NoError(t, errOf(r.DeleteRecords(r.ctx, &pb.DeleteRecordsRequest{Topic: "t", BeforeOffset: 42})))
	r.produce("t", rival(3))
	id := r.status(t, "t").TopicId
	r.stop()
	require.NoError(t, os.RemoveAll(r.dataDir))
	r.start("log.retention.bytes=1")

	reply, err := r.ListOffsets(r.ctx, &pb.ListOffsetsRequest{Topic: "t"})
	require.NoError(t, err)
	assert.Equal(t, []any{id, int64(42), int64(300)}, []any{reply.TopicId, reply.LogStartOffset, reply.LogEndOffset})
	assert.Equal(t, "1073741824", r.setting("t", "retention.bytes"))
	r.requireRecords("t", 0, 42, 300)
	requireCode(t, codes.FailedPrecondition, r.tryProduce("t", hundred(3)), "tiercel adopt")
	requireCode(t, codes.NotFound, errOf(r.AdoptLog(r.ctx, &pb.AdoptLogRequest{Topic: "other"})))

	assert.Equal(t, [2]int64{42, 300}, r.adopt("t"))
	r.fill("t", 3, 4)
	assert.Equal(t, [2]int64{42, 400}, r.adopt("t"))
	r.awaitOffsets("t", 42, 400, 400)
	r.requireRecords("t", 0, 42, 400)
}

func TestALogKeepsItsOverridesWhenOnlyTheDataDirIsLost(t *testing.T) {
	t.Parallel()
	r := newRig(t, "log.dirs="+t.TempDir())
	r.alter("t", map[string]string{"retention.bytes": "-1"})
	r.fill("t", 0, 2)
	r.awaitTiered("t", 2)
	r.stop()
	require.NoError(t, os.RemoveAll(r.dataDir))
	r.start("log.retention.bytes=1")
	r.fill("t", 2, 3)
	r.awaitOffsets("t", 0, 300, 300)
	assert.Equal(t, "-1", r.setting("t", "retention.bytes"))
}

func TestAFormerOwnersLateSegmentIsNotPartOfTheLog(t *testing.T) {
	t.Parallel()
	old := newRig(t, withoutTail)
	old.fill("t", 0, 1)
	old.awaitTiered("t", 1)
	arrived, release := old.steps.hold(func(s step) bool { return s.is("put", segment.ManifestName) })
	old.produce("t", rival(1))
	old.produce("t", rival(2))
	old.roll("t")
	<-arrived

	heir := old.neighbour()
	requireCode(t, codes.FailedPrecondition, heir.tryProduce("t", hundred(1)))
	assert.Equal(t, [2]int64{0, 100}, heir.adopt("t"))
	heir.fill("t", 1, 2)
	heir.awaitOffsets("t", 0, 200, 200)
	release()
	old.awaitLost("t")
	old.restart()
	requireCode(t, codes.FailedPrecondition, old.tryProduce("t", rival(3)), "another writer")
	for _, sidecar := range []*rig{old, heir, old.neighbour()} {
		sidecar.awaitOffsets("t", 0, 200, 200)
		sidecar.requireRecords("t", 0, 0, 200)
	}

	assert.Equal(t, [2]int64{0, 200}, old.adopt("t"))
	kept, err := filepath.Glob(filepath.Join(old.dataDir, "logs", "t-0.*-stray", "00000000000000000100.log"))
	require.NoError(t, err)
	assert.Len(t, kept, 1, "the records that were never part of the log are kept")
	old.fill("t", 2, 3)
	old.restart()
	old.awaitOffsets("t", 0, 300, 300)
	old.requireRecords("t", 0, 0, 300)
}

func TestACopyOfADiskCannotForkALog(t *testing.T) {
	t.Parallel()
	r := newRig(t, withoutTail)
	r.fill("t", 0, 1)
	r.awaitOffsets("t", 0, 100, 100)
	r.stop()
	twin := r.neighbour(withoutTail)
	twin.stop()
	require.NoError(t, os.RemoveAll(twin.dataDir))
	require.NoError(t, os.CopyFS(twin.dataDir, os.DirFS(r.dataDir)))
	r.start()
	twin.start()
	arrived, release := twin.steps.hold(func(s step) bool { return s.is("put", segment.DataName) })
	twin.produce("t", rival(1))
	twin.produce("t", rival(2))
	twin.roll("t")
	<-arrived
	r.fill("t", 1, 2)
	r.awaitOffsets("t", 0, 200, 200)
	release()
	twin.awaitLost("t")
	assert.Len(t, r.objects(), 6)
	twin.requireRecords("t", 0, 0, 200)
	r.requireRecords("t", 0, 0, 200)
}

func TestALogFollowsAChangeOfStoreOnlyIfNothingIsLeftBehind(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.alter("whole", map[string]string{"local.retention.ms": "-1"})
	for _, topic := range []string{"whole", "tiered"} {
		r.fill(topic, 0, 1)
		r.awaitTiered(topic, 1)
	}
	r.awaitOffsets("tiered", 0, 100, 100)
	r.damaged = true
	r.restart("store.url=file://" + t.TempDir())
	r.awaitTiered("whole", 1)
	r.eventually(func(t *assert.CollectT) { assert.Contains(t, r.status(t, "tiered").LastError, "check store.url") })
	requireCode(t, codes.DataLoss, r.fetchOne(t, "tiered", 0, 0).err)
	assert.Equal(t, [2]int64{100, 100}, r.adopt("tiered"))
}

func TestAReadOnlySidecarWritesNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.fill("t", 0, 1)
	r.awaitTiered("t", 1)
	m := r.handIn("u", hundred(0))
	reader := r.neighbour("store.read.only=true", "log.retention.ms=1")
	reader.steps.set(func(s step) error {
		assert.False(t, s.writes() && s.op != "metadata", "%s %s", s.op, s.key)
		return s.do()
	})
	reader.requireRecords("t", 0, 0, 100)
	reader.requireContent(m, hundred(0).Bytes())
	for _, err := range []error{
		reader.tryProduce("new", hundred(0)), errOf(reader.tryCopy(r.ctx, r.requestFor(hundred(0).Bytes()))),
		errOf(reader.DeleteSegment(r.ctx, &pb.DeleteSegmentRequest{SegmentId: m.RemoteLogSegmentId})),
		errOf(reader.DeletePartition(r.ctx, &pb.DeletePartitionRequest{Topic: "u", TopicId: topicID})),
		errOf(reader.DeleteLog(r.ctx, &pb.DeleteLogRequest{Topic: "t"})), errOf(reader.AdoptLog(r.ctx, &pb.AdoptLogRequest{Topic: "t"})),
	} {
		requireCode(t, codes.FailedPrecondition, err, "store.read.only")
	}
	reader.passes()
}
