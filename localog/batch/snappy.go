package batch

import (
	"bytes"
	"encoding/binary"
	"io"

	"github.com/klauspost/compress/snappy"
)

// Java producers frame snappy as the xerial library does: this magic, two
// version numbers, then blocks with their lengths. Others send one bare block.
const (
	xerialMagic      = "\x82SNAPPY\x00"
	xerialHeaderSize = 16
)

// wholeBlockBytes is the largest snappy block that the library unpacks. It is
// fast, but needs room for the whole block, so larger ones are unpacked here.
const wholeBlockBytes = 8 << 20

// snappyBlockSize returns the size that a block unpacks to.
func snappyBlockSize(block []byte) (int, error) {
	n, err := snappy.DecodedLen(block)
	switch {
	case err != nil:
		return 0, err
	case n > MaxDecompressedBytes:
		return 0, ErrTooLarge
	case n/22 > len(block):
		// No snappy element expands more than 3 bytes to 64, so this length is false.
		return 0, snappy.ErrCorrupt
	}
	return n, nil
}

// snappyReader unpacks snappy data, framed or bare, within a fixed window.
type snappyReader struct {
	window []byte // Its length is a power of two.
	framed cursor // the blocks that have not been started
	ready  []byte // unpacked bytes that have not been read

	// These describe a block that is larger than the window.
	elements           cursor
	position, size     int
	literal            []byte
	copyLeft, distance int
}

func (r *snappyReader) reset(packed []byte, windowBytes int) error {
	if r.window == nil {
		r.window = make([]byte, windowBytes)
	}
	*r = snappyReader{window: r.window}
	if !bytes.HasPrefix(packed, []byte(xerialMagic)) {
		return r.startBlock(packed)
	}
	r.framed.rest = packed
	r.framed.take(xerialHeaderSize)
	return nil
}

func (r *snappyReader) Read(p []byte) (int, error) {
	for len(r.ready) == 0 {
		var err error
		switch {
		case r.framed.short:
			err = io.ErrUnexpectedEOF
		case r.position < r.size:
			err = r.continueBlock()
		case len(r.elements.rest) > 0:
			err = snappy.ErrCorrupt
		case len(r.framed.rest) > 0:
			err = r.startBlock(r.framed.take(r.framed.int32()))
		default:
			err = io.EOF
		}
		if err != nil {
			return 0, err
		}
	}
	n := copy(p, r.ready)
	r.ready = r.ready[n:]
	return n, nil
}

func (r *snappyReader) startBlock(block []byte) error {
	size, err := snappyBlockSize(block)
	switch {
	case err != nil:
	case size <= len(r.window):
		r.ready, err = snappy.Decode(r.window, block)
	case size <= wholeBlockBytes:
		err = windowError(size)
	default:
		_, lengthBytes := binary.Uvarint(block)
		r.elements, r.position, r.size = cursor{rest: block[lengthBytes:]}, 0, size
	}
	return err
}

// continueBlock unpacks up to the end of the window, which it uses as a ring.
func (r *snappyReader) continueBlock() error {
	mask := len(r.window) - 1
	start := r.position & mask
	out := r.window[start:min(len(r.window), start+r.size-r.position)]
	r.ready = out
	for len(out) > 0 {
		var n int
		switch {
		case len(r.literal) > 0:
			n = copy(out, r.literal)
			r.literal = r.literal[n:]
		case r.copyLeft > 0:
			n = min(r.copyLeft, len(out))
			for i := range n { // The source may overlap what is being written.
				out[i] = r.window[(r.position+i-r.distance)&mask]
			}
			r.copyLeft -= n
		default:
			if err := r.nextElement(); err != nil {
				return err
			}
		}
		out, r.position = out[n:], r.position+n
	}
	return nil
}

// nextElement reads a literal, or an instruction to copy earlier output.
func (r *snappyReader) nextElement() error {
	number := func(size int64) (n int64) {
		for i, b := range r.elements.take(size) {
			n |= int64(b) << (8 * i)
		}
		return n
	}
	tag := number(1)
	length, distance := tag>>2+1, int64(0)
	switch tag & 3 {
	case 0:
		if length > 60 {
			length = number(length-60) + 1
		}
		r.literal = r.elements.take(length)
	case 1:
		length, distance = tag>>2&7+4, tag>>5<<8|number(1)
	case 2:
		distance = number(2)
	case 3:
		distance = number(4)
	}
	switch {
	case r.elements.short || length > int64(r.size-r.position):
		return snappy.ErrCorrupt
	case tag&3 == 0:
		return nil
	case distance == 0 || distance > int64(r.position):
		return snappy.ErrCorrupt
	case distance > int64(len(r.window)):
		return windowError(distance)
	}
	r.copyLeft, r.distance = int(length), int(distance)
	return nil
}
