// Package remote is the remote tier: it copies, deletes and finds segments, and
// keeps the metadata store in step with the bucket, as its only writer.
//
// The intent of a copy or a delete is durable before the bucket is touched, so
// after a crash a copy can be resumed and a delete is finished. Everything is
// safe for concurrent use; work on one segment takes turns.
package remote

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/semaphore"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/cache"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/metadata"
	"github.com/tiercel/tiercel/store"
)

// Options are the arguments of New.
type Options struct {
	// Uploader has the bucket.
	Uploader segment.Uploader
	// Cache is completed with the bucket, the keyring and the log.
	Cache    cache.Options
	Metadata *metadata.Store
	ReadOnly bool
	// Check probes the store, and reports whether it has conditional writes.
	Check  func(context.Context) (bool, error)
	Health *Health
	// CopyThreads is the most copies at once.
	CopyThreads int
	// RefreshPages is how many pages of the bucket a pass compares with the metadata.
	RefreshPages int
	// Interval returns the time between passes.
	Interval func() time.Duration
	// OnCopy and OnDelete, if set, are told the outcome of each attempt.
	OnCopy, OnDelete func(id ids.SegmentID, bytes int64, err error)
	Log              *slog.Logger
	// AroundWrite, if set, makes each write to the metadata, so that tests can fail it.
	AroundWrite func(write func() error) error
}

// Tier is the remote tier of one sidecar.
type Tier struct {
	options Options
	bucket  store.Bucket
	meta    *metadata.Store
	cache   *cache.Cache
	work    *background.Group
	turns   background.Turns[ids.SegmentID]
	slots   *semaphore.Weighted
	passes  []*background.Pass
	crawl   *crawl

	conditional atomic.Bool

	mu       sync.Mutex
	checking *background.Result[struct{}]
	copies   map[*Copy]struct{}
	failures map[ids.Partition]error
	// unreadable holds the segments whose manifests could not be indexed.
	unreadable map[ids.SegmentID]error
	scopes     *lru.Cache[scope, *catchUp]
}

// New returns a tier that must be closed. It makes no request.
func New(options Options) (*Tier, error) {
	t := &Tier{
		options: options, bucket: options.Uploader.Bucket, meta: options.Metadata, work: background.NewGroup(),
		copies: map[*Copy]struct{}{}, failures: map[ids.Partition]error{}, unreadable: map[ids.SegmentID]error{},
	}
	// Copies hold their memory for long, so they leave half to reads.
	affordable := options.Cache.Budget.TransferBytes() / 2 / options.Uploader.MemoryBytes()
	t.slots = semaphore.NewWeighted(max(min(int64(options.CopyThreads), affordable), 1))
	t.scopes, _ = lru.New[scope, *catchUp](rememberedScopes) // fails only for a size below 1
	for name, work := range map[string]func(context.Context) error{"finishing deletes": t.finishPending, "reading the store": t.refresh} {
		t.passes = append(t.passes, background.NewPass(t.work, work, func(err error) {
			if err != nil {
				options.Log.Warn(name+" failed, and will be retried", "error", err)
			}
		}))
	}
	reads := options.Cache
	reads.Bucket, reads.Keyring, reads.Log, reads.Next = t.bucket, options.Uploader.Keyring, options.Log, t.next
	var err error
	t.cache, err = cache.New(reads)
	return t, err
}

// Close ends the background work. Copies end with their own contexts.
func (t *Tier) Close() {
	t.work.Stop()
	t.cache.Close()
}

// Kick starts a background pass.
func (t *Tier) Kick() {
	for _, pass := range t.passes {
		pass.Kick()
	}
}

// Ready returns nil once the store has passed its check.
func (t *Tier) Ready(ctx context.Context) error {
	t.mu.Lock()
	if t.checking == nil {
		t.checking = background.Start(t.work, func(ctx context.Context) (struct{}, error) {
			conditional, err := t.options.Check(ctx)
			t.conditional.Store(conditional)
			if t.options.Health.checked(err); err != nil {
				t.mu.Lock()
				defer t.mu.Unlock()
				t.checking = nil
			}
			return struct{}{}, err
		})
	}
	checking := t.checking
	t.mu.Unlock()
	_, err := checking.Wait(ctx)
	return err
}

// ReadOnly reports whether store.read.only is set.
func (t *Tier) ReadOnly() bool { return t.options.ReadOnly }

// Writable fails if the store is read-only.
func (t *Tier) Writable() error {
	if t.options.ReadOnly {
		return errkind.Precondition.Errorf("this sidecar only reads: store.read.only is true")
	}
	return nil
}

// readyToWrite holds writes back until it is known how to make them conditional.
func (t *Tier) readyToWrite(ctx context.Context) error {
	if err := t.Writable(); err != nil {
		return err
	}
	return t.Ready(ctx)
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
	return Status{t.options.Health.err(), t.conditional.Load(), !t.meta.Complete(), t.cache.Stats()}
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
	return t.damage(p)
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

// Health follows whether the store answers. The zero value is ready.
type Health struct {
	check, request atomic.Pointer[error]
}

// Observe is told the outcome of each request to the store.
func (h *Health) Observe(err error) {
	if errors.Is(err, store.ErrUnavailable) || errors.Is(err, store.ErrNoBucket) {
		h.request.Store(&err)
	} else if !errors.Is(err, context.Canceled) && !errors.Is(err, context.DeadlineExceeded) {
		h.request.Store(nil)
	}
}

func (h *Health) checked(err error) { h.check.Store(&err) }

// down reports whether the last request found the store unavailable.
func (h *Health) down() bool { return h.request.Load() != nil }

func (h *Health) err() error {
	for _, err := range []*error{h.request.Load(), h.check.Load()} {
		if err != nil {
			return *err
		}
	}
	return errors.New("the store has not answered yet")
}
