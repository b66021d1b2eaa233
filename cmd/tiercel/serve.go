package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/tiercel/tiercel/server"
)

func newServeCommand() *cobra.Command {
	var settings settingsFlags
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run the sidecar",
		Long: `Runs the sidecar until SIGINT or SIGTERM, and then lets running calls finish.
--set beats the environment, where log.segment.bytes is TIERCEL_LOG_SEGMENT_BYTES,
and the environment beats the file. With no settings, all data stays in
./tiercel-data.`,
		Example: `  tiercel serve
  tiercel serve --set store.url=s3://archive/cluster-1 --set log.segment.bytes=16GiB
  tiercel serve --config /etc/tiercel/tiercel.properties`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			go paceCollector(cmd.Context())
			return server.Run(cmd.Context(), server.Options{ConfigFile: settings.file, Set: settings.set, Environ: os.Environ(), Log: cmd.ErrOrStderr()})
		},
	}
	settings.register(cmd)
	return cmd
}
