package grpcapi

import (
	"context"
	"encoding/binary"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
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
	if (len(request.Batches) == 0) == (len(request.Records) == 0) {
		return nil, errkind.Invalid.Errorf("give either batches or records")
	}
	if _, known := pb.Durability_name[int32(request.Durability)]; !known {
		return nil, errkind.Invalid.Errorf("durability %d: want DURABILITY_SYNCED or DURABILITY_BUFFERED", request.Durability)
	}
	if request.GetExpectedBaseOffset() < 0 {
		return nil, errkind.Invalid.Errorf("expected_base_offset %d: want 0 or more", request.GetExpectedBaseOffset())
	}
	batches := request.Batches
	options := localog.AppendOptions{Buffered: request.Durability == pb.Durability_DURABILITY_BUFFERED, ExpectedBaseOffset: request.ExpectedBaseOffset}
	if len(request.Records) > 0 {
		if batches, err = pack(request.Records, s.Settings.Topic(p.Topic).MaxMessageBytes); err != nil {
			return nil, err
		}
		options.TrustRecords = true
	}
	appended, err := s.Logs.Append(ctx, p, batches, options)
	return &pb.AppendResponse{BaseOffset: appended.BaseOffset, LastOffset: appended.LastOffset}, err
}

// pack puts records in batches of at most most bytes, but for a record that is
// larger alone, which the log then refuses.
func pack(given []*pb.Record, most int64) ([]byte, error) {
	const recordOverhead, headerOverhead = 1 + binary.MaxVarintLen64 + 5*binary.MaxVarintLen32, 2 * binary.MaxVarintLen32
	var (
		batches []byte
		records []batch.Record
		size    int64 = batch.HeaderSize
		now           = time.Now().UnixMilli()
	)
	for i, r := range given {
		record := batch.Record{Timestamp: now, Key: r.Key, Value: r.Value}
		if r.TimestampMs != nil {
			if record.Timestamp = *r.TimestampMs; record.Timestamp < -1 {
				return nil, errkind.Invalid.Errorf("records[%d].timestamp_ms is %d: want 0 or more, or -1 for none", i, record.Timestamp)
			}
		}
		bytes := int64(recordOverhead + len(r.Key) + len(r.Value))
		for _, header := range r.Headers {
			record.Headers = append(record.Headers, batch.RecordHeader{Key: header.Key, Value: header.Value})
			bytes += int64(headerOverhead + len(header.Key) + len(header.Value))
		}
		if len(records) > 0 && size+bytes > most {
			batches, records, size = batch.Encode(batches, records), records[:0], batch.HeaderSize
		}
		records, size = append(records, record), size+bytes
	}
	return batch.Encode(batches, records), nil
}

func (s logService) ListOffsets(ctx context.Context, request *pb.ListOffsetsRequest) (*pb.ListOffsetsResponse, error) {
	p, err := parsePartition(request)
	if err != nil {
		return nil, err
	}
	if request.GetTimestampMs() < 0 {
		return nil, errkind.Invalid.Errorf("timestamp_ms %d: want 0 or more; the reply always has the earliest and the latest offset", request.GetTimestampMs())
	}
	offsets, err := s.Reader.Offsets(ctx, p, request.TimestampMs)
	return &pb.ListOffsetsResponse{
		LogStartOffset: offsets.Start, LocalLogStartOffset: offsets.LocalStart, LogEndOffset: offsets.End,
		Offset: offsets.Found, TopicId: offsets.TopicID.String(),
	}, err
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
