package hosted

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/cache"
	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/remote"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/metadata"
	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/fs"
)

const keepLocal = "log.local.retention.ms=-1"

var (
	errOutage = fmt.Errorf("injected: %w", store.ErrUnavailable)
	t0        = partition(0)
)

func partition(number int32) ids.Partition { return ids.Partition{Topic: "t", Number: number} }

func openSettings(t testing.TB, dataDir string, set ...string) *config.Live {
	static, err := config.Load(config.Sources{Set: append([]string{"data.dir=" + dataDir}, set...)})
	require.NoError(t, err)
	settings, err := config.OpenLive(static)
	require.NoError(t, err)
	return settings
}

// rig is a sidecar's real parts on a file store. A pass runs only when the test
// calls for it, so no test waits for time to go by.
type rig struct {
	*Logs
	t                 *testing.T
	ctx               context.Context
	storeDir, dataDir string
	id                string
	set               []string
	bucket            *watchedBucket
	health            *storeclient.Health
	meta              *metadata.Store
	// interval is how long the catalog takes the time between passes to be.
	interval atomic.Int64
	// background lets the passes run by themselves, from the next start on.
	background bool
	stop       func()
}

func newRig(t *testing.T, settings ...string) *rig {
	t.Parallel()
	return (&rig{t: t, storeDir: t.TempDir()}).neighbour(settings...)
}

// neighbour starts another sidecar on the same bucket.
func (r *rig) neighbour(settings ...string) *rig {
	files, err := fs.Open(r.storeDir)
	require.NoError(r.t, err)
	n := &rig{
		t: r.t, ctx: r.t.Context(), storeDir: r.storeDir, dataDir: r.t.TempDir(), id: ids.NewID().String(),
		bucket: &watchedBucket{Bucket: files},
	}
	n.interval.Store(int64(time.Hour))
	n.start(settings...)
	r.t.Cleanup(func() { n.stop() })
	return n
}

// start adds settings to those of earlier starts.
func (r *rig) start(settings ...string) {
	r.set, r.health = append(r.set, settings...), new(storeclient.Health)
	live, logger := openSettings(r.t, r.dataDir, r.set...), slog.New(slog.DiscardHandler)
	var err error
	r.meta, err = metadata.Open(metadata.Options{Path: filepath.Join(r.dataDir, "metadata.db")})
	require.NoError(r.t, err)
	tier, err := remote.New(remote.Options{
		Options: catalog.Options{
			Uploader: segment.Uploader{
				Bucket: r.bucket, PartBytes: 5 << 20, SpoolDir: r.dataDir, Quota: new(limit.Quota),
			},
			Metadata: r.meta, Health: r.health, RefreshPages: 10, Log: logger,
			Check:    func(context.Context) (bool, error) { return true, nil },
			Interval: func() time.Duration { return time.Duration(r.interval.Load()) },
		},
		Cache:       cache.Options{Budget: limit.NewBudget(128 << 20), Quota: new(limit.Quota), MemoryBytes: 8 << 20},
		CopyThreads: live.Config().CopyThreads, Observe: func(remote.Attempt) {},
	})
	require.NoError(r.t, err)
	require.NoError(r.t, tier.Catalog.Ready(r.ctx))
	r.Logs, err = Open(Options{Settings: live, Tier: tier, SidecarID: r.id, Log: logger})
	require.NoError(r.t, err)
	if !r.background {
		r.work.Stop()
	}
	r.stop = sync.OnceFunc(func() {
		// Many tests stop a sidecar whose store is down.
		if err := r.Close(); !errors.Is(err, ErrNotShipped) {
			require.NoError(r.t, err)
		}
		tier.Close()
		require.NoError(r.t, r.meta.Close())
	})
}

func (r *rig) restart(settings ...string) {
	r.stop()
	r.start(settings...)
}

// backUp copies the log directories, and returns the function that puts them back.
func (r *rig) backUp() (restore func()) {
	logs, backup := filepath.Join(r.dataDir, "logs"), r.t.TempDir()
	r.stop()
	require.NoError(r.t, os.CopyFS(backup, os.DirFS(logs)))
	r.start()
	return func() {
		r.stop()
		require.NoError(r.t, os.RemoveAll(logs))
		require.NoError(r.t, os.CopyFS(logs, os.DirFS(backup)))
		r.start()
	}
}

// tryAppend appends one batch for each value. All records have the same timestamp.
func (r *rig) tryAppend(p ids.Partition, values ...string) error {
	var batches []byte
	for _, value := range values {
		batches = append(batches, testlog.Batch(0, 0, testlog.FirstTimestamp, []byte(value))...)
	}
	_, err := r.Append(r.ctx, p, batches, localog.AppendOptions{})
	return err
}

func (r *rig) append(p ids.Partition, values ...string) {
	r.t.Helper()
	require.NoError(r.t, r.tryAppend(p, values...))
}

// seal appends to t-0, and ends the segment.
func (r *rig) seal(values ...string) {
	r.t.Helper()
	r.append(t0, values...)
	require.NoError(r.t, errOf(r.Roll(r.ctx, t0)))
}

// tier is seal and a pass.
func (r *rig) tier(values ...string) {
	r.t.Helper()
	r.seal(values...)
	require.NoError(r.t, r.pass(t0))
}

func (r *rig) pass(p ids.Partition) error { return r.find(p).pass(r.ctx) }

func (r *rig) adopt(p ids.Partition) (end int64) {
	r.t.Helper()
	offsets, err := r.Adopt(r.ctx, p, AdoptOptions{})
	require.NoError(r.t, err)
	return offsets.End
}

// stored returns the values that a reader of the bucket gets of t-0.
func (r *rig) stored() (values []string) {
	r.t.Helper()
	reader := r.neighbour()
	defer reader.stop()
	v, err := reader.catalog.View(r.ctx, t0, true)
	require.NoError(r.t, err)
	for offset := v.Start; offset < v.End; offset++ {
		place, err := reader.catalog.Locate(r.ctx, v, offset)
		require.NoError(r.t, err)
		records := r.decode(filepath.Join(r.storeDir, place.ID.Dir(), segment.DataName))
		values = append(values, records[offset-place.Metadata.StartOffset])
	}
	return values
}

func (r *rig) decode(path string) (values []string) {
	content, err := os.ReadFile(path)
	require.NoError(r.t, err)
	records, err := testlog.Decode(content)
	require.NoError(r.t, err)
	for _, record := range records {
		values = append(values, string(record.Value))
	}
	return values
}

func (r *rig) localPath(base int64) string {
	return filepath.Join(r.dataDir, "logs/t-0", fmt.Sprintf("%020d.log", base))
}

func (r *rig) storedPath(base int64, name string) string {
	return filepath.Join(r.storeDir, r.find(t0).state().SegmentID(t0, base).Dir(), name)
}

func (r *rig) flip(path string, position int, bits byte) {
	content, err := os.ReadFile(path)
	require.NoError(r.t, err)
	content[position] ^= bits
	require.NoError(r.t, os.WriteFile(path, content, 0o600))
}

func errOf[T any](_ T, err error) error { return err }

// request is a request to the store, such as "put t/hosted/0/00000000000000000001.json".
type request string

func (q request) is(op, part string) bool {
	return strings.HasPrefix(string(q), op) && strings.Contains(string(q), part)
}

// watchedBucket counts requests, and lets a test fail them or act just before them.
type watchedBucket struct {
	store.Bucket
	mu     sync.Mutex
	before func(context.Context, request) error
	seen   []request
}

// hook also starts a new count.
func (b *watchedBucket) hook(before func(context.Context, request) error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.before, b.seen = before, nil
}

func (b *watchedBucket) fail(op, part string) {
	b.hook(func(_ context.Context, q request) error {
		if q.is(op, part) {
			return errOutage
		}
		return nil
	})
}

// once runs act just before the first request that matches.
func (b *watchedBucket) once(op, part string, act func()) {
	b.hook(func(_ context.Context, q request) error {
		if q.is(op, part) {
			b.hook(nil)
			act()
		}
		return nil
	})
}

func (b *watchedBucket) count(op, part string) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(slices.DeleteFunc(slices.Clone(b.seen), func(q request) bool { return !q.is(op, part) }))
}

func (b *watchedBucket) begin(ctx context.Context, q request) error {
	b.mu.Lock()
	before := b.before
	b.seen = append(b.seen, q)
	b.mu.Unlock()
	if before == nil {
		return nil
	}
	return before(ctx, q)
}

func (b *watchedBucket) Put(ctx context.Context, r store.PutRequest) error {
	if err := b.begin(ctx, request("put "+r.Key)); err != nil {
		return err
	}
	return b.Bucket.Put(ctx, r)
}

func (b *watchedBucket) Get(ctx context.Context, r store.GetRequest) (io.ReadCloser, error) {
	if err := b.begin(ctx, request("get "+r.Key)); err != nil {
		return nil, err
	}
	return b.Bucket.Get(ctx, r)
}

func (b *watchedBucket) List(ctx context.Context, r store.ListRequest) (store.Listing, error) {
	if err := b.begin(ctx, request("list "+r.Prefix)); err != nil {
		return store.Listing{}, err
	}
	return b.Bucket.List(ctx, r)
}

func (b *watchedBucket) Delete(ctx context.Context, r store.DeleteRequest) error {
	if err := b.begin(ctx, request("delete "+r.Key)); err != nil {
		return err
	}
	return b.Bucket.Delete(ctx, r)
}
