package store_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"hash/crc32"
	"io"
	mathrand "math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/fs"
	"github.com/tiercel/tiercel/store/minio"
	"github.com/tiercel/tiercel/store/s3"
)

var s3Drivers = map[string]func(context.Context, store.S3Config) (store.Bucket, error){"aws": s3.Open, "minio": minio.Open}

// A site makes an empty place for objects. Each call of open gives a new handle
// on that place, as another process would have.
type site func(t *testing.T) (open func() store.Bucket)

func directory(t *testing.T) func() store.Bucket {
	dir := t.TempDir()
	return func() store.Bucket {
		b, err := fs.Open(dir)
		require.NoError(t, err)
		return b
	}
}

func onEachS3Driver(t *testing.T, server testenv.S3, suite func(*testing.T, site)) {
	server.Setenv(t)
	for name, open := range s3Drivers {
		t.Run(name, func(t *testing.T) {
			suite(t, func(t *testing.T) func() store.Bucket {
				config := store.S3Config{Bucket: server.Bucket, Prefix: "cluster/" + rand.Text(), Endpoint: server.Endpoint}
				return func() store.Bucket {
					b, err := open(t.Context(), config)
					require.NoError(t, err)
					t.Cleanup(func() { b.(io.Closer).Close() })
					return b
				}
			})
		})
	}
}

func TestConformanceOnFiles(t *testing.T) { conformance(t, directory) }

func TestLargeListingsOnFiles(t *testing.T) {
	if testing.Short() {
		t.Skip("large test: run without -short")
	}
	paging(t, directory)
}

func TestConformanceOnMinIO(t *testing.T) { onEachS3Driver(t, testenv.MinIO(t), conformance) }

func TestLargeListingsOnMinIO(t *testing.T) {
	if testing.Short() {
		t.Skip("large test: run without -short")
	}
	onEachS3Driver(t, testenv.MinIO(t), paging)
}

func TestConformanceOnSeaweedFS(t *testing.T) {
	if os.Getenv("TIERCEL_TEST_SEAWEEDFS") != "1" {
		t.Skip("set TIERCEL_TEST_SEAWEEDFS=1, as make test-seaweedfs does")
	}
	onEachS3Driver(t, testenv.SeaweedFS(t).S3, func(t *testing.T, s site) {
		conformance(t, s)
		paging(t, s)
	})
}

func onSeaweedFS(t *testing.T) bool { return strings.Contains(t.Name(), "SeaweedFS") }

func random(seed byte, size int64) []byte {
	data := make([]byte, size)
	_, _ = mathrand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func crc(data []byte) uint32 { return crc32.Checksum(data, castagnoli) }

func section(data []byte) *io.SectionReader {
	return io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data)))
}

func putOf(key string, data []byte) store.PutRequest {
	return store.PutRequest{Key: key, Body: section(data), CRC32C: crc(data)}
}

func partOf(upload store.Upload, number int, data []byte) store.UploadPartRequest {
	return store.UploadPartRequest{Upload: upload, Number: number, Body: section(data), CRC32C: crc(data)}
}

// handle has the calls that a test expects to succeed.
type handle struct {
	store.Bucket
	t *testing.T
}

func (h handle) put(key string, data []byte) {
	h.t.Helper()
	require.NoError(h.t, h.Put(h.t.Context(), putOf(key, data)))
}

func (h handle) read(key string, offset, length int64) ([]byte, error) {
	body, err := h.Get(h.t.Context(), store.GetRequest{Key: key, Offset: offset, Length: length})
	if err != nil {
		return nil, err
	}
	defer body.Close()
	return io.ReadAll(body)
}

func (h handle) holds(key string, want []byte) {
	h.t.Helper()
	got, err := h.read(key, 0, 0)
	require.NoError(h.t, err)
	require.True(h.t, bytes.Equal(want, got), "%q holds %d bytes that are not the %d written", key, len(got), len(want))
}

func (h handle) lacks(key string) {
	h.t.Helper()
	_, err := h.read(key, 0, 0)
	require.ErrorIs(h.t, err, store.ErrNotFound)
}

func (h handle) list(prefix string, shallow bool) (keys, prefixes []string) {
	h.t.Helper()
	for req := (store.ListRequest{Prefix: prefix, Shallow: shallow}); ; {
		page, err := h.List(h.t.Context(), req)
		require.NoError(h.t, err)
		require.LessOrEqual(h.t, len(page.Objects)+len(page.Prefixes), 1000)
		for _, object := range page.Objects {
			keys = append(keys, object.Key)
		}
		prefixes = append(prefixes, page.Prefixes...)
		if req.Token = page.Next; req.Token == "" {
			return keys, prefixes
		}
	}
}

func (h handle) start(key string) store.Upload {
	h.t.Helper()
	upload, err := h.CreateUpload(h.t.Context(), store.CreateUploadRequest{Key: key})
	require.NoError(h.t, err)
	return upload
}

func (h handle) part(upload store.Upload, number int, data []byte) store.Part {
	h.t.Helper()
	part, err := h.UploadPart(h.t.Context(), partOf(upload, number, data))
	require.NoError(h.t, err)
	return part
}

func (h handle) complete(upload store.Upload, parts ...store.Part) error {
	return h.CompleteUpload(h.t.Context(), store.CompleteUploadRequest{Upload: upload, Parts: parts, IfAbsent: true})
}

func (h handle) uploadIDs(key string) (ids []string) {
	h.t.Helper()
	uploads, err := h.ListUploads(h.t.Context(), store.ListUploadsRequest{Key: key})
	require.NoError(h.t, err)
	for _, upload := range uploads {
		ids = append(ids, upload.ID)
	}
	return ids
}
