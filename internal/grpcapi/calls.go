package grpcapi

import (
	"context"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/errkind"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// Limits on what clients send.
const (
	maxRequestBytes    = 64 << 20
	maxStreams         = 4096
	maxFetchPartitions = 10_000
	maxFetchWait       = 5 * time.Minute
	maxPageSize        = 1000
)

const maxSegmentHeader = "tiercel-max-segment-bytes"

func (s *Server) serverOptions() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.ForceServerCodecV2(newCodec()),
		grpc.MaxRecvMsgSize(maxRequestBytes),
		grpc.MaxHeaderListSize(64 << 10),
		grpc.WriteBufferSize(256 << 10),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: time.Minute}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
		grpc.ChainUnaryInterceptor(func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (reply any, err error) {
			err = s.call(info.FullMethod, func() (err error) { reply, err = handler(ctx, request); return err })
			return reply, err
		}),
		grpc.ChainStreamInterceptor(func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
			return s.call(info.FullMethod, func() error {
				// Watching health needs no certificate, so it must not crowd out the rest.
				streams := &s.streams
				if info.FullMethod == healthpb.Health_Watch_FullMethodName {
					streams = &s.watches
					ctx, cancel := s.untilShutdown(stream.Context())
					defer cancel()
					stream = boundStream{stream, ctx}
				}
				defer streams.Add(-1)
				if streams.Add(1) > maxStreams {
					return errkind.Exhausted.Errorf("the sidecar serves at most %d streaming calls at once", maxStreams)
				}
				return handler(server, stream)
			})
		}),
	}
}

type boundStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s boundStream) Context() context.Context { return s.ctx }

// call gives a handler's error its status code, and counts it.
func (s *Server) call(method string, handler func() error) error {
	outcome := statusOf(errkind.Catch(handler))
	method = strings.TrimPrefix(method, "/")
	s.Metrics.Called(method, outcome.Code().String())
	s.logFailure(method, outcome)
	return outcome.Err()
}

func (s *Server) logFailure(method string, outcome *status.Status) {
	if outcome.Code() == codes.DataLoss {
		s.Metrics.Damaged()
	}
	if code := outcome.Code(); code == codes.DataLoss || code == codes.Internal {
		s.Log.Error("a call failed", "method", method, "error", outcome.Message())
	} else if code != codes.OK {
		s.Log.Debug("a call failed", "method", method, "error", outcome.Message())
	}
}

// untilShutdown returns a context for work that is better resumed than waited for.
func (s *Server) untilShutdown(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(s.Stopping, func() { cancel(errkind.Unavailable.Errorf("the sidecar is shutting down")) })
	return ctx, func() { stop(); cancel(nil) }
}

// checkSizes refuses to show a caller a size that it has said it cannot hold.
func checkSizes(ctx context.Context, segments ...*pb.RemoteLogSegmentMetadata) error {
	for _, text := range metadata.ValueFromIncomingContext(ctx, maxSegmentHeader) {
		most, err := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
		if err != nil || most < 1 {
			return errkind.Invalid.Errorf("header %s is %.40q: want a count of bytes, 1 or more", maxSegmentHeader, text)
		}
		for _, m := range segments {
			if id := m.GetRemoteLogSegmentId(); m.GetSegmentSizeInBytes() > most {
				return errkind.Precondition.Errorf("segment %.40s of %.260s-%d has %d bytes, and the caller has declared that it handles at most %d (%s)",
					id.GetId(), id.GetTopic(), id.GetPartition(), m.SegmentSizeInBytes, most, maxSegmentHeader)
			}
		}
	}
	return nil
}

func declaresMaxSize(ctx context.Context) bool {
	return len(metadata.ValueFromIncomingContext(ctx, maxSegmentHeader)) > 0
}
