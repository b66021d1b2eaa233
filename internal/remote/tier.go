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

	"golang.org/x/sync/semaphore"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/cache"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/metadata"
	"github.com/tiercel/tiercel/store"
)

// Options are the arguments of New.
type Options struct {
	// Options is completed with its Writer.
	catalog.Options
	// Cache is completed with the bucket, the keyring and the log.
	Cache cache.Options
	// CopyThreads is the most copies at once.
	CopyThreads int
	// OnCopy and OnDelete, if set, are told the outcome of each attempt.
	OnCopy, OnDelete func(id ids.SegmentID, bytes int64, err error)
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
	passes  []*background.Pass

	mu       sync.Mutex
	copies   map[*Copy]struct{}
	failures map[ids.Partition]error
}

// New returns a tier that must be closed. It makes no request.
func New(options Options) (*Tier, error) {
	t := &Tier{
		options: options, bucket: options.Uploader.Bucket, meta: options.Metadata, work: background.NewGroup(),
		copies: map[*Copy]struct{}{}, failures: map[ids.Partition]error{},
	}
	options.Writer = writer{t}
	t.Catalog = catalog.New(options.Options)
	// Copies hold their memory for long, so they leave half to reads.
	affordable := options.Cache.Budget.TransferBytes() / 2 / options.Uploader.MemoryBytes()
	t.slots = semaphore.NewWeighted(max(min(int64(options.CopyThreads), affordable), 1))
	for name, work := range map[string]func(context.Context) error{"finishing deletes": t.finishPending, "reading the store": t.Catalog.Refresh} {
		t.passes = append(t.passes, background.NewPass(t.work, work, func(err error) {
			if err != nil {
				options.Log.Warn(name+" failed, and will be retried", "error", err)
			}
		}))
	}
	reads := options.Cache
	reads.Bucket, reads.Keyring, reads.Log, reads.Next = t.bucket, options.Uploader.Keyring, options.Log, t.Catalog.Next
	var err error
	t.cache, err = cache.New(reads)
	return t, err
}

// writer is what the catalog sees of a tier.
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
	for _, pass := range t.passes {
		pass.Kick()
	}
}

// Status describes the tier as a whole.
type Status struct {
	// Err is why the store is not available.
	Err               error
	ConditionalWrites bool
	Rebuilding        bool
	Cache             cache.Stats
}

// Status makes no request.
func (t *Tier) Status() Status {
	return Status{t.options.Health.Err(), t.Catalog.ConditionalWrites(), !t.meta.Complete(), t.cache.Stats()}
}

// Failure returns the last failure of a copy or a delete in a partition, if
// none has succeeded since, or else why one of its manifests is unreadable.
func (t *Tier) Failure(p ids.Partition) error {
	t.mu.Lock()
	err := t.failures[p]
	t.mu.Unlock()
	if err != nil {
		return err
	}
	return t.Catalog.Unreadable(p)
}

// Partitions adds the partitions that have only failed to those of the catalog.
func (t *Tier) Partitions(topic string) (map[ids.Partition]bool, error) {
	found, err := t.Catalog.Partitions(topic)
	if err != nil {
		return nil, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for p := range t.failures {
		if _, ok := found[p]; !ok && (topic == "" || p.Topic == topic) {
			found[p] = false
		}
	}
	return found, nil
}

const rememberedFailures = 10_000

func (t *Tier) noteOutcome(p ids.Partition, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err == nil {
		delete(t.failures, p)
	} else if len(t.failures) < rememberedFailures && !errors.Is(err, context.Canceled) {
		t.failures[p] = err
	}
}
