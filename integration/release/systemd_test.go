package release_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/testenv"
)

// loadSettings reads a properties file and an environment as serve does, and fails the test on any warning.
func loadSettings(t *testing.T, properties string, environ ...string) config.Config {
	path := filepath.Join(t.TempDir(), "tiercel.properties")
	require.NoError(t, os.WriteFile(path, []byte(properties), 0o600))
	static, err := config.Load(config.Sources{File: path, Environ: environ})
	require.NoError(t, err)
	require.Empty(t, static.Warnings())
	return static.Config()
}

func TestSystemdUnitFitsItsSettings(t *testing.T) {
	unit := checkedIn(t, "deploy/systemd/tiercel.service")
	settings := loadSettings(t, checkedIn(t, "deploy/systemd/tiercel.properties"))
	require.Contains(t, unit, "\nStateDirectory="+strings.TrimPrefix(settings.DataDir, "/var/lib/")+"\n")
	stopSeconds, err := strconv.Atoi(captures(`(?m)^TimeoutStopSec=(\d+)$`, unit)[0])
	require.NoError(t, err)
	require.Greater(t, time.Duration(stopSeconds)*time.Second, settings.ShutdownTimeout)
	for _, root := range settings.SegmentRoots {
		require.NotRegexp(t, `^(/var)?/tmp/`, root, "PrivateTmp hides it")
	}
}

func TestSystemdAcceptsTheUnit(t *testing.T) {
	t.Parallel()
	if _, err := exec.LookPath("systemd-analyze"); err != nil {
		testenv.Skip(t, "systemd-analyze on PATH")
	}
	// The lines that a user may uncomment are checked too.
	unit := strings.NewReplacer("/usr/local/bin/tiercel", testenv.Binary(t), "\n# ", "\n# ", "\n#", "\n").
		Replace(checkedIn(t, "deploy/systemd/tiercel.service"))
	complaints := func(unit string) []string {
		path := filepath.Join(t.TempDir(), "tiercel.service")
		require.NoError(t, os.WriteFile(path, []byte(unit), 0o600))
		output, err := exec.CommandContext(t.Context(), "systemd-analyze", "verify", path).CombinedOutput()
		require.NoError(t, err, "%s", output)
		// An unknown key does not change the exit status, and the output may also be about the machine's own units.
		return captures(`(tiercel\.service.*)`, string(output))
	}
	require.Empty(t, complaints(unit))
	require.NotEmpty(t, complaints(strings.Replace(unit, "ProtectSystem=", "ProtectSystems=", 1)))
}
