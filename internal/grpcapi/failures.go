package grpcapi

import (
	"context"
	"errors"

	"google.golang.org/grpc"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// reportedMethods are the copies and reads. A broker retries them forever, and shows their failures only in
// its own log. So the sidecar reports every failure, even of a call that is refused before its handler
// runs.
var reportedMethods = map[string]remote.Operation{
	pb.SegmentService_CopySegment_FullMethodName:   remote.Copying,
	pb.SegmentService_UploadSegment_FullMethodName: remote.Copying,
	pb.SegmentService_ReadSegment_FullMethodName:   remote.Reading,
	pb.SegmentService_ReadIndex_FullMethodName:     remote.Reading,
}

type boundStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s boundStream) Context() context.Context { return s.ctx }

// segmentCall is what a handler has learnt of its call.
type segmentCall struct {
	id ids.SegmentID
	// reported is true once the remote tier has been told the outcome.
	reported bool
}

type segmentCallKey struct{}

func segmentCallOf(ctx context.Context) *segmentCall {
	return ctx.Value(segmentCallKey{}).(*segmentCall)
}

// name records the valid parts of a segment's id, for the report of a failure.
func (c *segmentCall) name(id *pb.RemoteLogSegmentId) {
	if p, err := parsePartition(id); err == nil {
		c.id.Partition = p
		c.id.ID, _ = ids.ParseID(id.Id)
	}
}

// reportFailures must be the first interceptor, to see what the others refuse.
func (s *Server) reportFailures(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	operation, ok := reportedMethods[info.FullMethod]
	if !ok {
		return handler(server, stream)
	}
	call := new(segmentCall)
	err := handler(server, boundStream{stream, context.WithValue(stream.Context(), segmentCallKey{}, call)})
	if err != nil && !call.reported && stream.Context().Err() == nil {
		s.Tier.Report(remote.Attempt{Operation: operation, Segment: call.id, Err: errors.New(errorText(err))})
	}
	return err
}

// unlessCanceled returns context.Canceled for a read that its client gave up,
// which Kafka does all the time.
func unlessCanceled(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return context.Canceled
	}
	return err
}
