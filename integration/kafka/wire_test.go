package kafka_test

import (
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// endpoint is a broker or a Kafka listener, spoken to without a client's retries and choice of versions.
type endpoint struct {
	t       testing.TB
	address string
}

// exchange uses a new connection, so that a request that waits holds up no other.
func (e endpoint) exchange(request kmsg.Request) (kmsg.Response, error) {
	conn, err := net.Dial("tcp", e.address)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(waitLimit)); err != nil {
		return nil, err
	}
	formatter := kmsg.NewRequestFormatter(kmsg.FormatterClientID("comparison"))
	if _, err := conn.Write(formatter.AppendRequest(nil, request, 1)); err != nil {
		return nil, err
	}
	var size int32
	if err := binary.Read(conn, binary.BigEndian, &size); err != nil {
		return nil, err
	}
	frame := kbin.Reader{Src: make([]byte, size)}
	if _, err := io.ReadFull(conn, frame.Src); err != nil {
		return nil, err
	}
	frame.Int32() // The correlation id.
	reply := request.ResponseKind()
	if reply.IsFlexible() && request.Key() != kmsg.ApiVersions.Int16() {
		kmsg.SkipTags(&frame)
	}
	return reply, reply.ReadFrom(frame.Src)
}

func ask[Reply kmsg.Response](e endpoint, request kmsg.Request) Reply {
	e.t.Helper()
	reply, err := e.exchange(request)
	require.NoError(e.t, err, "%s: %s", e.address, describeRequest(request))
	return reply.(Reply)
}

func describeRequest(request kmsg.Request) string {
	return fmt.Sprint(kmsg.NameForKey(request.Key()), " ", asJSON(request))
}

// sharedVersions returns, for each kind of request, the versions that both endpoints offer.
func sharedVersions(a, b endpoint) map[kmsg.Key][]int16 {
	shared := map[kmsg.Key][]int16{}
	others := ask[*kmsg.ApiVersionsResponse](b, kmsg.NewPtrApiVersionsRequest()).ApiKeys
	for _, one := range ask[*kmsg.ApiVersionsResponse](a, kmsg.NewPtrApiVersionsRequest()).ApiKeys {
		for _, other := range others {
			if key := kmsg.Key(one.ApiKey); one.ApiKey == other.ApiKey {
				for v := max(one.MinVersion, other.MinVersion); v <= min(one.MaxVersion, other.MaxVersion); v++ {
					shared[key] = append(shared[key], v)
				}
			}
		}
	}
	return shared
}

// The times of ListOffsets that stand for a position.
const latestTime, earliestTime, largestTime, earliestLocalTime, latestTieredTime = -1, -2, -3, -4, -5

func listOffsetsRequest(version int16, topic string, partition int32, timestamp int64) *kmsg.ListOffsetsRequest {
	request := kmsg.NewPtrListOffsetsRequest()
	request.Version, request.ReplicaID = version, -1
	request.Topics = []kmsg.ListOffsetsRequestTopic{{Topic: topic, Partitions: []kmsg.ListOffsetsRequestTopicPartition{
		{Partition: partition, Timestamp: timestamp, CurrentLeaderEpoch: -1},
	}}}
	return request
}

// offsetAt waits until the partition has a leader that can answer.
func (e endpoint) offsetAt(topic string, partition int32, timestamp int64) (offset int64) {
	e.t.Helper()
	await(e.t, "an offset of "+topic, func() error {
		reply := ask[*kmsg.ListOffsetsResponse](e, listOffsetsRequest(9, topic, partition, timestamp))
		answer := reply.Topics[0].Partitions[0]
		offset = answer.Offset
		return errUnless(answer.ErrorCode == 0, answer)
	})
	return offset
}

func fetchPartition(partition int32, offset int64, maxBytes int32) kmsg.FetchRequestTopicPartition {
	asked := kmsg.NewFetchRequestTopicPartition()
	asked.Partition, asked.FetchOffset, asked.PartitionMaxBytes = partition, offset, maxBytes
	return asked
}

func isolationLevel(isolation string) int8 {
	if isolation == committed {
		return 1
	}
	return 0
}
