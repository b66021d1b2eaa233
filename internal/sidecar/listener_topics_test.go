package sidecar

import (
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/testenv/testlog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// creation takes settings as keys and values in turn.
func creation(topic string, partitions int32, settings ...string) *kmsg.CreateTopicsRequest {
	asked := kmsg.CreateTopicsRequestTopic{Topic: topic, NumPartitions: partitions, ReplicationFactor: -1}
	for pair := range slices.Chunk(settings, 2) {
		asked.Configs = append(asked.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: pair[0], Value: &pair[1]})
	}
	return &kmsg.CreateTopicsRequest{Version: 7, Topics: []kmsg.CreateTopicsRequestTopic{asked}}
}

func (w *wire) create(topic string, partitions int32, settings ...string) kmsg.CreateTopicsResponseTopic {
	return w.call(creation(topic, partitions, settings...)).(*kmsg.CreateTopicsResponse).Topics[0]
}

func (w *wire) metadataOrCreate(topic string) kmsg.MetadataResponseTopic {
	request := &kmsg.MetadataRequest{Version: 12, AllowAutoTopicCreation: true, Topics: []kmsg.MetadataRequestTopic{{Topic: &topic}}}
	return w.call(request).(*kmsg.MetadataResponse).Topics[0]
}

func (w *wire) grow(topic string, count int32) kmsg.CreatePartitionsResponseTopic {
	request := &kmsg.CreatePartitionsRequest{Version: 3, Topics: []kmsg.CreatePartitionsRequestTopic{{Topic: topic, Count: count}}}
	return w.call(request).(*kmsg.CreatePartitionsResponse).Topics[0]
}

func (w *wire) deleteTopic(topic string) kmsg.DeleteTopicsResponseTopic {
	return w.call(&kmsg.DeleteTopicsRequest{Version: 5, TopicNames: []string{topic}}).(*kmsg.DeleteTopicsResponse).Topics[0]
}

func (w *wire) deleteRecords(topic string, offset int64) kmsg.DeleteRecordsResponseTopicPartition {
	return w.call(&kmsg.DeleteRecordsRequest{Version: 2, Topics: []kmsg.DeleteRecordsRequestTopic{
		{Topic: topic, Partitions: []kmsg.DeleteRecordsRequestTopicPartition{{Offset: offset}}},
	}}).(*kmsg.DeleteRecordsResponse).Topics[0].Partitions[0]
}

func (w *wire) set(kind kmsg.ConfigResourceType, name, key, value string) kmsg.IncrementalAlterConfigsResponseResource {
	return w.call(&kmsg.IncrementalAlterConfigsRequest{Version: 1, Resources: []kmsg.IncrementalAlterConfigsRequestResource{{
		ResourceType: kind, ResourceName: name,
		Configs: []kmsg.IncrementalAlterConfigsRequestResourceConfig{{Name: key, Value: &value}},
	}}}).(*kmsg.IncrementalAlterConfigsResponse).Resources[0]
}

// altered returns the settings that are not at their defaults, nor given at start-up.
func (w *wire) altered(kind kmsg.ConfigResourceType, name string) map[string]string {
	reply := w.call(&kmsg.DescribeConfigsRequest{Version: 4, Resources: []kmsg.DescribeConfigsRequestResource{
		{ResourceType: kind, ResourceName: name},
	}}).(*kmsg.DescribeConfigsResponse)
	values := map[string]string{}
	for _, c := range reply.Resources[0].Configs {
		if c.Source < kmsg.ConfigSourceStaticBrokerConfig {
			values[c.Name] = fmt.Sprint(*c.Value, " ", c.ConfigType, " ", c.Source)
		}
	}
	return values
}

const ofTopic, ofBroker = kmsg.ConfigResourceTypeTopic, kmsg.ConfigResourceTypeBroker

func TestATopicKeepsItsIDAndCountThroughARestartAndAnAdoption(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	w := r.wire()
	created := w.create("t", 2, "segment.bytes", "8589934592")
	w.requireCode(nil, created.ErrorCode)
	w.requireCode(kerr.TopicAlreadyExists, w.create("t", 2).ErrorCode)
	w.requireCode(kerr.InvalidPartitions, w.grow("t", 2).ErrorCode)
	w.requireCode(nil, w.grow("t", 4).ErrorCode)
	requireSame := func(w *wire) {
		topic := w.metadata("t")["t"]
		require.Equal(t, created.TopicID, topic.TopicID)
		require.Len(t, topic.Partitions, 4)
		require.Equal(t, map[string]string{"segment.bytes": "8589934592 LONG DYNAMIC_TOPIC_CONFIG"}, w.altered(ofTopic, "t"))
		w.requireCode(nil, w.produce(testlog.Produce("t", 3, testlog.Batch(0, 0, 0, nil))).ErrorCode)
	}
	requireSame(w)
	r.restart()
	requireSame(r.wire())

	heir := r.neighbour(withListener)
	_, err := heir.AdoptLog(r.ctx, &pb.AdoptLogRequest{Topic: "t", Partition: 3})
	require.NoError(t, err)
	w = heir.wire()
	requireSame(w)
	assert.Contains(t, *w.deleteTopic("t").ErrorMessage, "is hosted by sidecar")
	assert.Contains(t, *w.set(ofTopic, "t", "retention.ms", "-1").ErrorMessage, "hosted by another sidecar")
	r.damaged = true // The former owner has lost a log.
}

func TestATopicThatIsAskedForIsCreated(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener, "num.partitions=3", "auto.create.topics.enable=true")
	r.handIn("history", hundred(0))
	w := r.wire()
	w.metadata("unwanted")
	assert.Len(t, w.metadataOrCreate("t").Partitions, 3)
	assert.Len(t, w.metadataOrCreate("history").Partitions, 1)
	w.metadataOrCreate("__consumer_offsets")
	assert.ElementsMatch(t, []string{"t", "history"}, slices.Collect(maps.Keys(w.metadata())))
	assert.Contains(t, *w.create("history", 1).ErrorMessage, "as a broker's history")

	r.restart("auto.create.topics.enable=false")
	w = r.wire()
	w.requireCode(kerr.UnknownTopicOrPartition, w.metadataOrCreate("other").ErrorCode)
}

func TestATopicThatTiercelCannotBeIsRefusedWithTheReason(t *testing.T) {
	t.Parallel()
	w := newRig(t, withListener).wire()
	replicated, assigned, trial := creation("t", 1), creation("t", -1), creation("t", 1, "segment.bytes", "1MiB")
	replicated.Topics[0].ReplicationFactor = 3
	assigned.Topics[0].ReplicaAssignment = []kmsg.CreateTopicsRequestTopicReplicaAssignment{{Replicas: []int32{0, 1}}}
	for reason, c := range map[string]struct {
		code    error
		request *kmsg.CreateTopicsRequest
	}{
		"must be 1":                {kerr.InvalidReplicationFactor, replicated},
		"only replica must be 0":   {kerr.InvalidReplicaAssignment, assigned},
		"from 1 to 10000":          {kerr.InvalidPartitions, creation("t", 1<<31-1)},
		"topic":                    {kerr.InvalidTopicException, creation("../t", 1)},
		"compact is not supported": {kerr.InvalidConfig, creation("t", 1, "cleanup.policy", "compact,delete")},
		"has one replica":          {kerr.InvalidConfig, creation("t", 1, "min.insync.replicas", "2")},
		"producer's timestamps":    {kerr.InvalidConfig, creation("t", 1, "message.timestamp.type", "LogAppendTime")},
		"as they were produced":    {kerr.InvalidConfig, creation("t", 1, "compression.type", "zstd")},
		"did you mean retention.":  {kerr.InvalidConfig, creation("t", 1, "retension.ms", "1")},
	} {
		answer := w.call(c.request).(*kmsg.CreateTopicsResponse).Topics[0]
		w.requireCode(c.code, answer.ErrorCode)
		assert.Contains(t, *answer.ErrorMessage, reason)
	}
	trial.ValidateOnly = true
	w.requireCode(nil, w.call(trial).(*kmsg.CreateTopicsResponse).Topics[0].ErrorCode)
	assert.Empty(t, w.metadata())

	w.requireCode(nil, w.create("t", 1, "cleanup.policy", "delete", "min.insync.replicas", "1",
		"message.timestamp.type", "CreateTime", "delete.retention.ms", "1000").ErrorCode)
	assert.Empty(t, w.altered(ofTopic, "t"))
}

func TestKafkaClientsAlterSettings(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	r.handIn("history", hundred(0))
	r.produce("t", hundred(0))
	w := r.wire()
	w.requireCode(nil, w.set(ofBroker, "", "log.segment.bytes", "8589934592").ErrorCode)
	w.requireCode(nil, w.set(ofBroker, "0", "fetch.max.bytes", "1024").ErrorCode)
	assert.Equal(t, map[string]string{
		"log.segment.bytes": "8589934592 LONG DYNAMIC_BROKER_CONFIG", "fetch.max.bytes": "1024 LONG DYNAMIC_BROKER_CONFIG",
	}, w.altered(ofBroker, "0"))
	assert.LessOrEqual(t, len(w.fetch(fetchOf(0, "t"))[0].RecordBatches), 1024)
	w.requireCode(kerr.InvalidConfig, w.set(ofBroker, "", "store.url", "file:///x").ErrorCode)
	w.requireCode(kerr.InvalidRequest, w.set(ofBroker, "1", "fetch.max.bytes", "1024").ErrorCode)
	w.requireCode(kerr.PolicyViolation, w.set(ofTopic, "history", "retention.ms", "1").ErrorCode)
	w.requireCode(kerr.UnknownTopicOrPartition, w.set(ofTopic, "absent", "retention.ms", "1").ErrorCode)

	// The older request replaces all that was altered.
	w.call(&kmsg.AlterConfigsRequest{Version: 2, Resources: []kmsg.AlterConfigsRequestResource{{
		ResourceType: ofBroker, Configs: []kmsg.AlterConfigsRequestResourceConfig{{Name: "fetch.max.bytes", Value: new("1MiB")}},
	}}})
	assert.Equal(t, map[string]string{"fetch.max.bytes": "1048576 LONG DYNAMIC_DEFAULT_BROKER_CONFIG"}, w.altered(ofBroker, ""))

	dirs := w.call(&kmsg.DescribeLogDirsRequest{Version: 4}).(*kmsg.DescribeLogDirsResponse).Dirs
	assert.Equal(t, []kmsg.DescribeLogDirsResponseDirTopic{
		{Topic: "t", Partitions: []kmsg.DescribeLogDirsResponseDirTopicPartition{{Size: hundredBytes}}},
	}, dirs[0].Topics)
}

func TestKafkaClientsDeleteRecordsAndTopics(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	history := r.handIn("history", hundred(0))
	w := r.wire()
	first := w.create("t", 3, "retention.ms", "-1")
	r.fill("t", 0, 2)
	r.awaitOffsets("t", 0, 0, 200)
	assert.EqualValues(t, 7, w.deleteRecords("t", 7).LowWatermark)
	w.requireCode(kerr.OffsetOutOfRange, w.deleteRecords("t", 201).ErrorCode)
	assert.EqualValues(t, 200, w.deleteRecords("t", -1).LowWatermark)
	w.requireCode(kerr.PolicyViolation, w.deleteRecords("history", 1).ErrorCode)
	w.requireCode(kerr.PolicyViolation, w.deleteTopic("history").ErrorCode)
	r.requireContent(history, hundred(0).Bytes())

	byID := &kmsg.DeleteTopicsRequest{Version: 6, Topics: []kmsg.DeleteTopicsRequestTopic{{TopicID: first.TopicID}}}
	w.requireCode(nil, w.call(byID).(*kmsg.DeleteTopicsResponse).Topics[0].ErrorCode)
	assert.NotContains(t, w.metadata(), "t")
	w.requireCode(kerr.UnknownTopicOrPartition, w.deleteTopic("t").ErrorCode)
	w.requireCode(kerr.UnknownTopicOrPartition, w.produce(sequenced("t", 0)).ErrorCode)

	second := w.create("t", 1)
	assert.NotEqual(t, first.TopicID, second.TopicID)
	assert.Len(t, w.metadata("t")["t"].Partitions, 1)
	assert.Empty(t, w.altered(ofTopic, "t"))
	assert.Zero(t, w.produce(sequenced("t", 0)).BaseOffset)
	w.requireCode(kerr.UnknownTopicID, w.call(byID).(*kmsg.DeleteTopicsResponse).Topics[0].ErrorCode)
}

// cutShort runs a change, lets the store take only so many of its writes, and restarts the sidecar.
// It reports whether that was too few.
func (r *rig) cutShort(writes int64, change func(*wire)) bool {
	var seen atomic.Int64
	r.steps.fail(errOutage, func(s step) bool { return s.op == "put" && seen.Add(1) > writes })
	change(r.wire())
	r.stop()
	r.steps.set(nil)
	r.start()
	return seen.Load() > writes
}

func TestAChangeThatIsCutShortLeavesAWholeTopicOrNone(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener, quiet)
	requireWhole := func(topic string) {
		w := r.wire()
		require.Len(t, w.metadata(topic)[topic].Partitions, 3)
		require.Contains(t, w.altered(ofTopic, topic), "flush.ms")
		for partition := range int32(3) {
			w.requireCode(nil, w.produce(testlog.Produce(topic, partition, testlog.Batch(0, 0, 0, nil))).ErrorCode)
		}
	}
	for writes, cut := int64(0), true; cut; writes++ {
		topic := fmt.Sprint("t", writes)
		cut = r.cutShort(writes, func(w *wire) { w.create(topic, 3, "flush.ms", "1000") })
		if _, exists := r.wire().metadata()[topic]; !exists {
			require.Zero(t, writes)
			r.wire().create(topic, 3, "flush.ms", "1000")
		}
		requireWhole(topic)

		cut = r.cutShort(writes, func(w *wire) { w.requireCode(nil, w.deleteTopic(topic).ErrorCode) }) || cut
		w := r.wire()
		require.NotContains(t, w.metadata(), topic)
		r.eventually(func(t *assert.CollectT) { assert.Zero(t, w.create(topic, 1).ErrorCode) })
		require.Len(t, w.metadata(topic)[topic].Partitions, 1)
		require.Equal(t, [3]int64{}, r.offsets(t, topic))
	}
}
