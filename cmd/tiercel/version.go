package main

import (
	"fmt"
	"runtime"

	"github.com/spf13/cobra"

	"github.com/tiercel/tiercel/internal/version"
)

func newVersionCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Print this binary's release",
		Long:    "Prints this binary's release. tiercel status prints a running sidecar's.",
		Example: "  tiercel version",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, err := fmt.Fprintf(cmd.OutOrStdout(), "tiercel %s (%s %s/%s)\n", version.String(), runtime.Version(), runtime.GOOS, runtime.GOARCH)
			return err
		},
	}
}
