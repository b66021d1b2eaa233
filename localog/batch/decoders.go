package batch

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/bits"
	"sync"
	"weak"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
	"golang.org/x/sync/semaphore"
)

// A decoder's window is the unpacked data that it must keep, because later data
// may refer back to it. Windows are rounded up to a power of two.
const (
	minWindowBytes    = 64 << 10
	smallWindowBytes  = 512 << 10
	mediumWindowBytes = 8 << 20
	// maxWindowBytes is also the limit of the zstd library that Kafka uses.
	maxWindowBytes = 128 << 20
	// decoderOverheadBytes covers a decoder's tables and small buffers.
	decoderOverheadBytes = 256 << 10
	readBufferBytes      = 32 << 10
)

// These bound the memory of all the decoders that run in the process. Decoders
// of different sizes wait separately, so a large one never delays a small one.
var (
	smallDecoders  = semaphore.NewWeighted(16 << 20)
	mediumDecoders = semaphore.NewWeighted(48 << 20)
	largeDecoder   = semaphore.NewWeighted(1)
)

// Idle decoders are kept by codec and by size of window. A sync.Pool may keep one
// for each processor, so the large ones are kept singly, until the next collection.
var (
	idleDecoders [Zstd + 1][32]sync.Pool
	// idleLargeDecoders is used only by the holder of largeDecoder.
	idleLargeDecoders [Zstd + 1][32]weak.Pointer[decoder]
)

// windowError says that the data needs a window of this many bytes.
type windowError int64

func (e windowError) Error() string { return fmt.Sprintf("a window of %d bytes is needed", int64(e)) }

// scan calls read with a stream of the unpacked bytes. If the data turns out to
// need a larger window, it calls read again with a stream from the start.
func (c Codec) scan(packed []byte, read func(*stream) error) error {
	if c == None {
		return read(&stream{buffered: packed})
	}
	if c < None || c > Zstd {
		return corruptf("unknown %v", c)
	}
	for window := c.firstWindow(packed); window <= maxWindowBytes; {
		err := c.scanWithWindow(packed, bits.Len64(uint64(max(window, minWindowBytes)-1)), read)
		needed, tooSmall := errors.AsType[windowError](err)
		if !tooSmall {
			return err
		}
		window = int64(needed)
	}
	return limitError(fmt.Sprintf("the batch's %v data needs a window of more than %d bytes", c, maxWindowBytes))
}

func (c Codec) scanWithWindow(packed []byte, windowLog int, read func(*stream) error) error {
	window := int64(1) << windowLog
	defer c.reserveDecoder(window)()
	var d *decoder
	if window > mediumWindowBytes {
		idle := &idleLargeDecoders[c][windowLog]
		d = idle.Value()
		defer func() { *idle = weak.Make(d) }()
	} else {
		idle := &idleDecoders[c][windowLog]
		d, _ = idle.Get().(*decoder)
		defer func() { idle.Put(d) }()
	}
	if d == nil {
		d = &decoder{codec: c, window: window}
		d.output = bufio.NewReaderSize(d, readBufferBytes)
	}
	defer d.close()
	if err := d.open(packed); err != nil {
		return d.explain(err)
	}
	s := stream{source: d.output}
	err := read(&s)
	if s.err != nil {
		return s.err
	}
	return err
}

// reserveDecoder waits until a decoder with that window may run.
func (c Codec) reserveDecoder(window int64) (release func()) {
	group, weight := mediumDecoders, window+decoderOverheadBytes
	if c == LZ4 {
		weight += window // It keeps a block both packed and unpacked.
	}
	if window <= smallWindowBytes {
		group = smallDecoders
	} else if window > mediumWindowBytes {
		group, weight = largeDecoder, 1
	}
	_ = group.Acquire(context.Background(), weight) // This fails only when the context ends.
	return func() { group.Release(weight) }
}

// firstWindow returns the window that the data's headers ask for.
func (c Codec) firstWindow(packed []byte) int64 {
	switch c {
	case LZ4:
		return lz4BlockBytes(packed)
	case Zstd:
		var h zstd.Header
		if h.Decode(packed) != nil {
			return 0
		}
		if h.SingleSegment {
			h.WindowSize = h.FrameContentSize
		}
		return int64(min(h.WindowSize, maxWindowBytes+1))
	}
	return 0
}

// lz4BlockBytes returns the block size of data that is exactly one LZ4 frame, as
// producers send it. For anything else it returns the largest size there is.
func lz4BlockBytes(packed []byte) int64 {
	const largest = 8 << 20
	const dictionaryID, contentChecksum, contentSize, blockChecksums = 0x01, 0x04, 0x08, 0x10
	c := cursor{rest: packed}
	head := c.take(6)
	if !bytes.HasPrefix(head, []byte(lz4FrameStart[:4])) {
		return largest
	}
	skipIf := func(flag byte, n int64) {
		if head[4]&flag != 0 {
			c.take(n)
		}
	}
	skipIf(contentSize, 8)
	skipIf(dictionaryID, 4)
	c.take(1) // the header's checksum
	for {
		size := bits.ReverseBytes32(uint32(c.int32()))
		if size == 0 {
			break
		}
		c.take(int64(size &^ (1 << 31)))
		skipIf(blockChecksums, 4)
	}
	skipIf(contentChecksum, 4)
	if sizeCode := head[5] >> 4 & 7; sizeCode >= 4 && !c.short && len(c.rest) == 0 {
		return 1 << (8 + 2*sizeCode)
	}
	return largest
}

// decoder unpacks one batch after another, all with the same codec and window.
type decoder struct {
	codec  Codec
	window int64

	input    bytes.Reader
	reader   io.Reader // one of the four below
	gzip     gzip.Reader
	snappy   snappyReader
	lz4      *lz4.Reader
	zstd     *zstd.Decoder
	unpacked int64
	output   *bufio.Reader
}

func (d *decoder) open(packed []byte) (err error) {
	d.input.Reset(packed)
	d.output.Reset(d)
	d.unpacked = 0
	switch d.codec {
	case Gzip:
		d.reader = &d.gzip
		return d.gzip.Reset(&d.input)
	case Snappy:
		d.reader = &d.snappy
		return d.snappy.reset(packed, int(d.window))
	case LZ4:
		if d.lz4 == nil {
			d.lz4 = lz4.NewReader(nil)
		}
		d.reader = d.lz4
		d.lz4.Reset(&d.input)
		return nil
	default:
		if d.zstd == nil {
			d.zstd, err = zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(uint64(d.window)))
			if err != nil {
				return err
			}
		}
		d.reader = d.zstd
		return d.zstd.Reset(&d.input)
	}
}

// close drops the references to the batch, which an idle decoder must not keep alive.
func (d *decoder) close() {
	d.input.Reset(nil)
	d.snappy = snappyReader{window: d.snappy.window}
	if d.lz4 != nil {
		d.lz4.Reset(nil)
	}
}

func (d *decoder) Read(p []byte) (int, error) {
	n, err := d.reader.Read(p)
	d.unpacked += int64(n)
	if d.unpacked > MaxDecompressedBytes {
		return 0, ErrTooLarge
	}
	if err == nil || err == io.EOF {
		return n, err
	}
	return n, d.explain(err)
}

// explain turns a library's error into one of this package's.
func (d *decoder) explain(err error) error {
	if errors.Is(err, zstd.ErrWindowSizeExceeded) || errors.Is(err, zstd.ErrDecoderSizeExceeded) {
		// A later frame asks for more than the first, and the library does not say how much.
		return windowError(max(2*d.window, maxWindowBytes))
	}
	if _, tooSmall := errors.AsType[windowError](err); tooSmall || errors.Is(err, ErrTooLarge) {
		return err
	}
	return corruptf("%v: %v", d.codec, err)
}

// limitError matches [ErrTooLarge], but names another limit.
type limitError string

func (e limitError) Error() string { return string(e) }

func (limitError) Unwrap() error { return ErrTooLarge }
