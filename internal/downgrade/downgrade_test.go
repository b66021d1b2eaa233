package downgrade

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/localog"
)

func TestPartitionsTakesAPartitionOrALogDirectory(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{"a-0", "b-c-12", "a-1.0123-delete"} {
		l, err := localog.Open(filepath.Join(dir, name), localog.Options{})
		require.NoError(t, err)
		require.NoError(t, l.Close())
	}
	require.NoError(t, os.WriteFile(filepath.Join(dir, "server.log"), nil, 0o600))

	found, err := Partitions(dir)
	require.NoError(t, err)
	require.Equal(t, []string{dir + "/a-0", dir + "/b-c-12"}, found)
	found, err = Partitions(dir + "/a-0")
	require.NoError(t, err)
	require.Equal(t, []string{dir + "/a-0"}, found)
	_, err = Partitions(t.TempDir())
	require.ErrorContains(t, err, "holds no segments")
}

func TestSettingBlockersCoverEverySource(t *testing.T) {
	t.Chdir(t.TempDir())
	text := "\ufefflog.segment.bytes=1\r\nlog.segment.bytes : 4294967296\r\nlog.retention.bytes=8589934592\r\nmessage.max.bytes=2MiB\r\nlog.local.retention.bytes=-2\r\n"
	require.NoError(t, os.WriteFile("server.properties", []byte(text), 0o600))
	sources := config.Sources{File: "server.properties", Set: []string{"fetch.max.bytes=2147483648"}}
	static, err := config.Load(sources)
	require.NoError(t, err)
	require.NoError(t, os.MkdirAll(static.Config().DataDir, 0o700))
	live, err := config.OpenLive(static)
	require.NoError(t, err)
	for topic, size := range map[string]string{"large": "16GiB", "small": "2147483647"} {
		_, err = live.Alter(topic, map[string]string{"segment.bytes": size}, nil, false)
		require.NoError(t, err)
	}

	blockers, err := SettingBlockers(sources)
	require.NoError(t, err)
	require.Equal(t, []localog.Blocker{
		{Path: "server.properties:2", Reason: "log.segment.bytes=4294967296 is above Kafka's limit of 2147483647"},
		{Path: "server.properties:4", Reason: "message.max.bytes=2MiB is not a plain number, which Kafka needs: write 2097152"},
		{Path: "settings", Reason: "fetch.max.bytes=2147483648 is above Kafka's limit of 2147483647"},
		{Path: "settings of topic large", Reason: "segment.bytes=17179869184 is above Kafka's limit of 2147483647"},
	}, blockers)
}

func TestDefaultSettingsBlockNothing(t *testing.T) {
	t.Chdir(t.TempDir())
	blockers, err := SettingBlockers(config.Sources{})
	require.NoError(t, err)
	require.Empty(t, blockers)
}
