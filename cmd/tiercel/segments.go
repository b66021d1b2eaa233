package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func newSegmentsCommand() *cobra.Command {
	return group(&cobra.Command{
		Use:   "segments",
		Short: "List, show and delete remote segments",
		Example: `  tiercel segments list --topic events
  tiercel segments show --topic events --offset 1000`,
	}, newSegmentsListCommand(), newSegmentsShowCommand(), newSegmentsDeleteCommand())
}

func newSegmentsListCommand() *cobra.Command {
	var (
		c       client
		filter  filterFlags
		request pb.ListSegmentsRequest
		asJSON  bool
	)
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List remote segments, unfinished copies and deletes included",
		Example: `  tiercel segments list
  tiercel segments list --topic events --json | jq '[.segments[].segment_size_in_bytes] | add'`,
		Args: cobra.NoArgs,
	}
	filter.register(cmd)
	addFlag(cmd, &request.TopicId, "topic-id", "id", "", parseID, "only the topic with this id")
	addFlag(cmd, &request.LeaderEpoch, "leader-epoch", "int", "", parseOptionalCount[int32], "only segments that contain this epoch")
	addJSONFlag(cmd, &asJSON)
	c.register(cmd, func(ctx context.Context, _ []string) error {
		request.Topic, request.Partition = filter.topic, filter.partition
		printPage := printSegmentRows
		if asJSON {
			printPage = newSegmentsJSONPrinter()
		}
		out := bufio.NewWriter(cmd.OutOrStdout())
		return eachPage(func(token string) (string, error) {
			request.PageToken = token
			page, err := c.segments.ListSegments(ctx, &request)
			if err != nil {
				return "", err
			}
			if err := printPage(out, page, token == ""); err != nil {
				return "", err
			}
			return page.NextPageToken, out.Flush()
		})
	})
	return cmd
}

// printSegmentRows aligns each page by itself, so that a million segments need
// no more memory than a thousand.
func printSegmentRows(w io.Writer, page *pb.ListSegmentsResponse, first bool) error {
	table := newColumns(w)
	if first {
		table.row("TOPIC", "PARTITION", "START", "END", "BYTES", "STATE", "NEWEST RECORD", "ID", "TOPIC ID")
	}
	for _, m := range page.Segments {
		id := m.GetRemoteLogSegmentId()
		end, newest := fmt.Sprint(m.EndOffset), humanTime(m.MaxTimestampMs)
		// An unfinished copy may not know its end offset and newest timestamp yet.
		if m.State != pb.RemoteLogSegmentState_REMOTE_LOG_SEGMENT_STATE_COPY_SEGMENT_FINISHED && m.MaxTimestampMs == 0 {
			newest = "-"
			if m.EndOffset == 0 {
				end = "-"
			}
		}
		table.row(id.GetTopic(), id.GetPartition(), m.StartOffset, end, m.SegmentSizeInBytes, stateName(m.State), newest, id.GetId(), id.GetTopicId())
	}
	return table.Flush()
}

// newSegmentsJSONPrinter joins the pages into one object, a segment a line.
func newSegmentsJSONPrinter() func(io.Writer, *pb.ListSegmentsResponse, bool) error {
	separator := "\n"
	return func(w io.Writer, page *pb.ListSegmentsResponse, first bool) error {
		var text bytes.Buffer
		if first {
			text.WriteString(`{"segments":[`)
		}
		for _, m := range page.Segments {
			text.WriteString(separator)
			if err := printJSON(&text, m); err != nil {
				return err
			}
			text.Truncate(text.Len() - 1)
			separator = ",\n"
		}
		if page.NextPageToken == "" {
			text.WriteString("]}\n")
		}
		_, err := text.WriteTo(w)
		return err
	}
}

func stateName(state pb.RemoteLogSegmentState) string {
	return strings.TrimPrefix(state.String(), "REMOTE_LOG_SEGMENT_STATE_")
}

// segmentID builds a full segment id from the one that the user typed. It looks up the topic id if none was given.
func (c *client) segmentID(ctx context.Context, p partitionFlags, text string) (*pb.RemoteLogSegmentId, error) {
	id, err := parseID(text)
	if err != nil {
		return nil, err
	}
	if p.topicID == "" {
		described, err := c.segments.DescribePartition(ctx, &pb.DescribePartitionRequest{Topic: p.topic, Partition: p.number})
		if err != nil {
			return nil, err
		}
		p.topicID = described.TopicId
	}
	return &pb.RemoteLogSegmentId{Topic: p.topic, TopicId: p.topicID, Partition: p.number, Id: id}, nil
}

func newSegmentsShowCommand() *cobra.Command {
	var (
		c      client
		p      partitionFlags
		offset *int64
		asJSON bool
	)
	cmd := &cobra.Command{
		Use:   "show --topic T (ID | --offset N)",
		Short: "Show one remote segment's metadata",
		Example: `  tiercel segments show --topic events --partition 0 Xk3vT0qLQ9m7bW1cZr5aHg
  tiercel segments show --topic events --offset 1000 --json`,
		Args: func(_ *cobra.Command, args []string) error {
			if offset == nil && len(args) != 1 || offset != nil && len(args) != 0 {
				return errors.New("want either one segment ID or --offset")
			}
			return nil
		},
	}
	p.register(cmd)
	addFlag(cmd, &offset, "offset", "int", "", parseOptionalCount[int64], "show the segment that holds this offset")
	addJSONFlag(cmd, &asJSON)
	find := func(ctx context.Context, args []string) (*pb.RemoteLogSegmentMetadata, error) {
		if offset != nil {
			found, err := c.segments.FindSegment(ctx, &pb.FindSegmentRequest{Topic: p.topic, Partition: p.number, TopicId: p.topicID, Offset: *offset})
			return found.GetMetadata(), err
		}
		id, err := c.segmentID(ctx, p, args[0])
		if err != nil {
			return nil, err
		}
		found, err := c.segments.GetSegment(ctx, &pb.GetSegmentRequest{SegmentId: id})
		return found.GetMetadata(), err
	}
	c.register(cmd, func(ctx context.Context, args []string) error {
		m, err := find(ctx, args)
		if err != nil {
			return err
		}
		if asJSON {
			return printJSON(cmd.OutOrStdout(), m)
		}
		return printSegment(cmd.OutOrStdout(), m)
	})
	return cmd
}

func printSegment(w io.Writer, m *pb.RemoteLogSegmentMetadata) error {
	var epochs []string
	for _, epoch := range slices.Sorted(maps.Keys(m.SegmentLeaderEpochs)) {
		epochs = append(epochs, fmt.Sprintf("%d from offset %d", epoch, m.SegmentLeaderEpochs[epoch]))
	}
	id, table := m.GetRemoteLogSegmentId(), newColumns(w)
	table.row("Segment", id.GetId())
	table.row("Partition", partitionName(id.GetTopic(), id.GetPartition()))
	table.row("Topic id", id.GetTopicId())
	table.row("State", stateName(m.State)+" since "+humanTime(m.EventTimestampMs))
	table.row("Offsets", fmt.Sprintf("%d to %d", m.StartOffset, m.EndOffset))
	table.row("Size", fmt.Sprintf("%d bytes (%s)", m.SegmentSizeInBytes, humanBytes(m.SegmentSizeInBytes)))
	table.row("Newest record", humanTime(m.MaxTimestampMs))
	table.row("Leader epochs", strings.Join(epochs, ", "))
	table.row("Broker", m.BrokerId)
	table.row("Transaction index", yesNo(!m.TxnIdxEmpty))
	if len(m.CustomMetadata) > 0 {
		table.row("Custom metadata", hex.EncodeToString(m.CustomMetadata))
	}
	return table.Flush()
}

func newSegmentsDeleteCommand() *cobra.Command {
	var (
		c client
		p partitionFlags
	)
	cmd := &cobra.Command{
		Use:   "delete --topic T ID",
		Short: "Delete a remote segment for good",
		Long: `Deletes a segment from the store, which may hold the only copy of its records.
A Kafka cluster that still lists the segment is not told.`,
		Example: "  tiercel segments delete --topic events --partition 0 Xk3vT0qLQ9m7bW1cZr5aHg",
		Args:    oneArgument("segment ID"),
	}
	p.register(cmd)
	c.register(cmd, func(ctx context.Context, args []string) error {
		id, err := c.segmentID(ctx, p, args[0])
		if err != nil {
			return err
		}
		reply, err := c.segments.DeleteSegment(ctx, &pb.DeleteSegmentRequest{SegmentId: id})
		if err != nil {
			return err
		}
		switch m := reply.GetMetadata(); {
		case m.GetState() != pb.RemoteLogSegmentState_REMOTE_LOG_SEGMENT_STATE_DELETE_SEGMENT_FINISHED:
			return printLine(cmd.OutOrStdout(), "Recorded the delete of segment %s. The sidecar finishes it once the store answers.", id.Id)
		case m.GetSegmentSizeInBytes() == 0:
			return printLine(cmd.OutOrStdout(), "%s has no segment %s; there was nothing to delete.", p, id.Id)
		default:
			return printLine(cmd.OutOrStdout(), "Deleted segment %s of %s, offsets %d to %d.", id.Id, p, m.StartOffset, m.EndOffset)
		}
	})
	return cmd
}
