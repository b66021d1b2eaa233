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

// planPartBytes returns a part size of at least want with which size bytes fit
// the store's limit on parts, also if coding makes every chunk longer.
func planPartBytes(size, want int64) int64 {
	needed := ceilDiv(size+size/1024, store.MaxParts-1)
	return min(ceilDiv(max(want, needed), ChunkBytes)*ChunkBytes, store.MaxPartBytes-2*ChunkBytes)
}

// objectWriter makes one object of chunks, sending several parts at once.
type objectWriter struct {
	*upload
	name, key string
	partBytes int64
	// file, if set, is the object byte for byte, and parts stream from it.
	file io.ReaderAt
	// sent is told of plain bytes that the store has.
	sent func(bytes int64)

	// taken is true if the key is known to hold an object, which then only has
	// to be proved ours.
	taken     bool
	multipart store.Upload
	// held are the parts that the store had when this attempt began.
	held map[int]store.Part

	senders *errgroup.Group
	sending context.Context
	stop    context.CancelFunc

	scratch *Buffer
	size    int64
	parts   []*partRecord
	open    *openPart
}

// openPart is the part that chunks are being added to.
type openPart struct {
	*partRecord
	// kept is the journal's record, if the store has this part already.
	kept       *partRecord
	spool      *Spool
	plainBytes int64
}

// newObject must be followed by close.
func (u *upload) newObject(ctx context.Context, name string, plainBytes int64) (*objectWriter, error) {
	w := &objectWriter{
		upload: u, name: name, key: u.id.Dir() + name, taken: u.found.has(name), sent: func(int64) {},
		partBytes: planPartBytes(plainBytes, u.progress.plan.PartBytes),
	}
	if err := w.resume(ctx); err != nil {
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

func (w *objectWriter) resume(ctx context.Context) error {
	if !w.progress.resumed || w.taken {
		return nil
	}
	if known, err := w.progress.get(w.name, &w.multipart.ID); err != nil || !known {
		return err
	}
	w.multipart.Key = w.key
	parts, err := w.Bucket.ListParts(ctx, store.ListPartsRequest{Upload: w.multipart})
	if errors.Is(err, store.ErrNoUpload) {
		w.multipart = store.Upload{}
		return nil
	}
	w.held = make(map[int]store.Part, len(parts))
	for _, part := range parts {
		w.held[part.Number] = part
	}
	return err
}

// add appends a chunk whose checksum is crc, and returns where it is stored.
func (w *objectWriter) add(chunk []byte, crc uint32) (block Block, err error) {
	if w.open != nil && w.open.Size >= w.partBytes {
		err = w.sendOpenPart()
	}
	if err == nil && w.open == nil {
		err = w.beginPart()
	}
	if err != nil {
		return block, err
	}
	p := w.open
	if p.kept != nil {
		if len(p.Blocks) == len(p.kept.Blocks) {
			return block, errStale
		}
		block = p.kept.Blocks[len(p.Blocks)]
	} else {
		stored := chunk
		if block = (Block{Position: w.size, Size: int64(len(chunk)), CRC32C: crc}); !w.codec.plain() {
			stored, block = w.codec.encode(w.name, w.size, chunk, w.scratch)
		}
		p.CRC32C = joinChecksums(p.CRC32C, block.CRC32C, block.Size)
		if p.spool != nil {
			if _, err := p.spool.Write(stored); err != nil {
				return block, fmt.Errorf("spooling a part: %w", err)
			}
		}
	}
	p.Source = crc32.Update(p.Source, castagnoli, binary.BigEndian.AppendUint32(nil, crc))
	p.Blocks = append(p.Blocks, block)
	p.Size += block.Size
	p.plainBytes += int64(len(chunk))
	w.size += block.Size
	return block, nil
}

func (w *objectWriter) beginPart() error {
	p := &openPart{partRecord: &partRecord{Number: len(w.parts) + 1}}
	w.open, w.parts = p, append(w.parts, p.partRecord)
	if held, ok := w.held[p.Number]; ok || w.taken && w.progress.resumed {
		var old partRecord
		known, err := w.progress.get(partName(w.name, p.Number), &old)
		if err != nil {
			return err
		}
		agrees := w.taken || held.ETag == old.ETag && held.Size == old.Size && (held.CRC32C == 0 || held.CRC32C == old.CRC32C)
		if known && agrees && len(old.Blocks) > 0 && old.Blocks[0].Position == w.size {
			p.kept = &old
		}
	}
	if p.kept == nil && w.file == nil && !w.taken {
		p.spool = NewSpool(w.SpoolDir)
	}
	return nil
}

// settle reports whether the open part needs no sending.
func (w *objectWriter) settle() (bool, error) {
	p := w.open
	if p.kept != nil {
		if p.kept.Source != p.Source || len(p.kept.Blocks) != len(p.Blocks) {
			return false, errStale
		}
		p.ETag, p.CRC32C = p.kept.ETag, p.kept.CRC32C
	} else if !w.taken {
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
	return w.Quota.Pace(ctx, io.NewSectionReader(w.file, p.Blocks[0].Position, p.Size))
}

func (w *objectWriter) sendOpenPart() error {
	if err := context.Cause(w.sending); err != nil {
		return err
	}
	if settled, err := w.settle(); err != nil || settled {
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
	if w.multipart, err = w.Bucket.CreateUpload(ctx, store.CreateUploadRequest{Key: w.key}); err != nil {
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

// commit makes the object, or proves that the one at its key is the same.
func (w *objectWriter) commit(ctx context.Context) (err error) {
	if len(w.parts) == 1 && w.multipart.ID == "" && !w.taken {
		err = w.putWhole(ctx)
	} else {
		err = w.completeParts(ctx)
	}
	switch {
	case errors.Is(err, store.ErrExists):
		return w.prove(ctx)
	case errors.Is(err, store.ErrNoUpload), errors.Is(err, store.ErrInvalidPart):
		// The upload has expired, or an earlier try completed it and its reply was lost.
		if proof := w.prove(ctx); !errors.Is(proof, store.ErrNotFound) {
			return proof
		}
	}
	return err
}

func (w *objectWriter) putWhole(ctx context.Context) error {
	p := w.open
	// Encrypting again gives other bytes, so only a record could prove them ours.
	if w.codec.cipher != nil {
		if err := w.progress.put(partName(w.name, p.Number), p.partRecord); err != nil {
			return err
		}
	}
	if err := w.Bucket.Put(ctx, store.PutRequest{Key: w.key, Body: w.body(ctx, p), CRC32C: p.CRC32C, IfAbsent: true}); err != nil {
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
	if w.taken {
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

// prove downloads the object and compares it with the parts.
func (w *objectWriter) prove(ctx context.Context) error {
	body, err := w.Bucket.Get(ctx, store.GetRequest{Key: w.key})
	if err != nil {
		return err
	}
	defer body.Close()
	foreign := errkind.Exists.Errorf("%s holds other content, with no manifest: delete the segment, or let `tiercel gc` remove it", w.key)
	for _, p := range w.parts {
		sum := crc32.New(castagnoli)
		if n, err := io.Copy(sum, io.LimitReader(body, p.Size)); err != nil {
			return err
		} else if n != p.Size || sum.Sum32() != p.CRC32C {
			return foreign
		}
	}
	if n, err := io.Copy(io.Discard, io.LimitReader(body, 1)); err != nil || n == 0 {
		return err
	}
	return foreign
}
