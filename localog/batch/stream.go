package batch

import (
	"bufio"
	"encoding/binary"
	"hash/crc32"
	"io"
)

// stream reads fields from unpacked records, and keeps none of them. A read that
// does not fit sets short, so that callers check once, after a whole record.
type stream struct {
	buffered []byte        // what has been unpacked and not yet read
	end      int64         // the position just after buffered
	source   *bufio.Reader // nil if buffered is all there is
	short    bool
	err      error // why the decoder failed
}

// position advances by one with each byte that is read. It need not start at zero.
func (s *stream) position() int64 { return s.end - int64(len(s.buffered)) }

// peek returns at least n bytes without reading them, or all that are left.
func (s *stream) peek(n int) []byte {
	if len(s.buffered) < n && s.source != nil {
		s.refill()
	}
	return s.buffered
}

func (s *stream) refill() {
	start := s.position()
	_, _ = s.source.Discard(s.source.Buffered() - len(s.buffered))
	var err error
	s.buffered, err = s.source.Peek(s.source.Size())
	s.end = start + int64(len(s.buffered))
	if err != nil {
		s.source = nil
	}
	if err != io.EOF {
		s.err = err
	}
}

func (s *stream) varint() int64 {
	v, n := binary.Varint(s.peek(binary.MaxVarintLen64))
	if n <= 0 {
		s.short = true
		return 0
	}
	s.buffered = s.buffered[n:]
	return v
}

func (s *stream) skip(n int64) {
	if uint64(n) <= uint64(len(s.buffered)) {
		s.buffered = s.buffered[n:]
	} else {
		s.skipAndSum(n, nil)
	}
}

// skipAndSum passes over n bytes, and adds them to a CRC-32 unless sum is nil.
func (s *stream) skipAndSum(n int64, sum *uint32) {
	for n > 0 && len(s.peek(1)) > 0 {
		step := min(n, int64(len(s.buffered)))
		if sum != nil {
			*sum = crc32.Update(*sum, crc32.IEEETable, s.buffered[:step])
		}
		s.buffered, n = s.buffered[step:], n-step
	}
	s.short = s.short || n != 0
}

// skipNullable passes over a field that starts with its length, which is -1 for null.
func (s *stream) skipNullable() {
	if n := s.varint(); n != -1 {
		s.skip(n)
	}
}

// record passes over a record of magic 2, and reports whether it is well formed.
func (s *stream) record(h *Header) (offset, timestamp int64, ok bool) {
	length := s.varint()
	start := s.position()
	s.skip(1) // attributes
	timestamp = h.BaseTimestamp + s.varint()
	if h.IsLogAppendTime() {
		timestamp = h.MaxTimestamp
	}
	delta := s.varint()
	s.skipNullable() // key
	s.skipNullable() // value
	headers := s.varint()
	for i := int64(0); i < headers && !s.short; i++ {
		s.skip(s.varint())
		s.skipNullable()
	}
	ok = !s.short && s.position()-start == length && headers >= 0 && delta >= 0 && delta <= int64(h.LastOffsetDelta)
	return h.BaseOffset + delta, timestamp, ok
}

// message passes over a message of magic 0 or 1 that lies inside a compressed one.
func (s *stream) message() (Header, error) {
	h, err := ParseHeader(s.peek(HeaderSize))
	if err != nil || h.Magic == 2 || h.Codec() != None {
		return h, errNotPlainMessages()
	}
	var sum uint32
	start := s.position()
	s.skip(magicPosition)
	s.skipAndSum(int64(headerSizes[h.Magic]-magicPosition), &sum)
	for range 2 { // key and value
		c := cursor{rest: s.peek(4)}
		n := c.int32()
		s.skipAndSum(4, &sum)
		if n != -1 {
			s.skipAndSum(n, &sum)
		}
	}
	if s.short || s.position()-start != h.Size {
		return h, errUnfilledMessage()
	}
	if sum != h.CRC {
		return h, wrongCRC(0, h.CRC, sum)
	}
	return h, nil
}

// expectEnd also makes the decoder check what follows its data, such as a checksum.
func (s *stream) expectEnd() error {
	if len(s.peek(1)) > 0 {
		return corruptf("more bytes follow the last record")
	}
	return nil
}
