package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

var errLostReply = status.Error(codes.Unavailable, "the reply was lost")

// fakeSidecar is one log in memory. It misbehaves at moments that a real
// sidecar cannot be made to hit; the scripts in testdata use the real one.
type fakeSidecar struct {
	pb.UnimplementedLogServiceServer
	pb.UnimplementedAdminServiceServer
	pb.UnimplementedSegmentServiceServer
	address string

	maxMessageBytes int64
	// onAppend stands in for Append number n, from 1, with mu held.
	onAppend func(n int, request *pb.AppendRequest) (*pb.AppendResponse, error)
	// onFetch may change the reply to Fetch number n, and end it with an error.
	onFetch func(n int, batches []byte) ([]byte, error)
	// onUpload is UploadSegment.
	onUpload func(pb.SegmentService_UploadSegmentServer) error

	mu      sync.Mutex
	batches [][]byte
	end     int64
	appends []*pb.AppendRequest
	fetches int
}

func startFake(t *testing.T, f *fakeSidecar, options ...grpc.ServerOption) *fakeSidecar {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server := grpc.NewServer(options...)
	pb.RegisterLogServiceServer(server, f)
	pb.RegisterAdminServiceServer(server, f)
	pb.RegisterSegmentServiceServer(server, f)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	f.address = listener.Addr().String()
	if f.maxMessageBytes == 0 {
		f.maxMessageBytes = 3 << 20
	}
	return f
}

// callSidecar runs a command line against the sidecar at address.
func callSidecar(ctx context.Context, address string, in io.Reader, line string) (stdout, stderr string, err error) {
	var out, errOut bytes.Buffer
	root := newRootCommand()
	root.SetArgs(append(strings.Fields(line), "--server", address))
	root.SetIn(in)
	root.SetOut(&out)
	root.SetErr(&errOut)
	err = root.ExecuteContext(ctx)
	return out.String(), errOut.String(), err
}

func (f *fakeSidecar) run(t *testing.T, in, line string) (string, error) {
	out, _, err := callSidecar(t.Context(), f.address, strings.NewReader(in), line)
	return out, err
}

func (f *fakeSidecar) store(batches []byte) *pb.AppendResponse {
	first := f.end
	for len(batches) > 0 {
		header, err := batch.Verify(batches)
		must(err)
		one := slices.Clone(batches[:header.Size])
		binary.BigEndian.PutUint64(one, uint64(f.end))
		f.batches, f.end, batches = append(f.batches, one), f.end+int64(header.LastOffsetDelta)+1, batches[header.Size:]
	}
	return &pb.AppendResponse{BaseOffset: first, LastOffset: f.end - 1}
}

func (f *fakeSidecar) values(t *testing.T) []string {
	f.mu.Lock()
	defer f.mu.Unlock()
	var values []string
	for _, one := range f.batches {
		require.LessOrEqual(t, int64(len(one)), f.maxMessageBytes)
		for record, err := range batch.Records(one) {
			require.NoError(t, err)
			require.NotNil(t, record.Value)
			values = append(values, string(record.Value))
		}
	}
	return values
}

func (f *fakeSidecar) Append(_ context.Context, request *pb.AppendRequest) (*pb.AppendResponse, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.appends = append(f.appends, request)
	if f.onAppend != nil {
		return f.onAppend(len(f.appends), request)
	}
	return f.apply(request)
}

func (f *fakeSidecar) apply(request *pb.AppendRequest) (*pb.AppendResponse, error) {
	if request.ExpectedBaseOffset != nil && *request.ExpectedBaseOffset != f.end {
		return nil, status.Error(codes.FailedPrecondition, "the log ends elsewhere")
	}
	return f.store(request.Batches), nil
}

func (f *fakeSidecar) ListOffsets(context.Context, *pb.ListOffsetsRequest) (*pb.ListOffsetsResponse, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.end == 0 {
		return nil, status.Error(codes.NotFound, "no such log")
	}
	return &pb.ListOffsetsResponse{LogEndOffset: f.end}, nil
}

// Fetch returns three batches, in frames that split their headers.
func (f *fakeSidecar) Fetch(request *pb.FetchRequest, stream pb.LogService_FetchServer) (err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.fetches++
	var reply []byte
	count := 0
	for _, one := range f.batches {
		if header, _ := batch.ParseHeader(one); header.LastOffset() >= request.Partitions[0].Offset && count < 3 {
			reply, count = append(reply, one...), count+1
		}
	}
	if f.onFetch != nil {
		reply, err = f.onFetch(f.fetches, reply)
	}
	for frame := range slices.Chunk(reply, max(50, len(reply)/7)) {
		if err := stream.Send(&pb.FetchResponse{Batches: frame}); err != nil {
			return err
		}
	}
	if err != nil {
		return stream.Send(&pb.FetchResponse{Error: &pb.PartitionError{Code: int32(status.Code(err)), Message: status.Convert(err).Message()}})
	}
	return nil
}

func (f *fakeSidecar) DescribeConfigs(context.Context, *pb.DescribeConfigsRequest) (*pb.DescribeConfigsResponse, error) {
	return &pb.DescribeConfigsResponse{Configs: []*pb.ConfigEntry{
		{Name: "max.message.bytes", Value: fmt.Sprint(f.maxMessageBytes)}, {Name: "segment.bytes", Value: "1073741824"},
	}}, nil
}

func (f *fakeSidecar) GetSegment(context.Context, *pb.GetSegmentRequest) (*pb.GetSegmentResponse, error) {
	return nil, status.Error(codes.NotFound, "no such segment")
}

func (f *fakeSidecar) UploadSegment(stream pb.SegmentService_UploadSegmentServer) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.onUpload(stream)
}

// fakePage gives every listing four pages, of which the second is empty.
func fakePage(token string) (items []int32, next string) {
	n, _ := strconv.Atoi(token)
	if n < 3 {
		next = strconv.Itoa(n + 1)
	}
	return [][]int32{{0}, {}, {1, 2}, {3}}[n], next
}

func (f *fakeSidecar) ListSegments(_ context.Context, request *pb.ListSegmentsRequest) (*pb.ListSegmentsResponse, error) {
	items, next := fakePage(request.PageToken)
	reply := &pb.ListSegmentsResponse{NextPageToken: next}
	for _, n := range items {
		reply.Segments = append(reply.Segments, &pb.RemoteLogSegmentMetadata{StartOffset: int64(n), SegmentSizeInBytes: 1 << 40})
	}
	return reply, nil
}

func (f *fakeSidecar) GetStatus(_ context.Context, request *pb.GetStatusRequest) (*pb.GetStatusResponse, error) {
	items, next := fakePage(request.PageToken)
	reply := &pb.GetStatusResponse{NextPageToken: next}
	for _, n := range items {
		reply.Partitions = append(reply.Partitions, &pb.PartitionStatus{Topic: "t", Partition: n})
	}
	return reply, nil
}

func (f *fakeSidecar) DescribeLogDirs(_ context.Context, request *pb.DescribeLogDirsRequest) (*pb.DescribeLogDirsResponse, error) {
	items, next := fakePage(request.PageToken)
	reply := &pb.DescribeLogDirsResponse{NextPageToken: next, BrokerId: 7, LogDirs: []*pb.LogDir{{Path: "/a"}, {Path: "/b", Error: "offline"}}}
	for _, n := range items {
		reply.LogDirs[0].Partitions = append(reply.LogDirs[0].Partitions, &pb.LogDirPartition{Topic: "t", Partition: n, SizeInBytes: 1 << 33})
	}
	return reply, nil
}

func valueBatch(values ...string) []byte {
	var records []batch.Record
	for _, value := range values {
		records = append(records, batch.Record{Value: []byte(value)})
	}
	return batch.Encode(nil, records)
}

// withAttributes rewrites a batch's attributes, producer id and CRC.
func withAttributes(b []byte, attributes uint16, producer int64) []byte {
	binary.BigEndian.PutUint32(b[8:], uint32(len(b)-12))
	binary.BigEndian.PutUint16(b[21:], attributes)
	binary.BigEndian.PutUint64(b[43:], uint64(producer))
	binary.BigEndian.PutUint32(b[17:], crc32.Checksum(b[21:], crc32.MakeTable(crc32.Castagnoli)))
	return b
}

func transactionBatch(producer int64, values ...string) []byte {
	return withAttributes(valueBatch(values...), 0x10, producer)
}

type outcome int

const (
	aborted outcome = iota
	committed
)

func markerBatch(producer int64, result outcome) []byte {
	key := []byte{0, 0, 0, byte(result)}
	return withAttributes(batch.Encode(nil, []batch.Record{{Key: key, Value: make([]byte, 6)}}), 0x30, producer)
}
