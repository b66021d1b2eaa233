package sidecar

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func (r *rig) logged() string {
	r.log.Lock()
	defer r.log.Unlock()
	return r.log.String()
}

func (r *rig) statusOfAll() *pb.GetStatusResponse {
	reply, err := r.GetStatus(r.ctx, &pb.GetStatusRequest{})
	require.NoError(r.t, err)
	return reply
}

func TestACopyThatIsRefusedEarlyShowsUntilOneSucceeds(t *testing.T) {
	r := newRig(t)
	id := newID("t")
	outside := filepath.Join(t.TempDir(), "t-0", "00000000000000000000.log")
	for name, refuse := range map[string]func() error{
		"segment.roots": func() error {
			return errOf(r.tryCopy(r.ctx, &pb.CopySegmentRequest{LogPath: outside, Metadata: &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: id}}))
		},
		"is not under": func() error { return errOf(r.tryCopy(r.ctx, &pb.CopySegmentRequest{LogPath: outside})) },
		"start_offset -1": func() error {
			return errOf(r.upload(&pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: id, SegmentSizeInBytes: 1, StartOffset: -1}, nil))
		},
	} {
		require.Error(t, refuse())
		// Kafka deletes what it failed to copy.
		r.delete(id)
		var shown string
		for _, p := range r.statusOfAll().Partitions {
			shown += p.LastError
		}
		assert.Regexp(t, "a copy failed: .*"+name, shown)
		assert.Regexp(t, `level=WARN msg="a copy of a segment failed" partition=t-0 .*`+name, r.logged())

		r.handIn("t", hundred(0))
		require.Len(t, r.statusOfAll().Partitions, 1)
		assert.Empty(t, r.status(t, "t").LastError)
	}

	_, err := r.tryCopy(r.ctx, &pb.CopySegmentRequest{})
	require.Error(t, err)
	assert.Contains(t, r.statusOfAll().UnattributedError, "log_path is missing")
}

func TestDeletingAPartitionEndsItsFailures(t *testing.T) {
	r := newRig(t)
	for _, given := range []*pb.RemoteLogSegmentMetadata{nil, {RemoteLogSegmentId: newID("t")}} {
		_, err := r.tryCopy(r.ctx, &pb.CopySegmentRequest{LogPath: "/elsewhere/t-0/x.log", Metadata: given})
		requireCode(t, codes.PermissionDenied, err)
	}
	require.NotEmpty(t, r.statusOfAll().Partitions)
	_, err := r.DeletePartition(r.ctx, &pb.DeletePartitionRequest{Topic: "t", TopicId: topicID})
	require.NoError(t, err)
	assert.Empty(t, r.statusOfAll().Partitions)
}

func TestAReadOfASegmentThatTheStoreLacksShowsUntilItIsBack(t *testing.T) {
	r := newRig(t)
	lost, kept := r.handIn("t", hundred(0)), r.handIn("t", hundred(1))
	dir, aside := filepath.Dir(r.path(lost, "indexes")), filepath.Join(t.TempDir(), "aside")
	require.NoError(t, os.Rename(dir, aside))
	requireCode(t, codes.NotFound, errOf(r.readIndex(lost, pb.IndexType_INDEX_TYPE_OFFSET)))
	require.NoError(t, errOf(r.read(r.ctx, kept, 0, nil)))
	assert.Contains(t, r.status(t, "t").LastError, "a read failed: segment "+lost.RemoteLogSegmentId.Id)
	assert.Contains(t, r.logged(), `level=WARN msg="a read of a segment failed" partition=t-0`)

	require.NoError(t, os.Rename(aside, dir))
	require.NoError(t, errOf(r.read(r.ctx, lost, 0, nil)))
	assert.Empty(t, r.status(t, "t").LastError)
}

func TestWhatKafkaDoesAllTheTimeIsNoFailure(t *testing.T) {
	r := newRig(t)
	expired, kept := r.handIn("t", hundred(0)), r.handIn("t", hundred(1))
	requireCode(t, codes.NotFound, errOf(r.readIndex(kept, pb.IndexType_INDEX_TYPE_TRANSACTION)))
	r.delete(expired.RemoteLogSegmentId)
	requireCode(t, codes.NotFound, errOf(r.read(r.ctx, expired, 0, nil)))
	assert.Empty(t, r.status(t, "t").LastError)

	// A broker that keeps asking has not deleted it.
	requireCode(t, codes.NotFound, errOf(r.read(r.ctx, expired, 0, nil)))
	assert.Contains(t, r.status(t, "t").LastError, "a read failed")
}

func TestStatusGivesTheAgeOfItsViewAndWhyItGrows(t *testing.T) {
	r := newRig(t)
	store := func(t *assert.CollectT) *pb.StoreStatus {
		reply, err := r.GetStatus(r.ctx, &pb.GetStatusRequest{})
		require.NoError(t, err)
		return reply.Store
	}
	r.eventually(func(t *assert.CollectT) { require.NotNil(t, store(t).ViewAgeMs) })
	r.steps.fail(errOutage, func(s step) bool { return s.op == "list" })
	r.eventually(func(t *assert.CollectT) {
		require.Contains(t, store(t).RefreshError, "injected")
		require.Greater(t, store(t).GetViewAgeMs(), int64(1000))
	})
	r.steps.set(nil)
	r.eventually(func(t *assert.CollectT) {
		require.Empty(t, store(t).RefreshError)
		require.Less(t, store(t).GetViewAgeMs(), int64(1000))
	})
}

func TestAlteringRetentionForABrokersTopicWarns(t *testing.T) {
	r := newRig(t)
	warnings := func(r *rig, topic, key string) []string {
		reply, err := r.AlterConfigs(r.ctx, &pb.AlterConfigsRequest{Topic: topic, Set: map[string]string{key: "604800000"}})
		require.NoError(t, err)
		return reply.Warnings
	}
	r.produce("hosted", hundred(0))
	assert.Empty(t, warnings(r, "new", "retention.ms"))
	assert.Empty(t, warnings(r, "", "log.retention.ms"))

	other := r.neighbour("remote.log.manager.task.interval.ms=3600000")
	r.handIn("kafka", hundred(0))
	assert.Regexp(t, "kafka-configs.sh", warnings(r, "kafka", "retention.ms"))
	assert.Regexp(t, "kafka-configs.sh", warnings(other, "kafka", "retention.ms"))
	assert.Regexp(t, "kafka-configs.sh", warnings(r, "", "log.retention.ms"))
	assert.Empty(t, warnings(r, "hosted", "retention.ms"))
	assert.Empty(t, warnings(r, "", "fetch.max.bytes"))
}
