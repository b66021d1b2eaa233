package grpcapi

import (
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/tiercel/tiercel/internal/limit"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func TestTheWidestRealRequestsAreWithinTheLimits(t *testing.T) {
	fetch, epochs := &pb.FetchRequest{}, map[int32]int64{}
	for range maxFetchPartitions {
		fetch.Partitions = append(fetch.Partitions, &pb.FetchPartition{
			Topic: string(make([]byte, 249)), TopicId: string(make([]byte, 36)),
			Partition: 1 << 30, Offset: 1 << 62, MaxBytes: 1 << 62,
		})
	}
	require.Less(t, proto.Size(fetch), maxReadRequestBytes)
	for epoch := range int32(100_000) {
		epochs[epoch] = int64(epoch)
	}
	copying := &pb.CopySegmentRequest{Metadata: &pb.RemoteLogSegmentMetadata{SegmentLeaderEpochs: epochs}}
	for _, message := range []proto.Message{fetch, copying} {
		wire, err := proto.Marshal(message)
		require.NoError(t, err)
		size, err := decodedSize(wire, message.ProtoReflect().Descriptor())
		require.NoError(t, err)
		require.Greater(t, size, int64(len(wire)+limit.FreeRequestBytes))
	}
}
