package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tiercel/tiercel/internal/cluster"
	"github.com/tiercel/tiercel/internal/repair"
)

// restoreAllFlags are those of restore that bring back a whole cluster.
type restoreAllFlags struct {
	all, includeDeleted            bool
	prepare, finish, commandConfig string
}

func (f *restoreAllFlags) register(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.BoolVar(&f.all, "all", false, "restore every topic and group of the cluster's snapshot into a new cluster")
	flags.StringVar(&f.prepare, "prepare", "", "with --all, step 1: create the topics in the new cluster at these `servers`")
	flags.StringVar(&f.finish, "finish", "", "with --all, step 3: restore groups' offsets and tiering in the new cluster at these `servers`")
	flags.StringVar(&f.commandConfig, "command-config", "", "a Kafka client's properties `file` for the new cluster")
	flags.BoolVar(&f.includeDeleted, "include-deleted", false, "with --all, also the topics and records that Kafka had deleted")
	cmd.MarkFlagsMutuallyExclusive("prepare", "to", "finish")
	for _, ofOne := range []string{"topic", "partition", "topic-id", "as-topic-id", "from-offset", "to-offset"} {
		cmd.MarkFlagsMutuallyExclusive("all", ofOne)
	}
}

func (f *restoreAllFlags) run(cmd *cobra.Command, settings settingsFlags, one repair.RestoreOptions, asJSON bool) error {
	if f.prepare+one.To+f.finish == "" {
		return errors.New("--all takes three steps: --prepare SERVERS, then --to LOG_DIRS on each broker, then --finish SERVERS")
	}
	// Replicas must get the same bytes, and a duration is another time on each broker.
	text := strings.TrimSuffix(cmd.Flag("from-time").Value.String(), "ago")
	if _, err := parseCount[int64](text); err != nil && one.FromTimeMs != nil {
		if _, err := parseDuration(strings.TrimSpace(text)); err == nil {
			return fmt.Errorf("--all needs the same time on each broker: use --from-time %s", humanTime(*one.FromTimeMs))
		}
	}
	var report *repair.RecoveryReport
	err := withStore(cmd, settings, "restoring", func(s *repair.Store, progress repair.Progress) error {
		ctx := cmd.Context()
		recovery, err := s.Recovery(ctx,
			repair.RecoveryOptions{FromTimeMs: one.FromTimeMs, IncludeDeleted: f.includeDeleted, Progress: progress})
		if err != nil {
			return err
		} else if one.To != "" {
			report, err = recovery.RestoreDirs(ctx, strings.Split(one.To, ","))
			return err
		}
		client, err := cluster.Dial(strings.Split(f.prepare+f.finish, ","), f.commandConfig)
		if err != nil {
			return err
		}
		defer client.Close()
		if f.prepare != "" {
			report, err = recovery.Prepare(ctx, client)
		} else {
			report, err = recovery.Finish(ctx, client)
		}
		return err
	})
	if err != nil {
		return err
	}
	for _, failure := range report.Failed {
		err = errors.Join(err, fmt.Errorf("%s: %s", failure.Key, failure.Message))
	}
	if asJSON {
		return errors.Join(printJSON(cmd.OutOrStdout(), report), err)
	}
	return errors.Join(f.print(cmd, report), err)
}

func (f *restoreAllFlags) print(cmd *cobra.Command, r *repair.RecoveryReport) (err error) {
	out := cmd.OutOrStdout()
	for _, n := range r.Notes {
		err = errors.Join(err, printLine(out, "%s: %s", n.Key, n.Message))
	}
	topics, partitions := counted(int64(r.Topics), "topic"), counted(int64(r.Partitions), "partition")
	summary := fmt.Sprintf("Restored %s, %s. Once that is done on every broker, start them, and run this with --finish.",
		partitions, humanBytes(r.Bytes))
	if f.prepare != "" {
		summary = fmt.Sprintf("Created %s with %s. Now stop every broker, and on each run this with --to and its log.dirs.",
			topics, partitions)
	} else if f.finish != "" {
		summary = fmt.Sprintf("Recovered %s with %s, %s, and the offsets of %s. The snapshot is of %s, and knows of no later loss.",
			topics, partitions, humanBytes(r.Bytes), counted(int64(r.Groups), "group"), humanTime(r.SnapshotMs))
	}
	return errors.Join(err, printLine(out, "%s", summary))
}
