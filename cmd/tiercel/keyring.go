package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/tiercel/tiercel/internal/keyring"
)

func newKeyringCommand() *cobra.Command {
	run := func(change func(path string) error, done string) func(*cobra.Command, []string) error {
		return func(cmd *cobra.Command, args []string) error {
			if err := change(args[0]); err != nil {
				return err
			}
			_, err := fmt.Fprintf(cmd.OutOrStdout(), done+"\n", printable(args[0]))
			return err
		}
	}
	return group(&cobra.Command{
		Use:   "keyring",
		Short: "Create and rotate the keys for store.encryption.keyring",
		Example: `  tiercel keyring init /etc/tiercel/keyring
  tiercel serve --set store.encryption.keyring=/etc/tiercel/keyring`,
	}, &cobra.Command{
		Use:     "init FILE",
		Short:   "Write a new keyring; an existing file is never replaced",
		Example: "  tiercel keyring init /etc/tiercel/keyring",
		Args:    oneArgument("FILE"),
		RunE:    run(keyring.Init, "Wrote %s. Back it up: without it, encrypted segments cannot be read."),
	}, &cobra.Command{
		Use:     "rotate FILE",
		Short:   "Add a key for new segments, and keep the old keys for reading",
		Example: "  tiercel keyring rotate /etc/tiercel/keyring",
		Args:    oneArgument("FILE"),
		RunE:    run(keyring.Rotate, "Added a key to %s. Back it up, and copy it to every sidecar that shares the store."),
	})
}
