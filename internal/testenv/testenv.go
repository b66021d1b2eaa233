// Package testenv gives tests the real things that they run against: MinIO,
// the built binary, room on disk, and a proxy that makes a store misbehave.
//
// Every function may be called from parallel tests. Whatever it starts listens
// on loopback only, and is stopped when the test process ends, even by kill -9.
package testenv

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/tiercel/tiercel/internal/testenv/testskip"
)

// Missing skips a test that needs something which is not installed, as Skip does. With CI=true it fails the test.
func Missing(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatalf("CI must run every test, and this one needs %s", what)
	}
	Skip(t, what)
}

// Skip skips a test, and adds what it needs to the file named by TIERCEL_TEST_SKIPS, which make test prints. It is
// for things that CI cannot install, such as a privilege, so it never fails the test.
func Skip(t testing.TB, what string) {
	t.Helper()
	testskip.Skip(t, what)
}

// ModuleDir returns the directory that holds go.mod.
func ModuleDir() string { return moduleDir }

// moduleDir is found at start-up, before any test can change the working directory.
var moduleDir = func() string {
	if _, file, _, _ := runtime.Caller(0); filepath.IsAbs(file) {
		return filepath.Join(file, "..", "..", "..")
	}
	dir, _ := os.Getwd()
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			break
		}
	}
	return dir
}()

func run(dir string, env []string, command ...string) error {
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), env...)
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", strings.Join(command, " "), err, output)
	}
	return nil
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
