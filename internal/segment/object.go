package segment

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"

	"golang.org/x/sync/errgroup"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/store"
)

// maxRefusals is how many uploads of one copy the store may refuse to complete before the copy fails.
const maxRefusals = 3

// planPartBytes returns a part size of at least want with which size bytes fit
// the store's limit on parts, even if encryption makes every chunk longer.
func planPartBytes(size, want int64) int64 {
	needed := ceilDiv(size+size/1024, store.MaxParts-1)
	return min(ceilDiv(max(want, needed), ChunkBytes)*ChunkBytes, store.MaxPartBytes-2*ChunkBytes)
}

// objectWriter encodes chunks as blocks and uploads them as one object, several parts at once.
// Every part but the last has exactly partBytes, as Cloudflare R2 demands, so a block may be split between two parts.
type objectWriter struct {
	*upload
	name, key string
	partBytes int64
	// file, if set, is the object byte for byte, and parts stream from it.
	file io.ReaderAt
	// sent is told how many more bytes of the source the store has.
	sent func(bytes int64)

	// exists is true if the key is known to hold an object. Nothing is sent then, and the object is only compared.
	exists    bool
	multipart store.Upload
	// listed are the parts that the store had when this attempt began.
	listed map[int]store.Part

	senders *errgroup.Group
	sending context.Context
	stop    context.CancelFunc

	scratch *Buffer
	size    int64
	parts   []*partRecord
	open    *openPart
	// next is the journal's record of the part after the open one, if the store has that part.
	next *partRecord
}

// openPart is the part that blocks are being added to.
type openPart struct {
	*partRecord
	// start is its position in the object, and limit is its size when it is full.
	start, limit int64
	// kept is the journal's record, if the store has this part already.
	kept       *partRecord
	spool      *Spool
	plainBytes int64
}

// newObject returns a writer that the caller must close.
func (u *upload) newObject(ctx context.Context, name string, plainBytes int64) (*objectWriter, error) {
	w := &objectWriter{
		upload: u, name: name, key: u.id.Dir() + name, exists: u.found.has(name), sent: func(int64) {},
		partBytes: planPartBytes(plainBytes, u.progress.plan.PartBytes),
	}
	err := w.resume(ctx)
	if err == nil {
		w.next, err = w.storedPart(1)
	}
	if err != nil {
		return nil, err
	}
	if !u.codec.plain() {
		w.scratch = NewBuffer()
	}
	ctx, w.stop = context.WithCancel(ctx)
	w.senders, w.sending = errgroup.WithContext(ctx)
	w.senders.SetLimit(max(u.Concurrency, 1))
	return w, nil
}

func (w *objectWriter) close() {
	w.stop()
	_ = w.senders.Wait()
	if w.open != nil {
		w.open.spool.Close()
	}
	if w.scratch != nil {
		w.scratch.Free()
	}
}

// add appends a chunk whose checksum is crc, and returns where it is stored.
func (w *objectWriter) add(chunk []byte, crc uint32) (Block, error) {
	if err := w.makeRoom(nil); err != nil {
		return Block{}, err
	}
	stored, block, err := w.nextBlock(chunk, crc)
	if err != nil {
		return Block{}, err
	}
	for end := block.Position + block.Size; w.size < end; {
		if err := w.makeRoom(&block); err != nil {
			return Block{}, err
		}
		p := w.open
		size := min(end-w.size, p.limit-p.Size)
		if p.kept == nil {
			if stored == nil {
				stored = w.encodeAgain(chunk, crc, block)
			}
			if stored == nil && w.exists {
				return Block{}, errStale
			} else if stored == nil {
				return Block{}, fmt.Errorf("%w: %s cannot be continued after part %d",
					store.ErrInvalidPart, w.key, p.Number-1)
			}
			if err := p.write(stored[w.size-block.Position:][:size], block.Block); err != nil {
				return Block{}, err
			}
		}
		p.Source = crc32.Update(p.Source, castagnoli, binary.BigEndian.AppendUint32(nil, crc))
		p.Blocks = append(p.Blocks, block)
		p.Size += size
		w.size += size
	}
	w.open.plainBytes += int64(len(chunk))
	return block.Block, nil
}

// nextBlock returns the block for a chunk, and its bytes unless it begins in a part that the store has already.
func (w *objectWriter) nextBlock(chunk []byte, crc uint32) (stored []byte, block blockRecord, _ error) {
	p := w.open
	if p.kept != nil {
		if len(p.Blocks) == len(p.kept.Blocks) {
			return nil, block, errStale
		}
		return nil, p.kept.Blocks[len(p.Blocks)], nil
	}
	// The store may have the end of this block in the next part, which can be kept only if the beginning matches it.
	if w.next != nil && w.next.Blocks[0].Position == w.size {
		stored = w.encodeAgain(chunk, crc, w.next.Blocks[0])
		if stored != nil {
			return stored, w.next.Blocks[0], nil
		}
	}
	stored, block.Block = w.encode(w.codec, w.size, chunk, crc)
	if w.codec.cipher != nil && p.Size+block.Size > p.limit {
		block.Seal = sealOf(stored)
	}
	return stored, block, nil
}

func (w *objectWriter) encode(c codec, position int64, chunk []byte, crc uint32) ([]byte, Block) {
	if c.plain() {
		return chunk, Block{Position: position, Size: int64(len(chunk)), CRC32C: crc}
	}
	return c.encode(w.name, position, chunk, w.scratch)
}

// write adds all or some of a block's bytes to the part.
func (p *openPart) write(piece []byte, block Block) error {
	crc := block.CRC32C
	if int64(len(piece)) < block.Size {
		crc = checksum(piece)
	}
	p.CRC32C = joinChecksums(p.CRC32C, crc, int64(len(piece)))
	if p.spool != nil {
		if _, err := p.spool.Write(piece); err != nil {
			return fmt.Errorf("spooling a part: %w", err)
		}
	}
	return nil
}

// makeRoom sends the open part if it is full, and opens the next. split is the block that continues there, if any.
func (w *objectWriter) makeRoom(split *blockRecord) (err error) {
	if w.open != nil && w.open.Size == w.open.limit {
		err = w.sendOpenPart()
	}
	if err != nil || w.open != nil {
		return err
	}
	p := &openPart{partRecord: &partRecord{Number: len(w.parts) + 1}, start: w.size, limit: w.partBytes}
	w.open, w.parts = p, append(w.parts, p.partRecord)
	switch old := w.next; {
	case old != nil && (split == nil && old.Blocks[0].Position == w.size || split != nil && old.Blocks[0] == *split):
		p.kept = old
		// A finished object is compared part by part as it was sent, and version 1 of the journal had other sizes.
		p.limit = max(p.limit, old.Size)
	case w.file == nil && !w.exists:
		p.spool = NewSpool(w.SpoolDir)
	}
	w.next, err = w.storedPart(p.Number + 1)
	return err
}

// skipOpenPart closes the open part without sending it if the store has its bytes, and reports whether it did.
func (w *objectWriter) skipOpenPart() (bool, error) {
	p := w.open
	if p.kept != nil {
		if p.kept.Source != p.Source || p.kept.Size != p.Size || len(p.kept.Blocks) != len(p.Blocks) {
			return false, errStale
		}
		p.ETag, p.CRC32C = p.kept.ETag, p.kept.CRC32C
	} else if !w.exists {
		return false, nil
	}
	w.sent(p.plainBytes)
	w.open, p.Blocks = nil, nil
	return true, nil
}

func (w *objectWriter) body(ctx context.Context, p *openPart) *io.SectionReader {
	if p.spool != nil {
		return w.Quota.Pace(ctx, p.spool.Content())
	}
	return w.Quota.Pace(ctx, io.NewSectionReader(w.file, p.start, p.Size))
}

func (w *objectWriter) sendOpenPart() error {
	if err := context.Cause(w.sending); err != nil {
		return err
	}
	skipped, err := w.skipOpenPart()
	if err != nil || skipped {
		return err
	}
	if w.multipart.ID == "" {
		if err := w.beginMultipart(w.sending); err != nil {
			return err
		}
	}
	p := w.open
	w.open = nil
	w.senders.Go(func() error {
		defer p.spool.Close()
		return errkind.Catch(func() error { return w.sendPart(p) })
	})
	return nil
}

func (w *objectWriter) beginMultipart(ctx context.Context) (err error) {
	if err := mark(ctx, w.Bucket, w.id, uploadingName); err != nil {
		return err
	}
	w.multipart, err = w.Bucket.CreateUpload(ctx, store.CreateUploadRequest{Key: w.key, StorageClass: w.StorageClass})
	if err != nil {
		return err
	}
	return w.progress.put(w.name, w.multipart.ID)
}

func (w *objectWriter) sendPart(p *openPart) error {
	part, err := w.Bucket.UploadPart(w.sending, store.UploadPartRequest{
		Upload: w.multipart, Number: p.Number, Body: w.body(w.sending, p), CRC32C: p.CRC32C,
	})
	if err != nil {
		return fmt.Errorf("part %d of %s: %w", p.Number, w.key, err)
	}
	p.ETag = part.ETag
	if err := w.progress.put(partName(w.name, p.Number), p.partRecord); err != nil {
		return err
	}
	p.Blocks = nil
	w.sent(p.plainBytes)
	return nil
}

// commit creates the object, or confirms that the one at its key has the same content.
func (w *objectWriter) commit(ctx context.Context) (err error) {
	if len(w.parts) == 1 && w.multipart.ID == "" && !w.exists {
		err = w.putWhole(ctx)
	} else {
		err = w.completeParts(ctx)
	}
	switch {
	case errors.Is(err, store.ErrExists):
		return w.compare(ctx)
	case errors.Is(err, store.ErrNoUpload), errors.Is(err, store.ErrInvalidPart):
		// An earlier request may have completed the upload, and its reply was lost.
		if compared := w.compare(ctx); !errors.Is(compared, store.ErrNotFound) {
			return compared
		}
		return w.discardUpload(ctx, err)
	}
	return err
}

// discardUpload aborts an upload that the store will not complete, so that the next attempt starts a new one.
// It returns the refusal, or after maxRefusals an error that callers do not retry at once.
func (w *objectWriter) discardUpload(ctx context.Context, refusal error) error {
	if err := w.Bucket.AbortUpload(ctx, store.AbortUploadRequest{Upload: w.multipart}); err != nil {
		return fmt.Errorf("%w, after: %s", err, refusal.Error())
	}
	var refusals int
	if _, err := w.progress.get(refusalsName, &refusals); err != nil {
		return err
	}
	refusals++
	if refusals >= maxRefusals {
		return errkind.Precondition.Errorf("the store has refused to complete %d uploads of this segment; "+
			"a store.upload.part.bytes above the segment's size avoids multipart uploads: %s",
			refusals, refusal.Error())
	}
	if err := w.progress.put(refusalsName, refusals); err != nil {
		return err
	}
	return refusal
}

func (w *objectWriter) putWhole(ctx context.Context) error {
	p := w.open
	// Encrypting again gives other bytes, so a later attempt needs this record to recognise the object.
	if w.codec.cipher != nil {
		if err := w.progress.put(partName(w.name, p.Number), p.partRecord); err != nil {
			return err
		}
	}
	err := w.Bucket.Put(ctx, store.PutRequest{
		Key: w.key, Body: w.body(ctx, p), CRC32C: p.CRC32C, IfAbsent: true, StorageClass: w.StorageClass,
	})
	if err != nil {
		return err
	}
	w.sent(p.plainBytes)
	return nil
}

func (w *objectWriter) completeParts(ctx context.Context) error {
	if err := w.sendOpenPart(); err != nil {
		return err
	}
	if err := w.senders.Wait(); err != nil {
		return err
	}
	if w.exists {
		return store.ErrExists
	}
	if err := w.sourceUnchanged(); err != nil {
		return err
	}
	request := store.CompleteUploadRequest{Upload: w.multipart, IfAbsent: true}
	for _, p := range w.parts {
		request.Parts = append(request.Parts, p.part())
	}
	return w.Bucket.CompleteUpload(ctx, request)
}

// compare downloads the object, and fails unless it matches the parts' sizes and checksums.
func (w *objectWriter) compare(ctx context.Context) error {
	body, err := w.Bucket.Get(ctx, store.GetRequest{Key: w.key})
	if err != nil {
		return err
	}
	defer body.Close()
	foreign := errkind.Exists.Errorf(
		"%s holds other content, with no manifest: delete the segment, or let `tiercel gc` remove it", w.key)
	for _, p := range w.parts {
		sum := crc32.New(castagnoli)
		n, err := io.Copy(sum, io.LimitReader(body, p.Size))
		if err != nil {
			return err
		}
		if n != p.Size || sum.Sum32() != p.CRC32C {
			return foreign
		}
	}
	extra, err := io.Copy(io.Discard, io.LimitReader(body, 1))
	if err != nil || extra == 0 {
		return err
	}
	return foreign
}
