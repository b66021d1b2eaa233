package kafka_test

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// The same requests go to a broker, and to the listener of a sidecar that has only the broker's bucket.
// The answers must be equal, except where a comment says why they cannot be.
func TestKafkaListenerAnswersAsTheBrokerDoes(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		if r != tested[len(tested)-1] {
			t.Skip("the listener answers as the newest release does, and older ones differ in details")
		}
		seed := printedSeed(t)
		c, store := startTieringBroker(t, r)
		topic := tierTopic(c, store, "history", rand.New(rand.NewPCG(seed, 0)))
		_, listener := startListener(t, store, "listener")
		kafka := endpoint{t, c.brokers[0].address}
		versions := sharedVersions(kafka, listener)

		for i, kind := range []struct {
			key     kmsg.Key
			rounds  int
			compare func(*comparison, int16)
		}{
			{kmsg.Fetch, 150, (*comparison).fetch},
			{kmsg.ListOffsets, 60, (*comparison).listOffsets},
			{kmsg.Metadata, 20, (*comparison).metadata},
			{kmsg.OffsetForLeaderEpoch, 40, (*comparison).offsetForLeaderEpoch},
			{kmsg.JoinGroup, 2, (*comparison).groups},
		} {
			t.Run(kind.key.Name(), func(t *testing.T) {
				both := &comparison{
					t: t, kafka: endpoint{t, kafka.address}, listener: endpoint{t, listener.address}, topic: topic,
					versions: versions, random: rand.New(rand.NewPCG(seed, uint64(1+i))), reported: map[string]bool{},
				}
				require.NotEmpty(t, versions[kind.key])
				for range kind.rounds {
					for _, version := range versions[kind.key] {
						kind.compare(both, version)
					}
				}
			})
		}
	})
}

type comparison struct {
	t               *testing.T
	kafka, listener endpoint
	topic           *tieredTopic
	versions        map[kmsg.Key][]int16
	random          *rand.Rand
	reported        map[string]bool
}

func asJSON(value any) string {
	text, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return string(text)
}

// same fails the test if the listener's value is not the broker's. Null and empty are not the same.
// It shows only the first difference of each kind.
func (c *comparison) same(what string, request kmsg.Request, brokers, listeners any) {
	c.t.Helper()
	if want, got := asJSON(brokers), asJSON(listeners); want != got && !c.reported[what] {
		c.reported[what] = true
		assert.Fail(c.t, what, "request:  %s\nbroker:   %s\nlistener: %s", describeRequest(request), want, got)
	}
}

// somePartition usually picks one of the topic. It returns nil for one that does not exist.
func (c *comparison) somePartition() (topic string, number int32, _ *tieredPartition) {
	switch c.random.IntN(20) {
	case 0:
		return pick(c.random, "absent", "not a name", ""), 0, nil
	case 1:
		return c.topic.name, pick[int32](c.random, -1, numPartitions, 1000), nil
	}
	number = c.random.Int32N(numPartitions)
	return c.topic.name, number, &c.topic.partitions[number]
}

// knownEpoch is what a client may send as the current leader epoch: none, or the one that the broker gave it.
// The listener has no current epoch for a broker's history, so it cannot refuse any other.
func (c *comparison) knownEpoch(p *tieredPartition) int32 {
	if p == nil || len(p.batches) == 0 {
		return -1
	}
	return pick(c.random, -1, p.batches[len(p.batches)-1].PartitionLeaderEpoch)
}

func (c *comparison) listOffsets(version int16) {
	topic, number, p := c.somePartition()
	isolation := uncommitted
	if version >= 2 {
		isolation = pick(c.random, uncommitted, committed)
	}
	timestamp := pick[int64](c.random, latestTime, earliestTime, largestTime, earliestLocalTime, latestTieredTime,
		-9, 0, 1<<60)
	if p != nil && len(p.batches) > 0 && c.random.IntN(2) == 0 {
		b := pick(c.random, p.batches...)
		timestamp = pick(c.random, b.FirstTimestamp, b.MaxTimestamp) + c.random.Int64N(3) - 1
	}
	request := listOffsetsRequest(version, topic, number, timestamp)
	request.IsolationLevel = isolationLevel(isolation)
	request.Topics[0].Partitions[0].CurrentLeaderEpoch = c.knownEpoch(p)
	if c.random.IntN(20) == 0 {
		request.Topics[0].Partitions = slices.Repeat(request.Topics[0].Partitions, 2)
	}
	want, got := c.brokersOffsets(request), ask[*kmsg.ListOffsetsResponse](c.listener, request)
	if answer := &want.Topics[0].Partitions[0]; answer.ErrorCode == 0 {
		c.cutOffAtBucketEnd(answer, p, timestamp, isolation)
		answer.LeaderEpoch = -1 // The listener reports none for a broker's history.
	}
	c.same(fmt.Sprint("the offset at ", min(timestamp, 0), ", ", isolation), request, want, got)
}

// brokersOffsets asks again when the broker's search of a tiered topic times out.
func (c *comparison) brokersOffsets(request *kmsg.ListOffsetsRequest) (reply *kmsg.ListOffsetsResponse) {
	await(c.t, "the broker's search", func() error {
		reply = ask[*kmsg.ListOffsetsResponse](c.kafka, request)
		return errUnless(reply.Topics[0].Partitions[0].ErrorCode != kerr.RequestTimedOut.Code, reply)
	})
	return reply
}

// cutOffAtBucketEnd turns the broker's answer into that for a log which ends where the bucket does.
func (c *comparison) cutOffAtBucketEnd(
	answer *kmsg.ListOffsetsResponseTopicPartition, p *tieredPartition, timestamp int64, isolation string,
) {
	switch {
	case timestamp == latestTime:
		answer.Offset = min(answer.Offset, p.ends[isolation])
	case timestamp == earliestLocalTime:
		answer.Offset = p.ends[uncommitted] // The sidecar's disk has none of the log.
	case timestamp == largestTime && len(p.batches) > 0:
		largest := slices.MaxFunc(batchesBelow(p.batches, p.ends[uncommitted]), func(a, b wireBatch) int {
			return cmp.Compare(a.MaxTimestamp, b.MaxTimestamp)
		})
		search := listOffsetsRequest(7, c.topic.name, answer.Partition, largest.MaxTimestamp)
		*answer = c.brokersOffsets(search).Topics[0].Partitions[0]
		fallthrough
	case timestamp >= 0:
		if answer.Offset >= p.ends[isolation] {
			answer.Offset, answer.Timestamp = -1, -1
		}
	}
}

func (c *comparison) offsetForLeaderEpoch(version int16) {
	topic, number, p := c.somePartition()
	asked := kmsg.OffsetForLeaderEpochRequestTopicPartition{
		Partition: number, CurrentLeaderEpoch: c.knownEpoch(p), LeaderEpoch: c.random.Int32N(2) - 1,
	}
	// The listener cannot know that an epoch is above the broker's, so none such is asked for.
	if p != nil && len(p.batches) > 0 {
		asked.LeaderEpoch = c.random.Int32N(p.batches[len(p.batches)-1].PartitionLeaderEpoch+2) - 1
	}
	request := &kmsg.OffsetForLeaderEpochRequest{
		Version: version, ReplicaID: -1,
		Topics: []kmsg.OffsetForLeaderEpochRequestTopic{
			{Topic: topic, Partitions: []kmsg.OffsetForLeaderEpochRequestTopicPartition{asked}},
		},
	}
	want := ask[*kmsg.OffsetForLeaderEpochResponse](c.kafka, request)
	if answer := &want.Topics[0].Partitions[0]; answer.ErrorCode == 0 {
		answer.EndOffset = min(answer.EndOffset, p.ends[uncommitted]) // The broker's log goes on.
	}
	c.same(fmt.Sprint("the end of epoch ", asked.LeaderEpoch, " of partition ", number), request,
		want, ask[*kmsg.OffsetForLeaderEpochResponse](c.listener, request))
}

func (c *comparison) metadata(version int16) {
	request := &kmsg.MetadataRequest{
		Version: version, AllowAutoTopicCreation: c.random.IntN(2) == 0,
		IncludeClusterAuthorizedOperations: c.random.IntN(3) == 0,
		IncludeTopicAuthorizedOperations:   c.random.IntN(3) == 0,
	}
	kind := pick(c.random, "all topics", "no topics", "topics by name", "topics by name", "topics by id")
	switch {
	case kind == "no topics":
		request.Topics = []kmsg.MetadataRequestTopic{}
	case kind == "topics by id" && version >= 12:
		byName := &kmsg.MetadataRequest{Version: version, Topics: []kmsg.MetadataRequestTopic{{Topic: &c.topic.name}}}
		id := ask[*kmsg.MetadataResponse](c.kafka, byName).Topics[0].TopicID
		request.Topics = []kmsg.MetadataRequestTopic{{TopicID: id}, {TopicID: [16]byte{1, 2, 3}}}
	case kind != "all topics":
		for range 1 + c.random.IntN(3) {
			name := pick(c.random, c.topic.name, c.topic.name, "absent", "not a name", "", "..")
			request.Topics = append(request.Topics, kmsg.MetadataRequestTopic{Topic: &name})
		}
	}
	want, got := ask[*kmsg.MetadataResponse](c.kafka, request), ask[*kmsg.MetadataResponse](c.listener, request)
	// Kafka's internal topics are not tiered.
	want.Topics = slices.DeleteFunc(want.Topics, func(topic kmsg.MetadataResponseTopic) bool {
		return topic.Topic != nil && strings.HasPrefix(*topic.Topic, "__")
	})
	for _, topic := range want.Topics {
		for i := range topic.Partitions {
			topic.Partitions[i].LeaderEpoch = -1 // The listener reports none for a broker's history.
		}
	}
	c.kafka.anonymize(want)
	c.listener.anonymize(got)
	c.same(kind, request, want, got)
}

// anonymize takes out which cluster and node answered, once it has checked that the node names itself.
// It also sorts the lists, whose order Kafka leaves to chance.
func (e endpoint) anonymize(reply *kmsg.MetadataResponse) {
	require.Len(e.t, reply.Brokers, 1)
	node := reply.Brokers[0]
	require.Equal(e.t, e.address, net.JoinHostPort(node.Host, strconv.Itoa(int(node.Port))))
	reply.Brokers[0] = kmsg.MetadataResponseBroker{Rack: node.Rack}
	if reply.ClusterID != nil && *reply.ClusterID != "" {
		reply.ClusterID = new("some id")
	}
	rename := func(id *int32) {
		if *id == node.NodeID {
			*id = 1000
		}
	}
	if reply.Version >= 1 {
		rename(&reply.ControllerID)
	}
	// A read-only sidecar allows less than a broker. Both must say what, and only if they are asked.
	const unsaid = -1 << 31
	if reply.AuthorizedOperations != unsaid {
		reply.AuthorizedOperations &= 1 << kmsg.ACLOperationDescribe
	}
	for i, topic := range reply.Topics {
		if topic.AuthorizedOperations != unsaid {
			reply.Topics[i].AuthorizedOperations &= 1<<kmsg.ACLOperationRead | 1<<kmsg.ACLOperationDescribe
		}
		for j := range topic.Partitions {
			p := &topic.Partitions[j]
			rename(&p.Leader)
			for _, nodes := range [][]int32{p.Replicas, p.ISR} {
				for k := range nodes {
					rename(&nodes[k])
				}
			}
		}
		sortByJSON(topic.Partitions)
	}
	reply.Topics = append([]kmsg.MetadataResponseTopic{}, reply.Topics...)
	sortByJSON(reply.Topics)
}

func sortByJSON[T any](values []T) {
	slices.SortFunc(values, func(a, b T) int { return strings.Compare(asJSON(a), asJSON(b)) })
}
