package main

import (
	"context"

	"github.com/spf13/cobra"

	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func newAdoptCommand() *cobra.Command {
	var (
		c client
		p partitionFlags
	)
	cmd := &cobra.Command{
		Use:   "adopt --topic T",
		Short: "Make this sidecar the writer of a hosted log whose owner is gone",
		Long: `Makes this sidecar the writer of a hosted log whose owner or disk is gone.
The log continues after its last tiered offset. Records that were never tiered
are lost, and their offsets are used again.`,
		Example: "  tiercel adopt --topic events --partition 0",
		Args:    cobra.NoArgs,
	}
	p.register(cmd)
	c.register(cmd, func(ctx context.Context, _ []string) error {
		reply, err := c.admin.AdoptLog(ctx, &pb.AdoptLogRequest{Topic: p.topic, Partition: p.number, TopicId: p.topicID})
		if err != nil {
			return err
		}
		return printLine(cmd.OutOrStdout(), "Adopted %s. It starts at offset %d, and the next record gets offset %d.", p, reply.LogStartOffset, reply.LogEndOffset)
	})
	return cmd
}
