package fetch

import (
	"context"
	"io"
	"log/slog"
	"math"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/cache"
	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/hosted"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/remote"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/internal/txn"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/metadata"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/fs"
)

// rig is a reader over real logs and a file store. No background pass runs unless a test asks.
type rig struct {
	*Reader
	t      *testing.T
	bucket *countingBucket
	// writer stores segments behind the reader's back, as another sidecar does.
	writer segment.Uploader
}

// countingBucket counts the reads of each kind of object.
type countingBucket struct {
	store.Bucket
	mu   sync.Mutex
	gets map[string]int
}

func (b *countingBucket) Get(ctx context.Context, r store.GetRequest) (io.ReadCloser, error) {
	b.mu.Lock()
	b.gets[r.Key[strings.LastIndexByte(r.Key, '/')+1:]]++
	b.mu.Unlock()
	return b.Bucket.Get(ctx, r)
}

func (b *countingBucket) count(name string) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.gets[name]
}

func newRig(t *testing.T) *rig {
	dir, quiet := t.TempDir(), slog.New(slog.DiscardHandler)
	files, err := fs.Open(t.TempDir())
	require.NoError(t, err)
	r := &rig{t: t, bucket: &countingBucket{Bucket: files, gets: map[string]int{}}}
	// Chunks this small put markers across their boundaries.
	r.writer = segment.Uploader{Bucket: files, PartBytes: 5 << 20, Concurrency: 1, SpoolDir: dir, Quota: new(limit.Quota), ChunkBytes: 201}
	static, err := config.Load(config.Sources{Set: []string{"data.dir=" + dir}})
	require.NoError(t, err)
	settings, err := config.OpenLive(static)
	require.NoError(t, err)
	meta, err := metadata.Open(metadata.Options{Path: filepath.Join(dir, "metadata.db")})
	require.NoError(t, err)
	t.Cleanup(func() { _ = meta.Close() })
	budget, uploader := limit.NewBudget(128<<20), r.writer
	uploader.Bucket, uploader.ChunkBytes = r.bucket, 0
	tier, err := remote.New(remote.Options{
		Options: catalog.Options{
			Uploader: uploader, Metadata: meta, Health: new(storeclient.Health), Log: quiet,
			Check: func(context.Context) (bool, error) { return true, nil }, Interval: func() time.Duration { return 0 },
		},
		Cache:       cache.Options{Budget: budget, Quota: new(limit.Quota), MemoryBytes: 64 << 20},
		CopyThreads: 1, Observe: func(remote.Attempt) {},
	})
	require.NoError(t, err)
	t.Cleanup(tier.Close)
	logs, err := hosted.Open(hosted.Options{Settings: settings, Tier: tier, SidecarID: "test", Log: quiet})
	require.NoError(t, err)
	t.Cleanup(func() { _ = logs.Close() })
	r.Reader = New(logs, tier, budget, limit.NewPriority())
	t.Cleanup(func() { _ = r.Close() })
	return r
}

func partition(topic string) ids.Partition { return ids.Partition{Topic: topic, TopicID: ids.ID{5}} }

// noJournal is for uploads that are never resumed.
type noJournal struct{}

func (noJournal) Get(string) ([]byte, error) { return nil, nil }
func (noJournal) Put(string, []byte) error   { return nil }
func (noJournal) Clear() error               { return nil }

func (r *rig) store(topic string, log []byte, indexes ...segment.Index) *segment.Manifest {
	id := ids.SegmentID{Partition: partition(topic), ID: ids.NewID()}
	m, err := r.writer.Upload(r.t.Context(), &segment.Source{
		Metadata: &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: id.Proto(), SegmentSizeInBytes: int64(len(log))},
		File:     segment.InMemory(log), Indexes: indexes,
	}, segment.Attempt{Journal: noJournal{}, Sent: func(int64) {}})
	require.NoError(r.t, err)
	return m
}

// asFirstRelease rewrites a manifest without its summary of transactions.
func (r *rig) asFirstRelease(m *segment.Manifest) {
	key := m.SegmentID().Dir() + segment.ManifestName
	m.Transactions = nil
	require.NoError(r.t, r.bucket.Delete(r.t.Context(), store.DeleteRequest{Key: key}))
	require.NoError(r.t, segment.Format.Put(r.t.Context(), r.bucket, key, m))
}

func (r *rig) append(topic string, batches ...[]byte) {
	for _, one := range batches {
		clear(one[:8])
		_, err := r.Logs.Append(r.t.Context(), ids.Partition{Topic: topic}, one, localog.AppendOptions{AllowControl: true, Buffered: true})
		require.NoError(r.t, err)
	}
}

// answer is one partition's frames, joined.
type answer struct {
	Reply
	batches []byte
	aborted []txn.Aborted
}

func from(topic string, offset int64) Partition {
	return Partition{Partition: ids.Partition{Topic: topic}, Offset: offset, MaxBytes: math.MaxInt64}
}

func (r *rig) fetch(request Request) []answer {
	answers := make([]answer, len(request.Partitions))
	request.MinBytes = max(request.MinBytes, 1)
	_, err := r.Fetch(r.t.Context(), request, func(reply Reply) error {
		a := &answers[reply.Index]
		a.Reply, a.aborted = reply, append(a.aborted, reply.Aborted...)
		if reply.Frame != nil {
			a.batches = append(a.batches, reply.Frame.Data...)
			reply.Frame.Free()
		}
		return nil
	})
	require.NoError(r.t, err)
	return answers
}
