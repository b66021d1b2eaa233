package main

import (
	"context"
	"errors"
	"io"

	"github.com/tiercel/tiercel/internal/partitiondir"
	"github.com/tiercel/tiercel/internal/segment"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// uploadFrameBytes leaves a message, with its framing, within gRPC's 1 MiB buffers.
const uploadFrameBytes = 1<<20 - 64

func (o *uploadOptions) send(ctx context.Context, files partitiondir.Recovered, indexes []segment.Index, progress func(sent int64)) (*pb.RemoteLogSegmentMetadata, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := o.segments.UploadSegment(ctx)
	if err != nil {
		return nil, err
	}
	err = sendSegment(stream, files, indexes, progress)
	// Send says io.EOF when the sidecar has ended the call; the reply says why.
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	reply, err := stream.CloseAndRecv()
	if err == nil && reply.Metadata == nil {
		err = errors.New("the sidecar's reply has no metadata")
	}
	return reply.GetMetadata(), err
}

func sendSegment(stream pb.SegmentService_UploadSegmentClient, files partitiondir.Recovered, indexes []segment.Index, progress func(sent int64)) error {
	first := &pb.UploadSegmentRequest{Part: &pb.UploadSegmentRequest_Metadata{Metadata: files.Metadata}, NextBaseOffset: files.NextOffset}
	if err := stream.Send(first); err != nil {
		return err
	}
	for _, index := range indexes {
		err := eachFrame(index.Data, index.Data.Size(), func(frame []byte, _ int64) error {
			return stream.Send(&pb.UploadSegmentRequest{Part: &pb.UploadSegmentRequest_Index{Index: &pb.IndexData{Type: index.Type, Data: frame}}})
		})
		if err != nil {
			return err
		}
	}
	size := files.Metadata.SegmentSizeInBytes
	return eachFrame(files.Log, size, func(frame []byte, end int64) error {
		if end == size {
			if err := files.Unchanged(); err != nil {
				return err
			}
		}
		progress(end)
		return stream.Send(&pb.UploadSegmentRequest{Part: &pb.UploadSegmentRequest_Data{Data: frame}})
	})
}

// eachFrame calls use with each frame of a file, in one reused buffer. An empty file has one empty frame.
func eachFrame(file io.ReaderAt, size int64, use func(frame []byte, end int64) error) error {
	buffer := make([]byte, min(size, uploadFrameBytes))
	for position := int64(0); ; {
		frame := buffer[:min(size-position, uploadFrameBytes)]
		if n, err := file.ReadAt(frame, position); n < len(frame) {
			if errors.Is(err, io.EOF) {
				return errors.New("a file was shortened while it was uploaded")
			}
			return err
		}
		position += int64(len(frame))
		if err := use(frame, position); err != nil || position == size {
			return err
		}
	}
}
