// Package catalog knows what the bucket holds. It lists the bucket, keeps the
// metadata store in step with it, and finds segments by offset and leader epoch.
//
// Every write to the metadata store goes through it. Everything is safe for
// concurrent use; a segment's record changes only under that segment's lock.
package catalog

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/cache"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/metadata"
	"github.com/tiercel/tiercel/store"
)

// Options are the arguments of New.
type Options struct {
	// Uploader has the bucket, and removes what interrupted work has left in it.
	Uploader segment.Uploader
	Metadata *metadata.Store
	ReadOnly bool
	// Check probes the store, and reports whether it has conditional writes.
	Check  func(context.Context) (bool, error)
	Health *storeclient.Health
	// RefreshPages is how many pages of the bucket one Refresh compares with the metadata.
	RefreshPages int
	// Interval returns the time between background passes.
	Interval func() time.Duration
	Log      *slog.Logger
	// AroundWrite, if set, wraps each write to the metadata, so that tests can make it fail.
	AroundWrite func(write func() error) error
	// Writer is nil if the process copies, caches and deletes no segments, as in the repair tools.
	Writer Writer
}

// Writer is the part of a sidecar that copies and deletes segments.
type Writer interface {
	// Copying reports whether a copy of the segment is running or waiting.
	Copying(ids.SegmentID) bool
	// RecordChanged is called after a segment's record has been written.
	RecordChanged(ids.SegmentID)
	// Kick is called when the catalog has recorded a delete that is still to be carried out.
	Kick()
}

// Catalog is one process's knowledge of the bucket.
type Catalog struct {
	options Options
	bucket  store.Bucket
	meta    *metadata.Store
	work    *background.Group
	locks   background.Locks[ids.SegmentID]
	crawl   *crawl

	cleaned     *lru.Cache[cleanedKey, int64]
	summarizing *background.Pass
	summaries   cache.Memo[summaryRead, map[ids.ID]summaryEntry]

	conditional atomic.Bool
	viewTime    atomic.Pointer[time.Time]
	directory   atomic.Pointer[Directory]
	// forgotten counts the records that have been dropped.
	forgotten atomic.Int64

	mu       sync.Mutex
	checking *background.Result[struct{}]
	// changed has the partitions whose summaries are to be written.
	changed map[ids.Partition]bool
	// unreadable holds the segments whose manifests could not be indexed.
	unreadable map[ids.SegmentID]error
	scopes     *lru.Cache[scope, *catchUp]
}

// New returns a catalog that must be closed. It makes no request.
func New(options Options) *Catalog {
	scopes, _ := lru.New[scope, *catchUp](rememberedScopes) // fails only for a size below 1
	c := &Catalog{
		options: options, bucket: options.Uploader.Bucket, meta: options.Metadata, work: background.NewGroup(),
		unreadable: map[ids.SegmentID]error{}, scopes: scopes, changed: map[ids.Partition]bool{},
	}
	c.cleaned, _ = lru.New[cleanedKey, int64](rememberedScopes)
	c.summaries = cache.NewMemo[summaryRead](c.work, summaryCacheBytes, func(entries map[ids.ID]summaryEntry) int64 {
		return 512 * int64(1+len(entries))
	})
	c.summarizing = background.NewPass(c.work, c.writeSummaries, func(err error) {
		if err != nil {
			options.Log.Warn("writing partitions' summaries failed, and will be retried", "error", err)
		}
	})
	return c
}

// Close ends the listings that are running, and writes the summaries that are due.
func (c *Catalog) Close() {
	c.work.Stop()
	c.flushSummaries()
}

// Lock waits for a segment's lock.
func (c *Catalog) Lock(ctx context.Context, id ids.SegmentID) (unlock func(), _ error) {
	return c.locks.Lock(ctx, id)
}

// Ready returns nil once the store has passed its check.
func (c *Catalog) Ready(ctx context.Context) error {
	c.mu.Lock()
	if c.checking == nil {
		c.checking = background.Start(c.work, func(ctx context.Context) (struct{}, error) {
			conditional, err := c.options.Check(ctx)
			c.conditional.Store(conditional)
			c.options.Health.Checked(err)
			if err != nil {
				c.mu.Lock()
				defer c.mu.Unlock()
				c.checking = nil
			}
			return struct{}{}, err
		})
	}
	checking := c.checking
	c.mu.Unlock()
	_, err := checking.Wait(ctx)
	return err
}

// ReadOnly reports whether store.read.only is set.
func (c *Catalog) ReadOnly() bool { return c.options.ReadOnly }

// Writable fails if the store is read-only.
func (c *Catalog) Writable() error {
	if c.options.ReadOnly {
		return errkind.Precondition.Errorf("this sidecar only reads: store.read.only is true")
	}
	return nil
}

// ReadyToWrite fails if the store is read-only. Otherwise it waits for the store's check, which finds out
// whether writes can be conditional.
func (c *Catalog) ReadyToWrite(ctx context.Context) error {
	if err := c.Writable(); err != nil {
		return err
	}
	return c.Ready(ctx)
}

// ConditionalWrites reports whether the store's check found that it supports conditional writes.
func (c *Catalog) ConditionalWrites() bool { return c.conditional.Load() }

// ViewTime returns when the last complete comparison of the metadata with the bucket began, or the zero
// time. The metadata may lack what other sidecars have stored or deleted since.
func (c *Catalog) ViewTime() time.Time {
	if started := c.viewTime.Load(); started != nil {
		return *started
	}
	return time.Time{}
}
