package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"math"
	"strings"
	"time"

	"github.com/spf13/cobra"

	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func newStatusCommand() *cobra.Command {
	var (
		c      client
		topic  string
		asJSON bool
	)
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show what is in each tier, what is behind, and why",
		Example: `  tiercel status
  tiercel status --topic events --json | jq '.partitions[].lag_bytes'`,
		Args: cobra.NoArgs,
	}
	addFlag(cmd, &topic, "topic", "name", "", parseTopic, "only this topic's partitions")
	addJSONFlag(cmd, &asJSON)
	c.register(cmd, func(ctx context.Context, _ []string) error {
		s, err := c.status(ctx, topic)
		if err != nil {
			return err
		}
		if asJSON {
			return printJSON(cmd.OutOrStdout(), s)
		}
		settings, err := c.admin.DescribeConfigs(ctx, &pb.DescribeConfigsRequest{})
		if err != nil {
			return err
		}
		return printStatus(cmd.OutOrStdout(), s, findConfig(settings, copyQuotaKey).GetValue(), time.Now())
	})
	return cmd
}

const copyQuotaKey = "remote.log.manager.copy.max.bytes.per.second"

// status fetches every page, and returns the first with the partitions of all pages.
func (c *client) status(ctx context.Context, topic string) (all *pb.GetStatusResponse, err error) {
	err = eachPage(func(token string) (string, error) {
		page, err := c.admin.GetStatus(ctx, &pb.GetStatusRequest{Topic: topic, PageToken: token})
		if all == nil {
			all = page
		} else {
			all.Partitions = append(all.Partitions, page.GetPartitions()...)
		}
		return page.GetNextPageToken(), err
	})
	return all, err
}

func printStatus(w io.Writer, s *pb.GetStatusResponse, copyQuota string, now time.Time) error {
	out := bufio.NewWriter(w)
	table := newColumns(out)
	table.row("Sidecar", s.SidecarId+", version "+s.Version)
	table.row("Store", describeStore(s.Store))
	table.row("Tiering", describeTiering(s, copyQuota))
	if s.Cluster != nil {
		table.row("Cluster", describeCluster(s))
	}
	if text := describeTail(s); text != "" {
		table.row("Tail", text)
	}
	table.row("View", describeView(s.Store))
	if s.KafkaListener != nil {
		table.row("Kafka", describeListener(s.KafkaListener, now))
	}

	if len(s.Partitions) > 0 {
		table.row()
		table.row("PARTITION", "HOSTED", "LOCAL OFFSETS", "LOCAL", "REMOTE OFFSETS", "REMOTE", "SEGMENTS", "LAG", "TOPIC ID")
	}
	var failing []*pb.PartitionStatus
	for _, p := range s.Partitions {
		local, lag := "-", "-"
		if p.Hosted {
			local = humanBytes(p.LocalBytes)
		}
		if p.LagSegments > 0 {
			lag = describeLag(p.LagSegments, p.LagBytes, p.LagMs)
		}
		if p.Cluster != nil {
			lag = describeClusterLag(p.Cluster)
		}
		table.row(partitionName(p.Topic, p.Partition), yesNo(p.Hosted), offsetRange(p.LocalLogStartOffset, p.GetLogEndOffset()-1), local,
			offsetRange(p.RemoteStartOffset, p.GetRemoteEndOffset()), humanBytes(p.RemoteBytes), p.RemoteSegments, lag, p.TopicId)
		if p.LastError != "" {
			failing = append(failing, p)
		}
	}

	if len(s.Copies) > 0 {
		table.row()
		table.row("COPYING", "SEGMENT", "DONE", "OF", "RUNNING FOR")
	}
	for _, c := range s.Copies {
		id := c.GetSegmentId()
		table.row(partitionName(id.GetTopic(), id.GetPartition()), id.GetId(), fmt.Sprintf("%d%%", 100*c.BytesDone/max(c.BytesTotal, 1)),
			humanBytes(c.BytesTotal), humanDuration(now.UnixMilli()-c.StartedTimestampMs))
	}

	if len(failing) > 0 || s.UnattributedError != "" {
		table.row()
		table.row("FAILING", "LAST ERROR")
	}
	if s.UnattributedError != "" {
		table.row("(unknown)", s.UnattributedError)
	}
	for _, p := range failing {
		table.row(partitionName(p.Topic, p.Partition), p.LastError)
	}
	if err := table.Flush(); err != nil {
		return err
	}
	return out.Flush()
}

func describeStore(s *pb.StoreStatus) string {
	facts := []string{"available"}
	if !s.GetAvailable() {
		facts[0] = "UNAVAILABLE"
	}
	add := func(holds bool, fact string) {
		if holds {
			facts = append(facts, fact)
		}
	}
	add(s.GetError() != "", s.GetError())
	add(s.GetReadOnly(), "read-only")
	add(s.GetRebuilding(), "rebuilding the metadata from it")
	add(s.GetAvailable() && !s.GetReadOnly() && !s.GetConditionalWrites(), "no conditional writes")
	add(s.GetIsDefault(), "the default store, which shares the local disk")
	return fmt.Sprintf("%s (%s)", s.GetUrl(), strings.Join(facts, "; "))
}

// describeTail says what the loss of the disk would cost now. It is empty if no log is hosted here.
func describeTail(s *pb.GetStatusResponse) (text string) {
	var oldest, overdue *pb.PartitionStatus
	for _, p := range s.Partitions {
		if p.StoredEndOffset != nil && (oldest == nil || p.TailAgeMs > oldest.TailAgeMs) {
			oldest = p
		}
		if p.TailOverdueMs > overdue.GetTailOverdueMs() {
			overdue = p
		}
	}
	if oldest.GetTailAgeMs() > 0 {
		text = fmt.Sprintf("the oldest record that is on this disk only is %s old, in %s",
			humanDuration(oldest.TailAgeMs), partitionName(oldest.Topic, oldest.Partition))
	} else if oldest != nil {
		text = "the store has every record"
	}
	if overdue != nil {
		text += fmt.Sprintf("; %s is OVERDUE by %s", partitionName(overdue.Topic, overdue.Partition), humanDuration(overdue.TailOverdueMs))
	}
	if s.TailError != "" {
		text = strings.TrimPrefix(text+"; the journal FAILS: "+s.TailError, "; ")
	}
	return text
}

// describeView says how old the sidecar's knowledge of the store is.
func describeView(s *pb.StoreStatus) string {
	text := "the store has not been listed in full since the sidecar started"
	if s != nil && s.ViewAgeMs != nil {
		text = "the store was last listed in full " + humanDuration(*s.ViewAgeMs) + " ago"
	}
	if s.GetRefreshError() != "" {
		text += "; listing it FAILS: " + s.RefreshError
	}
	return text
}

func describeListener(l *pb.KafkaListenerStatus, now time.Time) string {
	text := "listening on " + l.Address
	if l.AdvertisedAddress != l.Address {
		text += " as " + l.AdvertisedAddress
	}
	text += "; " + counted(l.Connections, "connection")
	if l.LastError != "" {
		text += fmt.Sprintf("; last error %s ago: %s", humanDuration(now.UnixMilli()-l.LastErrorTimestampMs), l.LastError)
	}
	return text
}

// describeTiering sums up the lag, and gives its most likely cause.
func describeTiering(s *pb.GetStatusResponse, copyQuota string) string {
	var segments, bytes, oldestMs, failing, notHosted int64
	var example *pb.PartitionStatus
	for _, p := range s.Partitions {
		segments, bytes, oldestMs = segments+p.LagSegments, bytes+p.LagBytes, max(oldestMs, p.LagMs)
		if !p.Hosted && p.Cluster == nil {
			notHosted++
		}
		if p.LastError != "" {
			failing++
			if example == nil || p.LagMs > example.LagMs {
				example = p
			}
		}
	}
	summary := "no hosted segment is waiting"
	if segments > 0 {
		summary = "BEHIND by " + describeLag(segments, bytes, oldestMs)
	}
	copies := counted(int64(len(s.Copies)), "segment") + " being copied"
	switch {
	case !s.Store.GetAvailable():
		return summary + "; the store is unavailable"
	case failing > 0:
		return fmt.Sprintf("%s; %s failing, such as %s: %s", summary, counted(failing, "partition"), partitionName(example.Topic, example.Partition), example.LastError)
	case s.UnattributedError != "":
		return summary + "; " + s.UnattributedError
	case segments > 0 && s.Store.GetReadOnly():
		return summary + "; store.read.only is set"
	case len(s.Copies) > 0 && copyQuota != fmt.Sprint(int64(math.MaxInt64)):
		return fmt.Sprintf("%s; %s under %s=%s", summary, copies, copyQuotaKey, copyQuota)
	case len(s.Copies) > 0:
		return summary + "; " + copies
	case segments > 0:
		return summary + "; waiting for the next background pass"
	// Only the writer of a log knows which of its segments are still to be copied.
	case notHosted > 0:
		return fmt.Sprintf("%s; the lag of %s hosted elsewhere is known only to the broker or owner", summary, counted(notHosted, "partition"))
	case s.Cluster != nil:
		return summary + "; the next line has Kafka's lag"
	case len(s.Partitions) == 0:
		return "no log is hosted here, and no segment is known; a broker's lag is known only to the broker"
	case s.Store.Rebuilding || s.Store.RefreshError != "":
		return summary + "; what the store holds is not fully known"
	}
	return "up to date"
}

func describeLag(segments, bytes, oldestMs int64) string {
	return fmt.Sprintf("%s, %s, %s", counted(segments, "segment"), humanBytes(bytes), humanDuration(oldestMs))
}

func humanDuration(ms int64) string {
	return (time.Duration(max(ms, 0)) * time.Millisecond).Round(time.Second).String()
}

func offsetRange(first *int64, last int64) string {
	if first == nil || last < *first {
		return "-"
	}
	return fmt.Sprintf("%d-%d", *first, last)
}
