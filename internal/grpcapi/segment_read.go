package grpcapi

import (
	"context"
	"errors"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/tiercel/tiercel/internal/cache"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/fetch"
	"github.com/tiercel/tiercel/internal/segment"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func (s segmentService) ReadSegment(request *pb.ReadSegmentRequest, stream pb.SegmentService_ReadSegmentServer) error {
	segmentCallOf(stream.Context()).name(request.SegmentId)
	if request.StartPosition < 0 || request.GetLength() < 0 {
		return errkind.Invalid.Errorf("start_position %d and length %d: want 0 or more", request.StartPosition, request.GetLength())
	}
	seeks := request.StartOffset != nil || request.StartTimestampMs != nil
	if seeks && request.StartPosition != 0 {
		return errkind.Invalid.Errorf("start_position is %d: want 0 with start_offset or start_timestamp_ms", request.StartPosition)
	}
	return s.readRemote(stream.Context(), request.SegmentId, func(stored *cache.Segment) (_ int64, err error) {
		start, size := request.StartPosition, stored.FileBytes()
		if seeks {
			start, err = fetch.Position(stream.Context(), stored, request.GetStartOffset(), request.StartTimestampMs)
			if err != nil {
				return 0, err
			}
		}
		if start > size {
			return 0, errkind.OutOfRange.Errorf("start_position %d is outside the segment, whose range is 0 to %d", start, size)
		}
		length := size - start
		if request.Length != nil {
			length = min(length, *request.Length)
		}
		if maxBytes := s.Settings.Config().FetchMaxBytes; length > maxBytes {
			length = maxBytes
			s.Metrics.Capped()
		}
		end := start + length
		last := &pb.ReadSegmentResponse{NextPosition: &end, SegmentSizeInBytes: &size}
		if length == 0 {
			return 0, stream.Send(last)
		}
		return length, s.sendRange(stream, stored.Log(stream.Context(), start, end), start, end, &pb.ReadSegmentResponse{}, last)
	})
}

func (s segmentService) ReadIndex(request *pb.ReadIndexRequest, stream pb.SegmentService_ReadIndexServer) error {
	segmentCallOf(stream.Context()).name(request.SegmentId)
	if err := segment.CheckIndexType(request.Type); err != nil {
		return err
	}
	return s.readRemote(stream.Context(), request.SegmentId, func(stored *cache.Segment) (int64, error) {
		index, err := stored.Index(stream.Context(), request.Type)
		if err != nil {
			return 0, err
		}
		return index.Size(), s.sendRange(stream, index, 0, index.Size(), &pb.ReadIndexResponse{}, &pb.ReadIndexResponse{})
	})
}

func (s segmentService) readRemote(ctx context.Context, given *pb.RemoteLogSegmentId, read func(*cache.Segment) (bytes int64, _ error)) error {
	id, err := parseSegmentID(given)
	if err != nil {
		return err
	}
	stored, err := s.Tier.Open(ctx, id)
	if err == nil && declaresMaxSize(ctx) {
		err = checkSizes(ctx, stored.Metadata())
	}
	var bytes int64
	if err == nil {
		bytes, err = read(stored)
	}
	segmentCallOf(ctx).reported = true
	// Kafka asks every segment for a transaction index, which most do not have.
	if !errors.Is(err, segment.ErrNoIndex) {
		s.Tier.ReportRead(id, bytes, unlessCanceled(ctx, err))
	}
	return err
}

func (s segmentService) sendRange(stream grpc.ServerStream, from *cache.Cursor, position, end int64, message, last proto.Message) error {
	for position < end {
		frame := s.Budget.NewFrame(end - position)
		s.Reader.Priority.Yield(stream.Context(), int64(len(frame.Data)))
		if _, err := from.ReadAt(frame.Data, position); err != nil {
			frame.Free()
			return err
		}
		position += int64(len(frame.Data))
		if position == end {
			message = last
		}
		if err := s.sendFrame(stream, message, dataField, frame); err != nil {
			return err
		}
	}
	return nil
}
