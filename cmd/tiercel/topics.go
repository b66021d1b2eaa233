package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/tiercel/tiercel/internal/repair"
)

func newTopicsCommand() *cobra.Command {
	return group(&cobra.Command{
		Use:     "topics",
		Short:   "List, describe and delete the topics in the store",
		Example: "  tiercel topics list --config tiercel.properties",
	}, newTopicsListCommand(), newTopicsDescribeCommand(), newTopicsDeleteCommand())
}

// topicsOptions are the flags that the subcommands share.
type topicsOptions struct {
	settings       settingsFlags
	topic, topicID string
	asJSON         bool
}

// register makes cmd call run with the topics that the flags name.
func (o *topicsOptions) register(cmd *cobra.Command, needsTopic bool, run func(*repair.Store, []repair.Topic) error) {
	addFlag(cmd, &o.topic, "topic", "name", "", parseTopic, "the topic")
	addFlag(cmd, &o.topicID, "topic-id", "id", "", parseID, "the topic's id, if several topics have had its name")
	if needsTopic {
		must(cmd.MarkFlagRequired("topic"))
	}
	addJSONFlag(cmd, &o.asJSON)
	o.settings.register(cmd)
	cmd.Args = cobra.NoArgs
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return withStore(cmd, o.settings, "listing", func(s *repair.Store, _ repair.Progress) error {
			topics, err := s.Topics(cmd.Context(), o.topic)
			topics = slices.DeleteFunc(topics, func(t repair.Topic) bool { return o.topicID != "" && t.ID.String() != o.topicID })
			if err == nil && needsTopic && len(topics) == 0 {
				err = fmt.Errorf("the store has nothing of topic %s %s", o.topic, o.topicID)
			}
			if err != nil {
				return err
			}
			return run(s, topics)
		})
	}
}

func (o *topicsOptions) print(cmd *cobra.Command, topics []repair.Topic, withPartitions bool) error {
	for _, t := range topics {
		for _, p := range t.Partitions {
			if p.Error != "" {
				note(cmd, "some of %s cannot be read, and is not counted: %s", partitionName(t.Name, p.Partition), p.Error)
			}
		}
	}
	if o.asJSON {
		return printJSON(cmd.OutOrStdout(), map[string]any{"topics": append([]repair.Topic{}, topics...)})
	}
	table := newColumns(cmd.OutOrStdout())
	table.row("TOPIC", "TOPIC ID", "STATE", "PARTITIONS", "SEGMENTS", "LOGICAL", "STORED")
	for _, t := range topics {
		table.row(t.Name, t.ID, t.State, t.PartitionCount, t.Segments, humanBytes(t.LogicalBytes), humanBytes(t.StoredBytes))
	}
	if withPartitions {
		table.row()
		table.row("PARTITION", "TOPIC ID", "OFFSETS", "SEGMENTS", "LOGICAL", "STORED")
		for _, t := range topics {
			for _, p := range t.Partitions {
				table.row(partitionName(t.Name, p.Partition), t.ID, offsetRange(&p.StartOffset, p.EndOffset-1),
					p.Segments, humanBytes(p.LogicalBytes), humanBytes(p.StoredBytes))
			}
		}
	}
	return table.Flush()
}

func newTopicsListCommand() *cobra.Command {
	var o topicsOptions
	cmd := &cobra.Command{
		Use:     "list",
		Short:   "Show each topic's id, whether it is live, and its logical and stored bytes",
		Example: "  tiercel topics list --config tiercel.properties",
	}
	o.register(cmd, false, func(_ *repair.Store, topics []repair.Topic) error { return o.print(cmd, topics, false) })
	return cmd
}

func newTopicsDescribeCommand() *cobra.Command {
	var o topicsOptions
	cmd := &cobra.Command{
		Use:     "describe --topic T",
		Short:   "Show the same for each partition of a topic",
		Example: "  tiercel topics describe --config tiercel.properties --topic events",
	}
	o.register(cmd, true, func(_ *repair.Store, topics []repair.Topic) error { return o.print(cmd, topics, true) })
	return cmd
}

func newTopicsDeleteCommand() *cobra.Command {
	var (
		o          topicsOptions
		yes, force bool
	)
	cmd := &cobra.Command{
		Use:   "delete --topic T",
		Short: "Delete the history of a broker's topic from the store",
		Long: `Shows what would be deleted, and with --yes deletes it. It refuses a topic that Kafka
still has, and one of which neither a snapshot nor cluster.bootstrap.servers can tell.`,
		Example: "  tiercel topics delete --config tiercel.properties --topic events --yes",
	}
	cmd.Flags().BoolVar(&yes, "yes", false, "delete; without it nothing changes")
	cmd.Flags().BoolVar(&force, "force", false, "also if Kafka may still have the topic")
	o.register(cmd, true, func(s *repair.Store, topics []repair.Topic) error {
		if len(topics) > 1 {
			return errors.Join(o.print(cmd, topics, false), errors.New("several topics have had this name: choose one with --topic-id"))
		}
		t := &topics[0]
		err := s.CheckDeletable(cmd.Context(), *t, force)
		if err == nil && yes {
			err = s.DeleteTopic(cmd.Context(), t)
		}
		if err = errors.Join(o.print(cmd, topics, true), err); err != nil || o.asJSON {
			return err
		} else if yes {
			return printLine(cmd.OutOrStdout(), "Deleted %s, %s.", counted(t.AllSegments(), "segment"), humanBytes(t.StoredBytes))
		}
		return printLine(cmd.OutOrStdout(), "Nothing was deleted. --yes deletes %s, %s.", counted(t.AllSegments(), "segment"), humanBytes(t.StoredBytes))
	})
	return cmd
}
