package testenv

import (
	"errors"
	"os"
	"path/filepath"
	"sync"
	"testing"
)

// releasedCommit is the newest release. Its sidecars may share a bucket with the current ones.
const releasedCommit = "4bd899f85d9e4b61e4b60974dd442297808dc1f1"

var errNoReleasedCommit = errors.New("the released commit is not in this clone")

// Binary returns the path of the tiercel program. That is TIERCEL_TEST_BINARY if it is set. Otherwise the program
// is built once for this test process.
func Binary(t testing.TB) string {
	t.Helper()
	binary, err := currentBinary()
	must(t, err)
	return binary
}

// ReleasedBinary returns the path of the newest release's tiercel program, which it builds from the git history.
// A shallow clone or a source archive lacks that commit, and then the test is skipped, even in CI.
func ReleasedBinary(t testing.TB) string {
	t.Helper()
	binary, err := releasedBinary()
	if errors.Is(err, errNoReleasedCommit) {
		Skip(t, "git, and a clone with the released commit "+releasedCommit+" (git fetch --unshallow)")
	}
	must(t, err)
	return binary
}

var currentBinary = sync.OnceValues(func() (string, error) {
	if binary := os.Getenv("TIERCEL_TEST_BINARY"); binary != "" {
		return filepath.Abs(binary)
	}
	return build(ModuleDir())
})

var releasedBinary = sync.OnceValues(func() (string, error) {
	if run(ModuleDir(), nil, "git", "cat-file", "-e", releasedCommit+"^{commit}") != nil {
		return "", errNoReleasedCommit
	}
	source, remove, err := scratchDir()
	if err != nil {
		return "", err
	}
	defer remove()
	archive := filepath.Join(source, "source.tar")
	if err := run(ModuleDir(), nil, "git", "archive", "--output", archive, releasedCommit); err != nil {
		return "", err
	}
	if err := run(source, nil, "tar", "-xf", archive); err != nil {
		return "", err
	}
	return build(source)
})

// build makes a static program without the race detector, as a release does.
func build(moduleDir string) (string, error) {
	dir, _, err := scratchDir()
	if err != nil {
		return "", err
	}
	binary := filepath.Join(dir, "tiercel")
	return binary, run(moduleDir, []string{"CGO_ENABLED=0"},
		"go", "build", "-race=false", "-buildvcs=false", "-o", binary, "./cmd/tiercel")
}
