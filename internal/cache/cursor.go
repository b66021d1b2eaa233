package cache

import (
	"context"
	"errors"
	"hash/crc32"
	"io"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/segment"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// groupChunks is the most chunks in one request.
const groupChunks = 8

// Cursor reads a segment's log or one of its indexes, for one call.
type Cursor struct {
	ctx     context.Context
	segment *Segment
	size    int64
	index   pb.IndexType
	// indexPieces are all of an index's pieces.
	indexPieces []segment.Piece
	// end is where the caller expects to stop.
	end int64
	// ahead is how many chunks to read ahead of the current one, even past end.
	ahead int64
	// visited is the highest chunk that has been read, or -1.
	visited int64

	// For a foreign log, sound is what has been checked, and sums has the checksum of each chunk that has been seen.
	sound soundRange
	sums  map[int64]uint32
}

// Log returns a cursor for a caller that expects to read from start to end. It
// may read elsewhere too, in smaller requests.
func (s *Segment) Log(ctx context.Context, start, end int64) *Cursor {
	end = min(end, s.Size)
	return &Cursor{ctx: ctx, segment: s, size: s.Size, end: end, ahead: s.noteRead(start, end), visited: -1}
}

// Index returns a cursor for a whole index, or errkind.NotFound.
func (s *Segment) Index(ctx context.Context, kind pb.IndexType) (*Cursor, error) {
	pieces, err := s.IndexPieces(kind)
	c := &Cursor{ctx: ctx, segment: s, index: kind, indexPieces: pieces, visited: -1}
	for _, piece := range pieces {
		c.size += piece.PlainBytes
	}
	c.end = c.size
	return c, err
}

// Size is that of the log or the index.
func (c *Cursor) Size() int64 { return c.size }

// Expect says that the caller will read on to end.
func (c *Cursor) Expect(end int64) { c.end = min(max(c.end, end), c.size) }

// ReadAt fills p with verified bytes.
func (c *Cursor) ReadAt(p []byte, position int64) (int, error) {
	c.Expect(position + int64(len(p)))
	if c.isForeignLog() {
		return c.readChecked(p, position)
	}
	return c.readCached(p, position)
}

func (c *Cursor) readCached(p []byte, position int64) (int, error) {
	for done := 0; done < len(p); {
		at := position + int64(done)
		if at >= c.size {
			return done, io.EOF
		}
		if err := c.withChunk(at, func(data []byte) { done += copy(p[done:], data) }); err != nil {
			return done, err
		}
	}
	return len(p), nil
}

// errAbandoned fails the chunks that follow a damaged one in the same request. Their readers request them again.
var errAbandoned = errors.New("download abandoned")

// withChunk calls use with the bytes from position to the end of its chunk. If their download was abandoned, it
// returns nil without the call, and the caller asks again.
func (c *Cursor) withChunk(position int64, use func(data []byte)) error {
	cache, number := c.segment.cache, position/c.segment.ChunkBytes
	chunk, counter := cache.chunks.pin(c.key(number)), &cache.hits
	for chunk == nil {
		var err error
		if chunk, err = c.fetch(number); err != nil {
			return err
		}
		counter = &cache.misses
	}
	defer cache.chunks.unpin(chunk)
	if number > c.visited {
		c.visited = number
		counter.Add(1)
		c.readAhead(number)
	}
	select {
	case <-chunk.ready:
	case <-c.ctx.Done():
		return c.ctx.Err()
	}
	err := chunk.err
	if err == nil && c.isForeignLog() {
		err = c.noteSum(chunk)
	}
	if err == nil {
		use(chunk.data[position%c.segment.ChunkBytes:])
	} else if errors.Is(err, errAbandoned) {
		return nil
	}
	return err
}

func (c *Cursor) key(number int64) chunkKey { return chunkKey{c.segment.CopyID, c.index, number} }

// chunksTo returns how many chunks hold the bytes before position.
func (c *Cursor) chunksTo(position int64) int64 {
	return (position + c.segment.ChunkBytes - 1) / c.segment.ChunkBytes
}

// group is the most chunks in one request that a cache of this size can keep.
func (c *Cursor) group() int64 {
	return min(max(c.segment.cache.chunks.cached.capacity/(4*c.segment.ChunkBytes), 1), groupChunks)
}

func (c *Cursor) pieces(first, end int64) ([]segment.Piece, error) {
	if c.index != 0 {
		return c.indexPieces[first:end], nil
	}
	pieces := make([]segment.Piece, 0, end-first)
	var page segment.Page
	for number := first; number < end; number++ {
		if c.segment.Foreign == nil && (page == nil || number%c.segment.PageChunks == 0) {
			var err error
			if page, err = c.segment.page(c.ctx, number/c.segment.PageChunks); err != nil {
				return pieces, err
			}
		}
		pieces = append(pieces, c.segment.LogPiece(page, number))
	}
	return pieces, nil
}

// fetch starts to download a chunk and the wanted ones after it, and returns it pinned. It returns nil if another
// reader downloaded the chunk meanwhile and it has been evicted already.
func (c *Cursor) fetch(number int64) (*chunk, error) {
	cache := c.segment.cache
	pieces, err := c.pieces(number, c.toFrameEnd(min(number+c.group(), c.prefetchEnd(number))))
	if len(pieces) == 0 {
		return nil, err
	}
	scratch := c.segment.scratchBytes(c.index == 0)
	if err := cache.options.Budget.Acquire(c.ctx, segment.BufferBytes+scratch); err != nil {
		return nil, err
	}
	run := cache.chunks.claimNeeded(c.key(number), pieces)
	if run == nil {
		cache.options.Budget.Release(scratch)
		return cache.chunks.pin(c.key(number)), nil
	}
	c.segment.download(run, scratch)
	return run[0], nil
}

// download fills consecutive chunks in the background. It reads the disk cache until a chunk is missing there, and gets
// that one and all the rest from the bucket in one request. At the end it releases scratch bytes of the budget.
func (s *Segment) download(run []*chunk, scratch int64) {
	cache := s.cache
	cache.work.Go(func(ctx context.Context) {
		defer cache.options.Budget.Release(scratch)
		var download *segment.Download
		var err error
		for i, chunk := range run {
			if err != nil {
				cache.chunks.finish(chunk, nil, err)
				continue
			}
			cache.options.Priority.Yield(ctx, chunk.piece.PlainBytes)
			buffer := segment.NewBuffer()
			err = errkind.Catch(func() error {
				if download == nil {
					if cache.disk.read(chunk.key, buffer[:chunk.piece.Size], func() error { return s.Decode(chunk.piece, buffer) }) {
						cache.diskHits.Add(1)
						return nil
					}
					download = s.Download(piecesOf(run[i:]))
				}
				if cache.disk != nil {
					download.Stored = func(stored []byte) { cache.disk.write(chunk.key, stored) }
				}
				return s.explain(ctx, download.Next(ctx, buffer))
			})
			if s.Foreign != nil {
				chunk.sum = crc32.Checksum(buffer[:chunk.piece.PlainBytes], castagnoli)
			}
			cache.chunks.finish(chunk, buffer, err)
			if errkind.DataLoss.Has(err) {
				err = errAbandoned
			}
		}
		if download != nil {
			download.Close()
		}
	})
}

func piecesOf(run []*chunk) []segment.Piece {
	pieces := make([]segment.Piece, len(run))
	for i, chunk := range run {
		pieces[i] = chunk.piece
	}
	return pieces
}
