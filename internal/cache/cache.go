// Package cache reads remote segments through a cache of chunks, and reads
// ahead of a sequential reader.
//
// Everything in it is safe for concurrent use, except a Cursor. Callers get copies of the data, so a stalled caller
// holds no cache memory. Concurrent misses share one download, which continues if a caller gives up. The disk cache
// survives a crash, and is verified whenever it is read.
package cache

import (
	"context"
	"log/slog"
	"sync/atomic"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/keyring"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/store"
)

// Options are the arguments of New.
type Options struct {
	Bucket  store.Bucket
	Keyring *keyring.Keyring
	Budget  *limit.Budget
	Quota   *limit.Quota
	// Priority, if set, holds downloads back for live readers.
	Priority *limit.Priority
	// MemoryBytes covers chunks, manifests and pages of chunk tables.
	MemoryBytes int64
	// DiskBytes of 0 turns the disk cache off.
	DiskBytes      int64
	DiskDir        string
	ReadAheadBytes int64
	// Next returns the segment that follows one, without asking the bucket.
	Next func(*segment.Manifest) (ids.SegmentID, bool)
	// StartOffset, if set, returns a segment's start offset without asking the bucket, or segment.UnknownOffset.
	StartOffset func(ids.SegmentID) int64
	Log         *slog.Logger
}

// Cache is a cache over one bucket.
type Cache struct {
	options   Options
	work      *background.Group
	manifests *shared[ids.SegmentID, *Segment]
	pages     *shared[pageKey, segment.Page]
	chunks    *chunks
	disk      *disk
	recent    *lru.Cache[ids.Partition, *recentReads]

	hits, misses, diskHits atomic.Int64
}

type pageKey struct {
	copy   ids.ID
	number int64
}

// Stats counts chunks, and the bytes held.
type Stats struct {
	// Hits were in memory or already being downloaded. DiskHits were read from the disk cache, either for one of the
	// Misses or for read-ahead.
	Hits, Misses, DiskHits int64
	MemoryBytes, DiskBytes int64
}

// New returns a cache that must be closed.
func New(options Options) (*Cache, error) {
	c := &Cache{options: options, work: background.NewGroup()}
	share := options.MemoryBytes / 16
	c.manifests = newShared[ids.SegmentID](c.work, share, (*Segment).weight)
	c.pages = newShared[pageKey](c.work, share, func(page segment.Page) int64 { return int64(len(page)) + entryOverhead })
	c.chunks = newChunks(options.MemoryBytes-2*share, options.Budget)
	c.recent, _ = lru.New[ids.Partition, *recentReads](trackedPartitions) // fails only for a size below 1
	var err error
	c.disk, err = openDisk(options.DiskDir, options.DiskBytes, options.Log)
	return c, err
}

// Close ends every download.
func (c *Cache) Close() { c.work.Stop() }

// Stats returns the counts so far.
func (c *Cache) Stats() Stats {
	return Stats{c.hits.Load(), c.misses.Load(), c.diskHits.Load(), c.chunks.size() + c.manifests.size() + c.pages.size(), c.disk.size()}
}

// Segment is a remote segment that can be read.
type Segment struct {
	*segment.Reader
	cache *Cache
	// prefetchingNext is true while the segments after this one are being read ahead.
	prefetchingNext atomic.Bool
}

// entryOverhead is roughly how many bytes a cache entry takes beyond its content.
const entryOverhead = 256

func (s *Segment) weight() int64 {
	refs := len(s.Pages) + len(s.LeaderEpochs)
	if s.Transactions != nil {
		refs += s.Transactions.Len()
	}
	for _, index := range s.Indexes {
		refs += len(index.Blocks) + 1
	}
	weight := int64(2048 + 48*refs + len(s.CustomMetadata))
	if s.Foreign != nil {
		weight += s.Foreign.HeldBytes
	}
	return weight
}

// Open fails with errkind.NotFound if the segment does not exist.
func (c *Cache) Open(ctx context.Context, id ids.SegmentID) (*Segment, error) {
	return c.manifests.get(ctx, id, func(ctx context.Context) (*Segment, error) {
		startOffset := int64(segment.UnknownOffset)
		if c.options.StartOffset != nil {
			startOffset = c.options.StartOffset(id)
		}
		m, err := segment.ReadManifestAt(ctx, c.options.Bucket, id, startOffset)
		if err != nil {
			return nil, err
		}
		reader, err := segment.Open(c.options.Bucket, m, c.options.Keyring, c.options.Quota)
		return &Segment{Reader: reader, cache: c}, err
	})
}

// Forget makes the next Open of a segment ask the bucket.
func (c *Cache) Forget(id ids.SegmentID) { c.manifests.forget(id) }

// explain checks a DataLoss error by reading the manifest again. If the segment was deleted or replaced since it was
// opened, it returns that as the error, since nothing is damaged.
func (s *Segment) explain(ctx context.Context, err error) error {
	if !errkind.DataLoss.Has(err) {
		return err
	}
	id := s.SegmentID()
	s.cache.Forget(id)
	now, manifestErr := segment.ReadManifestAt(ctx, s.cache.options.Bucket, id, s.StartOffset)
	if manifestErr != nil {
		return manifestErr
	}
	if now.CopyID != s.CopyID {
		return errkind.Unavailable.Errorf("segment %s was replaced while it was read", id)
	}
	return err
}

// page returns a page of the chunk table. It loads the next page in the same request, for reads that cross into it.
func (s *Segment) page(ctx context.Context, number int64) (segment.Page, error) {
	return s.cache.pages.get(ctx, pageKey{s.CopyID, number}, func(ctx context.Context) (segment.Page, error) {
		if scratch := s.scratchBytes(false); scratch > 0 {
			if err := s.cache.options.Budget.Acquire(ctx, scratch); err != nil {
				return nil, err
			}
			defer s.cache.options.Budget.Release(scratch)
		}
		pages, err := s.ReadPages(ctx, number, 2)
		if len(pages) == 0 {
			return nil, s.explain(ctx, err)
		}
		if len(pages) > 1 {
			s.cache.pages.put(pageKey{s.CopyID, number + 1}, pages[1])
		}
		return pages[0], nil
	})
}

// Seek returns the position of a batch at or shortly before the target.
func (s *Segment) Seek(ctx context.Context, target segment.Target) (int64, error) {
	if s.Foreign != nil {
		return (&Cursor{ctx: ctx, segment: s, size: s.Size, visited: -1}).seekForeign(target)
	}
	page, err := s.page(ctx, s.PageFor(target))
	if err != nil {
		return 0, err
	}
	return page.Seek(target), nil
}
