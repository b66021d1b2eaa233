package aiven

import (
	"bytes"
	"context"
	"crypto/cipher"
	"errors"
	"fmt"
	"io"
	"math/bits"

	"github.com/klauspost/compress/zstd"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/store"
)

const (
	// maxWindowBytes is four times the window of the compression level that the plugin uses.
	maxWindowBytes = 8 << 20
	// decoderBytes is what a zstd decoder needs beyond its window.
	decoderBytes = 2 << 20
)

// stored reads one segment. It does not change once its manifest has been parsed.
type stored struct {
	location
	chunks chunks
	// indexes are in the order of the described manifest.
	indexes    []frame
	compressed bool
	encryption *encryption
	unlock     func() (unlocked, error)
}

func (s *stored) overhead() int64 {
	if s.encryption != nil {
		return sealBytes
	}
	return 0
}

// windowBytes is the largest zstd window that is accepted. An encoder never needs more than the chunk's size.
func (s *stored) windowBytes() int64 {
	return min(max(int64(1)<<bits.Len64(uint64(max(s.chunks.chunkBytes, 1)-1)), zstd.MinWindowSize), maxWindowBytes)
}

// scratchBytes is the memory for decoding frames. zstd is streamed, but AES-GCM needs a frame whole.
func (s *stored) scratchBytes(compressed bool, largestFrame int64) (bytes int64) {
	if compressed {
		bytes = s.windowBytes() + decoderBytes
	}
	if s.encryption != nil {
		bytes += largestFrame
	}
	return bytes
}

func (s *stored) describe() *segment.Foreign {
	var largestIndex int64
	for _, index := range s.indexes {
		largestIndex = max(largestIndex, index.storedBytes)
	}
	f := &segment.Foreign{
		ForeignReader: s, Keys: map[string]string{}, HeldBytes: 2048 + int64(cap(s.chunks.deltas)),
		// Read refuses what needs more than the limit.
		ScratchBytes: map[string]int64{
			segment.DataName:    min(s.scratchBytes(s.compressed, s.chunks.largest), s.source.maxScratchBytes),
			segment.IndexesName: min(s.scratchBytes(false, largestIndex), s.source.maxScratchBytes),
		},
	}
	for _, object := range objects {
		f.Keys[object.name] = s.url(object.name)
	}
	if s.encryption != nil {
		f.HeldBytes += int64(len(s.encryption.AAD) + len(s.encryption.DataKey))
	}
	if s.compressed || s.encryption != nil {
		f.FrameBytes = s.chunks.chunkBytes
	}
	return f
}

// CacheKey implements segment.ForeignReader.
func (s *stored) CacheKey() ([]byte, error) {
	u, err := s.unlock()
	return u.cacheKey, err
}

// Read implements segment.ForeignReader, with one request.
func (s *stored) Read(
	ctx context.Context, quota *limit.Quota, object string, position, length int64,
) (io.ReadCloser, error) {
	u, err := s.unlock()
	if err != nil {
		return nil, err
	}
	d := &decoder{cipher: u.cipher}
	var from, until, largest int64
	compressed := s.compressed && object == segment.DataName
	if object == segment.DataName {
		c := &s.chunks
		d.next, d.skip, d.sizes, largest = position/c.chunkBytes, position%c.chunkBytes, c.sizes, c.largest
		last := (position + length - 1) / c.chunkBytes
		lastBytes, _ := c.sizes(last)
		from, until = c.position(d.next), c.position(last)+lastBytes
	} else {
		i := 0
		for d.skip = position; d.skip >= s.indexes[i].plainBytes; i++ {
			d.skip -= s.indexes[i].plainBytes
		}
		index := s.indexes[i]
		d.sizes = func(int64) (_, _ int64) { return index.storedBytes, index.plainBytes }
		from, until, largest = index.position, index.position+index.storedBytes, index.storedBytes
	}
	if !compressed && d.cipher == nil {
		from, until = from+d.skip, from+d.skip+length
	} else if needed := s.scratchBytes(compressed, largest); needed > s.source.maxScratchBytes {
		return nil, errkind.Precondition.Errorf("decoding %s takes %d bytes of memory: "+
			"raise memory.budget.bytes to at least %d", s.url(object), needed, needed*budgetShare)
	}
	body, err := s.source.bucket.Get(ctx, store.GetRequest{Key: s.key(object), Offset: from, Length: until - from})
	if err != nil {
		return nil, err
	}
	d.stored, d.position, d.left = &download{ctx: ctx, quota: quota, body: body, left: until - from}, from, length
	if d.cipher != nil {
		d.aad, d.sealed = s.encryption.AAD, make([]byte, min(largest, until-from))
	}
	if compressed {
		// The options are within zstd's limits, so this cannot fail.
		d.zstd, _ = zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderLowmem(true),
			zstd.WithDecoderMaxWindow(uint64(s.windowBytes())))
	} else if d.cipher == nil {
		return d.stored, nil
	}
	return d, nil
}

// download is a range of an object, read at the quota's pace.
type download struct {
	ctx   context.Context
	quota *limit.Quota
	body  io.ReadCloser
	left  int64
	// err keeps a failure of the store apart from damage, since zstd reports both alike.
	err error
}

func (d *download) Read(p []byte) (int, error) {
	if d.left == 0 {
		return 0, io.EOF
	}
	p = p[:min(int64(len(p)), d.left)]
	if d.err == nil {
		d.err = d.quota.ReadFull(d.ctx, d.body, p)
	}
	if errors.Is(d.err, io.EOF) || errors.Is(d.err, io.ErrUnexpectedEOF) {
		d.err = errkind.Unavailable.Errorf("a download ended early: %s", d.err.Error())
	}
	if d.err != nil {
		return 0, d.err
	}
	d.left -= int64(len(p))
	return len(p), nil
}

func (d *download) Close() error { return d.body.Close() }

// decoder decrypts and decompresses consecutive frames.
type decoder struct {
	stored *download
	cipher cipher.AEAD
	aad    []byte
	sealed []byte
	zstd   *zstd.Decoder

	// sizes describes the frame with a number. next is the number of the next frame, which is stored at position.
	sizes          func(int64) (stored, plain int64)
	next, position int64
	// plain reads the current frame, of which unread bytes remain.
	plain   io.Reader
	current frame
	unread  int64
	// skip bytes come before the range that was asked for, of which left remain.
	skip, left int64
}

func (d *decoder) Read(p []byte) (int, error) {
	if d.left == 0 {
		return 0, io.EOF
	}
	if d.unread == 0 {
		if err := d.openFrame(); err != nil {
			return 0, d.explain(err)
		}
	}
	p = p[:min(int64(len(p)), d.unread, d.left)]
	_, err := io.ReadFull(d.plain, p)
	d.unread, d.left = d.unread-int64(len(p)), d.left-int64(len(p))
	if err == nil && d.unread == 0 {
		var extra int64
		extra, err = io.Copy(io.Discard, io.LimitReader(d.plain, 1))
		if extra > 0 {
			err = fmt.Errorf("it holds more than %d bytes", d.current.plainBytes)
		}
	}
	if err != nil {
		return 0, d.explain(err)
	}
	return len(p), nil
}

func (d *decoder) openFrame() error {
	d.current.position = d.position
	d.current.storedBytes, d.current.plainBytes = d.sizes(d.next)
	d.next, d.position = d.next+1, d.position+d.current.storedBytes
	d.plain = io.LimitReader(d.stored, d.current.storedBytes)
	if d.cipher != nil {
		sealed := d.sealed[:d.current.storedBytes]
		if _, err := io.ReadFull(d.plain, sealed); err != nil {
			return err
		}
		opened, err := d.cipher.Open(sealed[:0], nil, sealed, d.aad)
		if err != nil {
			return err
		}
		d.plain = bytes.NewReader(opened)
	}
	if d.zstd != nil {
		if err := d.zstd.Reset(d.plain); err != nil {
			return err
		}
		d.plain = d.zstd
	}
	_, err := io.CopyN(io.Discard, d.plain, d.skip)
	d.unread, d.skip = d.current.plainBytes-d.skip, 0
	return err
}

func (d *decoder) explain(err error) error {
	if d.stored.err != nil {
		return d.stored.err
	}
	return fmt.Errorf("the chunk at position %d %w: %s", d.current.position, segment.ErrUndecodable, err.Error())
}

func (d *decoder) Close() error {
	if d.zstd != nil {
		d.zstd.Close()
	}
	return d.stored.Close()
}
