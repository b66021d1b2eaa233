package grpcapi

import (
	"context"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/pack"
	"github.com/tiercel/tiercel/localog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

type logService struct {
	pb.UnimplementedLogServiceServer
	*Server
}

func (s logService) Append(ctx context.Context, request *pb.AppendRequest) (*pb.AppendResponse, error) {
	p, err := parsePartition(request)
	if err != nil {
		return nil, err
	}
	call := callOf(ctx)
	if (len(request.Batches) == 0) == (call.records == nil) {
		return nil, errkind.Invalid.Errorf("give either batches or records")
	}
	if _, known := pb.Durability_name[int32(request.Durability)]; !known {
		return nil, errkind.Invalid.Errorf("durability %d: want DURABILITY_SYNCED, DURABILITY_BUFFERED or DURABILITY_REMOTE",
			request.Durability)
	}
	if request.GetExpectedBaseOffset() < 0 {
		return nil, errkind.Invalid.Errorf("expected_base_offset %d: want 0 or more", request.GetExpectedBaseOffset())
	}
	batches, err := s.batchesToAppend(call, request)
	if err != nil {
		return nil, err
	}
	appended, err := s.Logs.BeginAppend(ctx, p, batches, localog.AppendOptions{
		Buffered:           request.Durability == pb.Durability_DURABILITY_BUFFERED,
		ExpectedBaseOffset: request.ExpectedBaseOffset,
		TrustRecords:       call.records != nil,
	}, request.Durability == pb.Durability_DURABILITY_REMOTE)
	if err != nil {
		return nil, err
	}
	// Appends that wait for a slow store must not keep the memory from other logs.
	call.end()
	_, err = appended.Wait(ctx)
	return &pb.AppendResponse{BaseOffset: appended.BaseOffset, LastOffset: appended.LastOffset}, err
}

// batchesToAppend waits for the memory that the append needs, and packs the request's records if it has any.
func (s logService) batchesToAppend(call *call, request *pb.AppendRequest) ([]byte, error) {
	if call.records == nil {
		return request.Batches, call.reserveDecoded(pack.AppendBytes(request.Batches))
	}
	records := recordsOf(call.records, time.Now().UnixMilli())
	plan, err := pack.Measure(records, s.Settings.Topic(request.Topic).MaxMessageBytes)
	if err == nil {
		err = call.reserveDecoded(plan.MemoryBytes())
	}
	if err != nil {
		return nil, err
	}
	buffer, free, err := limit.NewBuffer(plan.BatchBytes())
	if err != nil {
		return nil, err
	}
	call.atEnd(free)
	return plan.Encode(buffer[:0]), nil
}

func (s logService) ListOffsets(ctx context.Context, request *pb.ListOffsetsRequest) (*pb.ListOffsetsResponse, error) {
	p, err := parsePartition(request)
	if err != nil {
		return nil, err
	}
	if request.GetTimestampMs() < 0 {
		return nil, errkind.Invalid.Errorf("timestamp_ms %d: want 0 or more; the reply always has the earliest and the latest offset", request.GetTimestampMs())
	}
	readCommitted, err := isReadCommitted(request.IsolationLevel)
	if err != nil {
		return nil, err
	}
	offsets, err := s.Reader.Offsets(ctx, p, request.TimestampMs, readCommitted)
	reply := &pb.ListOffsetsResponse{
		LogStartOffset: offsets.Start, LocalLogStartOffset: offsets.LocalStart, LogEndOffset: offsets.End,
		Offset: offsets.Found, TopicId: offsets.TopicID.String(),
	}
	if readCommitted {
		reply.LastStableOffset = &offsets.LastStable
	}
	return reply, err
}

func (s logService) Roll(ctx context.Context, request *pb.RollRequest) (*pb.RollResponse, error) {
	p, err := parsePartition(request)
	if err != nil {
		return nil, err
	}
	base, err := s.Logs.Roll(ctx, p)
	return &pb.RollResponse{BaseOffset: base}, err
}

func (s logService) DeleteRecords(ctx context.Context, request *pb.DeleteRecordsRequest) (*pb.DeleteRecordsResponse, error) {
	p, err := parsePartition(request)
	if err != nil {
		return nil, err
	}
	start, err := s.Logs.DeleteRecords(ctx, p, request.BeforeOffset)
	return &pb.DeleteRecordsResponse{LogStartOffset: start}, err
}

func (s logService) DeleteLog(ctx context.Context, request *pb.DeleteLogRequest) (*pb.DeleteLogResponse, error) {
	p, err := parsePartition(request)
	if err != nil {
		return nil, err
	}
	return &pb.DeleteLogResponse{}, s.Logs.Delete(ctx, p)
}
