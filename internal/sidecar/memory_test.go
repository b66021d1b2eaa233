package sidecar

import (
	"bytes"
	"context"
	"net"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/encoding/gzip"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/testenv/testcerts"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const (
	appendMethod = pb.LogService_Append_FullMethodName
	uploadMethod = pb.SegmentService_UploadSegment_FullMethodName
)

// rawCodec sends bytes as they are, and ignores replies.
type rawCodec struct{}

func (rawCodec) Name() string { return "proto" }

func (rawCodec) Marshal(message any) (mem.BufferSlice, error) {
	return mem.BufferSlice{mem.SliceBuffer(message.([]byte))}, nil
}

func (rawCodec) Unmarshal(mem.BufferSlice, any) error { return nil }

// sendRaw returns the outcome of a call's first reply.
func (r *rig) sendRaw(conn *grpc.ClientConn, method string, messages ...[]byte) error {
	ctx, cancel := context.WithCancel(r.ctx)
	defer cancel()
	both := &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}
	stream, err := conn.NewStream(ctx, both, method, grpc.ForceCodecV2(rawCodec{}))
	if err != nil {
		return err
	}
	for _, message := range messages {
		_ = stream.SendMsg(message)
	}
	_ = stream.CloseSend()
	return stream.RecvMsg(nil)
}

func bytesField(number protowire.Number, content []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(nil, number, protowire.BytesType), content)
}

func megabyteBatches(n int) []byte {
	return bytes.Repeat(batch.Encode(nil, []batch.Record{{Timestamp: -1, Value: make([]byte, 1_000_000)}}), n)
}

// throttledConn counts what it sends, and sends no more once that passes a limit.
type throttledConn struct {
	net.Conn
	sent *atomic.Int64
	most int64
}

func (c throttledConn) Write(p []byte) (int, error) {
	if c.sent.Add(int64(len(p))) > c.most {
		return len(p), nil
	}
	return c.Conn.Write(p)
}

func (r *rig) dialThrottled(most int64) (*grpc.ClientConn, *atomic.Int64) {
	sent := new(atomic.Int64)
	conn := r.dial(grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
		return throttledConn{conn, sent, most}, err
	}))
	r.t.Cleanup(func() { _ = conn.Close() })
	return conn, sent
}

// stallLargeAppend returns once a client holds the memory for large requests, and has stopped sending.
func (r *rig) stallLargeAppend() (conn *grpc.ClientConn, outcome <-chan error) {
	conn, sent := r.dialThrottled(mib)
	failed := make(chan error, 1)
	go func() {
		request := &pb.AppendRequest{Topic: "stalled", Batches: megabyteBatches(8)}
		failed <- errOf(pb.NewLogServiceClient(conn).Append(r.ctx, request))
	}()
	r.eventually(func(t *assert.CollectT) { require.Greater(t, sent.Load(), int64(mib)) })
	return conn, failed
}

func TestLargeRequestsWaitUnreadWhileSmallerOnesGoOn(t *testing.T) {
	const waiting = 4
	r := newRig(t, "client.stall.timeout.ms=3600000")
	stalled, _ := r.stallLargeAppend()
	conn, sent := r.dialThrottled(1 << 40)
	logs := pb.NewLogServiceClient(conn)
	var large errgroup.Group
	for range waiting {
		large.Go(func() error {
			return errOf(logs.Append(r.ctx, &pb.AppendRequest{Topic: "large", Batches: megabyteBatches(5)}))
		})
	}
	r.eventually(func(t *assert.CollectT) { require.Greater(t, sent.Load(), int64(waiting*60<<10)) })

	require.NoError(t, errOf(healthpb.NewHealthClient(conn).Check(r.ctx, &healthpb.HealthCheckRequest{})))
	require.NoError(t, errOf(logs.Append(r.ctx, &pb.AppendRequest{Topic: "small", Records: []*pb.Record{{}}})))
	require.NoError(t, errOf(logs.Append(r.ctx, &pb.AppendRequest{Topic: "small", Batches: megabyteBatches(1)})))
	require.Less(t, sent.Load(), int64(mib+waiting*70<<10), "the large requests were read")

	require.NoError(t, stalled.Close())
	require.NoError(t, large.Wait())
	require.Equal(t, int64(waiting*5), r.offsets(t, "large")[2])
}

func TestAClientThatStopsSendingLosesItsMemoryToOneThatWaits(t *testing.T) {
	r := newRig(t, "client.stall.timeout.ms=200")
	_, outcome := r.stallLargeAppend()
	require.NoError(t, errOf(r.Append(r.ctx, &pb.AppendRequest{Topic: "large", Batches: megabyteBatches(5)})))
	requireCode(t, codes.Unavailable, <-outcome)
	r.stop()
	require.Contains(t, r.log.String(), "does not finish sending its request")
	r.start()
}

func TestRequestsPastALimitAreRefusedBeforeTheyAreDecoded(t *testing.T) {
	r := newRig(t)
	conn := r.dial()
	defer conn.Close()
	empties := func(number protowire.Number, n int) []byte { return bytes.Repeat(bytesField(number, nil), n) }
	topic, epochs := bytesField(1, []byte("t")), empties(7, 2_000_000)
	for _, c := range []struct {
		method  string
		wire    []byte
		code    codes.Code
		mention string
	}{
		{appendMethod, slices.Concat(topic, empties(5, 2_000_001)), codes.InvalidArgument, "records has more than 2000000"},
		{appendMethod, slices.Concat(topic, bytesField(5, empties(3, 2_000_000))), codes.InvalidArgument, "records[0].headers"},
		{appendMethod, bytesField(1, make([]byte, mib)), codes.InvalidArgument, "topic"},
		{appendMethod, topic[:2], codes.InvalidArgument, "not a valid protobuf"},
		{appendMethod, make([]byte, 64*mib+1), codes.ResourceExhausted, "67108864"},
		{pb.LogService_Fetch_FullMethodName, empties(1, 2_000_000), codes.InvalidArgument, "partitions has too many"},
		{pb.LogService_Fetch_FullMethodName, make([]byte, 4*mib+1), codes.ResourceExhausted, "4194304"},
		{pb.AdminService_AlterConfigs_FullMethodName, empties(3, 2_000_000), codes.InvalidArgument, "delete has too many"},
		{pb.AdminService_DescribeLogDirs_FullMethodName, empties(1, 2_000_000), codes.InvalidArgument, "topics has too many"},
		{pb.SegmentService_CopySegment_FullMethodName, empties(3, 2_000_000), codes.InvalidArgument, "indexes has too many"},
		{uploadMethod, bytesField(1, epochs), codes.InvalidArgument, "segment_leader_epochs has too many"},
		{healthpb.Health_Check_FullMethodName, bytesField(1, make([]byte, 5000)), codes.ResourceExhausted, "4096"},
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		requireCode(t, c.code, r.sendRaw(conn, c.method, c.wire), c.mention)
		runtime.ReadMemStats(&after)
		require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(24*mib), c.mention)
	}
	request := slices.Concat(topic, empties(5, 1))
	requireCode(t, codes.InvalidArgument, r.sendRaw(conn, appendMethod, request, request), "more than one request")
	requireCode(t, codes.InvalidArgument, r.sendRaw(conn, appendMethod), "no request")
}

func TestAnAppendOfManyBatchesKeepsEachOne(t *testing.T) {
	r := newRig(t)
	var batches []byte
	var want [][]byte
	for i := range 1300 {
		want = append(want, []byte(itoa(i)))
		batches = batch.Encode(batches, []batch.Record{{Timestamp: -1, Value: want[i]}})
	}
	request := &pb.AppendRequest{Topic: "t", Batches: batches}
	require.NoError(t, errOf(r.Append(r.ctx, request)))
	require.NoError(t, errOf(r.Append(r.ctx, request, grpc.UseCompressor(gzip.Name))))
	require.Equal(t, slices.Concat(want, want), r.consume(t, "t", 0, 0, 2600))
}

func TestUploadsOfMessagesLargerThanTheBudgetAllFinish(t *testing.T) {
	r := newRig(t, "memory.budget.bytes=16MiB", "remote.log.manager.copier.thread.pool.size=1")
	conn := r.dial()
	defer conn.Close()
	value := []byte(strings.Repeat("0123456789abcdefg", mib/3))
	log := batch.Encode(nil, []batch.Record{{Timestamp: 1, Value: value}})
	marshal := func(part *pb.UploadSegmentRequest) []byte {
		wire, err := proto.Marshal(part)
		require.NoError(t, err)
		return wire
	}
	index := marshal(&pb.UploadSegmentRequest{Part: &pb.UploadSegmentRequest_Index{
		Index: &pb.IndexData{Type: pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT, Data: value[:3*mib]},
	}})
	// A field that this version does not know keeps a message from being split.
	withUnknownField := slices.Concat(bytesField(3, log[:1000]), bytesField(99, nil))
	var uploads errgroup.Group
	var segments []*pb.RemoteLogSegmentMetadata
	for range 4 {
		m := &pb.RemoteLogSegmentMetadata{
			RemoteLogSegmentId: newID("t"), MaxTimestampMs: 1, SegmentSizeInBytes: int64(len(log)),
			SegmentLeaderEpochs: map[int32]int64{0: 0},
		}
		segments = append(segments, m)
		first := marshal(&pb.UploadSegmentRequest{Part: &pb.UploadSegmentRequest_Metadata{Metadata: m}})
		uploads.Go(func() error {
			return r.sendRaw(conn, uploadMethod, first, index, withUnknownField, bytesField(3, log[1000:]))
		})
	}
	require.NoError(t, uploads.Wait())
	for _, m := range segments {
		r.requireContent(m, log)
		snapshot, err := r.readIndex(m, pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT)
		require.NoError(t, err)
		require.True(t, bytes.Equal(value[:3*mib], snapshot))
	}
}

func TestALongPollAnswersEarlyWhenAnotherFetchWaitsForItsMemory(t *testing.T) {
	r := newRig(t, "memory.budget.bytes=16MiB")
	require.NoError(t, errOf(r.Append(r.ctx, &pb.AppendRequest{Topic: "t", Records: []*pb.Record{{}}})))
	poll := &pb.FetchRequest{MaxWaitMs: new(int64(300_000)), Partitions: []*pb.FetchPartition{{Topic: "t", Offset: 1}}}
	poll.ProtoReflect().SetUnknown(bytesField(99, make([]byte, mib))) // Now only one fits.
	ctx, cancel := context.WithCancel(r.ctx)
	outcomes := make(chan error)
	for range 2 {
		go func() { outcomes <- errOf(drain(r.Fetch(ctx, poll))) }()
	}
	require.NoError(t, <-outcomes)
	cancel()
	requireCode(t, codes.Canceled, <-outcomes)
}

func TestACallWithoutACertificateIsRefusedBeforeItsRequestIsRead(t *testing.T) {
	authority := testcerts.NewAuthority(t)
	cert, key := authority.IssueServer(t)
	r := newRig(t, "tls.cert.file="+cert, "tls.key.file="+key, "tls.client.ca.file="+authority.File)
	r.damaged = true // The final check's client has no certificate.
	settings, err := auth.ClientTLS(auth.ClientFiles{CAFile: authority.File})
	require.NoError(t, err)
	conn, err := grpc.NewClient(r.address, grpc.WithTransportCredentials(credentials.NewTLS(settings)))
	require.NoError(t, err)
	defer conn.Close()
	// No request is ever sent, so a sidecar that read first would never answer.
	stream, err := conn.NewStream(r.ctx, &grpc.StreamDesc{ClientStreams: true}, appendMethod)
	require.NoError(t, err)
	requireCode(t, codes.Unauthenticated, stream.RecvMsg(&pb.AppendResponse{}))
	require.NoError(t, errOf(healthpb.NewHealthClient(conn).Check(r.ctx, &healthpb.HealthCheckRequest{})))
}
