package grpcapi

import (
	"context"
	"math"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/limit"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// Limits on what clients send.
const (
	maxRequestBytes = 64 << 20
	// maxReadRequestBytes has room for a fetch of the most partitions, with the longest names.
	maxReadRequestBytes = 4 << 20
	// maxHealthRequestBytes also applies to reflection. It is so small that these calls never wait for memory.
	maxHealthRequestBytes = 4 << 10

	maxUnaryCalls      = 16_384
	maxStreams         = 4096
	maxFetchPartitions = 10_000
	maxFetchWait       = 5 * time.Minute
	maxPageSize        = 1000
)

const maxSegmentHeader = "tiercel-max-segment-bytes"

func (s *Server) serverOptions() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.ForceServerCodecV2(newCodec()),
		// By default gRPC widens the windows, until it buffers 16 MiB of every request that waits for memory.
		grpc.StaticStreamWindowSize(limit.SmallRequestBytes),
		// The connection's window holds no memory, since gRPC reopens it as soon as data arrives.
		grpc.StaticConnWindowSize(16 << 20),
		grpc.MaxHeaderListSize(64 << 10),
		grpc.WriteBufferSize(256 << 10),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: time.Minute}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
		grpc.ChainStreamInterceptor(s.reportFailures, s.intercept),
	}
}

// registrar registers unary methods as streaming ones, which is the same on the
// wire. gRPC reads a unary request before any interceptor runs, whereas a
// streaming call can be authorised, and can wait for memory, first.
type registrar struct{ *Server }

func (r registrar) RegisterService(service *grpc.ServiceDesc, implementation any) {
	streaming := *service
	streaming.Methods, streaming.Streams = nil, slices.Clone(service.Streams)
	for _, method := range service.Methods {
		r.unary["/"+service.ServiceName+"/"+method.MethodName] = true
		handler := func(server any, stream grpc.ServerStream) error {
			reply, err := method.Handler(server, stream.Context(), stream.RecvMsg, nil)
			if err != nil {
				return err
			}
			return stream.SendMsg(reply)
		}
		streaming.Streams = append(streaming.Streams,
			grpc.StreamDesc{StreamName: method.MethodName, Handler: handler, ServerStreams: true})
	}
	r.grpc.RegisterService(&streaming, implementation)
}

func (s *Server) isStreaming(method string) bool { return !s.unary[method] }

// intercept runs every call. It gives the handler's error its status code, and counts it.
func (s *Server) intercept(
	server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler,
) error {
	outcome := statusOf(errkind.Catch(func() error {
		running, most, kind := s.counterFor(info.FullMethod)
		defer running.Add(-1)
		if running.Add(1) > most {
			return errkind.Exhausted.Errorf("the sidecar serves at most %d %s calls at once", most, kind)
		}
		ctx := stream.Context()
		if info.FullMethod == healthpb.Health_Watch_FullMethodName {
			var cancel func()
			ctx, cancel = s.untilShutdown(ctx)
			defer cancel()
		}
		c, err := s.newCall(ctx, stream, info)
		if err != nil {
			return err
		}
		defer c.end()
		return handler(server, c)
	}))
	method := strings.TrimPrefix(info.FullMethod, "/")
	s.Metrics.Called(method, outcome.Code().String())
	s.logFailure(method, outcome)
	return outcome.Err()
}

// counterFor returns the count of running calls that a method belongs to, and its
// limit. Health calls need no certificate, so they are counted apart from the rest.
// A health check is never refused, because that could get the sidecar restarted.
func (s *Server) counterFor(method string) (running *atomic.Int64, most int64, kind string) {
	switch {
	case method == healthpb.Health_Watch_FullMethodName:
		return &s.watches, maxStreams, "streaming"
	case strings.HasPrefix(method, "/"+healthpb.Health_ServiceDesc.ServiceName+"/"):
		return &s.healthChecks, math.MaxInt64, "health"
	case s.isStreaming(method):
		return &s.streams, maxStreams, "streaming"
	}
	return &s.unaryCalls, maxUnaryCalls, "unary"
}

// manyCalls reports whether so many calls are running that stalled ones should make room.
func (s *Server) manyCalls() bool {
	return max(s.streams.Load(), s.watches.Load(), s.healthChecks.Load(), s.unaryCalls.Load()) > maxStreams/2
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

// untilShutdown returns a context that ends when shutdown begins. It is for long
// calls, which the client can repeat, and which shutdown should not wait for.
func (s *Server) untilShutdown(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(s.Stopping, func() { cancel(errkind.Unavailable.Errorf("the sidecar is shutting down")) })
	return ctx, func() { stop(); cancel(nil) }
}

// checkSizes fails if a segment is larger than the caller has declared, in a header, that it can handle.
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
