package aiven

import (
	"encoding/binary"
	"errors"
	"fmt"
	"sync"

	"github.com/klauspost/compress/zstd"
)

const (
	// maxVariableChunks bounds the memory of a variable chunk index. It allows chunks of 8 KiB in the largest segment.
	maxVariableChunks = 1 << 18
	// A variable index has a count, a base and a width, then the sizes, and then the last size.
	countBytes, headBytes, lastBytes = 4, 9, 4
)

var errTooManyChunks = fmt.Errorf("the limit is %d compressed chunks in a segment", maxVariableChunks)

// chunkIndex is the manifest's field of that name.
type chunkIndex struct {
	Type                      string `json:"type"`
	OriginalChunkSize         int32  `json:"originalChunkSize"`
	OriginalFileSize          int32  `json:"originalFileSize"`
	TransformedChunkSize      int32  `json:"transformedChunkSize"`
	FinalTransformedChunkSize int32  `json:"finalTransformedChunkSize"`
	TransformedChunks         []byte `json:"transformedChunks"`
}

// frame is a stored chunk or index, which can be decoded only from its start.
type frame struct{ position, storedBytes, plainBytes int64 }

// chunks is a checked chunk index. A chunk's stored size is base plus its entry in deltas, which a fixed index lacks.
type chunks struct {
	count, chunkBytes       int64
	plainBytes, storedBytes int64
	base, last, largest     int64
	width                   int64
	deltas                  []byte
}

// The options are constant, so the constructor cannot fail.
var indexDecoder = sync.OnceValue(func() *zstd.Decoder {
	d, _ := zstd.NewReader(nil, zstd.WithDecoderMaxMemory(maxWindowBytes), zstd.WithDecodeAllCapLimit(true))
	return d
})

// parse checks the index. overhead is what encryption adds to each chunk.
func (index *chunkIndex) parse(compressed bool, overhead int64) (chunks, error) {
	c := chunks{chunkBytes: int64(index.OriginalChunkSize), plainBytes: int64(index.OriginalFileSize)}
	if c.plainBytes == 0 && index.Type != "" {
		return chunks{}, nil
	} else if c.chunkBytes < 1 || c.plainBytes < 1 {
		return c, fmt.Errorf("a log of %d bytes in chunks of %d", c.plainBytes, c.chunkBytes)
	}
	c.count = (c.plainBytes + c.chunkBytes - 1) / c.chunkBytes
	switch index.Type {
	case "fixed":
		c.base, c.last = int64(index.TransformedChunkSize), int64(index.FinalTransformedChunkSize)
	case "variable":
		if err := c.unpack(index.TransformedChunks); err != nil {
			return c, err
		}
	default:
		return c, fmt.Errorf("unknown type %.40q", index.Type)
	}
	for i := int64(0); i < c.count; i++ {
		stored, plain := c.sizes(i)
		// zstd makes incompressible data longer by far less than this.
		fits := stored > overhead && stored-overhead <= plain+plain/64+1024
		if !fits || !compressed && stored-overhead != plain {
			return c, fmt.Errorf("chunk %d has %d bytes, and is stored in %d", i, plain, stored)
		}
		c.largest = max(c.largest, stored)
		if c.width == 0 {
			i = max(i, c.count-2) // Only the last chunk differs from this one.
		}
	}
	c.storedBytes = c.position(c.count-1) + c.last
	return c, nil
}

func (c *chunks) unpack(compressed []byte) error {
	if c.count > maxVariableChunks {
		return errTooManyChunks
	}
	packed, err := indexDecoder().DecodeAll(compressed, make([]byte, 0, headBytes+4*c.count+lastBytes))
	if err != nil {
		return fmt.Errorf("transformedChunks does not hold the sizes of %d chunks: %w", c.count, err)
	}
	int32At := func(at int) int64 { return int64(int32(binary.BigEndian.Uint32(packed[at:]))) }
	if len(packed) < countBytes+lastBytes || int32At(0) != c.count {
		return fmt.Errorf("transformedChunks does not hold the sizes of %d chunks", c.count)
	}
	c.last = int32At(len(packed) - lastBytes)
	if c.count == 1 && len(packed) == countBytes+lastBytes {
		return nil
	}
	if len(packed) >= headBytes+lastBytes {
		c.base, c.width, c.deltas = int32At(countBytes), int64(packed[headBytes-1]), packed[headBytes:len(packed)-lastBytes]
	}
	if c.width < 1 || c.width > 4 || int64(len(c.deltas)) != (c.count-1)*c.width {
		return errors.New("the length of transformedChunks does not match its count and width")
	}
	return nil
}

func (c *chunks) sizes(i int64) (stored, plain int64) {
	if i == c.count-1 {
		return c.last, c.plainBytes - i*c.chunkBytes
	}
	for _, b := range c.deltas[i*c.width:][:c.width] {
		stored = stored<<8 | int64(b)
	}
	return c.base + stored, c.chunkBytes
}

// position returns where chunk i is stored.
func (c *chunks) position(i int64) (position int64) {
	if c.width == 0 {
		return i * c.base
	}
	for before := range i {
		stored, _ := c.sizes(before)
		position += stored
	}
	return position
}
