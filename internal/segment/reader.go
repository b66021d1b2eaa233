package segment

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/keyring"
	"github.com/tiercel/tiercel/internal/limit"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/store"
)

// Reader reads a stored segment, and verifies each byte before handing it over, unless the segment is foreign.
// It keeps nothing but the manifest, and is safe for concurrent use.
type Reader struct {
	*Manifest
	bucket store.Bucket
	codec  codec
	quota  *limit.Quota
}

// Open makes no request. It fails if the segment's key is not in keys.
func Open(bucket store.Bucket, m *Manifest, keys *keyring.Keyring, quota *limit.Quota) (*Reader, error) {
	c, err := newCodec(m.SegmentID(), m.Layout, keys)
	if m.Foreign != nil {
		c, err = newForeignCodec(m)
	}
	return &Reader{Manifest: m, bucket: bucket, codec: c, quota: quota}, err
}

// Piece is a chunk of the log, of an index or of the chunk table.
type Piece struct {
	Block
	object string
	// PlainBytes is its size once decoded.
	PlainBytes int64
}

// LogPiece returns a chunk of the log, given the page that lists it. A foreign segment needs no page.
func (r *Reader) LogPiece(page Page, chunk int64) Piece {
	position := chunk * r.ChunkBytes
	size := min(r.ChunkBytes, r.Size-position)
	if r.Foreign != nil {
		return Piece{foreignBlock(position, size), DataName, size}
	}
	return Piece{page.Block(chunk % r.PageChunks), DataName, size}
}

// ErrNoIndex tells a segment that lacks an index from one that does not exist.
var ErrNoIndex = errors.New("no index")

// IndexPieces returns the chunks of an index, or ErrNoIndex.
func (r *Reader) IndexPieces(kind pb.IndexType) ([]Piece, error) {
	i := slices.IndexFunc(r.Indexes, func(index StoredIndex) bool { return index.Type == IndexNames[kind] })
	if i < 0 {
		return nil, errkind.NotFound.Errorf("segment %s has %w of type %v", r.SegmentID(), ErrNoIndex, kind)
	}
	return r.indexPieces(r.Indexes[i]), nil
}

func (r *Reader) indexPieces(index StoredIndex) []Piece {
	pieces := make([]Piece, len(index.Blocks))
	for i, block := range index.Blocks {
		pieces[i] = Piece{block, IndexesName, min(r.ChunkBytes, index.Size-int64(i)*r.ChunkBytes)}
	}
	return pieces
}

// Decode verifies the stored piece at the start of buffer, and leaves the plain
// bytes there.
func (r *Reader) Decode(p Piece, buffer *Buffer) error {
	if r.Foreign != nil {
		// This is what Download.Stored was given, and its encryption shows any damage.
		p.CRC32C = checksum(buffer[:p.Size])
	}
	if err := r.codec.decode(p.object, p.Block, buffer, p.PlainBytes); err != nil {
		return r.damaged(p.object, fmt.Errorf("the chunk at position %d: %w", p.Position, err))
	}
	return nil
}

// ErrIndexesDamaged matches damage in a segment's indexes object. Its log may still be sound.
var ErrIndexesDamaged = errors.New(IndexesName + " is damaged")

func (r *Reader) damaged(object string, cause error) error {
	if object == IndexesName {
		return errkind.DataLoss.Errorf("%s%w: %w", strings.TrimSuffix(r.Key(object), IndexesName), ErrIndexesDamaged, cause)
	}
	return errkind.DataLoss.Errorf("%s is damaged: %w", r.Key(object), cause)
}

// Download reads neighbouring pieces with one request. Close it after use.
type Download struct {
	reader *Reader
	pieces []Piece
	body   io.ReadCloser
	// Stored, if set, is called with each piece's stored bytes once their checksum matches, before they are decoded.
	// For a foreign piece it gets the plain bytes in encrypted form. Decode takes either.
	Stored func([]byte)
}

// Download prepares to read pieces, which follow one another in one object. The first Next makes the request.
func (r *Reader) Download(pieces []Piece) *Download { return &Download{reader: r, pieces: pieces} }

// Next leaves the next piece's plain bytes at the start of buffer.
func (d *Download) Next(ctx context.Context, buffer *Buffer) error {
	if d.reader.Foreign != nil {
		return d.nextForeign(ctx, buffer)
	}
	p := d.pieces[0]
	stored := buffer[:p.Size]
	err := d.read(ctx, stored)
	if err == nil && d.Stored != nil && checksum(stored) == p.CRC32C {
		d.Stored(stored)
	}
	if err == nil {
		err = d.reader.Decode(p, buffer)
	}
	// Download the piece once more, to tell damage in transit from damage in the store.
	if errors.Is(err, errChecksum) {
		d.Close()
		err = d.read(ctx, stored)
		if err == nil {
			err = d.reader.Decode(p, buffer)
		}
	}
	if errors.Is(err, store.ErrNotFound) || errors.Is(err, store.ErrRange) {
		err = d.reader.damaged(p.object, fmt.Errorf("at or after position %d: %w", p.Position, err))
	}
	d.pieces = d.pieces[1:]
	return err
}

func (d *Download) read(ctx context.Context, into []byte) (err error) {
	if d.body == nil {
		first, last := d.pieces[0], d.pieces[len(d.pieces)-1]
		d.body, err = d.reader.bucket.Get(ctx, store.GetRequest{
			Key: d.reader.SegmentID().Dir() + first.object, Offset: first.Position, Length: max(last.Position+last.Size-first.Position, first.Size),
		})
		if err != nil {
			d.body = nil
			return err
		}
	}
	err = d.reader.quota.ReadFull(ctx, d.body, into)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errkind.Unavailable.Errorf("a download from %s ended early: %v", d.reader.SegmentID().Dir(), err.Error())
	}
	return err
}

// Close ends the request.
func (d *Download) Close() {
	if d.body != nil {
		_ = d.body.Close()
		d.body = nil
	}
}

// Copy writes the plain bytes of neighbouring pieces to w, a piece at a time.
func (r *Reader) Copy(ctx context.Context, w io.Writer, pieces []Piece) error {
	buffer := NewBuffer()
	defer buffer.Free()
	download := r.Download(pieces)
	defer download.Close()
	for _, p := range pieces {
		if err := download.Next(ctx, buffer); err != nil {
			return err
		}
		if _, err := w.Write(buffer[:p.PlainBytes]); err != nil {
			return err
		}
	}
	return nil
}

// ReadPages returns up to count pages of the chunk table, with one request.
func (r *Reader) ReadPages(ctx context.Context, first, count int64) ([]Page, error) {
	if r.Foreign != nil {
		page, err := r.foreignPage(ctx)
		if err != nil {
			return nil, err
		}
		return []Page{page}, nil
	}
	var pieces []Piece
	for n := first; n < min(first+count, int64(len(r.Pages))); n++ {
		pieces = append(pieces, Piece{r.Pages[n].Block, IndexesName, min(r.PageChunks, r.Chunks()-n*r.PageChunks) * EntryBytes})
	}
	var pages []Page
	err := r.Copy(ctx, WriterFunc(func(b []byte) error {
		if err := Page(b).check(r.Manifest); err != nil {
			return r.damaged(IndexesName, fmt.Errorf("page %d: %w", first+int64(len(pages)), err))
		}
		pages = append(pages, bytes.Clone(b))
		return nil
	}), pieces)
	return pages, err
}

// CopyLog writes the log to w from the start of a chunk to the end, a chunk at
// a time.
func (r *Reader) CopyLog(ctx context.Context, w io.Writer, chunk int64) error {
	for chunk < r.Chunks() {
		number := chunk / r.PageChunks
		var page Page
		if r.Foreign == nil {
			pages, err := r.ReadPages(ctx, number, 1)
			if err != nil {
				return err
			}
			page = pages[0]
		}
		var pieces []Piece
		for ; chunk < min((number+1)*r.PageChunks, r.Chunks()); chunk++ {
			pieces = append(pieces, r.LogPiece(page, chunk))
		}
		if err := r.Copy(ctx, w, pieces); err != nil {
			return err
		}
	}
	return nil
}

// Verify reads every byte, and checks the batches and the digest. It reports its progress through the log to checked,
// if that is not nil.
func (r *Reader) Verify(ctx context.Context, checked func(bytes int64)) error {
	if r.Foreign != nil {
		return r.verifyForeign(ctx, checked)
	}
	for _, index := range r.Indexes {
		if err := r.Copy(ctx, io.Discard, r.indexPieces(index)); err != nil {
			return err
		}
	}
	key := r.SegmentID().Dir() + DataName
	seen, left := newScan(r.ChunkBytes), r.Size
	err := r.CopyLog(ctx, WriterFunc(func(chunk []byte) error {
		left -= int64(len(chunk))
		if _, err := seen.take(chunk, checksum(chunk), left == 0); err != nil {
			return errkind.DataLoss.Errorf("%s is damaged: %w", key, err)
		}
		if checked != nil {
			checked(int64(len(chunk)))
		}
		return nil
	}), 0)
	if err == nil && !bytes.Equal(r.Digest, r.codec.digest(seen.content.Sum(nil))) {
		return errkind.DataLoss.Errorf("%s is not the content that its manifest describes", key)
	}
	return err
}

// WriterFunc makes a function an io.Writer, for use with Copy and CopyLog.
type WriterFunc func([]byte) error

func (f WriterFunc) Write(p []byte) (int, error) { return len(p), f(p) }
