package cache

import (
	"context"
	"sync"

	"github.com/tiercel/tiercel/internal/ids"
)

const (
	trackedPartitions = 1024
	// sequentialChunks is how many chunks a reader must have read in sequence before read-ahead starts. One fetch by
	// Kafka makes a few calls, and must not be enough to start it.
	sequentialChunks = 4
	// aheadSegments is the most segments that read-ahead goes into, which matters when they are small.
	aheadSegments = 8
)

// recentReads has a partition's last few calls. Calls do not identify their reader, so one that starts inside or at the
// end of an earlier call is taken to continue it.
type recentReads struct {
	mu    sync.Mutex
	calls [16]call
	next  int
}

type call struct {
	segment    ids.ID
	start, end int64
	// nextOffset is the next segment's start offset if the call reached this segment's end, or else -1.
	nextOffset int64
	// run is how many bytes the reader had read in sequence before this call.
	run int64
}

// noteRead records a call, and returns how many chunks to read ahead of it.
func (s *Segment) noteRead(start, end int64) int64 {
	maxBytes := s.cache.options.ReadAheadBytes
	if maxBytes == 0 {
		return 0
	}
	partition := s.SegmentID().Partition
	t, ok := s.cache.recent.Get(partition)
	if !ok {
		t = &recentReads{}
		s.cache.recent.Add(partition, t)
	}
	now := call{segment: s.ID, start: start, end: end, nextOffset: -1}
	if end == s.Size {
		now.nextOffset = s.EndOffset + 1
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, before := range t.calls {
		if before.segment == s.ID && before.start <= start && start <= before.end {
			now.run = max(now.run, before.run+start-before.start)
		} else if before.nextOffset == s.StartOffset && start < s.ChunkBytes {
			now.run = max(now.run, before.run+before.end-before.start)
		}
	}
	t.calls[t.next], t.next = now, (t.next+1)%len(t.calls)
	if now.run < sequentialChunks*s.ChunkBytes {
		return 0
	}
	return min(maxBytes, 2*now.run) / s.ChunkBytes
}

// prefetchEnd returns the end, exclusive, of the chunks that are worth downloading while chunk number is being read.
func (c *Cursor) prefetchEnd(number int64) int64 {
	window := max(c.segment.cache.options.ReadAheadBytes/c.segment.ChunkBytes, groupChunks)
	wanted := min(c.chunksTo(c.end), number+1+window)
	return min(max(wanted, number+1+c.ahead), c.chunksTo(c.size))
}

// readAhead starts downloads for what comes after chunk number.
func (c *Cursor) readAhead(number int64) {
	c.prefetch(number+1, c.prefetchEnd(number))
	s := c.segment
	beyond := number + 1 + c.ahead - s.Chunks()
	if beyond > 0 && s.cache.options.Next != nil && s.prefetchingNext.CompareAndSwap(false, true) {
		s.cache.work.Go(func(ctx context.Context) {
			defer s.prefetchingNext.Store(false)
			s.prefetchNextSegments(ctx, beyond)
		})
	}
}

// prefetch downloads the missing chunks from first up to end, in whole groups. It requests a smaller group only at the
// end of the segment or of the read, where waiting would not fill the group.
func (c *Cursor) prefetch(first, end int64) {
	table, group := c.segment.cache.chunks, c.group()
	if c.ahead > 0 {
		group = min(group, c.ahead)
	}
	final := end == c.chunksTo(c.size) || c.ahead == 0 && end == c.chunksTo(c.end)
	for {
		first = table.firstMissing(c.key(first), end)
		if first >= end || end-first < group && !final {
			return
		}
		// A failure here comes up again if the chunks are ever asked for.
		pieces, _ := c.pieces(first, c.toFrameEnd(min(first+group, end)))
		scratch := c.segment.scratchBytes(c.index == 0)
		run := table.claimAhead(c.key(first), pieces, scratch)
		if run == nil {
			return
		}
		c.segment.download(run, scratch)
		first += int64(len(run))
	}
}

// prefetchNextSegments reads count chunks ahead into the segments after s.
func (s *Segment) prefetchNextSegments(ctx context.Context, count int64) {
	for range aheadSegments {
		id, ok := s.cache.options.Next(s.Manifest)
		if !ok {
			return
		}
		var err error
		if s, err = s.cache.Open(ctx, id); err != nil {
			return
		}
		if _, err := s.page(ctx, 0); err != nil {
			return
		}
		next := &Cursor{ctx: ctx, segment: s, size: s.Size, ahead: groupChunks}
		next.prefetch(0, min(count, s.Chunks()))
		count -= s.Chunks()
		if count <= 0 {
			return
		}
	}
}
