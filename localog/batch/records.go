package batch

import (
	"encoding/binary"
	"iter"
)

// Record is one record. A nil Key or Value is null, which differs from empty.
type Record struct {
	Offset    int64
	Timestamp int64 // Unix milliseconds, or -1
	Key       []byte
	Value     []byte
	Headers   []RecordHeader
}

// RecordHeader is one of a record's headers.
type RecordHeader struct {
	Key   string
	Value []byte
}

// Records verifies the first batch in b and yields its records. An error is
// yielded last, and matches [ErrCorrupt] or [ErrTooLarge]. The records of an
// uncompressed batch point into b.
func Records(b []byte) iter.Seq2[Record, error] {
	return func(yield func(Record, error) bool) {
		h, err := Verify(b)
		if err == nil {
			decode := decodeCurrent
			if h.Magic < 2 {
				decode = decodeLegacy
			}
			err = decode(h, b[headerSizes[h.Magic]:h.Size], yield)
		}
		if err != nil {
			yield(Record{}, err)
		}
	}
}

// CheckRecords checks the records of b, a whole magic-2 batch with header h, as
// a broker does for a producer: they are well formed, and there is one at each
// offset. It returns their greatest timestamp, and does not check the CRC.
func CheckRecords(h Header, b []byte) (maxTimestamp int64, err error) {
	if h.Magic != 2 || h.Size < HeaderSize || h.Size > int64(len(b)) {
		return 0, corruptf("not a whole batch of magic 2")
	}
	if int64(h.Count) != int64(h.LastOffsetDelta)+1 {
		return 0, corruptf("%d records cover %d offsets", h.Count, int64(h.LastOffsetDelta)+1)
	}
	body, err := h.Codec().decompress(b[HeaderSize:h.Size])
	if err != nil {
		return 0, err
	}
	c := cursor{rest: body}
	maxTimestamp = -1
	var r Record
	for i := range int64(h.Count) {
		if !r.parse(&h, c.take(c.varint()), false) || r.Offset != h.BaseOffset+i {
			return 0, malformed(h, i)
		}
		maxTimestamp = max(maxTimestamp, r.Timestamp)
	}
	return maxTimestamp, c.expectEnd()
}

func decodeCurrent(h Header, body []byte, yield func(Record, error) bool) (err error) {
	// Compaction can leave a batch that names a codec and has no bytes at all.
	if len(body) > 0 {
		if body, err = h.Codec().decompress(body); err != nil {
			return err
		}
	}
	c := cursor{rest: body}
	for i := range int64(h.Count) {
		var r Record
		if !r.parse(&h, c.take(c.varint()), true) {
			return malformed(h, i)
		}
		if !yield(r, nil) {
			return nil
		}
	}
	return c.expectEnd()
}

func malformed(h Header, i int64) error {
	return corruptf("record %d of %d is malformed", i+1, h.Count)
}

func (r *Record) parse(h *Header, b []byte, keepHeaders bool) (ok bool) {
	c := cursor{rest: b}
	c.take(1) // attributes
	r.Timestamp = h.BaseTimestamp + c.varint()
	if h.Attributes&logAppendTimeBit != 0 {
		r.Timestamp = h.MaxTimestamp
	}
	delta := c.varint()
	r.Offset = h.BaseOffset + delta
	r.Key = c.nullable(c.varint())
	r.Value = c.nullable(c.varint())
	count := c.varint()
	for i := int64(0); i < count && !c.short; i++ {
		key := c.take(c.varint())
		if value := c.nullable(c.varint()); keepHeaders {
			r.Headers = append(r.Headers, RecordHeader{string(key), value})
		}
	}
	return !c.short && len(c.rest) == 0 && count >= 0 && delta >= 0 && delta <= int64(h.LastOffsetDelta)
}

// cursor reads fields from a buffer. A read that does not fit sets short and
// empties the buffer, so that callers check once, at the end.
type cursor struct {
	rest  []byte
	short bool
}

func (c *cursor) take(n int64) []byte {
	if n < 0 || n > int64(len(c.rest)) {
		c.rest, c.short = nil, true
		return nil
	}
	field := c.rest[:n:n]
	c.rest = c.rest[n:]
	return field
}

func (c *cursor) nullable(n int64) []byte {
	if n == -1 {
		return nil
	}
	return c.take(n)
}

func (c *cursor) varint() int64 {
	v, n := binary.Varint(c.rest)
	if n <= 0 {
		c.rest, c.short = nil, true
		return 0
	}
	c.rest = c.rest[n:]
	return v
}

func (c *cursor) int32() int64 {
	if b := c.take(4); b != nil {
		return int64(int32(be.Uint32(b)))
	}
	return 0
}

func (c *cursor) expectEnd() error {
	if len(c.rest) > 0 {
		return corruptf("%d bytes follow the last record", len(c.rest))
	}
	return nil
}
