// Package remote is the remote tier: it copies segments to the bucket, opens them
// for reading and deletes them. Its catalog knows what the bucket holds.
//
// The intent of a copy or a delete is durable before the bucket is touched, so
// after a crash a copy can be resumed and a delete is finished. Everything is
// safe for concurrent use; work on a segment holds that segment's lock.
package remote

import (
	"context"
	"errors"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/semaphore"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/cache"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/metadata"
	"github.com/tiercel/tiercel/store"
)

// Options are the arguments of New.
type Options struct {
	// New fills in the Writer of these options.
	catalog.Options
	// New fills in Cache's bucket, keyring, log, Next and StartOffset.
	Cache cache.Options
	// CopyThreads is the most copies at once.
	CopyThreads int
	// Observe is told of each attempt that the tier reports.
	Observe func(Attempt)
}

// Tier is the remote tier of one sidecar.
type Tier struct {
	// Catalog answers what the bucket holds.
	Catalog *catalog.Catalog

	options Options
	bucket  store.Bucket
	meta    *metadata.Store
	cache   *cache.Cache
	work    *background.Group
	slots   *semaphore.Weighted

	deleting, refreshing *background.Pass

	mu       sync.Mutex
	copies   map[*Copy]struct{}
	failures *failures
	// deleted has the segments that this sidecar deleted most recently, and that nobody has tried to read
	// since.
	deleted *lru.Cache[ids.SegmentID, struct{}]
}

// New returns a tier that must be closed. It makes no request.
func New(options Options) (*Tier, error) {
	t := &Tier{
		options: options, bucket: options.Uploader.Bucket, meta: options.Metadata, work: background.NewGroup(),
		copies: map[*Copy]struct{}{}, failures: newFailures(options.Log),
	}
	t.deleted, _ = lru.New[ids.SegmentID, struct{}](rememberedDeletes) // fails only for a size below 1
	options.Writer = writer{t}
	t.Catalog = catalog.New(options.Options)
	// A copy holds its memory for a long time, so copies may take only half of it, and reads get the rest.
	affordable := options.Cache.Budget.TransferBytes() / 2 / options.Uploader.MemoryBytes()
	t.slots = semaphore.NewWeighted(max(min(int64(options.CopyThreads), affordable), 1))
	newPass := func(name string, work func(context.Context) error) *background.Pass {
		return background.NewPass(t.work, work, func(err error) {
			if err != nil {
				options.Log.Warn(name+" failed, and will be retried", "error", err)
			}
		})
	}
	t.deleting, t.refreshing = newPass("finishing deletes", t.finishPending), newPass("reading the store", t.Catalog.Refresh)
	reads := options.Cache
	reads.Bucket, reads.Keyring, reads.Log, reads.Next = t.bucket, options.Uploader.Keyring, options.Log, t.Catalog.Next
	if _, ok := t.bucket.(segment.Overlay); ok {
		reads.StartOffset = func(id ids.SegmentID) int64 {
			record, _ := t.Catalog.Record(id) // Without a record, the segment is found by a listing.
			return catalog.StartOffsetOf(record)
		}
	}
	var err error
	t.cache, err = cache.New(reads)
	return t, err
}

// writer adapts a Tier to catalog.Writer.
type writer struct{ *Tier }

func (w writer) Copying(id ids.SegmentID) bool  { return w.copying(id) }
func (w writer) RecordChanged(id ids.SegmentID) { w.cache.Forget(id) }

// Close ends the background work. Copies end with their own contexts.
func (t *Tier) Close() {
	t.work.Stop()
	t.Catalog.Close()
	t.cache.Close()
}

// Kick starts a background pass.
func (t *Tier) Kick() {
	t.deleting.Kick()
	t.refreshing.Kick()
}

// Status describes the tier as a whole.
type Status struct {
	// Err is why the store is not available.
	Err               error
	ConditionalWrites bool
	Rebuilding        bool
	// ViewTime is when the last whole comparison of the metadata with the bucket began. It is zero before the first.
	ViewTime time.Time
	// RefreshErr is why the last background pass could not continue that comparison, or write summaries.
	RefreshErr error
	Cache      cache.Stats
}

// Status returns the tier's state. It makes no request to the store.
func (t *Tier) Status() Status {
	return Status{
		Err: t.options.Health.Err(), ConditionalWrites: t.Catalog.ConditionalWrites(), Rebuilding: !t.meta.Complete(),
		ViewTime: t.Catalog.ViewTime(), RefreshErr: errors.Join(t.refreshing.Err(), t.Catalog.SummaryErr()), Cache: t.cache.Stats(),
	}
}
