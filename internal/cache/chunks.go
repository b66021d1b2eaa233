package cache

import (
	"bytes"
	"sync"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/segment"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

type chunkKey struct {
	copy ids.ID
	// index is zero for the log.
	index  pb.IndexType
	number int64
}

func (k chunkKey) plus(n int) chunkKey {
	k.number += int64(n)
	return k
}

// chunk is a chunk that is in memory or is being downloaded.
type chunk struct {
	key   chunkKey
	piece segment.Piece
	// ready is closed once data or err is set.
	ready chan struct{}
	data  []byte
	err   error
	// sum is the checksum of a foreign chunk's data, and is set with it.
	sum uint32

	// The rest is guarded by the table's lock.
	buffer *segment.Buffer
	// pins counts the download and the readers that still need data.
	pins int
	// charged is how many bytes of the budget the chunk holds. They are released when its last pin goes.
	charged int64
	cached  bool
	// ahead is true for a chunk that was read ahead and not yet asked for.
	ahead bool
}

// footprint is the memory that a chunk takes: a whole pooled buffer, unless it is small enough to be copied out of it.
func footprint(p segment.Piece) int64 {
	if p.PlainBytes > segment.ChunkBytes/2 {
		return segment.BufferBytes
	}
	return p.PlainBytes + entryOverhead
}

// chunks is the table of chunks in memory.
type chunks struct {
	budget *limit.Budget

	mu          sync.Mutex
	downloading map[chunkKey]*chunk
	cached      *weighted[chunkKey, *chunk]
	// aheadBytes stays under half the capacity, or read-ahead would evict itself.
	aheadBytes int64
}

func newChunks(capacity int64, budget *limit.Budget) *chunks {
	t := &chunks{budget: budget, downloading: map[chunkKey]*chunk{}}
	t.cached = newWeighted(capacity, func(c *chunk) int64 { return footprint(c.piece) }, func(_ chunkKey, c *chunk) {
		c.cached = false
		t.noLongerAhead(c)
		t.releaseIfUnused(c)
	})
	return t
}

func (t *chunks) size() int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.cached.used
}

func (t *chunks) noLongerAhead(c *chunk) {
	if c.ahead {
		c.ahead = false
		t.aheadBytes -= footprint(c.piece)
	}
}

// releaseIfUnused returns an unpinned chunk's budget, and also its buffer unless it is cached. The caller holds mu.
func (t *chunks) releaseIfUnused(c *chunk) {
	if c.pins > 0 {
		return
	}
	if c.charged > 0 {
		t.budget.Release(c.charged)
		c.charged = 0
	}
	if !c.cached && c.buffer != nil {
		c.buffer.Free()
		c.buffer = nil
	}
}

// pin keeps a chunk's data valid until unpin. It returns nil if the chunk is neither cached nor being downloaded.
func (t *chunks) pin(key chunkKey) *chunk {
	t.mu.Lock()
	defer t.mu.Unlock()
	c, ok := t.cached.Get(key)
	if !ok {
		c = t.downloading[key]
		if c == nil {
			return nil
		}
	}
	c.pins++
	t.noLongerAhead(c)
	return c
}

func (t *chunks) unpin(c *chunk) {
	t.mu.Lock()
	defer t.mu.Unlock()
	c.pins--
	t.releaseIfUnused(c)
}

func (t *chunks) drop(key chunkKey) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cached.Remove(key)
}

func (t *chunks) has(key chunkKey) bool { return t.cached.Contains(key) || t.downloading[key] != nil }

// firstMissing returns the first chunk from key on that is neither cached nor being downloaded, or else end.
// The chunks before it count as used. Otherwise other readers would push them out before their own reader came.
func (t *chunks) firstMissing(key chunkKey, end int64) int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	for key.number < end && t.has(key) {
		t.cached.Get(key)
		key.number++
	}
	return key.number
}

func (t *chunks) claim(key chunkKey, piece segment.Piece, charged int64) *chunk {
	c := &chunk{key: key, piece: piece, ready: make(chan struct{}), pins: 1, charged: charged}
	t.downloading[key] = c
	return c
}

// claimNeeded registers a download of the first piece, pinned for the caller, and of as many that follow as are missing
// and fit the budget. It returns nil if the first is no longer missing. The caller has acquired segment.BufferBytes of
// the budget, and claimNeeded takes that over in either case.
func (t *chunks) claimNeeded(first chunkKey, pieces []segment.Piece) []*chunk {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.has(first) {
		t.budget.Release(segment.BufferBytes)
		return nil
	}
	run := []*chunk{t.claim(first, pieces[0], segment.BufferBytes)}
	run[0].pins++
	for i := 1; i < len(pieces) && !t.has(first.plus(i)) && t.budget.TryAcquire(footprint(pieces[i])); i++ {
		run = append(run, t.claim(first.plus(i), pieces[i], footprint(pieces[i])))
	}
	return run
}

// claimAhead registers a read-ahead of the pieces before the first one that is not missing. If they do not all fit, it
// claims none, because one large request later is cheaper than a small one now. It also takes scratch bytes of the
// budget for the download.
func (t *chunks) claimAhead(first chunkKey, pieces []segment.Piece, scratch int64) []*chunk {
	t.mu.Lock()
	defer t.mu.Unlock()
	var count int
	var size int64
	for ; count < len(pieces) && !t.has(first.plus(count)); count++ {
		size += footprint(pieces[count])
	}
	if count == 0 || t.aheadBytes+size > t.cached.capacity/2 || !t.budget.TryAcquire(size+scratch) {
		return nil
	}
	t.aheadBytes += size
	run := make([]*chunk, count)
	for i := range run {
		run[i] = t.claim(first.plus(i), pieces[i], footprint(pieces[i]))
		run[i].ahead = true
	}
	return run
}

// finish ends a chunk's download with the data in buffer or with err, and wakes its readers. It takes over buffer.
func (t *chunks) finish(c *chunk, buffer *segment.Buffer, err error) {
	c.err = err
	if err == nil {
		c.data = buffer[:c.piece.PlainBytes]
	}
	if buffer != nil && (err != nil || footprint(c.piece) < segment.BufferBytes) {
		c.data = bytes.Clone(c.data)
		buffer.Free()
		buffer = nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.downloading, c.key)
	c.buffer, c.cached = buffer, err == nil
	if c.cached {
		t.cached.put(c.key, c)
	} else {
		t.noLongerAhead(c)
	}
	close(c.ready)
	c.pins--
	t.releaseIfUnused(c)
}
