package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/tiercel/tiercel/internal/config"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const maxAppendBytes = 2 << 20

type produceOptions struct {
	client
	partition            partitionFlags
	generate             int64
	recordSize           int64
	batchSize            int64
	raw                  bool
	format, keySeparator string
}

func newProduceCommand() *cobra.Command {
	var o produceOptions
	cmd := &cobra.Command{
		Use:   "produce --topic T",
		Short: "Append a record per line of stdin, or generated records",
		Long: `Appends a record per line of stdin to a hosted log, which the first record creates.
When the command succeeds, every record is on the sidecar's disk.`,
		Example: `  echo hello | tiercel produce --topic events
  tiercel produce --topic events --partition 3 < events.jsonl
  tiercel produce --topic load --generate 5GiB --record-size 4KiB`,
		Args: cobra.NoArgs,
	}
	o.partition.register(cmd)
	addFlag(cmd, &o.generate, "generate", "size", "", config.ParseSize, "ignore stdin, and append this many bytes of numbered, incompressible values")
	addFlag(cmd, &o.recordSize, "record-size", "size", "1KiB", parsePositiveSize, "the size of each generated value")
	addFlag(cmd, &o.batchSize, "batch-size", "size", "64KiB", parsePositiveSize, "the largest batch of several records")
	cmd.Flags().BoolVar(&o.raw, "raw", false, "keep a byte-order mark and carriage returns: only a line feed is special")
	addChoiceFlag(cmd, &o.format, "format", textFormat, []string{textFormat, jsonFormat}, "json reads what consume --format json writes")
	cmd.Flags().StringVar(&o.keySeparator, "key-separator", "", "the `text` in each line between the key and the value")
	o.registerRetry(cmd)
	o.register(cmd, func(ctx context.Context, _ []string) error { return o.run(ctx, cmd) })
	return cmd
}

func (o *produceOptions) run(ctx context.Context, cmd *cobra.Command) error {
	generating := cmd.Flags().Changed("generate")
	if cmd.Flags().Changed("record-size") && !generating {
		return errors.New("--record-size needs --generate")
	}
	if o.format == jsonFormat && o.keySeparator != "" || generating && (o.format == jsonFormat || o.keySeparator != "") {
		return errors.New("--generate, --format json and --key-separator exclude each other")
	}
	limits, err := o.limits(ctx)
	if err != nil {
		return err
	}
	out, err := newAppender(ctx, &o.client, o.partition)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	// An append stays far below a segment, so that segments fill before they roll.
	appendBytes := min(maxAppendBytes, limits.segmentBytes/16)
	in := newPacker(ctx, limits, min(o.batchSize, appendBytes))
	var valueBytes int64
	if generating {
		go in.fill(func() error { return generateRecords(in, o.generate, o.recordSize) })
		bar := newProgress(cmd, "producing", o.generate)
		err = out.drain(ctx, in, appendBytes, func(n int64) {
			valueBytes += n
			_ = bar.Set64(min(valueBytes, o.generate))
		})
		_ = bar.Close()
	} else {
		go in.fill(func() error { return readLines(in, cmd.InOrStdin(), o) })
		err = out.drain(ctx, in, appendBytes, func(n int64) { valueBytes += n })
	}
	switch {
	case err != nil && out.records > 0:
		return fmt.Errorf("%w\nbefore that, %s went to %s, the last at offset %d", err, counted(out.records, "record"), o.partition, out.end-1)
	case err != nil:
		return err
	case out.records == 0:
		return printLine(cmd.OutOrStdout(), "Appended nothing to %s: there were no records.", o.partition)
	}
	return printLine(cmd.OutOrStdout(), "Appended %s (%s) to %s, offsets %d to %d.",
		counted(out.records, "record"), humanBytes(valueBytes), o.partition, out.first, out.end-1)
}

// batchLimits are the topic's settings that bound a batch.
type batchLimits struct {
	maxMessageBytes, segmentBytes int64
}

// tightest returns the size of the largest batch allowed, and the name of the setting that limits it.
func (l batchLimits) tightest() (int64, string) {
	if l.segmentBytes < l.maxMessageBytes {
		return l.segmentBytes, "segment.bytes"
	}
	return l.maxMessageBytes, "max.message.bytes"
}

func (o *produceOptions) limits(ctx context.Context) (batchLimits, error) {
	reply, err := o.admin.DescribeConfigs(ctx, &pb.DescribeConfigsRequest{Topic: o.partition.topic})
	if err != nil {
		return batchLimits{}, err
	}
	maxMessage, messageErr := strconv.ParseInt(findConfig(reply, "max.message.bytes").GetValue(), 10, 64)
	segment, segmentErr := strconv.ParseInt(findConfig(reply, "segment.bytes").GetValue(), 10, 64)
	if err := errors.Join(messageErr, segmentErr); err != nil {
		return batchLimits{}, fmt.Errorf("reading the topic's limits: %w", err)
	}
	return batchLimits{maxMessageBytes: maxMessage, segmentBytes: segment}, nil
}
