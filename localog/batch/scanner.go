package batch

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io"
)

// Scanner checks the framing, CRCs and offset order of a stream of batches
// that is written to it in pieces of any size. It holds one header at most.
// The zero value is ready. After an error, every call returns that error.
type Scanner struct {
	// OnBatch, if set, is called once a batch's header is complete, which is
	// before its CRC is known. By then every earlier batch has been verified.
	// An error stops the scan.
	OnBatch func(position int64, h Header) error

	position   int64 // where the current batch starts
	nextOffset int64
	partial    [HeaderSize]byte
	buffered   int // bytes in partial
	header     Header
	remaining  int64 // bytes of the current batch still to come; 0 until its header is read
	crc        uint32
	err        error
}

// Write checks the next bytes of the stream. Damage is a [CorruptError].
func (s *Scanner) Write(p []byte) (int, error) {
	total := len(p)
	for s.err == nil && len(p) > 0 {
		if s.remaining == 0 {
			p = s.readHeader(p)
		} else {
			p = s.readBody(p)
		}
	}
	return total - len(p), s.err
}

// Close fails if the stream ended inside a batch. That error matches both
// [ErrCorrupt] and [io.ErrUnexpectedEOF].
func (s *Scanner) Close() error {
	switch {
	case s.err != nil:
	case s.remaining > 0:
		s.err = cutShort(s.position, s.header.Size-s.remaining)
	case s.buffered > 0:
		s.err = cutShort(s.position, int64(s.buffered))
	}
	return s.err
}

// Verified returns the length of the stream's prefix that is whole, sound batches.
func (s *Scanner) Verified() int64 { return s.position }

func (s *Scanner) readHeader(p []byte) (rest []byte) {
	had := s.buffered
	s.buffered += copy(s.partial[had:], p)
	h, err := ParseHeader(s.partial[:s.buffered])
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return nil
	}
	if corrupt, ok := errors.AsType[*CorruptError](err); ok {
		s.err = &CorruptError{s.position, corrupt.Reason}
		return p
	}
	if h.BaseOffset < s.nextOffset {
		s.err = &CorruptError{s.position, fmt.Sprintf("offset %d does not follow offset %d", h.BaseOffset, s.nextOffset-1)}
		return p
	}
	if s.OnBatch != nil {
		if s.err = s.OnBatch(s.position, h); s.err != nil {
			return p
		}
	}
	size := headerSizes[h.Magic]
	start, table := h.checksum()
	s.header, s.nextOffset, s.buffered = h, h.LastOffset()+1, 0
	s.crc = crc32.Checksum(s.partial[start:size], table)
	s.remaining = h.Size - int64(size)
	return s.readBody(p[size-had:])
}

func (s *Scanner) readBody(p []byte) (rest []byte) {
	n := min(int64(len(p)), s.remaining)
	_, table := s.header.checksum()
	s.crc = crc32.Update(s.crc, table, p[:n])
	s.remaining -= n
	if s.remaining == 0 {
		if s.crc == s.header.CRC {
			s.position += s.header.Size
		} else {
			s.err = wrongCRC(s.position, s.header.CRC, s.crc)
		}
	}
	return p[n:]
}
