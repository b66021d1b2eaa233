package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/internal/partitiondir"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

type uploadOptions struct {
	client
	all bool

	uploaded, skipped, uploadedBytes int64
	// done has the files that have been uploaded, skipped or found damaged, by doneKey.
	done         map[string]fs.FileInfo
	damage       []error
	checkTopicID sync.Once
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

// uploadPasses bounds how often upload goes over a directory that keeps changing.
const uploadPasses = 10

func (o *uploadOptions) run(ctx context.Context, cmd *cobra.Command, dir string) error {
	segments, err := partitiondir.List(partitiondir.Anywhere, dir)
	if err != nil {
		return err
	}
	if len(segments) == 0 {
		return fmt.Errorf("%q holds no segment: name a partition directory, such as /var/lib/kafka/data/events-0", dir)
	}
	if err := o.ping(ctx); err != nil {
		return err
	}
	if start := partitiondir.LogStartOffset(dir); start > segments[0].BaseOffset {
		note(cmd, "Kafka has deleted the records below offset %d, but their files are still there, and are uploaded too; "+
			"readers of the store will see those records", start)
	}
	// Segments that a running broker adds meanwhile are left for the next run.
	newest, leftOut := segments[len(segments)-1].BaseOffset, " The newest was left out; --all includes it."
	if o.all {
		newest, leftOut = newest+1, ""
	}
	// Compaction may replace a segment that has been uploaded. Its new form must be
	// stored too, since later segments may now lack the markers of its transactions.
	o.done = map[string]fs.FileInfo{}
	for pass := 1; ; pass++ {
		segments = slices.DeleteFunc(segments, func(s partitiondir.Segment) bool { return s.BaseOffset >= newest || o.isDone(s) })
		if len(segments) == 0 {
			break
		}
		if pass > uploadPasses {
			err = fmt.Errorf("the files of %q change faster than they can be uploaded: run upload again", dir)
		} else {
			err = o.uploadEach(ctx, cmd, segments)
		}
		if err == nil {
			segments, err = partitiondir.List(partitiondir.Anywhere, dir)
		}
		if err != nil {
			return errors.Join(append(o.damage, err)...)
		}
	}
	err = printLine(cmd.OutOrStdout(), "Uploaded %s (%s); %d already in the store.%s",
		counted(o.uploaded, "segment"), humanBytes(o.uploadedBytes), o.skipped, leftOut)
	return errors.Join(append(o.damage, err)...)
}

func doneKey(s partitiondir.Segment) string { return fmt.Sprint(s.Path, " ", s.NextBaseOffset) }

func (o *uploadOptions) isDone(s partitiondir.Segment) bool {
	now, err := os.Stat(s.Path)
	return err == nil && os.SameFile(now, o.done[doneKey(s)])
}

// uploadEach continues after a damaged segment, so that the others are still saved. It stops without an error at a file
// that no longer exists; the caller then lists the directory again.
func (o *uploadOptions) uploadEach(ctx context.Context, cmd *cobra.Command, segments []partitiondir.Segment) error {
	for i, s := range segments {
		name := filepath.Base(s.Path)
		info, err := os.Stat(s.Path)
		if err == nil {
			err = o.uploadSegment(ctx, cmd, s, fmt.Sprintf("%s (%d of %d)", name, i+1, len(segments)))
		}
		switch _, now := os.Lstat(s.Path); {
		case err != nil && errors.Is(now, fs.ErrNotExist):
			return nil
		case status.Code(err) == codes.DataLoss || errors.Is(err, batch.ErrCorrupt):
			o.damage = append(o.damage, fmt.Errorf("%s: %w", name, o.explain(err)))
		case err != nil:
			return fmt.Errorf("%s: %w", name, o.explain(err))
		}
		o.done[doneKey(s)] = info
	}
	return nil
}

func (o *uploadOptions) uploadSegment(ctx context.Context, cmd *cobra.Command, s partitiondir.Segment, title string) error {
	files, err := s.Recover()
	if err != nil {
		return err
	}
	defer files.Close()
	name := filepath.Base(s.Path)
	if files.TornBytes > 0 {
		note(cmd, "%s: left out %d bytes at position %d, where a batch was only partly written; Kafka drops them too",
			name, files.TornBytes, files.Metadata.SegmentSizeInBytes)
	}
	if files.Damage != nil {
		o.damage = append(o.damage, fmt.Errorf("%s: %w", name, files.Damage))
	}
	if files.NextOffset == s.BaseOffset {
		return nil // The newest segment covers no offset yet.
	}
	o.checkTopicID.Do(func() { o.warnOfTopicID(ctx, cmd, filepath.Dir(s.Path), files) })
	if stored, err := o.chooseID(ctx, files); err != nil || stored {
		o.skipped++
		return err
	}
	indexes, err := files.IndexesAt(files.NextOffset - 1)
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
		// A long upload may meet several outages, so --retry-for starts again whenever there was progress.
		if err != nil && (status.Code(err) != codes.Unavailable || furthest == before || o.retryFor == 0) {
			return err
		}
	}
	_ = bar.Clear()
	o.uploaded++
	o.uploadedBytes += stored.SegmentSizeInBytes
	if files.CompactedFrom < files.NextOffset {
		note(cmd, "%s: no file has offsets %d to %d, so they count as removed by compaction", name, files.CompactedFrom, files.NextOffset-1)
	}
	return printLine(cmd.OutOrStdout(), "%s: offsets %d to %d, %s, segment %s", name,
		stored.StartOffset, stored.EndOffset, humanBytes(stored.SegmentSizeInBytes), stored.GetRemoteLogSegmentId().GetId())
}

// warnOfTopicID warns if the segments may get a different topic id from the rest of their log.
func (o *uploadOptions) warnOfTopicID(ctx context.Context, cmd *cobra.Command, dir string, files partitiondir.Recovered) {
	id, path := files.Metadata.RemoteLogSegmentId, filepath.Join(dir, kafkafile.PartitionMetadata)
	if files.LacksTopicID {
		note(cmd, "%s is missing or empty, so the topic id %s is derived from the topic's name; "+
			"segments uploaded once that file has an id will form a separate log", path, id.TopicId)
	}
	// If the sidecar cannot answer, the upload that follows reports it.
	known, err := o.segments.DescribePartition(ctx, &pb.DescribePartitionRequest{Topic: id.Topic, Partition: id.Partition})
	if status.Code(err) == codes.InvalidArgument || known.GetSegmentCount() > 0 && known.TopicId != id.TopicId {
		note(cmd, "the store already has %s under another topic id than %s, so these segments form a separate log, "+
			"and readers need --topic-id; check %s", partitionName(id.Topic, id.Partition), id.TopicId, path)
	}
}

// chooseID settles the segment's id, and reports whether the store has that segment already. The id is a hash of the
// content, but compaction can widen a segment's range of offsets without changing its content. The wider copy then gets
// a different id.
func (o *uploadOptions) chooseID(ctx context.Context, files partitiondir.Recovered) (stored bool, _ error) {
	id, start := files.Metadata.RemoteLogSegmentId, files.Metadata.StartOffset
	m, err := o.finishedCopy(ctx, id)
	if m != nil && (m.StartOffset > start || m.EndOffset < files.NextOffset-1) {
		id.Id = ids.HashID(fmt.Appendf(nil, "range %s %d %d", id.Id, start, files.NextOffset)).String()
		m, err = o.finishedCopy(ctx, id)
	}
	return m != nil, err
}

// finishedCopy returns nil if there is none.
func (o *uploadOptions) finishedCopy(ctx context.Context, id *pb.RemoteLogSegmentId) (m *pb.RemoteLogSegmentMetadata, err error) {
	err = o.retry(ctx, func() error {
		reply, err := o.segments.GetSegment(ctx, &pb.GetSegmentRequest{SegmentId: id})
		if reply.GetMetadata().GetState() == pb.RemoteLogSegmentState_REMOTE_LOG_SEGMENT_STATE_COPY_SEGMENT_FINISHED {
			m = reply.Metadata
		}
		return err
	})
	if status.Code(err) == codes.NotFound {
		return nil, nil
	}
	return m, err
}
