package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/downgrade"
	"github.com/tiercel/tiercel/localog"
)

func newDowngradeCommand() *cobra.Command {
	var (
		check    bool
		settings settingsFlags
	)
	cmd := &cobra.Command{
		Use:   "downgrade [--check] DIR",
		Short: "Split segments past 2 GiB, so that Kafka opens the directory",
		Long: `DIR is a partition directory, or a log directory of them. Stop the sidecar first.

Splitting needs about 2 GiB of free space. If it is interrupted, run it again.
Settings that Kafka would refuse are listed, and left for you to change.`,
		Example: `  tiercel downgrade --check --config tiercel.properties /var/lib/tiercel/logs
  tiercel downgrade /var/lib/tiercel/logs/events-0`,
		Args: oneArgument("directory"),
		RunE: func(cmd *cobra.Command, args []string) error {
			dirs, err := downgrade.Partitions(args[0])
			if err != nil {
				return err
			}
			blockers, settingsErr := downgrade.SettingBlockers(downgradeSources(settings, dirs[0]))
			if check {
				return errors.Join(checkDowngrade(cmd, dirs, blockers, settingsErr == nil), settingsErr)
			}
			for _, dir := range dirs {
				if err := downgradePartition(cmd, dir); err != nil {
					return err
				}
			}
			for _, b := range blockers {
				note(cmd, "still to change: %s: %s", b.Path, b.Reason)
			}
			return settingsErr
		},
	}
	cmd.Flags().BoolVar(&check, "check", false, "change nothing: list what blocks a rollback, and fail if anything does")
	settings.register(cmd)
	return cmd
}

// downgradeSources says where to read settings. Without --config, a log directory named "logs" is assumed to be inside
// data.dir, as it is by default, so that the settings altered at run time are found.
func downgradeSources(settings settingsFlags, partitionDir string) config.Sources {
	sources := config.Sources{File: settings.file, Environ: os.Environ(), Set: settings.set}
	absolute, err := filepath.Abs(partitionDir)
	if logDir := filepath.Dir(absolute); err == nil && filepath.Base(logDir) == "logs" && settings.file == "" {
		sources.Environ = slices.Insert(sources.Environ, 0, "TIERCEL_DATA_DIR="+filepath.Dir(logDir))
	}
	return sources
}

func checkDowngrade(cmd *cobra.Command, dirs []string, ofSettings []localog.Blocker, complete bool) error {
	var blockers []localog.Blocker
	for _, dir := range dirs {
		found, err := localog.DowngradeBlockers(dir)
		if err != nil {
			return err
		}
		blockers = append(blockers, found...)
	}
	for _, b := range slices.Concat(blockers, ofSettings) {
		if err := printLine(cmd.OutOrStdout(), "%s: %s", b.Path, b.Reason); err != nil {
			return err
		}
	}
	if len(blockers)+len(ofSettings) > 0 {
		return fmt.Errorf("a rollback is blocked by %s and %s", counted(int64(len(blockers)), "file"), counted(int64(len(ofSettings)), "setting"))
	}
	if !complete {
		return nil
	}
	return printLine(cmd.OutOrStdout(), "Nothing blocks a rollback of %s.", counted(int64(len(dirs)), "partition"))
}

func downgradePartition(cmd *cobra.Command, dir string) error {
	bar := newProgress(cmd, printable(filepath.Base(dir)), -1)
	var moved int64
	err := localog.Downgrade(cmd.Context(), dir, localog.DowngradeOptions{Progress: func(done, total int64) {
		if moved == 0 {
			bar.ChangeMax64(total)
		}
		moved = total
		_ = bar.Set64(done)
	}})
	_ = bar.Clear()
	_ = bar.Close()
	if err != nil {
		return err
	}
	return printLine(cmd.OutOrStdout(), "%s: ready for Kafka, %s moved", dir, humanBytes(moved))
}
