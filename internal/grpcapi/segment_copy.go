package grpcapi

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/partitiondir"
	"github.com/tiercel/tiercel/internal/segment"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const progressInterval = time.Second

func (s segmentService) CopySegment(request *pb.CopySegmentRequest, stream pb.SegmentService_CopySegmentServer) error {
	ctx, cancel := s.untilShutdown(stream.Context())
	defer cancel()
	if err := checkPathTopics(ctx, request); err != nil {
		return err
	}
	call := segmentCallOf(ctx)
	call.id.Partition = partitiondir.PartitionOf(request.LogPath)
	call.name(request.Metadata.GetRemoteLogSegmentId())
	files, err := partitiondir.Open(partitiondir.Under(s.Settings.Config().SegmentRoots), request.LogPath, request.Metadata, request.Indexes)
	if err != nil {
		return err
	}
	defer files.Close()
	if err := checkSizes(ctx, files.Metadata); err != nil {
		return err
	}
	if files.LacksTopicID {
		s.Log.Warn("a directory has no topic id in partition.metadata, so one is derived from the topic's name; "+
			"segments copied once it has one will form a separate log", "log_path", request.LogPath)
	}
	call.reported = true
	var (
		done     atomic.Int64
		m        *pb.RemoteLogSegmentMetadata
		finished = make(chan struct{})
		total    = files.Metadata.SegmentSizeInBytes
	)
	go func() {
		defer close(finished)
		m, err = s.Tier.Copy(ctx, files.Source(), &done)
	}()
	for ticks := time.Tick(progressInterval); ; {
		select {
		case <-finished:
			if err != nil {
				return err
			}
			return stream.Send(&pb.CopySegmentResponse{BytesDone: total, BytesTotal: total, Metadata: m})
		case <-ticks:
			if stream.Send(&pb.CopySegmentResponse{BytesDone: min(done.Load(), total), BytesTotal: total}) != nil {
				cancel()
			}
		}
	}
}

// checkPathTopics keeps a client from copying another topic's files into one that it may read.
func checkPathTopics(ctx context.Context, request *pb.CopySegmentRequest) error {
	err := auth.CheckTopic(ctx, partitiondir.PartitionOf(request.LogPath).Topic)
	for _, index := range request.Indexes {
		if path := index.GetPath(); err == nil && path != "" {
			err = auth.CheckTopic(ctx, partitiondir.PartitionOf(path).Topic)
		}
	}
	return err
}

func (s segmentService) UploadSegment(stream pb.SegmentService_UploadSegmentServer) error {
	ctx, cancel := s.untilShutdown(stream.Context())
	defer cancel()
	in := receive(ctx, stream, s.Settings.Config().ClientStallTimeout)
	first, err := in.next()
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	src := &segment.Source{Name: "the upload", Metadata: first.GetMetadata(), Stream: in}
	src.NextOffset = func(int64) int64 { return first.NextBaseOffset }
	if src.Metadata == nil {
		return errkind.Invalid.Errorf("metadata is missing: it must be the first message")
	}
	call := segmentCallOf(ctx)
	call.name(src.Metadata.RemoteLogSegmentId)
	if _, err := src.Check(); err != nil {
		return err
	}
	if err := errors.Join(s.Tier.Catalog.Writable(), checkSizes(ctx, src.Metadata)); err != nil {
		return err
	}
	spools := map[pb.IndexType]*segment.Spool{}
	defer func() {
		for _, spool := range spools {
			spool.Close()
		}
	}()
	if err := in.spoolIndexes(spools, s.SpoolDir); err != nil {
		return err
	}
	for kind, spool := range spools {
		src.Indexes = append(src.Indexes, segment.Index{Type: kind, Data: spool.Content()})
	}
	slices.SortFunc(src.Indexes, func(a, b segment.Index) int { return int(a.Type - b.Type) })
	call.reported = true
	m, err := s.Tier.Copy(ctx, src, new(atomic.Int64))
	if err != nil {
		return err
	}
	return stream.SendAndClose(&pb.UploadSegmentResponse{Metadata: m})
}

// incoming reads an upload's stream. gRPC's Recv has no timeout, so a goroutine calls it, and ends with the
// stream.
type incoming struct {
	ctx      context.Context
	timeout  time.Duration
	messages chan *pb.UploadSegmentRequest
	// err is set before messages is closed.
	err  error
	data []byte
}

func receive(ctx context.Context, stream pb.SegmentService_UploadSegmentServer, timeout time.Duration) *incoming {
	in := &incoming{ctx: ctx, timeout: timeout, messages: make(chan *pb.UploadSegmentRequest)}
	go func() {
		for {
			message, err := stream.Recv()
			if err != nil {
				in.err = err
				close(in.messages)
				return
			}
			select {
			case in.messages <- message:
			case <-ctx.Done():
				return
			}
		}
	}()
	return in
}

func (in *incoming) next() (*pb.UploadSegmentRequest, error) {
	select {
	case message, more := <-in.messages:
		if !more {
			return nil, in.err
		}
		return message, nil
	case <-in.ctx.Done():
		return nil, context.Cause(in.ctx)
	case <-time.After(in.timeout):
		return nil, errkind.Unavailable.Errorf("the client has sent nothing for %v (client.stall.timeout.ms)", in.timeout)
	}
}

// spoolIndexes stores the indexes that the stream begins with, and stops at the log's first bytes.
func (in *incoming) spoolIndexes(spools map[pb.IndexType]*segment.Spool, dir string) error {
	for total := int64(0); ; {
		message, err := in.next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		index := message.GetIndex()
		if index == nil {
			return in.takeData(message)
		}
		if err := segment.CheckIndexType(index.Type); err != nil {
			return err
		}
		total += int64(len(index.Data))
		if total > segment.MaxIndexesBytes {
			return errkind.Invalid.Errorf("index: the limit is %d bytes in all", segment.MaxIndexesBytes)
		}
		if spools[index.Type] == nil {
			spools[index.Type] = segment.NewSpool(dir)
		}
		if _, err := spools[index.Type].Write(index.Data); err != nil {
			return err
		}
	}
}

func (in *incoming) takeData(message *pb.UploadSegmentRequest) error {
	if message.GetMetadata() != nil || message.GetIndex() != nil {
		return errkind.Invalid.Errorf("the messages are out of order: want metadata once, then each index, then data")
	}
	in.data = message.GetData()
	return nil
}

// Read returns the log's bytes.
func (in *incoming) Read(p []byte) (int, error) {
	for len(in.data) == 0 {
		message, err := in.next()
		if err == nil {
			err = in.takeData(message)
		}
		if err != nil {
			return 0, err
		}
	}
	n := copy(p, in.data)
	in.data = in.data[n:]
	return n, nil
}
