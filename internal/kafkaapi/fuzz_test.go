package kafkaapi_test

import (
	"context"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/sidecar"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// fuzzedSidecar starts a sidecar with a hosted log t, and returns a function that gives its listener's status.
func fuzzedSidecar(f *testing.F) func(require.TestingT) *pb.KafkaListenerStatus {
	ctx, stop := context.WithCancel(context.Background())
	ready, ended := make(chan net.Addr, 1), make(chan error, 1)
	options := sidecar.Options{Log: io.Discard, OnReady: func(a net.Addr) { ready <- a }}
	options.Settings = config.Sources{Set: []string{
		"listen=127.0.0.1:0", "kafka.listen=127.0.0.1:0", "data.dir=" + f.TempDir(),
	}}
	go func() {
		ended <- sidecar.Run(ctx, options)
		close(ready)
	}()
	f.Cleanup(func() {
		stop()
		require.NoError(f, <-ended)
	})
	address := <-ready
	require.NotNil(f, address)
	conn, err := grpc.NewClient(address.String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(f, err)
	f.Cleanup(func() { _ = conn.Close() })
	_, err = pb.NewLogServiceClient(conn).Append(ctx,
		&pb.AppendRequest{Topic: "t", Batches: testlog.Log{Batches: 1, PerBatch: 9}.Bytes()})
	require.NoError(f, err)
	return func(t require.TestingT) *pb.KafkaListenerStatus {
		status, err := pb.NewAdminServiceClient(conn).GetStatus(ctx, &pb.GetStatusRequest{})
		require.NoError(t, err)
		return status.KafkaListener
	}
}

// seedRequests returns a request of each kind that names the log.
func seedRequests() []kmsg.Request {
	return []kmsg.Request{
		&kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: new("t")}}},
		&kmsg.FetchRequest{MaxBytes: 100, SessionEpoch: -1, Topics: []kmsg.FetchRequestTopic{
			{Topic: "t", Partitions: []kmsg.FetchRequestTopicPartition{{FetchOffset: 3}, {Partition: 1}}},
		}},
		&kmsg.ListOffsetsRequest{Topics: []kmsg.ListOffsetsRequestTopic{
			{Topic: "t", Partitions: []kmsg.ListOffsetsRequestTopicPartition{{Timestamp: -3}}},
		}},
		&kmsg.OffsetForLeaderEpochRequest{Topics: []kmsg.OffsetForLeaderEpochRequestTopic{
			{Topic: "t", Partitions: []kmsg.OffsetForLeaderEpochRequestTopicPartition{{}}},
		}},
		&kmsg.DescribeConfigsRequest{Resources: []kmsg.DescribeConfigsRequestResource{
			{ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: "t"},
		}},
		testlog.Produce("t", 0, testlog.Sequenced(1, 0, 0, []byte("value"))),
		&kmsg.CreateTopicsRequest{ValidateOnly: true, Topics: []kmsg.CreateTopicsRequestTopic{{
			Topic: "u", NumPartitions: 1, ReplicationFactor: 1,
			Configs: []kmsg.CreateTopicsRequestTopicConfig{{Name: "segment.bytes", Value: new("1MiB")}},
		}}},
		&kmsg.CreatePartitionsRequest{Topics: []kmsg.CreatePartitionsRequestTopic{{Topic: "t", Count: 2}}},
		&kmsg.DeleteTopicsRequest{TopicNames: []string{"u"}, Topics: []kmsg.DeleteTopicsRequestTopic{{TopicID: [16]byte{1}}}},
		&kmsg.DeleteRecordsRequest{Topics: []kmsg.DeleteRecordsRequestTopic{
			{Topic: "t", Partitions: []kmsg.DeleteRecordsRequestTopicPartition{{Offset: 1}}},
		}},
		&kmsg.IncrementalAlterConfigsRequest{Resources: []kmsg.IncrementalAlterConfigsRequestResource{{
			ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: "t",
			Configs: []kmsg.IncrementalAlterConfigsRequestResourceConfig{{Name: "flush.ms", Value: new("1")}},
		}}},
	}
}

func addSeeds(add func(frame []byte)) {
	requests := seedRequests()
	for key := range int16(48) {
		requests = append(requests, kmsg.RequestForKey(key))
	}
	for _, request := range requests {
		for version := int16(0); request != nil && version <= request.MaxVersion(); version += 4 {
			request.SetVersion(version)
			add(kmsg.NewRequestFormatter().AppendRequest(nil, request, 1))
		}
	}
}

// fuzzConnections sends each input on a connection of its own, which must end, and not by a panic.
func fuzzConnections(f *testing.F, framed func([]byte) []byte) {
	status := fuzzedSidecar(f)
	address := status(f).Address
	f.Fuzz(func(t *testing.T, input []byte) {
		conn, err := net.Dial("tcp", address)
		require.NoError(t, err)
		defer conn.Close()
		require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))
		_, _ = conn.Write(framed(input))
		_ = conn.(*net.TCPConn).CloseWrite()
		_, err = io.Copy(io.Discard, conn)
		require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
		require.NotContains(t, status(t).LastError, "panic")
	})
}

func FuzzFraming(f *testing.F) {
	addSeeds(func(frame []byte) { f.Add(append(frame, frame[:len(frame)/2]...)) })
	fuzzConnections(f, func(input []byte) []byte { return input })
}

// The size is always right here, so that changes to the input reach the handlers.
func FuzzHandlers(f *testing.F) {
	addSeeds(func(frame []byte) { f.Add(frame[4:]) })
	fuzzConnections(f, func(input []byte) []byte { return kbin.AppendBytes(nil, input) })
}
