package rules

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"sync"

	"github.com/tiercel/tiercel/internal/storeclient/progress"
	"github.com/tiercel/tiercel/store"
)

type buffer [256 << 10]byte

var (
	buffers    = sync.Pool{New: func() any { return new(buffer) }}
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

// ReadBody fills p from a request's body. A body that ends early is
// store.ErrChecksum.
func ReadBody(body *io.SectionReader, p []byte, position int64) error {
	n, err := body.ReadAt(p, position)
	switch {
	case n == len(p):
		return nil
	case errors.Is(err, io.EOF):
		return fmt.Errorf("%w: it ends after %d of %d bytes", store.ErrChecksum, position+int64(n), body.Size())
	}
	return fmt.Errorf("read the body: %w", err)
}

// CopyChecked copies all of body, whatever its seek position, and checks it.
func CopyChecked(ctx context.Context, to io.Writer, body *io.SectionReader, want uint32) error {
	buf := buffers.Get().(*buffer)
	defer buffers.Put(buf)
	moved := progress.Reporter(ctx)
	var sum uint32
	for done := int64(0); done < body.Size(); {
		if err := ctx.Err(); err != nil {
			return err
		}
		piece := buf[:min(int64(len(buf)), body.Size()-done)]
		if err := ReadBody(body, piece, done); err != nil {
			return err
		}
		sum = crc32.Update(sum, castagnoli, piece)
		if _, err := to.Write(piece); err != nil {
			return err
		}
		done += int64(len(piece))
		moved()
	}
	if sum != want {
		return fmt.Errorf("%w: its CRC32C is %08x, not %08x", store.ErrChecksum, sum, want)
	}
	return nil
}

// Copy is io.Copy through a pooled buffer that is large enough to keep system
// calls few.
func Copy(to io.Writer, from io.Reader) (int64, error) {
	buf := buffers.Get().(*buffer)
	defer buffers.Put(buf)
	return io.CopyBuffer(struct{ io.Writer }{to}, from, buf[:])
}
