package cache

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"log/slog"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/fs"
)

const smallChunk = 256

// rig is a cache over a store in a directory. It records, and can hold up or fail, each download of log data.
type rig struct {
	store.Bucket
	t          *testing.T
	dir        string
	chunkBytes int64
	options    Options
	cache      *Cache

	mu   sync.Mutex
	gets []store.GetRequest
	// beforeGet, if set, runs before each download of log data.
	beforeGet func(context.Context) error
}

// withRig runs a test in which synctest.Wait returns once every download has ended or is held up.
func withRig(t *testing.T, options Options, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, dir: t.TempDir(), chunkBytes: smallChunk, options: options}
		bucket, err := fs.Open(r.dir)
		require.NoError(t, err)
		r.Bucket = bucket
		r.options.Bucket, r.options.Budget, r.options.Quota = r, limit.NewBudget(64<<20), new(limit.Quota)
		r.options.DiskDir, r.options.Log = t.TempDir(), slog.New(slog.DiscardHandler)
		r.restart()
		defer func() { r.cache.Close() }()

		test(t, r)
		synctest.Wait()
		require.Zero(t, r.options.Budget.Used(), "the budget was not returned")
		require.LessOrEqual(t, r.cache.Stats().MemoryBytes, options.MemoryBytes)
		require.LessOrEqual(t, r.cache.Stats().DiskBytes, options.DiskBytes)
	})
}

func (r *rig) restart() {
	if r.cache != nil {
		r.cache.Close()
	}
	var err error
	r.cache, err = New(r.options)
	require.NoError(r.t, err)
}

func (r *rig) Get(ctx context.Context, request store.GetRequest) (io.ReadCloser, error) {
	if strings.HasSuffix(request.Key, segment.DataName) {
		r.mu.Lock()
		r.gets = append(r.gets, request)
		r.mu.Unlock()
		if r.beforeGet != nil {
			if err := r.beforeGet(ctx); err != nil {
				return nil, err
			}
		}
	}
	return r.Bucket.Get(ctx, request)
}

// requireDownloads waits for background work, and checks what has been downloaded since the last call.
func (r *rig) requireDownloads(requests int, chunks int64) {
	r.t.Helper()
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	var size int64
	for _, get := range r.gets {
		size += get.Length
	}
	require.Len(r.t, r.gets, requests)
	require.Equal(r.t, chunks, size/r.chunkBytes, "chunks downloaded")
	r.gets = nil
}

// holdDownloads makes downloads wait until the returned function is called.
func (r *rig) holdDownloads() (release func()) {
	released := make(chan struct{})
	r.beforeGet = func(ctx context.Context) error {
		select {
		case <-released:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return func() { close(released) }
}

type noJournal struct{}

func (noJournal) Get(string) ([]byte, error) { return nil, nil }
func (noJournal) Put(string, []byte) error   { return nil }
func (noJournal) Clear() error               { return nil }

type stored struct {
	id  ids.SegmentID
	log []byte
}

// put stores a segment of one record, at the given offset, that fills a whole number of chunks.
func (r *rig) put(offset, chunks int64) stored {
	s := stored{id: ids.SegmentID{Partition: ids.Partition{Topic: "t", TopicID: ids.ID{1}}, ID: ids.NewID()}}
	size := int(chunks * r.chunkBytes)
	value := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(offset)}).Read(value)
	for len(s.log) != size {
		value = value[:len(value)-max(len(s.log)-size, 0)]
		s.log = batch.Encode(nil, []batch.Record{{Value: value}})
	}
	binary.BigEndian.PutUint64(s.log, uint64(offset))
	r.upload(s)
	return s
}

func (r *rig) upload(s stored) {
	uploader := segment.Uploader{
		Bucket: r.Bucket, PartBytes: 64 << 20, Concurrency: 1, SpoolDir: r.t.TempDir(), Quota: new(limit.Quota),
		ChunkBytes: r.chunkBytes, PageChunks: 16,
	}
	source := &segment.Source{Name: "test", File: segment.InMemory(s.log), Metadata: &pb.RemoteLogSegmentMetadata{
		RemoteLogSegmentId: s.id.Proto(), SegmentSizeInBytes: int64(len(s.log)),
		StartOffset: int64(binary.BigEndian.Uint64(s.log)),
	}}
	_, err := uploader.Upload(r.t.Context(), source, segment.Attempt{Journal: noJournal{}, Sent: func(int64) {}})
	require.NoError(r.t, err)
}

// read reads count chunks from first on, in one call, and checks every byte that it gets.
func (r *rig) read(ctx context.Context, s stored, first, count int64) error {
	opened, err := r.cache.Open(ctx, s.id)
	if err != nil {
		return err
	}
	start, got := first*r.chunkBytes, make([]byte, count*r.chunkBytes)
	n, err := opened.Log(ctx, start, start+int64(len(got))).ReadAt(got, start)
	if !bytes.HasPrefix(s.log[start:], got[:n]) || err == nil && n != len(got) {
		r.t.Errorf("a read of %d chunks from chunk %d returned the wrong bytes", count, first)
	}
	return err
}

func (r *rig) mustRead(s stored, first, count int64) {
	r.t.Helper()
	require.NoError(r.t, r.read(r.t.Context(), s, first, count))
	synctest.Wait()
}

func (r *rig) startRead(ctx context.Context, s stored, first, count int64) <-chan error {
	done := make(chan error, 1)
	go func() { done <- r.read(ctx, s, first, count) }()
	return done
}
