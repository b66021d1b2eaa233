package sidecar

import (
	"context"
	"errors"
	"io"
	"slices"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/testenv/testlog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func drain[M any](stream grpc.ServerStreamingClient[M], err error) (messages []*M, _ error) {
	for err == nil {
		var message *M
		if message, err = stream.Recv(); err == nil {
			messages = append(messages, message)
		}
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return messages, err
}

func (r *rig) tryCopy(ctx context.Context, request *pb.CopySegmentRequest) (*pb.RemoteLogSegmentMetadata, error) {
	messages, err := drain(r.CopySegment(ctx, request))
	if err != nil {
		return nil, err
	}
	return messages[len(messages)-1].Metadata, nil
}

func (r *rig) copy(path string) *pb.RemoteLogSegmentMetadata {
	r.t.Helper()
	m, err := r.tryCopy(r.ctx, &pb.CopySegmentRequest{LogPath: path})
	require.NoError(r.t, err)
	return m
}

// handIn copies logs as one segment of partition 0.
func (r *rig) handIn(topic string, logs ...testlog.Log) *pb.RemoteLogSegmentMetadata {
	r.t.Helper()
	var content []byte
	for _, log := range logs {
		content = append(content, log.Bytes()...)
	}
	return r.copy(r.writeLog(topic, logs[0].Start, content))
}

func (r *rig) upload(m *pb.RemoteLogSegmentMetadata, log []byte, indexes ...*pb.IndexData) (*pb.RemoteLogSegmentMetadata, error) {
	stream, err := r.UploadSegment(r.ctx)
	require.NoError(r.t, err)
	_ = stream.Send(&pb.UploadSegmentRequest{Part: &pb.UploadSegmentRequest_Metadata{Metadata: m}})
	for _, index := range indexes {
		_ = stream.Send(&pb.UploadSegmentRequest{Part: &pb.UploadSegmentRequest_Index{Index: index}})
	}
	for data := range slices.Chunk(log, 700_001) {
		_ = stream.Send(&pb.UploadSegmentRequest{Part: &pb.UploadSegmentRequest_Data{Data: data}})
	}
	reply, err := stream.CloseAndRecv()
	return reply.GetMetadata(), err
}

// read returns what arrived before any error.
func (r *rig) read(ctx context.Context, m *pb.RemoteLogSegmentMetadata, start int64, length *int64) (data []byte, err error) {
	messages, err := drain(r.ReadSegment(ctx, &pb.ReadSegmentRequest{SegmentId: m.RemoteLogSegmentId, StartPosition: start, Length: length}))
	for _, message := range messages {
		data = append(data, message.Data...)
	}
	return data, err
}

func (r *rig) requireContent(m *pb.RemoteLogSegmentMetadata, want []byte) {
	r.t.Helper()
	got, err := r.read(r.ctx, m, 0, nil)
	require.NoError(r.t, err)
	require.True(r.t, slices.Equal(want, got), "read %d bytes that are not the %d copied", len(got), len(want))
}

func (r *rig) readIndex(m *pb.RemoteLogSegmentMetadata, kind pb.IndexType) (data []byte, err error) {
	messages, err := drain(r.ReadIndex(r.ctx, &pb.ReadIndexRequest{SegmentId: m.RemoteLogSegmentId, Type: kind}))
	for _, message := range messages {
		data = append(data, message.Data...)
	}
	return data, err
}

func (r *rig) delete(id *pb.RemoteLogSegmentId) pb.RemoteLogSegmentState {
	r.t.Helper()
	reply, err := r.DeleteSegment(r.ctx, &pb.DeleteSegmentRequest{SegmentId: id})
	require.NoError(r.t, err)
	return reply.Metadata.State
}

func (r *rig) list(t require.TestingT, topic string) []*pb.RemoteLogSegmentMetadata {
	reply, err := r.ListSegments(r.ctx, &pb.ListSegmentsRequest{Topic: topic})
	require.NoError(t, err)
	return reply.Segments
}

// produce appends a log's batches to partition 0, where it must start.
func (r *rig) tryProduce(topic string, log testlog.Log) error {
	var batches []byte
	for base := log.Start; base < log.End(); base += int64(max(log.PerBatch, 1)) {
		one := log
		one.Start, one.Batches = base, 1
		batches = append(batches, append(make([]byte, 8), one.Bytes()[8:]...)...)
	}
	_, err := r.Append(r.ctx, &pb.AppendRequest{Topic: topic, Batches: batches, ExpectedBaseOffset: &log.Start})
	return err
}

func (r *rig) produce(topic string, log testlog.Log) {
	r.t.Helper()
	require.NoError(r.t, r.tryProduce(topic, log))
}

func (r *rig) roll(topic string) {
	r.t.Helper()
	_, err := r.Roll(r.ctx, &pb.RollRequest{Topic: topic})
	require.NoError(r.t, err)
}

// hundred is the segment number n of a log: 100 offsets in batches of 4.
func hundred(n int) testlog.Log {
	return testlog.Log{Start: int64(100 * n), Batches: 25, PerBatch: 4, ValueSize: 100}
}

var hundredBytes = int64(len(hundred(0).Bytes()))

// fill appends and seals the segments numbered from up to to.
func (r *rig) fill(topic string, from, to int) {
	r.t.Helper()
	for n := from; n < to; n++ {
		r.produce(topic, hundred(n))
		r.roll(topic)
	}
}

func (r *rig) offsets(t require.TestingT, topic string) [3]int64 {
	reply, err := r.ListOffsets(r.ctx, &pb.ListOffsetsRequest{Topic: topic})
	require.NoError(t, err)
	return [3]int64{reply.LogStartOffset, reply.LocalLogStartOffset, reply.LogEndOffset}
}

func (r *rig) awaitOffsets(topic string, start, localStart, end int64) {
	r.t.Helper()
	r.eventually(func(t *assert.CollectT) { assert.Equal(t, [3]int64{start, localStart, end}, r.offsets(t, topic)) })
}

func (r *rig) status(t require.TestingT, topic string) *pb.PartitionStatus {
	reply, err := r.GetStatus(r.ctx, &pb.GetStatusRequest{Topic: topic})
	require.NoError(t, err)
	require.Len(t, reply.Partitions, 1)
	return reply.Partitions[0]
}

func (r *rig) awaitTiered(topic string, segments int64) {
	r.t.Helper()
	r.eventually(func(t *assert.CollectT) {
		s := r.status(t, topic)
		assert.Equal(t, [2]int64{segments, 0}, [2]int64{s.RemoteSegments, s.LagSegments}, s.LastError)
	})
}

func (r *rig) alter(topic string, set map[string]string) {
	r.t.Helper()
	_, err := r.AlterConfigs(r.ctx, &pb.AlterConfigsRequest{Topic: topic, Set: set})
	require.NoError(r.t, err)
}

// fetched is one partition's frames, joined.
type fetched struct {
	batches []byte
	last    *pb.FetchResponse
	err     error
}

// fetch returns the partitions by topic. It checks what holds for every fetch.
func (r *rig) fetch(t require.TestingT, request *pb.FetchRequest) map[string]*fetched {
	frames, err := drain(r.Fetch(r.ctx, request))
	require.NoError(t, err)
	all := map[string]*fetched{}
	for _, frame := range frames {
		require.LessOrEqual(t, len(frame.Batches), mib)
		if all[frame.Topic] == nil {
			all[frame.Topic] = &fetched{}
		}
		f := all[frame.Topic]
		require.NoError(t, f.err, "a frame follows an error")
		f.batches, f.last = append(f.batches, frame.Batches...), frame
		f.err = status.Error(codes.Code(frame.Error.GetCode()), frame.Error.GetMessage())
	}
	require.Len(t, all, len(request.Partitions))
	for _, f := range all {
		_, err := testlog.Decode(f.batches)
		require.NoError(t, err)
	}
	return all
}

func (r *rig) fetchOne(t require.TestingT, topic string, offset, maxBytes int64) *fetched {
	return r.fetch(t, &pb.FetchRequest{Partitions: []*pb.FetchPartition{{Topic: topic, Offset: offset}}, MaxBytes: maxBytes})[topic]
}

// consume returns the values of the offsets from up to to, each of which must
// come exactly once.
func (r *rig) consume(t require.TestingT, topic string, partition int32, from, to int64) (values [][]byte) {
	for offset := from; offset < to; {
		f := r.fetch(t, &pb.FetchRequest{Partitions: []*pb.FetchPartition{{Topic: topic, Partition: partition, Offset: offset}}})[topic]
		require.NoError(t, f.err)
		records, _ := testlog.Decode(f.batches)
		require.NotEmpty(t, records, "nothing at offset %d", offset)
		for asked := offset; len(records) > 0; records = records[1:] {
			if records[0].Offset >= asked || offset > asked {
				require.Equal(t, offset, records[0].Offset)
				offset, values = offset+1, append(values, records[0].Value)
			}
		}
		require.Equal(t, offset, f.last.NextOffset)
	}
	return values[:to-from]
}

// requireRecords reads partition 0, and expects values that were made for epoch.
func (r *rig) requireRecords(topic string, epoch int32, from, to int64) {
	r.t.Helper()
	for i, value := range r.consume(r.t, topic, 0, from, to) {
		require.Equal(r.t, testlog.Value(epoch, from+int64(i), len(value), false), value)
	}
}
