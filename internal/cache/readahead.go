package cache

import (
	"context"
	"sync"

	"github.com/tiercel/tiercel/internal/ids"
)

const (
	trailPartitions = 1024
	// sequentialChunks is how far a reader must have come to be read ahead of. A
	// single fetch by Kafka is a few calls, and must stay below it.
	sequentialChunks = 4
	// aheadSegments bounds the read-ahead over small segments.
	aheadSegments = 8
)

// trail remembers a partition's recent calls. Readers have no names, so a call
// that starts inside an earlier one counts as the same reader's.
type trail struct {
	mu    sync.Mutex
	calls [16]call
	next  int
}

type call struct {
	segment    ids.ID
	start, end int64
	// nextOffset is that of the next segment, if the call reached this one's end.
	nextOffset int64
	// run is how many bytes the reader had covered at start.
	run int64
}

// noteRead returns how many chunks to read ahead of a call.
func (s *Segment) noteRead(start, end int64) int64 {
	most := s.cache.options.ReadAheadBytes
	if most == 0 {
		return 0
	}
	partition := s.SegmentID().Partition
	t, ok := s.cache.trails.Get(partition)
	if !ok {
		t = &trail{}
		s.cache.trails.Add(partition, t)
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
	return min(most, 2*now.run) / s.ChunkBytes
}

// horizon returns the chunk after the last that is worth having while number is
// being read.
func (c *Cursor) horizon(number int64) int64 {
	window := max(c.segment.cache.options.ReadAheadBytes/c.segment.ChunkBytes, groupChunks)
	wanted := min(c.chunksTo(c.end), number+1+window)
	return min(max(wanted, number+1+c.ahead), c.chunksTo(c.size))
}

// readAhead starts downloads for what comes after chunk number.
func (c *Cursor) readAhead(number int64) {
	c.fill(number+1, c.horizon(number))
	s := c.segment
	beyond := number + 1 + c.ahead - s.Chunks()
	if beyond > 0 && s.cache.options.Next != nil && s.lookingOn.CompareAndSwap(false, true) {
		s.cache.work.Go(func(ctx context.Context) {
			defer s.lookingOn.Store(false)
			s.readOn(ctx, beyond)
		})
	}
}

// fill requests the missing chunks before end in whole groups, and a smaller one
// only where nothing will be added to it.
func (c *Cursor) fill(first, end int64) {
	table, group := c.segment.cache.chunks, c.group()
	if c.ahead > 0 {
		group = min(group, c.ahead)
	}
	final := end == c.chunksTo(c.size) || c.ahead == 0 && end == c.chunksTo(c.end)
	for {
		if first = table.firstMissing(c.key(first), end); first >= end || end-first < group && !final {
			return
		}
		// A failure here comes up again if the chunks are ever asked for.
		pieces, _ := c.pieces(first, min(first+group, end))
		run := table.claimAhead(c.key(first), pieces)
		if run == nil {
			return
		}
		c.segment.download(run)
		first += int64(len(run))
	}
}

// readOn reads count chunks ahead into the segments after s.
func (s *Segment) readOn(ctx context.Context, count int64) {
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
		next.fill(0, min(count, s.Chunks()))
		if count -= s.Chunks(); count <= 0 {
			return
		}
	}
}
