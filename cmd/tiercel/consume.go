package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const (
	readUncommitted = "read_uncommitted"
	readCommitted   = "read_committed"
)

type consumeOptions struct {
	client
	partition   partitionFlags
	offset      *int64
	maxMessages *int64
	follow      bool
	isolation   string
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
  tiercel consume --topic orders --isolation-level read_committed --follow`,
		Args: cobra.NoArgs,
	}
	o.partition.register(cmd)
	addFlag(cmd, &o.offset, "offset", "int", "", parseOptionalCount[int64], "the first offset (default: the log's start)")
	addFlag(cmd, &o.maxMessages, "max-messages", "int", "", parseOptionalCount[int64], "stop after this many records")
	cmd.Flags().BoolVar(&o.follow, "follow", false, "wait for new records, until interrupted")
	addChoiceFlag(cmd, &o.isolation, "isolation-level", readUncommitted, []string{readUncommitted, readCommitted},
		"read_committed leaves out aborted transactions, and stops at an open one")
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
	log, logEnd, err := o.open(ctx, cmd)
	if err != nil {
		return err
	}
	log.beforeFetch = out.Flush
	printer := valuePrinter{out: out, escape: isTerminal(cmd.OutOrStdout()), left: math.MaxInt64}
	if o.maxMessages != nil {
		printer.left = *o.maxMessages
	}
	for printer.left > 0 {
		from := log.offset
		header, whole, err := log.next(ctx)
		if errors.Is(err, io.EOF) {
			if log.end < logEnd {
				note(cmd, "stopped at offset %d, where a transaction is still open", log.end)
			}
			return nil
		}
		if err != nil {
			return err
		}
		if !header.IsControl() && !log.isAborted(header) {
			if err := printer.print(whole, from); err != nil {
				return fmt.Errorf("%s at offset %d: %w", o.partition, header.BaseOffset, err)
			}
		}
	}
	return nil
}

// open decides the range to read and the topic id, and returns a cursor and the end offset of the log.
func (o *consumeOptions) open(ctx context.Context, cmd *cobra.Command) (*cursor, int64, error) {
	if err := o.ping(ctx); err != nil {
		return nil, 0, err
	}
	log := &cursor{client: &o.client, partition: o.partition}
	if o.isolation == readCommitted {
		log.isolation = pb.IsolationLevel_ISOLATION_LEVEL_READ_COMMITTED
	}
	var offsets *pb.ListOffsetsResponse
	list := func() (err error) {
		p := o.partition
		offsets, err = o.logs.ListOffsets(ctx, &pb.ListOffsetsRequest{
			Topic: p.topic, Partition: p.number, TopicId: p.topicID, IsolationLevel: log.isolation,
		})
		return err
	}
	err := o.retry(ctx, list)
	if o.follow && status.Code(err) == codes.NotFound {
		note(cmd, "%s does not exist yet; waiting for it", o.partition)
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
	log.partition.topicID, log.offset, log.end = offsets.TopicId, offsets.LogStartOffset, offsets.LogEndOffset
	if o.offset != nil {
		if *o.offset < log.offset || *o.offset > log.end {
			return nil, 0, fmt.Errorf("--offset %d is out of range: %s starts at %d and ends at %d", *o.offset, o.partition, log.offset, log.end)
		}
		log.offset = *o.offset
	}
	if o.isolation == readCommitted {
		if offsets.LastStableOffset == nil {
			return nil, 0, errors.New("this sidecar is too old to tell aborted transactions: upgrade it, or use its own tiercel command")
		}
		log.end = *offsets.LastStableOffset
	}
	if o.follow {
		log.end = endless
	}
	return log, offsets.LogEndOffset, nil
}

type valuePrinter struct {
	out    *bufio.Writer
	escape bool
	left   int64
}

// print writes the values of a batch's records, except those before the offset from.
func (p *valuePrinter) print(whole []byte, from int64) error {
	for record, err := range batch.Records(whole) {
		if err != nil {
			return err
		}
		if record.Offset < from {
			continue
		}
		if p.escape {
			record.Value = []byte(printable(string(record.Value)))
		}
		_, _ = p.out.Write(record.Value) // WriteByte returns any error again.
		if err := p.out.WriteByte('\n'); err != nil {
			return err
		}
		p.left--
		if p.left == 0 {
			break
		}
	}
	return nil
}
