package repair

import (
	"context"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/keyring"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/store"
)

var events = ids.Partition{Topic: "events", TopicID: ids.HashID([]byte("events"))}

// rig is a store, and a writer of segments whose chunks and pages are tiny.
type rig struct {
	*Store
	t        *testing.T
	dir      string
	uploader segment.Uploader
}

func openStore(t testing.TB, settings ...string) *Store {
	static, err := config.Load(config.Sources{Set: settings})
	require.NoError(t, err)
	s, err := Open(context.Background(), static.Config())
	require.NoError(t, err)
	t.Cleanup(s.Close)
	return s
}

// newRig has a store in a directory, unless the settings name another.
func newRig(t *testing.T, settings ...string) *rig {
	r := &rig{t: t, dir: t.TempDir()}
	r.Store = openStore(t, append([]string{"store.url=file://" + r.dir}, settings...)...)
	r.uploader = segment.Uploader{
		Bucket: r.writable, PartBytes: store.MinPartBytes, Concurrency: 1, SpoolDir: t.TempDir(), Quota: new(limit.Quota), ChunkBytes: 256, PageChunks: 4,
	}
	return r
}

func newKeyring(t *testing.T) (*keyring.Keyring, string) {
	path := filepath.Join(t.TempDir(), "keyring")
	require.NoError(t, keyring.Init(path))
	keys, err := keyring.Open(path)
	require.NoError(t, err)
	return keys, "store.encryption.keyring=" + path
}

func encode(epoch int32, base int64, values ...[]byte) []byte {
	var records []batch.Record
	for i, value := range values {
		records = append(records, batch.Record{Timestamp: 1000 + base + int64(i), Value: value})
	}
	b := batch.Encode(nil, records)
	binary.BigEndian.PutUint64(b, uint64(base))
	binary.BigEndian.PutUint32(b[12:], uint32(epoch))
	return b
}

// batches has two records in each, which name their epoch and offset.
func batches(epoch int32, from, until int64) (log []byte) {
	value := func(offset int64) []byte { return fmt.Appendf(nil, "epoch %3d, offset %20d", epoch, offset) }
	for offset := from; offset < until; offset += 2 {
		log = append(log, encode(epoch, offset, value(offset), value(offset+1))...)
	}
	return log
}

// transactional returns a producer's batch of one record, or its marker.
func transactional(offset, producer int64, marker bool) []byte {
	b := encode(0, offset, []byte("value"))
	b[22] = 0x10
	if marker {
		b[22] |= 0x20
	}
	binary.BigEndian.PutUint64(b[43:], uint64(producer))
	binary.BigEndian.PutUint32(b[17:], crc32.Checksum(b[21:], castagnoli))
	return b
}

func index(kind pb.IndexType, content []byte) segment.Index {
	return segment.Index{Type: kind, Data: segment.InMemory(content)}
}

func sourceOf(p ids.Partition, log []byte, indexes ...segment.Index) (*segment.Source, ids.SegmentID) {
	id := ids.SegmentID{Partition: p, ID: ids.NewID()}
	return &segment.Source{Name: "the test's log", File: segment.InMemory(log), Indexes: indexes, Metadata: &pb.RemoteLogSegmentMetadata{
		RemoteLogSegmentId: id.Proto(), SegmentSizeInBytes: int64(len(log)), StartOffset: int64(binary.BigEndian.Uint64(log)),
	}}, id
}

type journal struct{ sync.Map }

func (j *journal) Get(name string) ([]byte, error) {
	value, _ := j.Load(name)
	text, _ := value.([]byte)
	return text, nil
}
func (j *journal) Put(name string, value []byte) error { j.Store(name, value); return nil }
func (j *journal) Clear() error                        { j.Map.Clear(); return nil }

func (r *rig) copy(ctx context.Context, b store.Bucket, src *segment.Source) error {
	uploader := r.uploader
	uploader.Bucket = b
	_, err := uploader.Upload(ctx, src, segment.Attempt{Journal: new(journal), Sent: func(int64) {}})
	return err
}

func (r *rig) put(log []byte, indexes ...segment.Index) ids.SegmentID {
	src, id := sourceOf(events, log, indexes...)
	require.NoError(r.t, r.copy(r.t.Context(), r.writable, src))
	return id
}

func (r *rig) putHosted(log []byte) ids.SegmentID {
	src, id := sourceOf(events, log)
	src.Hosted = true
	require.NoError(r.t, r.copy(r.t.Context(), r.writable, src))
	return id
}

func (r *rig) putState(number, start, highest int64, epochs ...ids.EpochStart) string {
	key := fmt.Sprintf("events/hosted/0/%020d.json", number)
	require.NoError(r.t, catalog.StateFormat.Put(r.t.Context(), r.writable, key, catalog.LogState{
		Number: number, WriteID: ids.NewID(), TopicID: events.TopicID, StartOffset: start, HighestTieredOffset: highest,
		Epochs: append(ids.History{{}}, epochs...),
	}))
	return key
}

func (r *rig) putObject(key string) {
	require.NoError(r.t, r.writable.Put(r.t.Context(), store.PutRequest{Key: key, Body: segment.InMemory([]byte("x")), CRC32C: crc32.Checksum([]byte("x"), castagnoli)}))
}

func (r *rig) delete(id ids.SegmentID) {
	require.NoError(r.t, segment.Delete(r.t.Context(), r.writable, id))
}

func (r *rig) keys() (keys []string) {
	require.NoError(r.t, r.list(r.t.Context(), store.ListRequest{}, func(listing store.Listing) {
		for _, object := range listing.Objects {
			keys = append(keys, object.Key)
		}
	}))
	slices.Sort(keys)
	return keys
}

func (r *rig) path(key string) string { return filepath.Join(r.dir, key) }

// flip changes a bit at a position, which counts from the end if it is negative.
func flip(t *testing.T, path string, position int) {
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	content[(position+len(content))%len(content)] ^= 1
	require.NoError(t, os.WriteFile(path, content, 0o600))
}

// tree returns the files below a directory, by relative path.
func tree(t *testing.T, dir string) map[string]string {
	files := map[string]string{}
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			var content []byte
			content, err = os.ReadFile(path)
			files[strings.TrimPrefix(path, dir+"/")] = string(content)
		}
		return err
	}))
	return files
}

// hooked asks before each request, and fails it with the answer.
type hooked struct {
	store.Bucket
	before func(operation, key string) error
}

func after[Request, Reply any](ctx context.Context, err error, call func(context.Context, Request) (Reply, error), r Request) (none Reply, _ error) {
	if err != nil {
		return none, err
	}
	return call(ctx, r)
}

func afterPlain[Request any](ctx context.Context, err error, call func(context.Context, Request) error, r Request) error {
	if err != nil {
		return err
	}
	return call(ctx, r)
}

func (h hooked) Get(ctx context.Context, r store.GetRequest) (io.ReadCloser, error) {
	return after(ctx, h.before("get", r.Key), h.Bucket.Get, r)
}

func (h hooked) List(ctx context.Context, r store.ListRequest) (store.Listing, error) {
	return after(ctx, h.before("list", r.Prefix), h.Bucket.List, r)
}

func (h hooked) Put(ctx context.Context, r store.PutRequest) error {
	return afterPlain(ctx, h.before("write", r.Key), h.Bucket.Put, r)
}

func (h hooked) Delete(ctx context.Context, r store.DeleteRequest) error {
	return afterPlain(ctx, h.before("write", r.Key), h.Bucket.Delete, r)
}

func (h hooked) CreateUpload(ctx context.Context, r store.CreateUploadRequest) (store.Upload, error) {
	return after(ctx, h.before("write", r.Key), h.Bucket.CreateUpload, r)
}

func (h hooked) UploadPart(ctx context.Context, r store.UploadPartRequest) (store.Part, error) {
	return after(ctx, h.before("write", r.Upload.Key), h.Bucket.UploadPart, r)
}

func (h hooked) CompleteUpload(ctx context.Context, r store.CompleteUploadRequest) error {
	return afterPlain(ctx, h.before("write", r.Upload.Key), h.Bucket.CompleteUpload, r)
}

func (h hooked) AbortUpload(ctx context.Context, r store.AbortUploadRequest) error {
	return afterPlain(ctx, h.before("write", r.Upload.Key), h.Bucket.AbortUpload, r)
}

// atRequest runs act before request number n, counted from 0.
func atRequest(b store.Bucket, n int, act func()) store.Bucket {
	var mu sync.Mutex
	return hooked{b, func(string, string) error {
		mu.Lock()
		defer mu.Unlock()
		n--
		if n == -1 {
			act()
		}
		return nil
	}}
}

// failFrom fails every request from number n on, and notes that it has.
func failFrom(b store.Bucket, n int, failure error, failed *bool) store.Bucket {
	var mu sync.Mutex
	return hooked{b, func(string, string) error {
		mu.Lock()
		defer mu.Unlock()
		n--
		if n >= 0 {
			return nil
		}
		*failed = true
		return failure
	}}
}
