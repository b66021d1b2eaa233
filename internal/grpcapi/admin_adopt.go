package grpcapi

import (
	"context"
	"time"

	"google.golang.org/grpc"

	"github.com/tiercel/tiercel/internal/hosted"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func (s adminService) AdoptLog(ctx context.Context, request *pb.AdoptLogRequest) (*pb.AdoptLogResponse, error) {
	p, err := parsePartition(request)
	if err != nil {
		return nil, err
	}
	adopted, err := s.Logs.Adopt(ctx, p, hosted.AdoptOptions{SkipDamaged: request.SkipDamaged})
	return describeAdoption(adopted), err
}

func (s adminService) AdoptLogs(request *pb.AdoptLogsRequest, stream grpc.ServerStreamingServer[pb.AdoptLogsResponse]) error {
	if err := checkOptionalTopic(request.Topic); err != nil {
		return err
	}
	ctx, stop := s.untilShutdown(stream.Context())
	defer stop()
	wanted := hosted.Selection{Topic: request.Topic, Owner: request.Owner}
	err := s.Logs.AdoptAll(ctx, wanted, hosted.AdoptOptions{SkipDamaged: request.SkipDamaged},
		func(one hosted.Adoption, total int) error {
			reply := &pb.AdoptLogsResponse{
				Topic: one.Partition.Topic, Partition: one.Partition.Number, TotalLogs: int64(total), Error: errorText(one.Err),
			}
			if one.Err == nil {
				reply.Adopted = describeAdoption(one)
			}
			return stream.Send(reply)
		})
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

func describeAdoption(a hosted.Adoption) *pb.AdoptLogResponse {
	reply := &pb.AdoptLogResponse{
		LogStartOffset: a.Start, LogEndOffset: a.End, FormerOwner: a.FormerOwner,
		RecoveredStartOffset: a.RecoveredFrom, RecoveredEndOffset: a.RecoveredUntil, SkippedDamage: errorText(a.Skipped),
	}
	if a.FormerOwner != "" && !a.FormerWrite.IsZero() {
		reply.FormerOwnerIdleMs = new(max(time.Since(a.FormerWrite).Milliseconds(), 0))
	}
	return reply
}
