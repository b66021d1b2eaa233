package sidecar

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func TestKafkaTopicsAreTheHostedLogsAndTheBucketsPartitions(t *testing.T) {
	t.Parallel()
	owner := newRig(t, withListener, quiet)
	w := owner.wire()
	require.Empty(t, w.metadata())
	owner.handInAs("history", topicID, 2, 0, testlog.Log{Batches: 1, Epoch: 7}.Bytes())
	owner.produce("hosted", hundred(0))

	for _, w := range []*wire{w, owner.neighbour(withListener, "store.read.only=true").wire()} {
		topics := w.metadata()
		require.ElementsMatch(t, []string{"history", "hosted"}, slices.Collect(maps.Keys(topics)))
		assert.Equal(t, topicID, ids.ID(topics["history"].TopicID).String())
		require.Len(t, topics["history"].Partitions, 3)
		assert.EqualValues(t, -1, topics["history"].Partitions[2].LeaderEpoch)
		assert.Equal(t, owner.status(t, "hosted").TopicId, ids.ID(topics["hosted"].TopicID).String())
		assert.EqualValues(t, 0, topics["hosted"].Partitions[0].LeaderEpoch)

		byID := w.call(&kmsg.MetadataRequest{Version: 12, Topics: []kmsg.MetadataRequestTopic{
			{TopicID: topics["history"].TopicID}, {TopicID: ids.NewID()},
		}}).(*kmsg.MetadataResponse)
		assert.Equal(t, "history", *byID.Topics[0].Topic)
		w.requireCode(kerr.UnknownTopicID, byID.Topics[1].ErrorCode)
		w.requireCode(kerr.UnknownTopicOrPartition, w.metadata("absent")["absent"].ErrorCode)
		w.requireCode(kerr.InvalidTopicException, w.metadata("../x")["../x"].ErrorCode)

		empty := w.fetch(fetchOf(0, "history"))[0]
		assert.Equal(t, []int64{0, 0, 0}, []int64{int64(empty.ErrorCode), empty.HighWatermark, empty.LastStableOffset})
		assert.NotNil(t, empty.RecordBatches)
		assert.Zero(t, w.listOffset("history", 1, -1).Offset)
		w.requireCode(kerr.UnknownTopicOrPartition, w.listOffset("history", 3, -1).ErrorCode)
	}

	// What the sidecar itself does shows at once, however old its listings may be.
	owner.handInAs("history", topicID, 4, 0, hundred(0).Bytes())
	assert.Len(t, w.metadata("history")["history"].Partitions, 5)
	require.NoError(t, errOf(owner.DeleteLog(owner.ctx, &pb.DeleteLogRequest{Topic: "hosted"})))
	assert.NotContains(t, w.metadata(), "hosted")
	owner.handInAs("vast", topicID, math.MaxInt32, 0, hundred(0).Bytes())
	w.requireCode(kerr.LeaderNotAvailable, w.metadata("vast")["vast"].ErrorCode)
	assert.Contains(t, owner.listenerStatus(t).LastError, "at most 100000 partitions")
}

func TestKafkaClientsSeeTheNewestTopicOfAName(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	w := r.wire()
	for epoch, id := range []string{topicID, "zAAAAAAAAAAAAAAAAAAABQ", "BAAAAAAAAAAAAAAAAAAABQ"} {
		log := testlog.Log{Batches: 3, Epoch: int32(epoch)}
		copied := r.handInAs("t", id, 0, 0, log.Bytes()).EventTimestampMs
		r.eventually(func(t *assert.CollectT) {
			assert.Equal(t, id, ids.ID(w.metadata("t")["t"].TopicID).String())
			assert.Greater(t, time.Now().UnixMilli(), copied)
		})
		assert.Equal(t, log.Bytes(), w.fetch(fetchOf(0, "t"))[0].RecordBatches)
	}
}

func TestKafkaMetadataCostsTheSameAtAnyNumberOfSegmentsAndRequests(t *testing.T) {
	t.Parallel()
	for _, size := range []int{2, 20} {
		writer := newRig(t, quiet)
		for n := range size {
			writer.handInAs("t", topicID, int32(n%(size/2)), int64(n), testlog.Log{Start: int64(n), Batches: 1}.Bytes())
		}
		r := writer.neighbour(withListener, quiet, "store.read.only=true")
		w := r.wire()
		r.awaitRebuilt()
		started := time.Now()
		for n := range 10 * size {
			require.Len(t, w.metadata("t", fmt.Sprint("unknown", n))["t"].Partitions, size/2)
			require.Len(t, w.metadata(), 1)
		}
		// Only the names of all topics are listed again, every two seconds.
		assert.Equal(t, 1, r.steps.count("list", topicID+"/"))
		assert.LessOrEqual(t, r.steps.count("list", ""), 3+int(time.Since(started)/(2*time.Second)))
		assert.Zero(t, r.steps.count("get", ""))
	}
}

func TestAnOutageIsNeverAnUnknownKafkaTopic(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	r.handIn("known", hundred(0))
	r.handIn("unasked", hundred(0))
	r.produce("local", hundred(0))
	w := r.wire()
	w.requireCode(nil, w.metadata("known")["known"].ErrorCode)
	r.steps.fail(errOutage, readsStore)
	r.eventually(func(t *assert.CollectT) {
		assert.Equal(t, kerr.LeaderNotAvailable.Code, w.metadata("absent", "local")["absent"].ErrorCode)
	})
	topics := w.metadata()
	w.requireCode(nil, topics["known"].ErrorCode)
	w.requireCode(nil, topics["local"].ErrorCode)
	w.requireCode(kerr.LeaderNotAvailable, topics["unasked"].ErrorCode)
	partitions := w.fetch(fetchOf(0, "unasked", "local"))
	w.requireCode(kerr.KafkaStorageError, partitions[0].ErrorCode)
	assert.Equal(t, hundred(0).Bytes(), partitions[1].RecordBatches)

	client := r.franz(kgo.ConsumeTopics("unasked"), kgo.MetadataMinAge(100*time.Millisecond))
	r.steps.set(nil)
	assert.Equal(t, r.recordsOf(hundred(0)), r.poll(client, 100))
}

func TestKafkaToolsDescribeSettings(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	r.handIn("history", hundred(0))
	r.produce("hosted", hundred(0))
	r.alter("hosted", map[string]string{"segment.bytes": "8GiB"})
	request := &kmsg.DescribeConfigsRequest{Version: 4}
	for _, topic := range []string{"hosted", "history", "absent"} {
		request.Resources = append(request.Resources, kmsg.DescribeConfigsRequestResource{
			ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: topic, ConfigNames: []string{"segment.bytes"},
		})
	}
	w := r.wire()
	answers := w.call(request).(*kmsg.DescribeConfigsResponse).Resources
	require.Len(t, answers[0].Configs, 1)
	assert.Equal(t, "8589934592", *answers[0].Configs[0].Value)
	assert.Equal(t, kmsg.ConfigSourceDynamicTopicConfig, answers[0].Configs[0].Source)
	w.requireCode(nil, answers[1].ErrorCode)
	assert.Empty(t, answers[1].Configs)
	w.requireCode(kerr.UnknownTopicOrPartition, answers[2].ErrorCode)
}
