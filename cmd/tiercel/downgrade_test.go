package main

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/localog"
)

func runOffline(t *testing.T, cmd *cobra.Command, args ...string) (output string, err error) {
	var out bytes.Buffer
	cmd.SetOut(&out)
	cmd.SetErr(&out)
	cmd.SetArgs(append([]string{}, args...))
	cmd.SilenceUsage, cmd.SilenceErrors = true, true
	err = cmd.ExecuteContext(t.Context())
	return out.String(), err
}

func TestDowngradeCheckNamesSegmentsAndAlteredSettings(t *testing.T) {
	dataDir := t.TempDir()
	logs := filepath.Join(dataDir, "logs")
	l, err := localog.Open(filepath.Join(logs, "events-0"), localog.Options{})
	require.NoError(t, err)
	out, err := runOffline(t, newDowngradeCommand(), "--check", logs)
	require.NoError(t, err)
	require.Equal(t, "Nothing blocks a rollback of 1 partition.\n", out)
	_, err = runOffline(t, newDowngradeCommand(), logs)
	require.ErrorIs(t, err, localog.ErrLocked)
	require.NoError(t, l.Close())

	static, err := config.Load(config.Sources{Set: []string{"data.dir=" + dataDir}})
	require.NoError(t, err)
	live, err := config.OpenLive(static)
	require.NoError(t, err)
	_, err = live.Alter("events", map[string]string{"segment.bytes": "4GiB"}, nil, false)
	require.NoError(t, err)
	out, err = runOffline(t, newDowngradeCommand(), l.Dir())
	require.NoError(t, err)
	require.Contains(t, out, "events-0: ready for Kafka, 0 B moved\n")
	require.Contains(t, out, "still to change: settings of topic events: segment.bytes=4294967296")

	require.NoError(t, os.Truncate(l.Segments()[0].LogPath, 1<<31))
	out, err = runOffline(t, newDowngradeCommand(), "--check", l.Dir())
	require.EqualError(t, err, "a rollback is blocked by 1 file and 1 setting")
	require.Contains(t, out, "00000000000000000000.log: 2147483648 bytes, above Kafka's limit of 2147483647\n")
}
