package tier_test

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/tiercel/tiercel/localog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/tier"
)

// olderSidecar drops the fields of ReadSegment that the first release does not know.
type olderSidecar struct{ *sidecar }

type olderStream struct{ grpc.ClientStream }

func (s olderSidecar) NewStream(
	ctx context.Context, d *grpc.StreamDesc, method string, opts ...grpc.CallOption,
) (grpc.ClientStream, error) {
	stream, err := s.sidecar.NewStream(ctx, d, method, opts...)
	return olderStream{stream}, err
}

func (s olderStream) SendMsg(message any) error {
	if request, ok := message.(*pb.ReadSegmentRequest); ok {
		request = proto.CloneOf(request)
		request.StartOffset, request.StartTimestampMs = nil, nil
		message = request
	}
	return s.ClientStream.SendMsg(message)
}

func TestBothTiersAnswerAlike(t *testing.T) {
	p := newPartition(t, "fetch.max.bytes=1024")
	tiered, onDisk := p.replica(tier.Options{}).lead(1), p.replica(tier.Options{}).lead(1)
	for _, r := range []*replica{tiered, onDisk} {
		for n := range 8 {
			r.append(record{string(make([]byte, n*200)), hour(n)}, record{"second", hour(20 - n)})
		}
		r.roll()
		r.write("a", 4)
		r.local.AdvanceHighWatermark(18)
		require.NoError(t, r.local.AdvanceStartOffset(3))
	}
	tiered.maintain()
	require.Equal(t, localog.Offsets{Start: 3, LocalStart: 16, HighWatermark: 18, End: 20}, tiered.local.Offsets())
	viaOlder := must(tier.New(tiered.local, olderSidecar{tiered.sidecar}, tiered.options))
	defer viaOlder.Close()

	for _, l := range []*tier.Log{tiered.Log, viaOlder} {
		for offset := int64(3); offset <= 20; offset++ {
			for _, opts := range []localog.ReadOptions{
				{}, {MaxBytes: -1, AtLeastOne: true}, {MaxBytes: 900}, {MaxBytes: 3000, Uncommitted: true}, everything,
			} {
				want, wantNext, err := onDisk.Read(t.Context(), offset, opts)
				require.NoError(t, err)
				got, next, err := l.Read(t.Context(), offset, opts)
				require.NoError(t, err)
				require.Equal(t, want, got, "offset %d with %+v", offset, opts)
				require.Equal(t, wantNext, next)
			}
		}
		for n := range 22 {
			wantOffset, wantMs, err := onDisk.OffsetForTimestamp(t.Context(), hour(n))
			require.NoError(t, err)
			offset, foundMs, err := l.OffsetForTimestamp(t.Context(), hour(n))
			require.NoError(t, err)
			require.Equal(t, [2]int64{wantOffset, wantMs}, [2]int64{offset, foundMs})
		}
	}
	for offset, want := range map[int64]error{-1: localog.ErrDeleted, 2: localog.ErrDeleted, 21: localog.ErrPastEnd} {
		_, _, err := tiered.Read(t.Context(), offset, everything)
		require.ErrorIs(t, err, want)
	}
}

func TestARemoteReadSaysWhatWentWrong(t *testing.T) {
	p := newPartition(t)
	r := p.replica(tier.Options{}).lead(1)
	for range 3 {
		r.seal("a", 5)
	}
	r.maintain()
	local, stored := r.write("a", 1), r.remote()
	r.local.AdvanceHighWatermark(16)
	read := func(offset int64) error { _, _, err := r.Read(t.Context(), offset, everything); return err }

	r.sidecar.stop()
	p.lose(stored[0])
	path := filepath.Join(p.bucket, "orders", p.id.String(), "0", stored[1].RemoteLogSegmentId.Id, "segment.log")
	content := must(os.ReadFile(path))
	content[100]++
	require.NoError(t, os.WriteFile(path, content, 0o600))
	r.sidecar.start()
	require.ErrorIs(t, read(0), tier.ErrMissing)
	require.ErrorIs(t, read(5), localog.ErrCorrupt)
	require.NoError(t, read(10))
	_, _, err := r.OffsetForTimestamp(t.Context(), 0)
	require.ErrorIs(t, err, tier.ErrMissing)
	require.Zero(t, r.local.Offsets().Start, "a loss is not taken for a deletion")

	r.sidecar.failAfter(0)
	require.ErrorIs(t, read(10), tier.ErrUnavailable)
	require.Equal(t, local, must(r.readFrom(15, everything)))
}

func TestTheSidecarSeeksForARead(t *testing.T) {
	r := newPartition(t).replica(tier.Options{}).lead(1)
	r.seal("a", 10)
	r.maintain()
	stored := r.remote()[0]
	read := func(request *pb.ReadSegmentRequest) (*pb.ReadSegmentResponse, error) {
		request.SegmentId, request.Length = stored.RemoteLogSegmentId, new(int64)
		return must(pb.NewSegmentServiceClient(r.sidecar).ReadSegment(t.Context(), request)).Recv()
	}
	for batches, request := range map[int64]*pb.ReadSegmentRequest{
		3:  {StartOffset: new(int64(3))},
		5:  {StartTimestampMs: new(hour(5))},
		7:  {StartOffset: new(int64(7)), StartTimestampMs: new(hour(2))},
		10: {StartOffset: new(int64(99))},
	} {
		require.Equal(t, batches*stored.SegmentSizeInBytes/10, must(read(request)).GetNextPosition())
	}
	_, err := read(&pb.ReadSegmentRequest{StartPosition: 1, StartOffset: new(int64)})
	require.Equal(t, codes.InvalidArgument, status.Code(err))
}
