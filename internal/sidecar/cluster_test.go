package sidecar

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"google.golang.org/grpc/codes"

	"github.com/tiercel/tiercel/internal/cluster"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func TestTheListenerFollowsTheSnapshotAndGRPCDoesNot(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	r.handIn("t", hundred(0))
	r.handIn("gone", hundred(0))
	r.handIn("uploaded", hundred(0))
	id, _ := ids.ParseID(topicID)
	require.NoError(t, cluster.Format.Put(r.ctx, r.bucket, cluster.Prefix+"00000000000000000001.json", cluster.Snapshot{
		Topics: []cluster.Topic{
			{Name: "gone", ID: id, Tiered: true, DeletedMs: 1, Partitions: make([]cluster.Partition, 1)},
			{Name: "t", ID: id, Tiered: true, Partitions: []cluster.Partition{{Start: 10, End: 150}, {Start: 7, End: 9}, {}}},
			{Name: "uploaded", ID: id, Partitions: []cluster.Partition{{Start: 50}}},
		},
		Groups: []cluster.Group{
			{Name: "ahead", Offsets: []cluster.Offset{{Topic: "t", TopicID: id, Offset: 140}}},
			{Name: "g", Offsets: []cluster.Offset{{Topic: "t", TopicID: id, Offset: 42}}},
		},
	}))
	r.restart()
	w := r.wire()
	topics := w.metadata()
	assert.Len(t, topics, 2)
	assert.Len(t, topics["t"].Partitions, 3)
	w.requireCode(kerr.UnknownTopicOrPartition, w.metadataOrCreate("gone").ErrorCode)
	w.requireCode(kerr.OffsetOutOfRange, w.fetch(fetchOf(9, "t"))[0].ErrorCode)
	assert.Equal(t, []int64{10, 10, 7, 0}, []int64{
		w.listOffset("t", 0, -2).Offset, w.listOffset("t", 0, 0).Offset, w.listOffset("t", 1, -1).Offset,
		w.listOffset("uploaded", 0, -2).Offset,
	})
	assert.Equal(t, hundred(0).Bytes(), r.fetchOne(t, "t", 0, 0).batches)
	assert.True(t, r.status(t, "gone").Cluster.Deleted)

	committed := func(group string) int64 {
		reply := w.call(&kmsg.OffsetFetchRequest{Version: 7, Group: group}).(*kmsg.OffsetFetchResponse)
		return reply.Topics[0].Partitions[0].Offset
	}
	assert.EqualValues(t, 100, committed("ahead"))
	member := r.franz(kgo.ConsumerGroup("g"), kgo.ConsumeTopics("t"), kgo.DisableAutoCommit())
	require.EqualValues(t, 42, r.poll(member, 3)[0].Offset)
	require.NoError(t, member.CommitUncommittedOffsets(r.ctx))
	assert.EqualValues(t, 45, committed("g"))
}

// Another sidecar's listener stands in for the cluster. `make test-drill` has real brokers.
func TestAClusterIsRecordedOnlyWhenItChangesAndNeverOverAnother(t *testing.T) {
	t.Parallel()
	kafka, other := newRig(t, withListener), newRig(t, withListener)
	kafka.wire().create("t", 10, "remote.storage.enable", "true")
	r := newRig(t, quiet, "cluster.snapshot.interval.ms=100", "cluster.bootstrap.servers="+kafka.listenerStatus(t).Address)
	kafka.produce("t", hundred(0))
	status := func(t require.TestingT) *pb.GetStatusResponse {
		reply, err := r.GetStatus(r.ctx, &pb.GetStatusRequest{})
		require.NoError(t, err)
		return reply
	}
	r.eventually(func(t *assert.CollectT) {
		require.Len(t, status(t).Partitions, 10)
		lag := status(t).Partitions[0].Cluster
		assert.Equal(t, [2]int64{100, hundredBytes}, [2]int64{lag.LagOffsets, lag.LagBytes})
	})
	r.steps.set(nil)
	r.eventually(func(t *assert.CollectT) { assert.Greater(t, r.steps.count("list", cluster.Prefix), 3) })
	assert.Zero(t, r.steps.count("put", "")+r.steps.count("get", ""))

	r.restart("cluster.bootstrap.servers=" + other.listenerStatus(t).Address)
	r.eventually(func(t *assert.CollectT) { assert.True(t, status(t).Cluster.OtherCluster) })
	assert.Zero(t, r.steps.count("put", ".json"))

	r.restart("cluster.bootstrap.servers=" + testenv.ReserveAddress(t))
	r.handIn("u", hundred(0))
	r.eventually(func(t *assert.CollectT) { assert.NotEmpty(t, status(t).Cluster.Error) })
}

func TestFetchDecodesRecords(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener, "message.max.bytes=4MiB")
	large := testlog.Value(0, 0, 3<<20, false)
	r.handInAs("t", topicID, 0, 0, slices.Concat(
		testlog.Batch(0, 0, 0, []byte("skipped"), nil, []byte{}), testlog.Transactional(3, 0, 7, []byte("aborted")),
		testlog.Marker(4, 0, 7, false), testlog.Batch(5, 0, 0, large)))
	decode := func(topic string, offset int64) (records []*pb.FetchedRecord, last *pb.FetchResponse) {
		frames, err := drain(r.Fetch(r.ctx, &pb.FetchRequest{
			Partitions: []*pb.FetchPartition{{Topic: topic, Offset: offset}}, DecodeRecords: true,
			IsolationLevel: pb.IsolationLevel_ISOLATION_LEVEL_READ_COMMITTED,
		}))
		require.NoError(t, err)
		for _, last = range frames {
			require.Empty(t, last.Batches)
			records = append(records, last.Records...)
		}
		return records, last
	}
	records, last := decode("t", 1)
	require.Len(t, records, 3)
	assert.Equal(t, [][]byte{nil, {}}, [][]byte{records[0].Value, records[1].Value})
	assert.True(t, bytes.Equal(large, records[2].Value))
	assert.Equal(t, [2]int64{5, 6}, [2]int64{records[2].Offset, last.NextOffset})

	r.damaged = true // The final check cannot unpack batches.
	r.wire().create("packed", 1)
	producer := r.franz(kgo.ProducerBatchCompression(kgo.ZstdCompression()), kgo.ProducerBatchMaxBytes(32<<20))
	for _, size := range []int{1000, 17 << 20} {
		require.NoError(t, producer.ProduceSync(r.ctx, &kgo.Record{Topic: "packed", Value: make([]byte, size)}).FirstErr())
	}
	records, last = decode("packed", 0)
	require.Len(t, records, 1)
	assert.Equal(t, [2]int64{int64(codes.ResourceExhausted), 1}, [2]int64{int64(last.Error.Code), last.NextOffset})
}
