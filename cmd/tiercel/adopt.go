package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// recentWrite is two of the tail's default intervals. An owner that takes records writes more often than that.
const recentWrite = 2 * time.Minute

type adoptCommand struct {
	*cobra.Command
	client
	partition        partitionFlags
	owner            string
	all, skipDamaged bool
	// warned has the former owners that were writing a moment ago.
	warned map[string]bool
}

func newAdoptCommand() *cobra.Command {
	a := &adoptCommand{warned: map[string]bool{}}
	a.Command = &cobra.Command{
		Use:   "adopt {--topic T | --all}",
		Short: "Make this sidecar the writer of hosted logs whose owner is gone",
		Long: `Makes this sidecar the writer of hosted logs whose owner or disk is gone.
A log continues after the last record that the store has, in a segment or in the
log's tail. Its producers, settings and consumer groups' offsets come with it.
Records that never reached the store are lost, and their offsets are used again.

With --all and nothing else, it takes every log that this sidecar lacks, if those
have one owner. If it is interrupted, run it again.`,
		Example: `  tiercel adopt --topic events --partition 0
  tiercel adopt --all
  tiercel adopt --all --topic events
  tiercel adopt --all --owner 5yVDf0c1Rk2QZ8cW7m3bXA`,
		Args: cobra.NoArgs,
	}
	cmd, p := a.Command, &a.partition
	addFlag(cmd, &p.topic, "topic", "name", "", parseTopic, "the topic (required without --all)")
	addFlag(cmd, &p.number, "partition", "int", "0", parseCount[int32], "the partition (default 0)")
	addFlag(cmd, &p.topicID, "topic-id", "id", "", parseID, "the topic's id, if several topics have had its name")
	cmd.Flags().BoolVar(&a.all, "all", false, "every log of a topic, or of a former owner")
	addFlag(cmd, &a.owner, "owner", "id", "", parseID, "with --all, only the logs of this sidecar")
	cmd.Flags().BoolVar(&a.skipDamaged, "skip-damaged", false, "give up the part of a tail that cannot be read, and all after it")
	cmd.MarkFlagsMutuallyExclusive("all", "partition")
	cmd.MarkFlagsMutuallyExclusive("all", "topic-id")
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if !a.all && a.owner != "" {
			return errors.New("--owner needs --all")
		} else if !a.all && p.topic == "" {
			return errors.New(`required flag(s) "topic" not set: give --topic, or --all`)
		}
		return nil
	}
	a.register(cmd, func(ctx context.Context, _ []string) error {
		if a.all {
			return a.adoptAll(ctx)
		}
		reply, err := a.admin.AdoptLog(ctx, &pb.AdoptLogRequest{
			Topic: p.topic, Partition: p.number, TopicId: p.topicID, SkipDamaged: a.skipDamaged,
		})
		if err != nil {
			return err
		}
		return a.print("", p.String(), reply)
	})
	return cmd
}

func (a *adoptCommand) adoptAll(ctx context.Context) error {
	stream, err := a.adoption.AdoptLogs(ctx, &pb.AdoptLogsRequest{
		Topic: a.partition.topic, Owner: a.owner, SkipDamaged: a.skipDamaged,
	})
	var done, failed int64
	for err == nil {
		var one *pb.AdoptLogsResponse
		if one, err = stream.Recv(); err != nil {
			break
		}
		done++
		progress, name := fmt.Sprintf("[%d/%d] ", done, one.TotalLogs), partitionName(one.Topic, one.Partition)
		if one.Error != "" {
			failed++
			note(a.Command, "%s%s was not adopted: %s", progress, name, one.Error)
		} else {
			err = a.print(progress, name, one.Adopted)
		}
	}
	switch {
	case !errors.Is(err, io.EOF):
		if done > 0 {
			note(a.Command, "stopped after %s: run the command again to go on", counted(done, "log"))
		}
		return err
	case failed > 0:
		return fmt.Errorf("%d of %s could not be adopted: run the command again to retry those", failed, counted(done, "log"))
	case done == 0:
		return printLine(a.OutOrStdout(), "There is no log left to adopt.")
	}
	return printLine(a.OutOrStdout(), "Adopted %s.", counted(done, "log"))
}

func (a *adoptCommand) print(progress, name string, r *pb.AdoptLogResponse) error {
	if idle := r.FormerOwnerIdleMs; idle != nil && *idle < recentWrite.Milliseconds() && !a.warned[r.FormerOwner] {
		a.warned[r.FormerOwner] = true
		note(a.Command, "warning: the former owner, %s, was writing %s ago. If it still runs, move its producers here: "+
			"it gives up the records that it has not shipped", r.FormerOwner, humanDuration(*idle))
	}
	if r.SkippedDamage != "" {
		note(a.Command, "warning: %s goes on past damage: %s", name, r.SkippedDamage)
	}
	var recovered string
	if r.RecoveredEndOffset > r.RecoveredStartOffset {
		recovered = fmt.Sprintf(" Recovered offsets %d to %d from its tail.", r.RecoveredStartOffset, r.RecoveredEndOffset-1)
	} else if r.FormerOwner != "" {
		recovered = " It had no tail to recover."
	}
	return printLine(a.OutOrStdout(), "%sAdopted %s. It starts at offset %d, and the next record gets offset %d.%s",
		progress, name, r.LogStartOffset, r.LogEndOffset, recovered)
}
