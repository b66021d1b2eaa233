package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/partitiondir"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// uploadFrameBytes leaves a message, with its framing, within gRPC's 1 MiB buffers.
const uploadFrameBytes = 1<<20 - 64

type uploadOptions struct {
	client
	all bool

	uploaded, skipped, uploadedBytes int64
}

func newUploadCommand() *cobra.Command {
	var o uploadOptions
	cmd := &cobra.Command{
		Use:   "upload DIR",
		Short: "Tier the finished segments of a partition directory",
		Long: `Streams the finished segments of a partition directory, named <topic>-<partition>,
to the sidecar. It only reads the directory, and skips what the store has, so
running it again resumes. Kafka neither reads nor expires these copies.`,
		Example: `  tiercel upload /var/lib/kafka/data/events-0
  tiercel upload --all /mnt/stopped-broker/events-0`,
		Args: oneArgument("DIR"),
		ValidArgsFunction: func(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
			return nil, cobra.ShellCompDirectiveFilterDirs
		},
	}
	cmd.Flags().BoolVar(&o.all, "all", false, "include the newest segment; only for a log that nothing writes to")
	o.registerRetry(cmd)
	o.register(cmd, func(ctx context.Context, args []string) error { return o.run(ctx, cmd, args[0]) })
	return cmd
}

func (o *uploadOptions) run(ctx context.Context, cmd *cobra.Command, dir string) error {
	paths, err := partitiondir.ReadDir(dir)
	if err != nil {
		return err
	}
	if len(paths) == 0 {
		return fmt.Errorf("%q holds no segment: name a partition directory, such as /var/lib/kafka/data/events-0", dir)
	}
	if err := o.ping(ctx); err != nil {
		return err
	}
	leftOut := ""
	if !o.all {
		paths, leftOut = paths[:len(paths)-1], " The newest was left out; --all includes it."
	}
	// One damaged segment must not keep the rest from safety.
	var failures []error
	for i, path := range paths {
		err := o.uploadFile(ctx, cmd, path, fmt.Sprintf("%s (%d of %d)", filepath.Base(path), i+1, len(paths)))
		if err == nil {
			continue
		}
		failures = append(failures, fmt.Errorf("%s: %w", filepath.Base(path), o.explain(err)))
		if status.Code(err) != codes.DataLoss && !errors.Is(err, batch.ErrCorrupt) {
			return errors.Join(failures...)
		}
	}
	err = printLine(cmd.OutOrStdout(), "Uploaded %s (%s); %d already in the store.%s", counted(o.uploaded, "segment"), humanBytes(o.uploadedBytes), o.skipped, leftOut)
	return errors.Join(append(failures, err)...)
}

func (o *uploadOptions) uploadFile(ctx context.Context, cmd *cobra.Command, path, title string) error {
	if info, err := os.Stat(path); err != nil || info.Mode().IsRegular() && info.Size() == 0 {
		return err
	}
	files, err := partitiondir.Open(partitiondir.Anywhere, path, nil, nil)
	if err != nil {
		return err
	}
	defer files.Close()
	if finished, err := o.isFinished(ctx, files.Metadata.RemoteLogSegmentId); err != nil || finished {
		o.skipped++
		return err
	}
	end, err := endOffset(files)
	if err != nil {
		return err
	}
	indexes, err := files.IndexesAt(end)
	if err != nil {
		return err
	}
	indexes = slices.Concat(files.Indexes, indexes)

	bar := newProgress(cmd, title, files.Metadata.SegmentSizeInBytes)
	defer bar.Close()
	var stored *pb.RemoteLogSegmentMetadata
	var furthest int64
	for stored == nil {
		before := furthest
		err := o.retry(ctx, func() (err error) {
			stored, err = o.send(ctx, files, indexes, func(sent int64) {
				furthest = max(furthest, sent)
				_ = bar.Set64(furthest)
			})
			return err
		})
		// A long upload may meet several outages, so progress renews the retries.
		if err != nil && (status.Code(err) != codes.Unavailable || furthest == before || o.retryFor == 0) {
			return err
		}
	}
	_ = bar.Clear()
	o.uploaded++
	o.uploadedBytes += stored.SegmentSizeInBytes
	return printLine(cmd.OutOrStdout(), "%s: offsets %d to %d, %s, segment %s", filepath.Base(path),
		stored.StartOffset, stored.EndOffset, humanBytes(stored.SegmentSizeInBytes), stored.GetRemoteLogSegmentId().GetId())
}

func (o *uploadOptions) isFinished(ctx context.Context, id *pb.RemoteLogSegmentId) (finished bool, err error) {
	err = o.retry(ctx, func() error {
		reply, err := o.segments.GetSegment(ctx, &pb.GetSegmentRequest{SegmentId: id})
		finished = reply.GetMetadata().GetState() == pb.RemoteLogSegmentState_REMOTE_LOG_SEGMENT_STATE_COPY_SEGMENT_FINISHED
		return err
	})
	if status.Code(err) == codes.NotFound {
		return false, nil
	}
	return finished, err
}

func (o *uploadOptions) send(ctx context.Context, files *partitiondir.Files, indexes []segment.Index, progress func(sent int64)) (*pb.RemoteLogSegmentMetadata, error) {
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

func sendSegment(stream pb.SegmentService_UploadSegmentClient, files *partitiondir.Files, indexes []segment.Index, progress func(sent int64)) error {
	if err := stream.Send(&pb.UploadSegmentRequest{Part: &pb.UploadSegmentRequest_Metadata{Metadata: files.Metadata}}); err != nil {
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

// eachFrame gives an empty file one empty frame. It reuses the frame.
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

// endOffset walks the batch headers from the last indexed position, or from the
// start if there is no index, or it leads nowhere.
func endOffset(files *partitiondir.Files) (int64, error) {
	size := files.Metadata.SegmentSizeInBytes
	for _, index := range files.Indexes {
		// Both kinds of entry end with the position.
		var position [8]byte
		width := map[pb.IndexType]int64{pb.IndexType_INDEX_TYPE_OFFSET: 4, pb.IndexType_INDEX_TYPE_OFFSET_64: 8}[index.Type]
		if _, err := index.Data.ReadAt(position[8-width:], index.Data.Size()-width); width == 0 || err != nil {
			continue
		}
		if end, err := lastOffsetFrom(files.Log, int64(binary.BigEndian.Uint64(position[:])), size); err == nil {
			return end, nil
		}
	}
	return lastOffsetFrom(files.Log, 0, size)
}

func lastOffsetFrom(log io.ReaderAt, position, size int64) (int64, error) {
	var buffer [batch.HeaderSize]byte
	for {
		n, err := log.ReadAt(buffer[:], position)
		if err != nil && !errors.Is(err, io.EOF) {
			return 0, err
		}
		header, err := batch.ParseHeader(buffer[:n])
		if damage, ok := errors.AsType[*batch.CorruptError](err); ok {
			return 0, &batch.CorruptError{Position: position, Reason: damage.Reason}
		}
		if err != nil || header.Size > size-position {
			return 0, &batch.CorruptError{Position: position, Reason: "the file ends inside it"}
		}
		if position += header.Size; position == size {
			return header.LastOffset(), nil
		}
	}
}
