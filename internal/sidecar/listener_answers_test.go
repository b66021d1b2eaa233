package sidecar

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/testenv/testlog"
)

func offsetsRequest(isolation int8, timestamps ...int64) *kmsg.ListOffsetsRequest {
	topic := kmsg.ListOffsetsRequestTopic{Topic: "t"}
	for _, timestamp := range timestamps {
		topic.Partitions = append(topic.Partitions,
			kmsg.ListOffsetsRequestTopicPartition{CurrentLeaderEpoch: -1, Timestamp: timestamp})
	}
	return &kmsg.ListOffsetsRequest{
		Version: 9, ReplicaID: -1, IsolationLevel: isolation, Topics: []kmsg.ListOffsetsRequestTopic{topic},
	}
}

func TestTheLargestTimestampIsNotGivenAtReadCommittedUntilItIsStable(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	r.handInAs("t", topicID, 0, 0, slices.Concat(
		testlog.Batch(0, 0, testlog.FirstTimestamp, []byte("stable")),
		testlog.Transactional(1, 0, 7, []byte("open")),
		testlog.Batch(2, 0, 2*testlog.FirstTimestamp, []byte("latest"))))
	for isolation, want := range []int64{2, -1} {
		reply := r.wire().call(offsetsRequest(int8(isolation), -3)).(*kmsg.ListOffsetsResponse)
		require.Zero(t, reply.Topics[0].Partitions[0].ErrorCode)
		assert.Equal(t, want, reply.Topics[0].Partitions[0].Offset)
	}
}

func TestAPartitionThatListOffsetsNamesTwiceIsRefusedOnce(t *testing.T) {
	t.Parallel()
	w := newRig(t, withListener).wire()
	answers := w.call(offsetsRequest(0, -1, -2)).(*kmsg.ListOffsetsResponse).Topics[0].Partitions
	require.Len(t, answers, 1)
	w.requireCode(kerr.InvalidRequest, answers[0].ErrorCode)
}

func TestMetadataGivesTheAuthorizedOperationsIfAsked(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	r.produce("t", hundred(0))
	const ofCluster = 1<<kmsg.ACLOperationDescribe | 1<<kmsg.ACLOperationDescribeConfigs |
		1<<kmsg.ACLOperationCreate | 1<<kmsg.ACLOperationAlter | 1<<kmsg.ACLOperationAlterConfigs
	const ofTopic = ofCluster | 1<<kmsg.ACLOperationRead | 1<<kmsg.ACLOperationWrite | 1<<kmsg.ACLOperationDelete
	for asked, want := range map[bool][]int32{
		true: {ofCluster, ofTopic}, false: {-1 << 31, -1 << 31},
	} {
		reply := r.wire().call(&kmsg.MetadataRequest{
			Version: 10, IncludeClusterAuthorizedOperations: asked, IncludeTopicAuthorizedOperations: asked,
		}).(*kmsg.MetadataResponse)
		assert.Equal(t, want, []int32{reply.AuthorizedOperations, reply.Topics[0].AuthorizedOperations})
	}
}

func TestAFirstBatchAboveItsPartitionsLimitLeavesTheOthersTheirs(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	large := testlog.Batch(0, 0, testlog.FirstTimestamp, make([]byte, 5000))
	small := testlog.Batch(0, 0, testlog.FirstTimestamp, []byte("small"))
	r.handInAs("large", topicID, 0, 0, large)
	r.handInAs("small", topicID, 0, 0, small)
	request := fetchOf(0, "large", "small")
	for _, topic := range request.Topics {
		topic.Partitions[0].PartitionMaxBytes = 1000
	}
	answers := r.wire().fetch(request)
	assert.Equal(t, large, answers[0].RecordBatches)
	assert.Equal(t, small, answers[1].RecordBatches)
}
