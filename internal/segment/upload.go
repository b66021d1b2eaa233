package segment

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/keyring"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/store"
)

// Uploader writes segments to a bucket.
type Uploader struct {
	Bucket      store.Bucket
	Compression string
	// StorageClass applies to the data and the indexes. Manifests and markers get the store's default.
	StorageClass string
	// Keyring, if not nil, encrypts new segments.
	Keyring     *keyring.Keyring
	PartBytes   int64
	Concurrency int
	SpoolDir    string
	Quota       *limit.Quota
	// ID, if set, stays the same across restarts, and no two processes have it at once.
	ID ids.ID
	// ChunkBytes and PageChunks are left at zero, except to test with little data.
	ChunkBytes, PageChunks int64
}

// Attempt is one try at an upload.
type Attempt struct {
	Journal Journal
	// Finished is true if a copy under this id is known to have succeeded, so
	// that its objects need not be read again.
	Finished bool
	// Sent is told of bytes of the log that the store has, from any goroutine.
	Sent func(bytes int64)
}

// ErrAgain is wrapped by failures that a new attempt gets past at once.
var ErrAgain = errors.New("the copy must start again")

var errStale = errors.New("the source differs from the parts sent earlier")

// MemoryBytes is about the most that one upload holds.
func (up Uploader) MemoryBytes() int64 {
	if up.Compression == CompressionZstd || up.Keyring != nil {
		return 4 * ChunkBytes
	}
	return 2 * ChunkBytes
}

type upload struct {
	Uploader
	Attempt
	id       ids.SegmentID
	src      *Source
	progress *progress
	codec    codec
	// found is what the bucket held at the start, if that was looked at.
	found Objects
	seen  *scan
}

// Upload stores a segment, or finds it stored with the same content. It goes on
// from the parts that the journal and the store still have.
func (up Uploader) Upload(ctx context.Context, src *Source, attempt Attempt) (*Manifest, error) {
	id, err := src.Check()
	if err != nil {
		return nil, err
	}
	if src.Metadata.SegmentSizeInBytes == 0 {
		if src, err = src.standIn(); err != nil {
			return nil, err
		}
	}
	u := &upload{Uploader: up, Attempt: attempt, id: id, src: src}
	m, err := u.run(ctx)
	switch {
	case err == nil || ctx.Err() != nil:
	case u.sourceUnchanged() != nil:
		err = u.sourceUnchanged()
	case errors.Is(err, errStale), errors.Is(err, store.ErrNoUpload), errors.Is(err, store.ErrInvalidPart):
		err = u.startAgain(ctx, err)
	case errors.Is(err, store.ErrNotFound):
		err = errkind.Unavailable.Errorf("segment %s was removed while it was copied: %w", id, ErrAgain)
	}
	return m, err
}

func (u *upload) run(ctx context.Context) (*Manifest, error) {
	if err := u.loadPlan(); err != nil {
		return nil, err
	}
	// A small segment is quicker to send than to ask about.
	if u.Finished || u.progress.resumed || u.src.Metadata.SegmentSizeInBytes > u.PartBytes {
		var err error
		if u.found, err = List(ctx, u.Bucket, u.id); err != nil {
			return nil, err
		}
		if u.found.blocksCopy() {
			return nil, u.blocked(ctx, u.found)
		}
		if u.found.Published() {
			return u.adopt(ctx)
		}
	}
	u.Finished = false
	m, err := u.write(ctx)
	if errors.Is(err, store.ErrExists) || errkind.Exists.Has(err) {
		if m, adoptErr := u.adopt(ctx); !errkind.Exists.Has(err) || !errors.Is(adoptErr, store.ErrNotFound) {
			return m, adoptErr
		}
	}
	if err != nil {
		return nil, err
	}
	return m, u.confirm(ctx, m)
}

func (u *upload) loadPlan() (err error) {
	u.progress = &progress{journal: u.Journal}
	p, size := &u.progress.plan, u.src.Metadata.SegmentSizeInBytes
	compression := cmp.Or(u.Compression, CompressionNone)
	known, err := u.progress.get(planName, p)
	if err != nil {
		return err
	}
	u.progress.resumed = known && p.Version <= journalVersion && p.Size == size &&
		(p.Layout.Encryption != nil) == (u.Keyring != nil)
	if !u.progress.resumed {
		if known {
			if err := u.Journal.Clear(); err != nil {
				return err
			}
		}
		*p = plan{Version: journalVersion, Size: size, PartBytes: u.PartBytes, Layout: Layout{
			CopyID: ids.NewID(), Compression: compression,
			ChunkBytes: cmp.Or(u.ChunkBytes, ChunkBytes), PageChunks: cmp.Or(u.PageChunks, pageChunks),
		}}
		if u.Keyring != nil {
			if p.Layout.Encryption, err = u.Keyring.NewKey(u.id.Dir()); err != nil {
				return err
			}
		}
	}
	u.codec, err = newCodec(u.id, p.Layout, u.Keyring)
	return err
}

func (u *upload) startAgain(ctx context.Context, cause error) error {
	found, err := List(ctx, u.Bucket, u.id)
	if err != nil {
		return err
	}
	if errors.Is(cause, errStale) {
		if found.has(DataName) {
			return errkind.Exists.Errorf("an unfinished copy of segment %s holds other content: delete the segment first", u.id)
		}
		if err := errors.Join(abortUploads(ctx, u.Bucket, u.id), u.Journal.Clear()); err != nil {
			return err
		}
	} else if errors.Is(cause, store.ErrInvalidPart) {
		if err := abortUploads(ctx, u.Bucket, u.id); err != nil {
			return err
		}
	}
	return errkind.Unavailable.Errorf("segment %s: %w: %w", u.id, cause, ErrAgain)
}

func (u *upload) blocked(ctx context.Context, found Objects) error {
	// Our own marker is that of work which has ended, since work on a segment takes turns.
	if u.Marked(found) {
		if err := u.Unmark(ctx, u.id); err != nil {
			return err
		}
		return errkind.Unavailable.Errorf("a clean-up of segment %s was cut short: %w", u.id, ErrAgain)
	}
	return errkind.Unavailable.Errorf("segment %s is being deleted, or examined by gc", u.id)
}

func (u *upload) sourceUnchanged() error {
	if u.src.Unchanged == nil {
		return nil
	}
	return u.src.Unchanged()
}

// readLog makes the one pass over the log, giving each checked chunk to each.
func (u *upload) readLog(ctx context.Context, chunkBytes int64, each func(chunk []byte, crc uint32, mark Mark) error) error {
	size, log := u.src.Metadata.SegmentSizeInBytes, u.src.Stream
	if log == nil {
		log = io.NewSectionReader(u.src.File, 0, size)
	}
	buffer := NewBuffer()
	defer buffer.Free()
	seen := newScan(chunkBytes)
	for position := int64(0); position < size; position += chunkBytes {
		if err := ctx.Err(); err != nil {
			return err
		}
		chunk := buffer[:min(chunkBytes, size-position)]
		if n, err := io.ReadFull(log, chunk); errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return errkind.Invalid.Errorf("segment_size_in_bytes is %d, but %s has %d bytes", size, u.src.Name, position+int64(n))
		} else if err != nil {
			return err
		}
		crc := checksum(chunk)
		mark, err := seen.take(chunk, crc, position+chunkBytes >= size)
		if err != nil {
			return errkind.DataLoss.Errorf("%s is damaged: %w", u.src.Name, err)
		}
		if err := each(chunk, crc, mark); err != nil {
			return err
		}
	}
	if n, err := io.ReadFull(log, buffer[:1]); n > 0 {
		return errkind.Invalid.Errorf("segment_size_in_bytes is %d, but %s has more", size, u.src.Name)
	} else if !errors.Is(err, io.EOF) {
		return err
	}
	u.seen = seen
	return u.sourceUnchanged()
}

// write stores the data, the indexes and the manifest, in that order.
func (u *upload) write(ctx context.Context) (*Manifest, error) {
	layout := u.progress.plan.Layout
	data, err := u.newObject(ctx, DataName, u.src.Metadata.SegmentSizeInBytes)
	if err != nil {
		return nil, err
	}
	defer data.close()
	if data.sent = u.Sent; u.codec.plain() {
		data.file = u.src.File
	}
	table := NewSpool(u.SpoolDir)
	defer table.Close()
	err = u.readLog(ctx, layout.ChunkBytes, func(chunk []byte, crc uint32, mark Mark) error {
		block, err := data.add(chunk, crc)
		if err == nil {
			_, err = table.Write(appendEntry(make(Page, 0, EntryBytes), block, mark))
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	m, indexes, err := describe(u.id, u.src, u.seen)
	if err != nil {
		return nil, err
	}
	m.Layout, m.DataBytes, m.Digest = layout, data.size, u.codec.digest(u.seen.content.Sum(nil))
	if err := data.commit(ctx); err != nil {
		return nil, err
	}
	if err := u.writeIndexes(ctx, m, indexes, table.Content()); err != nil {
		return nil, err
	}
	if err := u.sourceUnchanged(); err != nil {
		return nil, err
	}
	return m, Format.Put(ctx, u.Bucket, u.id.Dir()+ManifestName, m)
}

// writeIndexes stores the indexes and then the chunk table, and notes their
// places in m.
func (u *upload) writeIndexes(ctx context.Context, m *Manifest, indexes []Index, table *io.SectionReader) error {
	total := table.Size()
	for _, index := range indexes {
		total += index.Data.Size()
	}
	object, err := u.newObject(ctx, IndexesName, total)
	if err != nil {
		return err
	}
	defer object.close()
	buffer := NewBuffer()
	defer buffer.Free()
	addAll := func(content *io.SectionReader, step int64, each func(Block, []byte)) error {
		for position := int64(0); position < content.Size(); position += step {
			chunk := buffer[:min(step, content.Size()-position)]
			if n, err := content.ReadAt(chunk, position); n < len(chunk) {
				return fmt.Errorf("reading an index of %s: %w", u.src.Name, err)
			}
			block, err := object.add(chunk, checksum(chunk))
			if err != nil {
				return err
			}
			each(block, chunk)
		}
		return nil
	}
	for _, index := range indexes {
		stored := StoredIndex{Type: IndexNames[index.Type], Size: index.Data.Size()}
		if err := addAll(index.Data, m.ChunkBytes, func(b Block, _ []byte) { stored.Blocks = append(stored.Blocks, b) }); err != nil {
			return err
		}
		m.Indexes = append(m.Indexes, stored)
	}
	err = addAll(table, m.PageChunks*EntryBytes, func(b Block, page []byte) {
		first := Page(page).mark(0)
		m.Pages = append(m.Pages, PageRef{b, first.NextOffset, first.MaxTimestampBefore})
	})
	if err != nil {
		return err
	}
	m.IndexesBytes = object.size
	return object.commit(ctx)
}

// adopt succeeds if the published segment has the source's content.
func (u *upload) adopt(ctx context.Context) (*Manifest, error) {
	m, err := ReadManifest(ctx, u.Bucket, u.id)
	if errkind.NotFound.Has(err) {
		return nil, store.ErrNotFound
	} else if err != nil {
		return nil, err
	}
	other := errkind.Exists.Errorf("segment %s is already stored, with other content than %s", u.id, u.src.Name)
	if m.Size != u.src.Metadata.SegmentSizeInBytes || m.Empty != u.src.empty || (m.Owner == OwnerHosted) != u.src.Hosted {
		return nil, other
	}
	stored, err := Open(u.Bucket, m, u.Keyring, u.Quota)
	if err != nil {
		return nil, err
	}
	if u.seen == nil {
		if err := u.readLog(ctx, m.ChunkBytes, func(chunk []byte, _ uint32, _ Mark) error { u.Sent(int64(len(chunk))); return nil }); err != nil {
			return nil, err
		}
	}
	if !bytes.Equal(m.Digest, stored.codec.digest(u.seen.content.Sum(nil))) {
		return nil, other
	}
	if _, _, err := describe(u.id, u.src, u.seen); err != nil {
		return nil, err
	}
	if err := u.confirm(ctx, m); err != nil {
		return nil, err
	}
	if u.Finished || m.CopyID == u.progress.plan.Layout.CopyID {
		return m, nil
	}
	if err := stored.Verify(ctx, nil); err != nil {
		return nil, err
	}
	return m, u.confirm(ctx, m)
}

// confirm looks for signs that a delete or gc has crossed the copy.
func (u *upload) confirm(ctx context.Context, m *Manifest) error {
	found, err := List(ctx, u.Bucket, u.id)
	if err != nil {
		return err
	}
	if !u.Finished && found.Published() && !found.Whole() {
		if err := u.Bucket.Delete(ctx, store.DeleteRequest{Key: u.id.Dir() + ManifestName}); err != nil {
			return err
		}
		return store.ErrNotFound
	}
	if found.blocksCopy() {
		return u.blocked(ctx, found)
	}
	if !found.Published() {
		return store.ErrNotFound
	}
	if err := m.CheckObjects(found); err != nil {
		return err
	}
	if found.has(uploadingName) {
		return DropUploads(ctx, u.Bucket, u.id)
	}
	return nil
}
