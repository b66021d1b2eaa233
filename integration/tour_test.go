package integration

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
)

// awaitTiering is run after each of the README's blocks, where a person would pause. If a sidecar is running, it
// waits until that answers and has nothing left to copy.
const awaitTiering = `until [ -z "$(jobs -r)" ] || tiercel status 2>/dev/null | grep -qE 'up to date|no log is hosted'
do sleep 0.1; done
`

func TestTheTourInTheReadme(t *testing.T) {
	t.Parallel()
	readme, err := os.ReadFile(filepath.Join(testenv.ModuleDir(), "README.md"))
	require.NoError(t, err)
	script := "set -euo pipefail\n"
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllSubmatch(readme, -1) {
		script += string(block[1]) + awaitTiering
	}
	// Other ports stand in for the usual ones, on which a real sidecar or broker may be running.
	address := testenv.ReserveAddress(t)
	script = strings.ReplaceAll(script, "127.0.0.1:9092", testenv.ReserveAddress(t))

	s3, bin := testenv.MinIO(t), t.TempDir()
	require.NoError(t, os.Symlink(testenv.Binary(t), filepath.Join(bin, "tiercel")))
	require.NoError(t, os.Symlink(testenv.Tool(t, "kcat", "kafkacat"), filepath.Join(bin, "kcat")))
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	shell := exec.CommandContext(ctx, "bash", "-c", script)
	shell.Dir, shell.WaitDelay, shell.SysProcAttr = t.TempDir(), time.Second, &syscall.SysProcAttr{Setpgid: true}
	shell.Env = append(append(os.Environ(), s3.Env()...), "PATH="+bin+":"+os.Getenv("PATH"),
		"TIERCEL_LISTEN="+address, "TIERCEL_SERVER="+address, "BUCKET="+s3.Bucket, "ENDPOINT="+s3.Endpoint)
	output, err := shell.CombinedOutput()
	if err != nil {
		_ = syscall.Kill(-shell.Process.Pid, syscall.SIGKILL)
	}
	require.NoError(t, err, "%s", output)
	for _, want := range []string{
		"shares the local disk", "starts at offset 3", "\none\ntwo\nthree\n", "s3://" + s3.Bucket + "/tour", "20000\n",
	} {
		assert.Contains(t, string(output), want)
	}
	assert.Equal(t, 1+2, strings.Count(string(output), "COPY_SEGMENT_FINISHED"), "%s", output)
}
