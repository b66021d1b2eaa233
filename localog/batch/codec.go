package batch

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/snappy"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
)

// Codec is the compression of a batch's records.
type Codec int8

// Kafka's codecs.
const (
	None Codec = iota
	Gzip
	Snappy
	LZ4
	Zstd
)

// String returns Kafka's name for the codec.
func (c Codec) String() string {
	if c < None || c > Zstd {
		return fmt.Sprintf("codec %d", int8(c))
	}
	return [...]string{"none", "gzip", "snappy", "lz4", "zstd"}[c]
}

// MaxDecompressedBytes is the most that one batch may unpack to.
const MaxDecompressedBytes = 256 << 20

// ErrTooLarge means that a batch's records pass [MaxDecompressedBytes]. From
// [CheckRecords] and [Search] it can also mean that the compressed data asks the
// decoder to keep more than 128 MiB of earlier output.
var ErrTooLarge = fmt.Errorf("the batch decompresses to more than %d bytes", MaxDecompressedBytes)

var zstdDecoder = sync.OnceValues(func() (*zstd.Decoder, error) {
	return zstd.NewReader(nil, zstd.WithDecoderMaxMemory(MaxDecompressedBytes), zstd.WithDecoderConcurrency(0))
})

func (c Codec) decompress(b []byte) (out []byte, err error) {
	switch c {
	case None:
		return b, nil
	case Gzip:
		out, err = gunzip(b)
	case Snappy:
		out, err = unsnappy(b)
	case LZ4:
		out, err = readBounded(lz4.NewReader(bytes.NewReader(b)))
	case Zstd:
		out, err = unzstd(b)
	default:
		return nil, corruptf("unknown %v", c)
	}
	if err != nil && !errors.Is(err, ErrTooLarge) {
		return nil, corruptf("%v: %v", c, err)
	}
	return out, err
}

func readBounded(r io.Reader) ([]byte, error) {
	out, err := io.ReadAll(io.LimitReader(r, MaxDecompressedBytes+1))
	if len(out) > MaxDecompressedBytes {
		return nil, ErrTooLarge
	}
	return out, err
}

func gunzip(b []byte) ([]byte, error) {
	r, err := gzip.NewReader(bytes.NewReader(b))
	if err != nil {
		return nil, err
	}
	return readBounded(r)
}

func unzstd(b []byte) ([]byte, error) {
	decoder, err := zstdDecoder()
	if err != nil {
		return nil, err
	}
	out, err := decoder.DecodeAll(b, nil)
	if errors.Is(err, zstd.ErrDecoderSizeExceeded) || errors.Is(err, zstd.ErrWindowSizeExceeded) {
		return nil, ErrTooLarge
	}
	return out, err
}

func unsnappy(b []byte) (out []byte, err error) {
	if !bytes.HasPrefix(b, []byte(xerialMagic)) {
		return appendSnappyBlock(nil, b)
	}
	c := cursor{rest: b}
	for c.take(xerialHeaderSize); len(c.rest) > 0 && err == nil; {
		out, err = appendSnappyBlock(out, c.take(c.int32()))
	}
	if c.short {
		return nil, io.ErrUnexpectedEOF
	}
	return out, err
}

func appendSnappyBlock(out, block []byte) ([]byte, error) {
	n, err := snappyBlockSize(block)
	if err != nil {
		return nil, err
	}
	if n > MaxDecompressedBytes-len(out) {
		return nil, ErrTooLarge
	}
	start := len(out)
	out = slices.Grow(out, n)[:start+n]
	_, err = snappy.Decode(out[start:], block)
	return out, err
}
