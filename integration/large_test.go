package integration

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const (
	segmentBytes = 9 << 29 // 4.5 GiB
	valueBytes   = 250_000
	fetchCap     = 57_671_680
)

func valueAt(offset int64) []byte { return testlog.Value(0, offset, valueBytes, false) }

func (s *sidecar) fetch(
	t *testing.T,
	topic string,
	offset, maxBytes int64,
) (records []testlog.Record, size int, failure *pb.PartitionError) {
	stream, err := s.Fetch(t.Context(),
		&pb.FetchRequest{Partitions: []*pb.FetchPartition{{Topic: topic, Offset: offset}}, MaxBytes: maxBytes})
	require.NoError(t, err)
	var batches []byte
	for {
		frame, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			break
		}
		require.NoError(t, err)
		batches, failure = append(batches, frame.Batches...), frame.Error
	}
	records, err = testlog.Decode(batches)
	require.NoError(t, err)
	return records, len(batches), failure
}

func (s *sidecar) requireRecords(t *testing.T, topic string, offset, maxBytes int64, atLeast int) (size int) {
	records, size, failure := s.fetch(t, topic, offset, maxBytes)
	require.Nil(t, failure)
	require.GreaterOrEqual(t, len(records), atLeast)
	for i, record := range records {
		require.Equal(t, offset+int64(i), record.Offset)
		require.True(t, bytes.Equal(valueAt(record.Offset), record.Value), "offset %d", record.Offset)
	}
	return size
}

// requireKafkaRecords has a Kafka client find an offset by its time, and read on from there.
func (s *sidecar) requireKafkaRecords(t *testing.T, topic string, offset int64, count int) {
	state, err := s.GetStatus(t.Context(), &pb.GetStatusRequest{})
	require.NoError(t, err)
	client, err := kgo.NewClient(kgo.SeedBrokers(state.KafkaListener.Address), kgo.ConsumeTopics(topic),
		kgo.ConsumeResetOffset(kgo.NewOffset().AfterMilli(testlog.FirstTimestamp+offset)))
	require.NoError(t, err)
	defer client.Close()
	for end := offset + int64(count); offset < end; {
		fetches := client.PollFetches(t.Context())
		require.NoError(t, fetches.Err())
		for _, record := range fetches.Records() {
			require.Equal(t, offset, record.Offset)
			require.True(t, bytes.Equal(valueAt(offset), record.Value), "offset %d", offset)
			offset++
		}
	}
}

func requireSameBytes(t *testing.T, a, b io.Reader) {
	left, right := make([]byte, 1<<20), make([]byte, 1<<20)
	for position := int64(0); ; position += 1 << 20 {
		n, leftErr := io.ReadFull(a, left)
		m, rightErr := io.ReadFull(b, right)
		require.True(t, bytes.Equal(left[:n], right[:m]), "they differ after position %d", position)
		require.Equal(t, leftErr, rightErr)
		if leftErr != nil {
			return
		}
	}
}

func TestLargeSegmentGoesToMinIOAndComesBack(t *testing.T) {
	dir := testenv.LargeDir(t, 11<<30)
	s3 := testenv.MinIO(t)
	dataDir, roots, ctx := filepath.Join(dir, "data"), filepath.Join(dir, "broker"), t.Context()
	settings := []string{"log.segment.bytes=4.5GiB", "log.local.retention.ms=-1", "segment.roots=" + roots,
		"kafka.listen=127.0.0.1:0"}
	s := startSidecar(t, s3, dataDir, settings...)

	batchBytes := int64(len(testlog.Batch(0, 0, 0, valueAt(0))))
	inSegment := segmentBytes / batchBytes
	for offset := range inSegment + 5 {
		request := &pb.AppendRequest{
			Topic:              "big",
			Batches:            testlog.Batch(0, 0, testlog.FirstTimestamp+offset, valueAt(offset)),
			ExpectedBaseOffset: &offset,
		}
		if offset < inSegment {
			request.Durability = pb.Durability_DURABILITY_BUFFERED
		}
		_, err := s.Append(ctx, request)
		require.NoError(t, err)
	}
	var tiered *pb.RemoteLogSegmentMetadata
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		reply, err := s.ListSegments(ctx, &pb.ListSegmentsRequest{})
		require.NoError(t, err)
		require.Len(t, reply.Segments, 1)
		tiered = reply.Segments[0]
		require.Equal(t, pb.RemoteLogSegmentState_REMOTE_LOG_SEGMENT_STATE_COPY_SEGMENT_FINISHED, tiered.State)
	}, 10*time.Minute, 200*time.Millisecond)
	t.Logf("peak RSS after appending and uploading %d bytes: %s", tiered.SegmentSizeInBytes, s.peakRSS())
	require.Equal(t, inSegment*batchBytes, tiered.SegmentSizeInBytes)
	require.Greater(t, tiered.SegmentSizeInBytes, int64(1)<<32)

	id, local := tiered.RemoteLogSegmentId, filepath.Join(dataDir, "logs/big-0/00000000000000000000")
	assert.FileExists(t, local+".index64")
	file, err := os.Open(local + ".log")
	require.NoError(t, err)
	object, err := s3.Client(t).GetObject(ctx, s3.Bucket, "cluster/big/"+id.TopicId+"/0/"+id.Id+"/segment.log",
		minio.GetObjectOptions{})
	require.NoError(t, err)
	requireSameBytes(t, file, object)
	require.NoError(t, errors.Join(file.Close(), object.Close()))

	_, err = s.AlterConfigs(ctx,
		&pb.AlterConfigsRequest{Topic: "big", Set: map[string]string{"local.retention.bytes": "0"}})
	require.NoError(t, err)
	require.EventuallyWithT(t, func(t *assert.CollectT) { assert.NoFileExists(t, local+".log") }, 5*time.Minute,
		100*time.Millisecond)
	s.kill()
	s = startSidecar(t, s3, dataDir, settings...)

	at2GiB, at4GiB := 1<<31/batchBytes, 1<<32/batchBytes
	for _, offset := range []int64{0, at2GiB - 1, at2GiB + 1, at4GiB - 1, at4GiB + 1, inSegment - 2} {
		s.requireRecords(t, "big", offset, 1<<20, 4)
		reply, err := s.ListOffsets(ctx,
			&pb.ListOffsetsRequest{Topic: "big", TimestampMs: new(testlog.FirstTimestamp + offset)})
		require.NoError(t, err)
		assert.Equal(t, []int64{offset, inSegment}, []int64{reply.GetOffset(), reply.LocalLogStartOffset})
	}
	for _, offset := range []int64{at2GiB - 1, at4GiB - 1, inSegment - 2} {
		s.requireKafkaRecords(t, "big", offset, 4)
	}
	assert.Equal(t, int(fetchCap/batchBytes*batchBytes), s.requireRecords(t, "big", 1<<32/batchBytes-100, 1<<30, 1))
	stream, err := s.ReadSegment(ctx,
		&pb.ReadSegmentRequest{SegmentId: id, StartPosition: 1 << 32, Length: new(int64(1 << 30))})
	var last *pb.ReadSegmentResponse
	for err == nil && (last == nil || last.NextPosition == nil) {
		last, err = stream.Recv()
	}
	require.NoError(t, err)
	assert.EqualValues(t, 1<<32+fetchCap, last.GetNextPosition())

	_, err = s.GetSegment(metadata.AppendToOutgoingContext(ctx, "tiercel-max-segment-bytes", "2147483647"),
		&pb.GetSegmentRequest{SegmentId: id})
	assert.Equal(t, codes.FailedPrecondition, status.Code(err))
	_, _, failure := s.fetch(t, "big", inSegment+6, 0)
	assert.EqualValues(t, codes.OutOfRange, failure.GetCode())

	foreign := filepath.Join(roots, "foreign-0", "00000000000000007000.log")
	require.NoError(t, os.MkdirAll(filepath.Dir(foreign), 0o700))
	require.NoError(t,
		os.WriteFile(foreign, testlog.Log{Start: 7000, Batches: 100, ValueSize: valueBytes}.Bytes(), 0o600))
	copying, err := s.CopySegment(ctx, &pb.CopySegmentRequest{LogPath: foreign})
	for err == nil {
		_, err = copying.Recv()
	}
	require.ErrorIs(t, err, io.EOF)
	s.requireRecords(t, "foreign", 7050, 0, 50)
}
