package main

import (
	"context"

	"github.com/spf13/cobra"

	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func newRollCommand() *cobra.Command {
	var (
		c client
		p partitionFlags
	)
	cmd := &cobra.Command{
		Use:     "roll --topic T",
		Short:   "Seal a hosted log's active segment, so that it is tiered now",
		Example: "  tiercel roll --topic events --partition 3",
		Args:    cobra.NoArgs,
	}
	p.register(cmd)
	c.register(cmd, func(ctx context.Context, _ []string) error {
		reply, err := c.logs.Roll(ctx, &pb.RollRequest{Topic: p.topic, Partition: p.number, TopicId: p.topicID})
		if err != nil {
			return err
		}
		return printLine(cmd.OutOrStdout(), "Sealed %s. Its active segment starts at offset %d.", p, reply.BaseOffset)
	})
	return cmd
}
