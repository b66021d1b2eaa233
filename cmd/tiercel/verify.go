package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/repair"
)

func newVerifyCommand() *cobra.Command {
	var (
		settings     settingsFlags
		filter       filterFlags
		deep, asJSON bool
	)
	cmd := &cobra.Command{
		Use:   "verify",
		Short: "Check the store for damage",
		Long: `Checks manifests, the sizes of objects, the states and tails of hosted logs, and
that no offsets are missing. It fails if anything is damaged or could not be checked.
It never writes, and may run beside sidecars. Only --deep needs the keyring.`,
		Example: `  tiercel verify --config tiercel.properties
  tiercel verify --set store.url=s3://archive/cluster-1 --topic events --deep`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var report repair.VerifyReport
			err := withStore(cmd, settings, "verifying", func(s *repair.Store, progress repair.Progress) (err error) {
				report, err = s.Verify(cmd.Context(), repair.VerifyOptions{Deep: deep, Topic: filter.topic, Partition: filter.partition, Progress: progress})
				return err
			})
			if err != nil && report.Sound() {
				return err
			}
			err = errors.Join(err, printVerified(cmd, report, deep, asJSON))
			if n := int64(len(report.Damaged)); n > 0 {
				err = errors.Join(err, fmt.Errorf("the store is damaged in %s", counted(n, "place")))
			}
			if n := int64(len(report.Unchecked)); n > 0 {
				err = errors.Join(err, fmt.Errorf("%s could not be made", counted(n, "check")))
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&deep, "deep", false, "also read and check every byte")
	filter.register(cmd)
	addJSONFlag(cmd, &asJSON)
	settings.register(cmd)
	return cmd
}

func printVerified(cmd *cobra.Command, report repair.VerifyReport, deep, asJSON bool) (err error) {
	out := cmd.OutOrStdout()
	if asJSON {
		return printJSON(out, report)
	} else if report.ClusterNote != "" {
		note(cmd, "%s", report.ClusterNote)
	}
	for _, f := range report.Damaged {
		err = errors.Join(err, printLine(out, "damaged: %s", f.Message))
	}
	for _, f := range report.Unchecked {
		err = errors.Join(err, printLine(out, "not checked: %s: %s", f.Key, f.Message))
	}
	if !report.Sound() {
		return err
	}
	how := "; --deep reads their data too"
	if deep {
		how = ", every byte read"
	}
	return printLine(out, "No damage in %s of %s, %s%s.", counted(report.Segments, "segment"), counted(report.Partitions, "partition"), humanBytes(report.Bytes), how)
}

// withStore opens the store from the same settings as serve, and runs work on it. work gets a nil Progress unless
// stderr is a terminal. The progress bar is cleared before withStore returns.
func withStore(cmd *cobra.Command, settings settingsFlags, title string, work func(*repair.Store, repair.Progress) error) error {
	static, err := config.Load(config.Sources{File: settings.file, Environ: os.Environ(), Set: settings.set})
	if err != nil {
		return err
	}
	for _, warning := range static.Warnings() {
		note(cmd, "%s", warning)
	}
	s, err := repair.Open(cmd.Context(), static.Config())
	if err != nil {
		return err
	}
	defer s.Close()
	if !isTerminal(cmd.ErrOrStderr()) {
		return work(s, nil)
	}
	bar, shown := newProgress(cmd, title, -1), int64(-1)
	defer bar.Close()
	defer bar.Clear() //nolint:errcheck // The result matters, and the bar does not.
	return work(s, func(done, total int64) {
		if total > 0 && total != shown {
			bar.ChangeMax64(total)
			shown = total
		}
		_ = bar.Set64(done)
	})
}
