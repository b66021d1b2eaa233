package tier

import (
	"context"
	"errors"
	"io"
	"os"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/kafkafile"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// upload sends a segment with its indexes, and the log's epochs up to its end.
func (l *Log) upload(
	ctx context.Context, given *pb.RemoteLogSegmentMetadata, s segment, epochs ids.History,
) (*pb.RemoteLogSegmentMetadata, error) {
	offsets, times := pb.IndexType_INDEX_TYPE_OFFSET, pb.IndexType_INDEX_TYPE_TIMESTAMP
	if s.WideIndexes {
		offsets, times = pb.IndexType_INDEX_TYPE_OFFSET_64, pb.IndexType_INDEX_TYPE_TIMESTAMP_64
	}
	return l.send(ctx, given, s.until, func(stream uploadStream) error {
		err := stream.Send(indexPart(pb.IndexType_INDEX_TYPE_LEADER_EPOCH)(kafkafile.FormatEpochs(epochs)))
		if err == nil && s.OffsetIndexPath != "" {
			err = sendFile(stream, s.OffsetIndexPath, indexPart(offsets))
		}
		if err == nil && s.TimeIndexPath != "" {
			err = sendFile(stream, s.TimeIndexPath, indexPart(times))
		}
		if err == nil {
			err = sendFile(stream, s.LogPath, logPart)
		}
		return err
	})
}

type uploadStream = pb.SegmentService_UploadSegmentClient

// send stores a segment that covers the offsets below until. content sends what follows the metadata.
func (l *Log) send(
	ctx context.Context, given *pb.RemoteLogSegmentMetadata, until int64, content func(uploadStream) error,
) (*pb.RemoteLogSegmentMetadata, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := l.sidecar.UploadSegment(ctx)
	if err != nil {
		return nil, err
	}
	err = stream.Send(&pb.UploadSegmentRequest{Part: &pb.UploadSegmentRequest_Metadata{Metadata: given}, NextBaseOffset: until})
	if err == nil {
		err = content(stream)
	}
	// Send returns io.EOF once the sidecar has ended the call, and the reply says why.
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	reply, err := stream.CloseAndRecv()
	return reply.GetMetadata(), err
}

// sendFile sends at least one message, so that an empty index is stored too.
func sendFile(stream uploadStream, path string, part func([]byte) *pb.UploadSegmentRequest) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	for left := info.Size(); ; {
		// gRPC may keep a message after Send returns, so each has its own buffer.
		data := make([]byte, min(left, frameBytes))
		if _, err := io.ReadFull(file, data); errors.Is(err, io.EOF) {
			return io.ErrUnexpectedEOF
		} else if err != nil {
			return err
		}
		left -= int64(len(data))
		if err := stream.Send(part(data)); err != nil || left == 0 {
			return err
		}
	}
}

func logPart(data []byte) *pb.UploadSegmentRequest {
	return &pb.UploadSegmentRequest{Part: &pb.UploadSegmentRequest_Data{Data: data}}
}

func indexPart(kind pb.IndexType) func([]byte) *pb.UploadSegmentRequest {
	return func(data []byte) *pb.UploadSegmentRequest {
		return &pb.UploadSegmentRequest{Part: &pb.UploadSegmentRequest_Index{Index: &pb.IndexData{Type: kind, Data: data}}}
	}
}
