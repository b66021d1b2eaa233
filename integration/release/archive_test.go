package release_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"
)

// pack writes a directory to a .tar.zst file, in which gigabytes of zeros take a few hundred kilobytes.
func pack(t *testing.T, dir, archive string) {
	var packed bytes.Buffer
	compressor, err := zstd.NewWriter(&packed, zstd.WithEncoderLevel(zstd.SpeedBetterCompression))
	require.NoError(t, err)
	files := tar.NewWriter(compressor)
	require.NoError(t, files.AddFS(os.DirFS(dir)))
	require.NoError(t, errors.Join(files.Close(), compressor.Close()))
	require.NoError(t, os.WriteFile(archive, packed.Bytes(), 0o600))
}

// unpack extracts what pack wrote into a new directory. The files are sparse, so they take little disk.
func unpack(t *testing.T, archive string) (dir string) {
	dir = t.TempDir()
	decompressor, err := zstd.NewReader(bytes.NewReader(readFile(t, archive)))
	require.NoError(t, err)
	defer decompressor.Close()
	for files := tar.NewReader(decompressor); ; {
		header, err := files.Next()
		if errors.Is(err, io.EOF) {
			return dir
		}
		require.NoError(t, err)
		path := filepath.Join(dir, header.Name)
		if header.Typeflag == tar.TypeDir {
			require.NoError(t, os.MkdirAll(path, 0o750))
			continue
		}
		file, err := os.Create(path)
		require.NoError(t, err)
		_, err = io.Copy(sparseWriter{file}, files)
		require.NoError(t, errors.Join(err, file.Truncate(header.Size), file.Close()))
	}
}

// sparseWriter seeks past a write that holds only zeros. The caller sets the file's final size.
type sparseWriter struct{ file *os.File }

func (w sparseWriter) Write(data []byte) (int, error) {
	if bytes.Count(data, []byte{0}) < len(data) {
		return w.file.Write(data)
	}
	_, err := w.file.Seek(int64(len(data)), io.SeekCurrent)
	return len(data), err
}
