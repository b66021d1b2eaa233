// Command tiercel runs the tiered-storage sidecar, calls it, and repairs what it
// stores.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/tiercel/tiercel/internal/version"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// A second signal ends the process at once.
	context.AfterFunc(ctx, stop)
	if err := newRootCommand().ExecuteContext(ctx); err != nil {
		if ctx.Err() != nil && errors.Is(err, context.Canceled) {
			err = errors.New(strings.Replace(err.Error(), context.Canceled.Error(), "interrupted", 1))
		}
		for line := range strings.SplitSeq(strings.TrimSpace(err.Error()), "\n") {
			fmt.Fprintln(os.Stderr, strings.TrimSpace("tiercel: "+printable(line)))
		}
		os.Exit(1)
	}
}

func newRootCommand() *cobra.Command {
	root := group(&cobra.Command{
		Use:   "tiercel",
		Short: "Tiered storage for Kafka-style logs",
		Long:  "Tiercel moves finished log segments of up to 1 TiB into S3-compatible storage, and reads them back.",
		Example: `  tiercel serve &
  echo hello | tiercel produce --topic events
  tiercel consume --topic events`,
		Version:       version.String(),
		SilenceUsage:  true,
		SilenceErrors: true,
	})
	root.SetVersionTemplate("tiercel {{.Version}}\n")
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w (see %s --help)", err, cmd.CommandPath())
	})
	addGroup(root, "Run a sidecar:", newServeCommand())
	addGroup(root, "Call a sidecar:", newProduceCommand(), newConsumeCommand(), newStatusCommand(), newSegmentsCommand(),
		newUploadCommand(), newConfigsCommand(), newLogDirsCommand(), newRollCommand(), newAdoptCommand())
	addGroup(root, "Work on the store:", newTopicsCommand(), newVerifyCommand(), newGCCommand(), newRestoreCommand())
	addGroup(root, "Work on local files:", newDumpLogCommand(), newDowngradeCommand(), newKeyringCommand())
	root.AddCommand(newVersionCommand())
	addExamplesToBuiltIns(root)
	return root
}

func addExamplesToBuiltIns(root *cobra.Command) {
	root.InitDefaultHelpCmd()
	root.InitDefaultCompletionCmd()
	for _, cmd := range root.Commands() {
		switch cmd.Name() {
		case "help":
			cmd.Example = "  tiercel help segments list"
		case "completion":
			cmd.Example = "  source <(tiercel completion bash)"
			for _, shell := range cmd.Commands() {
				shell.Example = "  tiercel completion " + shell.Name() + " > tiercel." + shell.Name()
			}
		}
	}
}

func addGroup(root *cobra.Command, title string, commands ...*cobra.Command) {
	root.AddGroup(&cobra.Group{ID: title, Title: title})
	for _, cmd := range commands {
		cmd.GroupID = title
		root.AddCommand(cmd)
	}
}

// group adds subcommands to parent, and makes a mistyped one an error. Cobra would print the help and succeed.
func group(parent *cobra.Command, children ...*cobra.Command) *cobra.Command {
	parent.AddCommand(children...)
	parent.Args = cobra.ArbitraryArgs
	parent.SuggestionsMinimumDistance = 2
	// Unknown flags probably belong to the mistyped subcommand, which is the error to report.
	parent.FParseErrWhitelist.UnknownFlags = true
	parent.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			if err := cmd.Help(); err != nil {
				return err
			}
			return errors.New("name a command")
		}
		if near := cmd.SuggestionsFor(args[0]); len(near) > 0 {
			return fmt.Errorf("unknown command %q (did you mean %s %s?)", args[0], cmd.CommandPath(), near[0])
		}
		return fmt.Errorf("unknown command %q (see %s --help)", args[0], cmd.CommandPath())
	}
	return parent
}
