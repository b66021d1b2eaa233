package main

import (
	"errors"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tiercel/tiercel/internal/dumplog"
)

func newDumpLogCommand() *cobra.Command {
	var (
		opts  dumplog.Options
		lists []string
	)
	cmd := &cobra.Command{
		Use:   "dump-log --files FILE[,FILE...]",
		Short: "Print segments and their indexes, as kafka-dump-log.sh does",
		Long: `Prints .log, .index, .timeindex, .index64, .timeindex64, .txnindex and .snapshot files of any size.
It changes nothing, so the log may be in use.`,
		Example: `  tiercel dump-log --files events-0/00000000000000000000.log --print-data-log
  tiercel dump-log --verify-index-only --files events-0/*index*`,
		// A shell pattern after --files leaves all but its first match as arguments.
		Args: cobra.ArbitraryArgs,
		RunE: func(cmd *cobra.Command, args []string) error {
			var paths []string
			for _, list := range lists {
				paths = append(paths, strings.Split(list, ",")...)
			}
			paths = slices.DeleteFunc(append(paths, args...), func(path string) bool { return path == "" })
			if len(paths) == 0 {
				return errors.New("name the files to print with --files")
			}
			if isTerminal(cmd.OutOrStdout()) {
				opts.Escape = printable
			}
			return dumplog.Dump(cmd.Context(), cmd.OutOrStdout(), cmd.ErrOrStderr(), paths, opts)
		},
	}
	flags := cmd.Flags()
	flags.StringArrayVar(&lists, "files", nil, "the `files` to print, separated by commas")
	flags.BoolVar(&opts.DeepIteration, "deep-iteration", false, "print each record as well as each batch")
	flags.BoolVar(&opts.PrintData, "print-data-log", false, "print keys and values; implies --deep-iteration")
	flags.BoolVar(&opts.SkipRecordMetadata, "skip-record-metadata", false, "leave out each record's offset, timestamp and sizes")
	flags.BoolVar(&opts.VerifyIndexOnly, "verify-index-only", false, "check indexes against their log without printing them")
	flags.BoolVar(&opts.IndexSanityCheck, "index-sanity-check", false, "check only that indexes are whole and in order")
	addFlag(cmd, &opts.MaxBytes, "max-bytes", "size", "", parsePositiveSize, "read only this much of each log file")
	flags.Int64("max-message-size", 0, "accepted as in Kafka; batches of any size are read")
	must(flags.MarkHidden("max-message-size"))
	return cmd
}
