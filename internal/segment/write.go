package segment

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/tiercel/tiercel/internal/errkind"
)

// This file has the steps of an upload that read the source and write its objects.

// readLog reads the log once, checks its batches, and passes each chunk to each.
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
	data.sent = u.Sent
	if u.codec.plain() {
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
