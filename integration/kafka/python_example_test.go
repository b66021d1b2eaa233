package kafka_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
)

func TestClientsInPythonFetchAsTheManualSays(t *testing.T) {
	if testing.Short() {
		t.Skip("needs what scripts/clients.sh installs: run without -short")
	}
	root, dir := testenv.ModuleDir(), t.TempDir()
	python := filepath.Join(root, ".tools", "clients", "python", "bin", "python")
	if _, err := os.Stat(python); err != nil {
		testenv.Missing(t, "grpcio-tools, which scripts/clients.sh installs")
	}
	s := newSidecar(t, newBucket(t), "sidecar")
	s.start()
	produce := s.client("produce", "--topic", "t")
	produce.Stdin = strings.NewReader("one\ntwo\n")
	output(t, produce)

	manual, err := os.ReadFile(filepath.Join(root, "docs", "api.md"))
	require.NoError(t, err)
	require.NoError(t, os.Symlink(filepath.Join(root, "proto"), filepath.Join(dir, "proto")))
	generate := exec.Command("sh", "-c", python+regexp.MustCompile("`python( -m grpc_tools.*)`").FindStringSubmatch(string(manual))[1])
	example := exec.Command(python, "-c", regexp.MustCompile("(?s)```python\n(.*?)```").FindStringSubmatch(string(manual))[1], s.address, "t")
	generate.Dir, example.Dir = dir, dir
	output(t, generate)
	require.Equal(t, "0 b'one'\n1 b'two'\n", output(t, example))
}
