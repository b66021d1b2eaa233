package grpcapi

import (
	"context"
	"fmt"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/metadata"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

type segmentService struct {
	pb.UnimplementedSegmentServiceServer
	*Server
}

type partitionRequest interface {
	GetTopic() string
	GetTopicId() string
	GetPartition() int32
}

func parsePartition(request partitionRequest) (ids.Partition, error) {
	return ids.ParsePartition(request.GetTopic(), request.GetTopicId(), request.GetPartition())
}

func parseSegmentID(id *pb.RemoteLogSegmentId) (ids.SegmentID, error) {
	parsed, err := ids.ParseSegmentID(id)
	if err != nil {
		return parsed, fmt.Errorf("segment_id: %w", err)
	}
	return parsed, nil
}

// readable returns a filter for the topics that a listing may show to a call's client.
func readable(ctx context.Context) func(topic string) bool {
	rights := auth.FromContext(ctx)
	return func(topic string) bool { return rights.Topic(auth.Read, topic) }
}

func (s segmentService) GetSegment(ctx context.Context, request *pb.GetSegmentRequest) (*pb.GetSegmentResponse, error) {
	id, err := parseSegmentID(request.SegmentId)
	if err != nil {
		return nil, err
	}
	if request.Confirm {
		manifest, err := s.Tier.Confirm(ctx, id)
		if err != nil {
			return nil, err
		}
		return &pb.GetSegmentResponse{Metadata: manifest.Metadata()}, checkSizes(ctx, manifest.Metadata())
	}
	m, err := s.Tier.Catalog.Get(ctx, id)
	if err != nil {
		return nil, err
	}
	return &pb.GetSegmentResponse{Metadata: m}, checkSizes(ctx, m)
}

func (s segmentService) DeleteSegment(ctx context.Context, request *pb.DeleteSegmentRequest) (*pb.DeleteSegmentResponse, error) {
	id, err := parseSegmentID(request.SegmentId)
	if err != nil {
		return nil, err
	}
	m, err := s.Tier.Delete(ctx, id, func(m *pb.RemoteLogSegmentMetadata) error { return checkSizes(ctx, m) })
	return &pb.DeleteSegmentResponse{Metadata: m}, err
}

func (s segmentService) ListSegments(ctx context.Context, request *pb.ListSegmentsRequest) (*pb.ListSegmentsResponse, error) {
	query := metadata.Query{Topic: request.Topic, Partition: request.Partition, LeaderEpoch: request.LeaderEpoch}
	query.TopicFilter = readable(ctx)
	var err error
	query.Limit, query.After, err = parsePage(segmentsToken, request)
	if err != nil {
		return nil, err
	}
	if request.GetLeaderEpoch() < 0 {
		return nil, errkind.Invalid.Errorf("leader_epoch %d: want 0 or more", request.GetLeaderEpoch())
	}
	if request.Topic != "" {
		p, err := parsePartition(request)
		if err != nil {
			return nil, err
		}
		if !p.TopicID.IsZero() {
			query.TopicID = p.TopicID.String()
		}
	} else if request.Partition != nil || request.TopicId != "" {
		return nil, errkind.Invalid.Errorf("topic is missing: partition and topic_id need it")
	}
	page, err := s.Tier.Catalog.List(ctx, query)
	if err != nil {
		return nil, err
	}
	reply := &pb.ListSegmentsResponse{NextPageToken: encodeToken(segmentsToken, page.Next)}
	for _, segment := range page.Segments {
		reply.Segments = append(reply.Segments, segment.Metadata)
	}
	return reply, checkSizes(ctx, reply.Segments...)
}

func (s segmentService) FindSegment(ctx context.Context, request *pb.FindSegmentRequest) (*pb.FindSegmentResponse, error) {
	p, err := parsePartition(request)
	if err != nil {
		return nil, err
	}
	if request.Offset < 0 || request.GetLeaderEpoch() < 0 {
		return nil, errkind.Invalid.Errorf("offset %d and leader_epoch %d: want 0 or more", request.Offset, request.GetLeaderEpoch())
	}
	m, err := s.Tier.Catalog.Find(ctx, s.preferHosted(p), request.Offset, request.LeaderEpoch)
	if err != nil {
		return nil, err
	}
	return &pb.FindSegmentResponse{Metadata: m}, checkSizes(ctx, m)
}

func (s segmentService) DescribePartition(ctx context.Context, request *pb.DescribePartitionRequest) (*pb.DescribePartitionResponse, error) {
	p, err := parsePartition(request)
	if err != nil {
		return nil, err
	}
	d, err := s.Tier.Catalog.Describe(ctx, s.preferHosted(p))
	if err != nil {
		return nil, err
	}
	reply := &pb.DescribePartitionResponse{TopicId: d.Partition.TopicID, SizeInBytes: d.Bytes, SegmentCount: d.Segments, HighestOffsetByEpoch: map[int32]int64{}}
	if d.Segments > 0 {
		reply.StartOffset, reply.EndOffset = new(d.View.Start), new(d.View.End-1)
	}
	for _, epoch := range d.Epochs {
		reply.HighestOffsetByEpoch[epoch.Epoch] = epoch.HighestOffset
	}
	if d.Partition.Hosted && s.Tier.Status().Err == nil {
		ctx, cancel := context.WithTimeout(ctx, storeclient.ShortTimeout)
		defer cancel()
		if topic, err := s.Logs.Topic(ctx, p.Topic); err == nil {
			reply.TopicIdentity, reply.TopicPartitions = topic.ID.String(), topic.Partitions
		}
	}
	return reply, nil
}

// preferHosted fills in a missing topic id from the log of that name that is hosted here, if there is one.
func (s *Server) preferHosted(p ids.Partition) ids.Partition {
	if l, _ := s.Logs.Hosted(p); l != nil {
		return l.Partition
	}
	return p
}

func (s segmentService) DeletePartition(ctx context.Context, request *pb.DeletePartitionRequest) (*pb.DeletePartitionResponse, error) {
	p, err := parsePartition(request)
	if err != nil {
		return nil, err
	}
	if p.TopicID.IsZero() {
		return nil, errkind.Invalid.Errorf("topic_id is missing: DeletePartition always needs it")
	}
	l, _ := s.Logs.Hosted(p)
	return &pb.DeletePartitionResponse{}, s.Tier.DeleteHandedIn(ctx, p, l != nil)
}
