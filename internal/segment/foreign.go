package segment

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/keyring"
	"github.com/tiercel/tiercel/internal/limit"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/store"
)

// A foreign segment is one that another plugin wrote, in a format of its own. It is listed, read and deleted through
// the same functions as the others. Its chunks have no checksums, so whoever reads its log must check the batches.

// Overlay is a bucket whose listings also show foreign segments, under the keys that this format would give them.
// Its other methods reach only Tiercel's own objects.
type Overlay interface {
	store.Bucket
	// Own returns the bucket without the foreign segments.
	Own() store.Bucket
	// ReadForeign fails with store.ErrNotFound if there is no such segment. startOffset may be UnknownOffset.
	ReadForeign(ctx context.Context, id ids.SegmentID, startOffset int64) (*Manifest, error)
	// DeleteForeign removes whatever there is of a segment, the manifest first.
	DeleteForeign(ctx context.Context, id ids.SegmentID) error
	// DeleteUnfinished removes a partition's foreign objects that have no manifest, which listings leave out.
	DeleteUnfinished(ctx context.Context, p ids.Partition) error
}

// UnknownOffset stands for a start offset that the caller does not know.
const UnknownOffset = -1

// Foreign says how a foreign segment is stored. Its maps are by the object's name in this format.
type Foreign struct {
	ForeignReader
	// Keys are the real keys of its objects.
	Keys map[string]string
	// FrameBytes is the size of the parts of the log that can be decoded only from their start, or 0.
	FrameBytes int64
	// ScratchBytes is the memory that one read of an object needs for decoding.
	ScratchBytes map[string]int64
	// HeldBytes is the memory that ForeignReader keeps.
	HeldBytes int64
}

// ForeignReader decodes a foreign segment's objects.
type ForeignReader interface {
	// Read opens a range of the plain log, or of one of the plain indexes, which count as joined in the
	// manifest's order. Bytes that cannot be decoded fail with ErrUndecodable.
	Read(ctx context.Context, quota *limit.Quota, object string, position, length int64) (io.ReadCloser, error)
	// CacheKey returns a key of 32 bytes that is as secret as the segment. It fails if the segment's key is missing.
	CacheKey() ([]byte, error)
}

// ErrUndecodable matches damage that a ForeignReader finds.
var ErrUndecodable = errors.New("cannot be decoded")

// sealBytes is what the disk cache adds to a foreign piece, which it keeps encrypted.
const sealBytes = nonceBytes + tagBytes

// SetForeign completes a manifest that has its Size, and the types and sizes of its Indexes. It cuts the log and the
// indexes into pieces of ChunkBytes, whatever the chunks in the store are, and gives the chunk table one page.
func (m *Manifest) SetForeign(f *Foreign) {
	m.Foreign, m.Owner, m.ChunkBytes = f, OwnerCaller, ChunkBytes
	m.PageChunks, m.Pages = max(m.Chunks(), 1), []PageRef{{MaxTimestampBefore: -1}}
	var position int64
	for i := range m.Indexes {
		index := &m.Indexes[i]
		for at := int64(0); at < index.Size; at += ChunkBytes {
			index.Blocks = append(index.Blocks, foreignBlock(position+at, index.Size-at))
		}
		position += index.Size
	}
}

func foreignBlock(position, left int64) Block {
	return Block{Position: position, Size: min(left, ChunkBytes) + sealBytes}
}

// Key returns the key at which one of the segment's objects is really stored.
func (m *Manifest) Key(object string) string {
	if m.Foreign != nil {
		return m.Foreign.Keys[object]
	}
	return m.SegmentID().Dir() + object
}

// own returns a bucket without its foreign segments, which cost listings to rule out.
func own(bucket store.Bucket) store.Bucket {
	if overlay, ok := bucket.(Overlay); ok {
		return overlay.Own()
	}
	return bucket
}

// deleteForeign removes a segment's foreign objects, unless the segment is in Tiercel's own format.
func deleteForeign(ctx context.Context, bucket store.Bucket, id ids.SegmentID) error {
	overlay, ok := bucket.(Overlay)
	if !ok {
		return nil
	}
	found, err := List(ctx, overlay.Own(), id)
	if err != nil || found.Published() {
		return err
	}
	return overlay.DeleteForeign(ctx, id)
}

// DeleteUnfinishedForeign removes what another plugin's failed copies have left of a partition that is being deleted.
func DeleteUnfinishedForeign(ctx context.Context, bucket store.Bucket, p ids.Partition) error {
	if overlay, ok := bucket.(Overlay); ok {
		return overlay.DeleteUnfinished(ctx, p)
	}
	return nil
}

func newForeignCodec(m *Manifest) (c codec, err error) {
	c.id = m.SegmentID()
	c.key, err = m.Foreign.CacheKey()
	if err == nil {
		c.cipher, err = keyring.NewCipher(c.key)
	}
	return c, err
}

func (d *Download) nextForeign(ctx context.Context, buffer *Buffer) (err error) {
	r, p, last := d.reader, d.pieces[0], d.pieces[len(d.pieces)-1]
	d.pieces = d.pieces[1:]
	if d.body == nil {
		d.body, err = r.Foreign.Read(ctx, r.quota, p.object, p.Position, last.Position+last.PlainBytes-p.Position)
	}
	if err == nil {
		_, err = io.ReadFull(d.body, buffer[:p.PlainBytes])
	}
	if err == nil && d.Stored != nil {
		scratch := NewBuffer()
		defer scratch.Free()
		sealed, _ := r.codec.encode(p.object, p.Position, buffer[:p.PlainBytes], scratch)
		d.Stored(sealed)
	}
	return r.foreignError(p.object, err)
}

func (r *Reader) foreignError(object string, err error) error {
	if errors.Is(err, ErrUndecodable) || errors.Is(err, store.ErrNotFound) || errors.Is(err, store.ErrRange) {
		return r.damaged(object, err)
	}
	return err
}

// maxForeignCheckpointBytes bounds what each of the catalog's parallel reads holds.
const maxForeignCheckpointBytes = 256 << 10

// LearnEpochBefore fills in a foreign segment's EpochBefore from its leader-epoch checkpoint, at the cost of one
// request. It fails only if the store does. A missing key or a damaged index is left for readers to report.
func (m *Manifest) LearnEpochBefore(ctx context.Context) error {
	if m.Foreign == nil || m.LeaderEpochs[0].Epoch == 0 {
		return nil
	}
	r := &Reader{Manifest: m, quota: new(limit.Quota)}
	pieces, _ := r.IndexPieces(pb.IndexType_INDEX_TYPE_LEADER_EPOCH)
	if len(pieces) == 0 || pieces[0].PlainBytes > maxForeignCheckpointBytes {
		return nil
	}
	err := r.Copy(ctx, WriterFunc(func(text []byte) error {
		m.EpochBefore = epochBefore(readCheckpoint(InMemory(text)), m.LeaderEpochs[0])
		return nil
	}), pieces)
	if err != nil && !errkind.DataLoss.Has(err) && !errkind.Precondition.Has(err) {
		return fmt.Errorf("reading the leader epochs of segment %s: %w", m.SegmentID(), err)
	}
	return nil
}
