package segment

import (
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"runtime"
	"sync"

	"github.com/klauspost/compress/zstd"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/keyring"
)

// The values of store.compression.
const (
	CompressionNone = "none"
	CompressionZstd = "zstd"
)

// BufferBytes holds any chunk, plain or stored.
const BufferBytes = ChunkBytes + 8<<10

// Buffer is a pooled buffer for one chunk.
type Buffer [BufferBytes]byte

var buffers = sync.Pool{New: func() any { return new(Buffer) }}

// NewBuffer returns a buffer from the pool. It is not zeroed.
func NewBuffer() *Buffer { return buffers.Get().(*Buffer) }

// Free gives the buffer back. It must not be used again.
func (b *Buffer) Free() { buffers.Put(b) }

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func checksum(b []byte) uint32 { return crc32.Checksum(b, castagnoli) }

// The options are constant, so neither constructor can fail.
var (
	compressor = sync.OnceValue(func() *zstd.Encoder {
		e, _ := zstd.NewWriter(nil, zstd.WithWindowSize(ChunkBytes), zstd.WithEncoderConcurrency(min(runtime.GOMAXPROCS(0), 4)))
		return e
	})
	decompressor = sync.OnceValue(func() *zstd.Decoder {
		d, _ := zstd.NewReader(nil, zstd.WithDecoderMaxMemory(2*ChunkBytes), zstd.WithDecodeAllCapLimit(true))
		return d
	})
)

// codec compresses and encrypts a segment's chunks into the blocks that are stored, and decodes them again.
type codec struct {
	id       ids.SegmentID
	compress bool
	key      []byte
	cipher   cipher.AEAD
}

func newCodec(id ids.SegmentID, layout Layout, keys *keyring.Keyring) (c codec, err error) {
	c = codec{id: id, compress: layout.Compression == CompressionZstd}
	if layout.Encryption == nil {
		return c, nil
	}
	if c.key, err = keys.Unwrap(layout.Encryption, id.Dir()); err != nil {
		return c, err
	}
	c.cipher, err = keyring.NewCipher(c.key)
	return c, err
}

// plain reports whether blocks are the chunks themselves.
func (c codec) plain() bool { return !c.compress && c.cipher == nil }

// associatedData binds an encrypted block to its segment, object and position, so that it decrypts nowhere else.
func (c codec) associatedData(object string, b Block) []byte {
	place := binary.BigEndian.AppendUint64([]byte(c.id.Dir()+object), uint64(b.Position))
	if b.Compressed {
		return append(place, 1)
	}
	return append(place, 0)
}

// encode returns chunk as it is stored at position. The result may lie in
// chunk or in scratch.
func (c codec) encode(object string, position int64, chunk []byte, scratch *Buffer) ([]byte, Block) {
	stored, block := chunk, Block{Position: position}
	if c.compress {
		packed := NewBuffer()
		defer packed.Free()
		if small := compressor().EncodeAll(chunk, packed[:0]); len(small) < len(chunk)-len(chunk)/64 {
			stored, block.Compressed = small, true
		}
	}
	if c.cipher != nil {
		stored = c.cipher.Seal(scratch[:0], nil, stored, c.associatedData(object, block))
	} else if block.Compressed {
		stored = append(scratch[:0], stored...)
	}
	block.Size, block.CRC32C = int64(len(stored)), checksum(stored)
	return stored, block
}

var errChecksum = errors.New("its checksum does not match")

// decode verifies the block at the start of buffer, and leaves there the chunk,
// which must have size bytes.
func (c codec) decode(object string, b Block, buffer *Buffer, size int64) error {
	content := buffer[:b.Size]
	if checksum(content) != b.CRC32C {
		return errChecksum
	}
	if c.cipher != nil || b.Compressed {
		scratch := NewBuffer()
		defer scratch.Free()
		var err error
		if c.cipher == nil {
			content = append(scratch[:0], content...)
		} else if content, err = c.cipher.Open(scratch[:0], nil, content, c.associatedData(object, b)); err != nil {
			return errors.New("it was not encrypted for this place")
		}
		if b.Compressed {
			if content, err = decompressor().DecodeAll(content, buffer[:0]); err != nil {
				return fmt.Errorf("it does not decompress: %w", err)
			}
		}
		copy(buffer[:], content)
	}
	if int64(len(content)) != size {
		return fmt.Errorf("it holds %d bytes, want %d", len(content), size)
	}
	return nil
}

// digest returns the content's hash. For an encrypted segment it is keyed, because a plain hash would let a reader of
// the bucket confirm a guess at the content.
func (c codec) digest(contentHash []byte) []byte {
	if c.key == nil {
		return contentHash
	}
	hidden, _ := hkdf.Key(sha256.New, c.key, contentHash, "tiercel digest", sha256.Size) // fails only for a longer output
	return hidden
}
