package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/repair"
)

func newRestoreCommand() *cobra.Command {
	var (
		settings  settingsFlags
		partition partitionFlags
		options   repair.RestoreOptions
		asJSON    bool
		all       restoreAllFlags
	)
	cmd := &cobra.Command{
		Use:   "restore --topic T [--partition N] --to DIR",
		Short: "Write a partition directory from the store",
		Long: `Writes DIR/T-N, which Kafka or localog opens, with each offset once from the
leader epochs that survived. Batches are kept whole, so a range may grow at its ends.

DIR/T-N appears only when it is complete, and is never overwritten. If the
restore is interrupted, run it again: it checks what it has, and goes on.

With --all it brings a lost cluster's topics, records and groups into a new one:
--prepare creates the topics, --to fills each stopped broker's directories, and
--finish restores the groups' offsets and says what was lost.`,
		Example: `  tiercel restore --config tiercel.properties --topic events --partition 0 --to /var/lib/kafka/data
  tiercel restore --set store.url=s3://archive/cluster-1 --topic events --to . --from-offset 1000 --to-offset 1999`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if all.all {
				return all.run(cmd, settings, options, asJSON)
			} else if all != (restoreAllFlags{}) {
				return errors.New("--prepare, --finish, --command-config and --include-deleted need --all")
			} else if partition.topic == "" || !cmd.Flags().Changed("to") {
				return errors.New(`required flag(s) "topic" and "to" not set, and neither is "all"`)
			}
			if options.Partition, err = ids.ParsePartition(partition.topic, partition.topicID, partition.number); err != nil {
				return err
			}
			var restored repair.Restored
			err = withStore(cmd, settings, partition.String(), func(s *repair.Store, progress repair.Progress) (err error) {
				options.Progress = progress
				restored, err = s.Restore(cmd.Context(), options)
				return err
			})
			if err != nil {
				return err
			}
			return printRestored(cmd, restored, asJSON)
		},
	}
	partition.registerOptional(cmd)
	cmd.Flags().StringVar(&options.To, "to", "", "the `directory` that gets the partition's directory; with --all, step 2: a stopped broker's log.dirs")
	must(cmd.MarkFlagDirname("to"))
	addFlag(cmd, &options.AsTopicID, "as-topic-id", "id", "", ids.ParseID, "the id of a topic that was created anew; leader epochs then start again from 0")
	addFlag(cmd, &options.FromOffset, "from-offset", "int", "", parseOptionalCount[int64], "the first offset to restore")
	addFlag(cmd, &options.ToOffset, "to-offset", "int", "", parseOptionalCount[int64], "the last offset to restore")
	addFlag(cmd, &options.FromTimeMs, "from-time", "time", "", parseTime, "leave out the segments before the first with a record of this time or later")
	all.register(cmd)
	addJSONFlag(cmd, &asJSON)
	settings.register(cmd)
	return cmd
}

func printRestored(cmd *cobra.Command, r repair.Restored, asJSON bool) error {
	if r.DeletedNote != "" {
		note(cmd, "%s", r.DeletedNote)
	}
	if r.KeptBytes > 0 {
		note(cmd, "kept %s that an earlier run had written", humanBytes(r.KeptBytes))
	}
	if r.LogStartOffset < r.WantedStartOffset {
		note(cmd, "offsets %d to %d came too, since they share a batch with offset %d", r.LogStartOffset, r.WantedStartOffset-1, r.WantedStartOffset)
	}
	for _, open := range r.OpenTransactions {
		note(cmd, "the transaction of producer %d at offset %d has no end here: read_committed consumers wait there until kafka-transactions.sh aborts it", open.ProducerID, open.FirstOffset)
	}
	if cmd.Flags().Changed("as-topic-id") {
		note(cmd, "a new Kafka cluster gives out the old producer ids again: lower producer.id.expiration.ms until the restored ones have expired")
	}
	if r.NeedsDowngrade {
		note(cmd, "a segment is past 2 GiB: localog opens it, but before Kafka does, run tiercel downgrade %q", r.Dir)
	}
	switch {
	case asJSON:
		return printJSON(cmd.OutOrStdout(), r)
	case r.Segments == 0:
		return printLine(cmd.OutOrStdout(), "Restored %s: it has no records, and its next offset is %d.", r.Dir, r.LogEndOffset)
	}
	return printLine(cmd.OutOrStdout(), "Restored %s: offsets %d to %d in %s, %s.", r.Dir, r.LogStartOffset, r.LogEndOffset-1, counted(r.Segments, "segment"), humanBytes(r.Bytes))
}
