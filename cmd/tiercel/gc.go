package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tiercel/tiercel/internal/repair"
)

func newGCCommand() *cobra.Command {
	var (
		settings settingsFlags
		options  repair.GCOptions
		asJSON   bool
	)
	cmd := &cobra.Command{
		Use:   "gc",
		Short: "List or remove the leftovers of failed copies and deletes",
		Long: `Lists what failed copies and interrupted deletes have left in the store, unfinished
multipart uploads too, and that nothing has touched for the grace period. It also
lists the copies of hosted logs' tails that are no longer needed.

It may run beside sidecars. A short grace period can make a running copy start
again, but never removes one that has succeeded.`,
		Example: `  tiercel gc --config tiercel.properties
  tiercel gc --config tiercel.properties --grace 12h --delete`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var report repair.GCReport
			err := withStore(cmd, settings, "listing", func(s *repair.Store, progress repair.Progress) (err error) {
				options.Progress = progress
				report, err = s.GC(cmd.Context(), options)
				return err
			})
			if err == nil || len(report.Leftovers)+len(report.Orphans) > 0 {
				err = errors.Join(err, printLeftovers(cmd, report, options.Delete, asJSON))
			}
			for _, f := range report.Failed {
				err = errors.Join(err, fmt.Errorf("%s: %s", f.Key, f.Message))
			}
			return err
		},
	}
	addFlag(cmd, &options.Grace, "grace", "duration", "7d", parseDuration, "how long a leftover must have been untouched")
	cmd.Flags().BoolVar(&options.Delete, "delete", false, "remove the leftovers")
	cmd.Flags().BoolVar(&options.DeleteOrphans, "delete-orphans", false, "remove the history of topics that Kafka deleted at least the grace period ago")
	addJSONFlag(cmd, &asJSON)
	settings.register(cmd)
	return cmd
}

func printLeftovers(cmd *cobra.Command, report repair.GCReport, deleting, asJSON bool) error {
	out := cmd.OutOrStdout()
	if asJSON {
		return printJSON(out, report)
	}
	table := newColumns(out)
	var count, bytes int64
	for i, l := range report.Leftovers {
		if i == 0 {
			table.row("KEY", "KIND", "OBJECTS", "UPLOADS", "SIZE", "TOUCHED")
		}
		table.row(l.Key, strings.ReplaceAll(l.Kind, "_", " "), l.Objects, l.Uploads, humanBytes(l.Bytes), humanTime(l.TouchedMs))
		if l.Removed || !deleting {
			count, bytes = count+1, bytes+l.Bytes
		}
	}
	summary := fmt.Sprintf("Found %s, %s, which --delete removes.", counted(count, "leftover"), humanBytes(bytes))
	if len(report.Leftovers) == 0 {
		summary = "Found no leftovers."
	} else if deleting {
		summary = fmt.Sprintf("Removed %s, %s.", counted(count, "leftover"), humanBytes(bytes))
	}
	if n := len(report.Recent); n > 0 {
		summary += fmt.Sprintf(" Too recent to tell from work in progress: %d.", n)
	}
	err := errors.Join(table.Flush(), printLine(out, "%s", summary))
	for _, t := range report.Orphans {
		outcome := "--delete-orphans removes it after the grace period"
		if t.Removed {
			outcome = "it has been removed"
		}
		err = errors.Join(err, printLine(out, "Kafka has deleted %s (%s), whose history takes %s: %s.",
			t.Name, t.ID, humanBytes(t.StoredBytes), outcome))
	}
	return err
}
