package storeclient

import (
	"bytes"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/store"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type (
	request = testenv.Request
	fault   = testenv.Fault
)

// rig is a bucket on MinIO, reached through a proxy.
type rig struct {
	store.Bucket
	t       *testing.T
	server  testenv.S3
	proxy   *testenv.Proxy
	options Options
}

func onEachDriver(t *testing.T, test func(*testing.T, *rig)) {
	onServer(t, testenv.MinIO(t), test)
}

func onServer(t *testing.T, server testenv.S3, test func(*testing.T, *rig)) {
	for _, driver := range []string{"aws", "minio"} {
		t.Run(driver, func(t *testing.T) {
			server.Setenv(t)
			r := &rig{t: t, server: server, proxy: testenv.NewProxy(t, server.Endpoint)}
			r.options = Options{URL: "s3://" + server.Bucket + "/" + driver, Endpoint: r.proxy.URL, Driver: driver}
			r.reopen()
			test(t, r)
		})
	}
}

// reopen takes up changes to the options and the environment.
func (r *rig) reopen() {
	r.t.Helper()
	b, err := Open(r.t.Context(), r.options)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { b.(io.Closer).Close() })
	r.Bucket = b
}

// inject makes the next requests of an operation meet these faults, in turn.
func (r *rig) inject(operation string, faults ...fault) {
	r.proxy.Reset()
	r.proxy.SetHook(func(req request) fault {
		if req.Operation == operation && req.Number <= int64(len(faults)) {
			return faults[req.Number-1]
		}
		return fault{}
	})
}

func random(size int64) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func bodyOf(data []byte) (*io.SectionReader, uint32) {
	return io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data))), crc32.Checksum(data, crc32.MakeTable(crc32.Castagnoli))
}

func (r *rig) put(key string, data []byte) error {
	body, crc := bodyOf(data)
	return r.Put(r.t.Context(), store.PutRequest{Key: key, Body: body, CRC32C: crc, IfAbsent: true})
}

func (r *rig) read(key string, offset, length int64) ([]byte, error) {
	body, err := r.Get(r.t.Context(), store.GetRequest{Key: key, Offset: offset, Length: length})
	if err != nil {
		return nil, err
	}
	defer body.Close()
	return io.ReadAll(body)
}

func (r *rig) reads(want []byte, key string, offset, length int64) {
	r.t.Helper()
	got, err := r.read(key, offset, length)
	require.NoError(r.t, err)
	require.True(r.t, bytes.Equal(want, got), "got %d bytes that are not the %d wanted", len(got), len(want))
}

// sendParts does all of an upload but its completion.
func (r *rig) sendParts(key string, data []byte) store.CompleteUploadRequest {
	r.t.Helper()
	upload, err := r.CreateUpload(r.t.Context(), store.CreateUploadRequest{Key: key})
	require.NoError(r.t, err)
	req := store.CompleteUploadRequest{Upload: upload, IfAbsent: true}
	for piece := range slices.Chunk(data, int(store.MinPartBytes)) {
		body, crc := bodyOf(piece)
		part, err := r.UploadPart(r.t.Context(), store.UploadPartRequest{Upload: upload, Number: len(req.Parts) + 1, Body: body, CRC32C: crc})
		require.NoError(r.t, err)
		req.Parts = append(req.Parts, part)
	}
	return req
}

// works writes "small" and "large" under dir, and reads them back.
func (r *rig) works(dir string) {
	r.t.Helper()
	data := random(store.MinPartBytes + 100)
	require.NoError(r.t, r.put(dir+"/small", data[:5000]))
	complete := r.sendParts(dir+"/large", data)
	listed, err := r.ListParts(r.t.Context(), store.ListPartsRequest{Upload: complete.Upload})
	require.NoError(r.t, err)
	require.Len(r.t, listed, 2)
	for i, part := range complete.Parts {
		require.Equal(r.t, []any{part.ETag, part.Size}, []any{listed[i].ETag, listed[i].Size})
	}
	require.NoError(r.t, r.CompleteUpload(r.t.Context(), complete))
	r.reads(data[:5000], dir+"/small", 0, 0)
	r.reads(data[store.MinPartBytes-50:], dir+"/large", store.MinPartBytes-50, 150)
	page, err := r.List(r.t.Context(), store.ListRequest{Prefix: dir + "/"})
	require.NoError(r.t, err)
	require.Len(r.t, page.Objects, 2)
}

func (r *rig) check() (Report, error) { return Check(r.t.Context(), r.Bucket, r.options) }
