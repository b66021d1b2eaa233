package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const (
	readUncommitted = "read_uncommitted"
	readCommitted   = "read_committed"
)

type consumeOptions struct {
	client
	partition         partitionFlags
	offset            *int64
	maxMessages       *int64
	follow            bool
	isolation, format string
	allPartitions     bool
	filter            recordFilter

	askStatus   sync.Once
	topicStatus *pb.GetStatusResponse
}

func newConsumeCommand() *cobra.Command {
	var o consumeOptions
	cmd := &cobra.Command{
		Use:   "consume --topic T",
		Short: "Print a partition's values, one a line",
		Long: `Prints a partition's values from both tiers, one a line, from its start to its current end.
It also reads partitions that exist only in the store. A pipe or file gets the
bytes as they are; on a terminal, control characters are escaped.`,
		Example: `  tiercel consume --topic events
  tiercel consume --topic events --offset 1000 --max-messages 10
  tiercel consume --topic orders --isolation-level read_committed --follow
  tiercel consume --topic orders --all-partitions --from-time 3h --to-time 2h --key order-17 --format json`,
		Args: cobra.NoArgs,
	}
	o.partition.register(cmd)
	addFlag(cmd, &o.offset, "offset", "int", "", parseOptionalCount[int64], "the first offset (default: the log's start)")
	addFlag(cmd, &o.maxMessages, "max-messages", "int", "", parseOptionalCount[int64], "stop after this many records")
	cmd.Flags().BoolVar(&o.follow, "follow", false, "wait for new records, until interrupted")
	addChoiceFlag(cmd, &o.isolation, "isolation-level", readUncommitted, []string{readUncommitted, readCommitted},
		"read_committed leaves out aborted transactions, and stops at an open one")
	cmd.Flags().BoolVar(&o.allPartitions, "all-partitions", false, "read every partition of the topic")
	cmd.MarkFlagsMutuallyExclusive("all-partitions", "partition")
	cmd.MarkFlagsMutuallyExclusive("all-partitions", "offset")
	cmd.Flags().Func("key", "only records with exactly this `key`", func(key string) error { o.filter.key = &key; return nil })
	addFlag(cmd, &o.filter.fromMs, "from-time", "time", "", parseTime, "only records of this time or later: RFC 3339, a date, milliseconds, or 2h ago")
	addFlag(cmd, &o.filter.toMs, "to-time", "time", "", parseTime, "only records before this time")
	addChoiceFlag(cmd, &o.format, "format", textFormat, []string{textFormat, jsonFormat}, "json prints whole records, one object a line")
	o.registerRetry(cmd)
	o.register(cmd, func(ctx context.Context, _ []string) error {
		out := bufio.NewWriterSize(cmd.OutOrStdout(), 256<<10)
		err := o.run(ctx, cmd, out)
		if o.follow && ctx.Err() != nil {
			err = nil
		}
		if flushErr := out.Flush(); err == nil {
			err = flushErr
		}
		return err
	})
	return cmd
}

func (o *consumeOptions) run(ctx context.Context, cmd *cobra.Command, out *bufio.Writer) error {
	if f := o.filter; f.fromMs != nil && f.toMs != nil && *f.fromMs >= *f.toMs {
		return errors.New("--from-time must be before --to-time")
	}
	if err := o.ping(ctx); err != nil {
		return err
	}
	partitions, err := o.partitions(ctx, cmd)
	if err != nil {
		return err
	}
	printer := &recordPrinter{
		recordFilter: o.filter, asJSON: o.format == jsonFormat, escape: isTerminal(cmd.OutOrStdout()), out: out, left: math.MaxInt64,
	}
	if o.maxMessages != nil {
		printer.left = *o.maxMessages
	}
	readers, ctx := errgroup.WithContext(ctx)
	if !o.follow {
		readers.SetLimit(1)
	}
	for _, p := range partitions {
		readers.Go(func() error { return o.read(ctx, cmd, p, printer) })
	}
	if err := readers.Wait(); !errors.Is(err, errEnough) {
		return err
	}
	return nil
}

// errEnough ends the other partitions' readers once --max-messages is reached.
var errEnough = errors.New("enough records")

func (o *consumeOptions) read(ctx context.Context, cmd *cobra.Command, p partitionFlags, printer *recordPrinter) error {
	log, logEnd, err := o.open(ctx, cmd, p)
	if err != nil {
		return err
	}
	o.compareWithKafka(ctx, cmd, log, logEnd)
	log.beforeFetch = printer.flush
	for more := o.maxMessages == nil || *o.maxMessages > 0; more; {
		from := log.offset
		header, whole, err := log.next(ctx)
		if errors.Is(err, io.EOF) {
			if log.end < logEnd {
				note(cmd, "stopped at offset %d, where a transaction is still open in %s", log.end, p)
			}
			return nil
		} else if err != nil {
			return err
		} else if log.hidden {
			continue
		}
		if more, err = printer.print(p, whole, from); err != nil {
			return fmt.Errorf("%s at offset %d: %w", p, header.BaseOffset, err)
		}
	}
	return errEnough
}

// open decides the range to read and the topic id, and returns a cursor and the end offset of the log.
func (o *consumeOptions) open(ctx context.Context, cmd *cobra.Command, p partitionFlags) (*cursor, int64, error) {
	log := &cursor{client: &o.client, partition: p}
	if o.isolation == readCommitted {
		log.isolation = pb.IsolationLevel_ISOLATION_LEVEL_READ_COMMITTED
	}
	var offsets *pb.ListOffsetsResponse
	list := func() (err error) {
		offsets, err = o.logs.ListOffsets(ctx, &pb.ListOffsetsRequest{
			Topic: p.topic, Partition: p.number, TopicId: p.topicID, IsolationLevel: log.isolation, TimestampMs: o.filter.fromMs,
		})
		return err
	}
	err := o.retry(ctx, list)
	if o.follow && status.Code(err) == codes.NotFound {
		note(cmd, "%s does not exist yet; waiting for it", p)
		for status.Code(err) == codes.NotFound {
			err = pause(ctx, time.Second)
			if err == nil {
				err = o.retry(ctx, list)
			}
		}
	}
	if err != nil {
		return nil, 0, err
	}
	log.start = offsets.LogStartOffset
	log.partition.topicID, log.offset, log.end = offsets.TopicId, offsets.LogStartOffset, offsets.LogEndOffset
	if o.offset != nil {
		if *o.offset < log.offset || *o.offset > log.end {
			return nil, 0, fmt.Errorf("--offset %d is out of range: %s starts at %d and ends at %d", *o.offset, p, log.offset, log.end)
		}
		log.offset = *o.offset
	}
	if o.isolation == readCommitted {
		if offsets.LastStableOffset == nil {
			return nil, 0, errors.New("this sidecar is too old to tell aborted transactions: upgrade it, or use its own tiercel command")
		}
		log.end = *offsets.LastStableOffset
	}
	if o.filter.fromMs != nil && offsets.Offset != nil {
		log.offset = max(log.offset, *offsets.Offset)
	} else if o.filter.fromMs != nil {
		log.offset = max(log.offset, log.end)
	}
	if o.follow {
		log.end = endless
	}
	return log, offsets.LogEndOffset, nil
}

// compareWithKafka says where the records that are about to be read differ from Kafka's. It only warns, so it may fail.
func (o *consumeOptions) compareWithKafka(ctx context.Context, cmd *cobra.Command, log *cursor, logEnd int64) {
	for _, p := range o.known(ctx).GetPartitions() {
		c := p.Cluster
		if c == nil || p.Partition != log.partition.number || p.TopicId != log.partition.topicID {
			continue
		}
		switch {
		case c.Deleted:
			note(cmd, "Kafka has deleted the topic of %s, and these are its last records in the store", log.partition)
			continue
		case c.LogStartOffset > log.offset && log.offset < log.end:
			note(cmd, "Kafka has deleted the offsets before %d of %s; --offset leaves them out", c.LogStartOffset, log.partition)
		case c.LogStartOffset < log.start && log.offset == log.start:
			note(cmd, "the store lacks offsets %d to %d of %s, which Kafka had kept", c.LogStartOffset, log.start-1, log.partition)
		}
		if c.LogEndOffset > logEnd && !o.follow {
			noteUntiered(cmd, log.partition, logEnd, c.LogEndOffset)
		}
	}
}

func noteUntiered(cmd *cobra.Command, p partitionFlags, from, until int64) {
	note(cmd, "offsets %d to %d of %s are not in the store, and are not read", from, until-1, p)
}

// known returns the topic's status, or nil. It asks once.
func (o *consumeOptions) known(ctx context.Context) *pb.GetStatusResponse {
	o.askStatus.Do(func() { o.topicStatus, _ = o.status(ctx, o.partition.topic) })
	return o.topicStatus
}

// partitions returns those that the flags name.
func (o *consumeOptions) partitions(ctx context.Context, cmd *cobra.Command) (all []partitionFlags, _ error) {
	if !o.allPartitions {
		return []partitionFlags{o.partition}, nil
	}
	err := o.retry(ctx, func() (err error) {
		// This makes the sidecar list the topic in the store, so that its status has every partition.
		_, err = o.segments.ListSegments(ctx, &pb.ListSegmentsRequest{Topic: o.partition.topic, PageSize: 1})
		if err == nil {
			o.topicStatus, err = o.status(ctx, o.partition.topic)
		}
		return err
	})
	o.askStatus.Do(func() {})
	for _, found := range o.topicStatus.GetPartitions() {
		p := o.partition
		p.number = found.Partition
		if (found.Hosted || found.RemoteSegments > 0 || found.LastError != "" || o.follow) &&
			(p.topicID == "" || p.topicID == found.TopicId) && !slices.Contains(all, p) {
			all = append(all, p)
		} else if c := found.Cluster; found.RemoteSegments == 0 && !c.GetDeleted() && c.GetLogEndOffset() > c.GetLogStartOffset() {
			noteUntiered(cmd, p, c.LogStartOffset, c.LogEndOffset)
		}
	}
	if err == nil && len(all) == 0 {
		err = fmt.Errorf("topic %s has no partition with records", o.partition.topic)
	}
	return all, err
}
