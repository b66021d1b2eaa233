package fs

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tiercel/tiercel/store"
)

func open(t *testing.T, dir string) *Bucket {
	b, err := Open(dir)
	require.NoError(t, err)
	return b
}

func putOf(key, text string) store.PutRequest {
	return store.PutRequest{
		Key: key, Body: io.NewSectionReader(strings.NewReader(text), 0, int64(len(text))), IfAbsent: true,
		CRC32C: crc32.Checksum([]byte(text), crc32.MakeTable(crc32.Castagnoli)),
	}
}

func names(t *testing.T, dir string) (found []string) {
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	for _, entry := range entries {
		found = append(found, entry.Name())
	}
	return found
}

func TestLinksDoNotLeadOutside(t *testing.T) {
	dir, outside := t.TempDir(), t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(outside, "file"), []byte("private"), 0o600))
	require.NoError(t, os.Symlink(outside, filepath.Join(dir, "link")))
	b := open(t, dir)

	_, err := b.Get(t.Context(), store.GetRequest{Key: "link/file"})
	require.Error(t, err)
	require.NotErrorIs(t, err, store.ErrNotFound)
	_, err = b.List(t.Context(), store.ListRequest{})
	require.Error(t, err)
	require.Error(t, b.Put(t.Context(), putOf("link/new", "x")))
	require.Error(t, b.Delete(t.Context(), store.DeleteRequest{Key: "link/file"}))
	require.ErrorContains(t, b.Put(t.Context(), putOf(stagingDir+"/x", "x")), "reserved")
	_, err = b.ListParts(t.Context(), store.ListPartsRequest{Upload: store.Upload{Key: "k", ID: "../link"}})
	require.ErrorIs(t, err, store.ErrNoUpload)
	require.Equal(t, []string{"file"}, names(t, outside))
}

func TestDirectoryThatHasGoneIsNotAnEmptyBucket(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new", "remote")
	b := open(t, dir)
	require.Empty(t, names(t, dir))
	require.NoError(t, os.Remove(dir))
	_, err := b.Get(t.Context(), store.GetRequest{Key: "key"})
	require.ErrorIs(t, err, store.ErrNoBucket)
	_, err = b.List(t.Context(), store.ListRequest{})
	require.ErrorIs(t, err, store.ErrNoBucket)
	require.ErrorIs(t, b.Put(t.Context(), putOf("key", "x")), store.ErrNoBucket)
}

func TestKeyThatIsAPrefixIsNotReportedAsTaken(t *testing.T) {
	b := open(t, t.TempDir())
	require.NoError(t, b.Put(t.Context(), putOf("a/b", "x")))
	for _, key := range []string{"a", "a/b/c", "a/b/c/d"} {
		err := b.Put(t.Context(), putOf(key, "x"))
		require.Error(t, err)
		require.NotErrorIs(t, err, store.ErrExists)
	}
}

func TestEmptyDirectoriesGoWhileOthersWrite(t *testing.T) {
	dir := t.TempDir()
	var writers errgroup.Group
	for i := range 4 {
		b, key := open(t, dir), fmt.Sprintf("a/b/c/%d", i)
		writers.Go(func() (err error) {
			for round := 0; round < 100 && err == nil; round++ {
				_, listErr := b.List(t.Context(), store.ListRequest{Shallow: round%2 == 0})
				err = errors.Join(listErr, b.Put(t.Context(), putOf(key, "x")), b.Delete(t.Context(), store.DeleteRequest{Key: key}))
			}
			return err
		})
	}
	require.NoError(t, writers.Wait())
	require.Equal(t, []string{stagingDir}, names(t, dir))
	require.Empty(t, names(t, filepath.Join(dir, stagingDir)))

	// As a crash would leave them.
	require.NoError(t, os.MkdirAll(filepath.Join(dir, "a", "b"), 0o700))
	page, err := open(t, dir).List(t.Context(), store.ListRequest{Shallow: true})
	require.NoError(t, err)
	require.Zero(t, page)
}

func TestPartDamagedOnDiskIsNotJoined(t *testing.T) {
	dir := t.TempDir()
	b, put := open(t, dir), putOf("key", "data")
	upload, err := b.CreateUpload(t.Context(), store.CreateUploadRequest{Key: "key"})
	require.NoError(t, err)
	part, err := b.UploadPart(t.Context(), store.UploadPartRequest{Upload: upload, Number: 1, Body: put.Body, CRC32C: put.CRC32C})
	require.NoError(t, err)
	file := filepath.Join(dir, stagingDir, upload.ID, "1")
	stored, err := os.ReadFile(file)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(file, bytes.Replace(stored, []byte("data"), []byte("dat4"), 1), 0o600))
	require.ErrorIs(t, b.CompleteUpload(t.Context(), store.CompleteUploadRequest{Upload: upload, Parts: []store.Part{part}}), store.ErrInvalidPart)
	require.NoFileExists(t, filepath.Join(dir, "key"))
}

func TestFullDiskIsNamed(t *testing.T) {
	require.ErrorIs(t, classify(&os.PathError{Op: "write", Err: syscall.ENOSPC}), store.ErrFull)
}

// hangingSource stops its process in the middle of a write.
type hangingSource struct{}

func (hangingSource) ReadAt(p []byte, position int64) (int, error) {
	if position > 0 {
		fmt.Println("midway")
		time.Sleep(time.Minute)
	}
	return len(p), nil
}

func TestKilledWriterLeavesNothing(t *testing.T) {
	const variable = "TIERCEL_TEST_WRITER_DIR"
	if dir := os.Getenv(variable); dir != "" {
		_ = open(t, dir).Put(t.Context(), store.PutRequest{Key: "half", Body: io.NewSectionReader(hangingSource{}, 0, 1<<20)})
		return
	}
	dir := t.TempDir()
	writer := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	writer.Env = append(os.Environ(), variable+"="+dir)
	output, err := writer.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, writer.Start())
	line, err := bufio.NewReader(output).ReadString('\n')
	require.NoError(t, err)
	require.Equal(t, "midway\n", line)

	require.NoError(t, open(t, dir).Put(t.Context(), putOf("a", "x")))
	require.Len(t, names(t, filepath.Join(dir, stagingDir)), 1, "a live writer's file must stay")
	require.NoError(t, writer.Process.Kill())
	require.Error(t, writer.Wait())
	require.NoError(t, open(t, dir).Put(t.Context(), putOf("b", "x")))
	require.Empty(t, names(t, filepath.Join(dir, stagingDir)))
	require.Equal(t, []string{stagingDir, "a", "b"}, names(t, dir))
}
