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
// uncompressed batch point into b. A compressed batch is unpacked whole, so a
// server that needs no keys or values should use [CheckRecords] or [Search].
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
		if !r.parse(&h, c.take(c.varint())) {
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

func (r *Record) parse(h *Header, b []byte) (ok bool) {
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
		r.Headers = append(r.Headers, RecordHeader{string(key), c.nullable(c.varint())})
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
