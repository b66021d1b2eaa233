package aiven

import (
	"context"
	"io"
	"log/slog"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/cache"
	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/internal/testenv/testaiven"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/fs"
)

const mib = 1 << 20

// Its name and its id both hold dashes.
var orders = ids.Partition{Topic: "new-orders", TopicID: ids.ID{1, 0x0f, 0xbe}}

// rig is a source in a directory, over an own bucket in another. It records the requests to the source.
type rig struct {
	store.Bucket
	t      *testing.T
	prefix string
	own    store.Bucket
	source *Source
	budget *limit.Budget

	mu    sync.Mutex
	gets  []store.GetRequest
	lists int
	// wrapBody, if set, replaces the body of each download of a log.
	wrapBody func(io.Reader) io.Reader
}

func openSource(t testing.TB, settings ...string) (*Source, config.Config, error) {
	static, err := config.Load(config.Sources{Set: settings})
	require.NoError(t, err)
	source, err := Open(t.Context(), static.Config(), storeclient.OptionsOf(static.Config().Store))
	return source, static.Config(), err
}

func newRig(t *testing.T, settings ...string) *rig {
	r := &rig{t: t, prefix: t.TempDir() + "/kafka-"}
	settings = append([]string{"store.aiven.url=file://" + r.prefix, testaiven.KeysSetting(t)}, settings...)
	source, c, err := openSource(t, settings...)
	require.NoError(t, err)
	r.source, r.Bucket, source.bucket, r.budget = source, source.bucket, r, limit.NewBudget(c.MemoryBudgetBytes)
	r.own, err = fs.Open(t.TempDir())
	require.NoError(t, err)
	return r
}

func (r *rig) overlay() store.Bucket { return r.source.Over(r.own) }

func (r *rig) Get(ctx context.Context, request store.GetRequest) (io.ReadCloser, error) {
	body, err := r.Bucket.Get(ctx, request)
	r.mu.Lock()
	defer r.mu.Unlock()
	if err != nil || !strings.HasSuffix(request.Key, ".log") {
		return body, err
	}
	r.gets = append(r.gets, request)
	if r.wrapBody == nil {
		return body, nil
	}
	return struct {
		io.Reader
		io.Closer
	}{r.wrapBody(body), body}, nil
}

func (r *rig) List(ctx context.Context, request store.ListRequest) (store.Listing, error) {
	r.mu.Lock()
	r.lists++
	r.mu.Unlock()
	return r.Bucket.List(ctx, request)
}

// downloads returns the requests for logs since the last call, and their bytes.
func (r *rig) downloads() (requests int, bytes int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, get := range r.gets {
		bytes += get.Length
	}
	requests, r.gets = len(r.gets), nil
	return requests, bytes
}

func (r *rig) write(format testaiven.Format, log []byte) testaiven.Written {
	return testaiven.Segment{Format: format, Partition: orders, Log: log}.Write(r.t, r.prefix)
}

// newCache returns an empty cache, and checks at the end that it has returned the budget.
func (r *rig) newCache(options cache.Options) *cache.Cache {
	options.Bucket, options.Budget, options.Quota = r.overlay(), r.budget, new(limit.Quota)
	options.Log = slog.New(slog.DiscardHandler)
	if options.MemoryBytes == 0 {
		options.MemoryBytes = 64 * mib
	}
	c, err := cache.New(options)
	require.NoError(r.t, err)
	r.t.Cleanup(func() {
		c.Close()
		require.Zero(r.t, r.budget.Used())
	})
	return c
}

func (r *rig) open(w testaiven.Written) *cache.Segment {
	s, err := r.newCache(cache.Options{}).Open(r.t.Context(), w.SegmentID)
	require.NoError(r.t, err)
	return s
}

func read(t *testing.T, s *cache.Segment, start, end int64) ([]byte, error) {
	data := make([]byte, end-start)
	n, err := s.Log(t.Context(), start, end).ReadAt(data, start)
	return data[:n], err
}

// logOf has about that many MiB from offset 1000 on, in equal batches of three records and about 30 KB.
func logOf(mebibytes float64) (log []byte, batchBytes int) {
	l := testlog.Log{Start: 1000, Batches: int(mebibytes * 35), PerBatch: 3, ValueSize: 10_000}
	log = l.Bytes()
	return log, len(log) / l.Batches
}
