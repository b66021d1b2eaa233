package testenv

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"
)

// LargeDir returns a fresh directory that is removed after the test. The test is skipped under -short, and is Missing
// if the disk has less than needBytes free. TIERCEL_TEST_DIR chooses the disk.
func LargeDir(t testing.TB, needBytes int64) string {
	t.Helper()
	if testing.Short() {
		t.Skip("large test: run without -short")
	}
	dir, remove, err := scratchDir()
	must(t, err)
	t.Cleanup(remove)
	var disk unix.Statfs_t
	must(t, unix.Statfs(dir, &disk))
	if free := disk.Bavail * uint64(disk.Bsize); free < uint64(needBytes) {
		Missing(t, fmt.Sprintf("%s free in %s, which has %s (set TIERCEL_TEST_DIR)",
			humanize.IBytes(uint64(needBytes)), filepath.Dir(dir), humanize.IBytes(free)))
	}
	return dir
}

// scratchDir makes a directory on a disk, never in memory. It lasts until remove is called or this process ends.
func scratchDir() (dir string, remove func(), err error) {
	const tmpfs, ramfs = 0x01021994, 0x858458f6
	for _, parent := range []string{os.Getenv("TIERCEL_TEST_DIR"), os.TempDir(), "/var/tmp", ModuleDir()} {
		var disk unix.Statfs_t
		if unix.Statfs(parent, &disk) != nil || disk.Type == tmpfs || disk.Type == ramfs {
			continue
		}
		if parent, err = filepath.Abs(parent); err != nil {
			continue
		}
		if dir, err = os.MkdirTemp(parent, "tiercel-test-"); err != nil {
			continue
		}
		// The first removal can fail if a server that is being killed still writes there.
		remover, err := atExit(nil, "sh", "-c", `rm -rf "$0" || { sleep 2; rm -rf "$0"; }`, dir)
		if err != nil {
			return "", nil, errors.Join(err, os.Remove(dir))
		}
		return dir, remover.stop, nil
	}
	return "", nil, errors.Join(errors.New("no writable directory on disk: set TIERCEL_TEST_DIR"), err)
}
