package batch

import "bytes"

// lz4FrameStart opens Kafka's LZ4 frames. In magic 0, the checksum byte that follows is wrong.
const lz4FrameStart = "\x04\x22\x4d\x18\x60\x40"

// decodeLegacy yields a message of magic 0 or 1. A compressed one is a wrapper
// whose value holds further messages.
func decodeLegacy(h Header, body []byte, yield func(Record, error) bool) error {
	wrapper, err := parseMessage(h, body)
	if err != nil {
		return err
	}
	if h.Codec() == None {
		yield(wrapper, nil)
		return nil
	}
	inner, err := h.Codec().decompress(packedMessages(h, wrapper))
	if err != nil {
		return err
	}
	var last int64
	if err := eachMessage(inner, func(r Record) bool { last = r.Offset; return true }); err != nil {
		return err
	}
	return eachMessage(inner, func(r Record) bool {
		r.Offset, r.Timestamp = h.placeInner(r.Offset, r.Timestamp, last)
		return yield(r, nil)
	})
}

// packedMessages returns a wrapper's value in a form that its codec accepts.
func packedMessages(h Header, wrapper Record) []byte {
	rest, wrongChecksum := bytes.CutPrefix(wrapper.Value, []byte(lz4FrameStart+"\x1a"))
	if wrongChecksum && h.Magic == 0 && h.Codec() == LZ4 {
		return append([]byte(lz4FrameStart+"\x82"), rest...)
	}
	return wrapper.Value
}

// placeInner returns the real offset and timestamp of a message inside the
// wrapper h. Magic 1 stores relative offsets, and gives the wrapper the real
// offset of its last message, so the last message's stored offset is needed.
func (h Header) placeInner(offset, timestamp, lastStoredOffset int64) (int64, int64) {
	if h.Magic == 1 && h.BaseOffset >= lastStoredOffset {
		offset += h.BaseOffset - lastStoredOffset
	}
	if h.IsLogAppendTime() {
		timestamp = h.MaxTimestamp
	}
	return offset, timestamp
}

func errNotPlainMessages() error {
	return corruptf("a compressed message holds something other than plain messages")
}

func errUnfilledMessage() error { return corruptf("the key and value do not fill the message") }

func eachMessage(b []byte, visit func(Record) bool) error {
	for len(b) > 0 {
		h, err := Verify(b)
		if err != nil {
			return err
		}
		if h.Magic == 2 || h.Codec() != None {
			return errNotPlainMessages()
		}
		r, err := parseMessage(h, b[headerSizes[h.Magic]:h.Size])
		if err != nil || !visit(r) {
			return err
		}
		b = b[h.Size:]
	}
	return nil
}

func parseMessage(h Header, body []byte) (Record, error) {
	c := cursor{rest: body}
	r := Record{Offset: h.BaseOffset, Timestamp: h.MaxTimestamp}
	r.Key = c.nullable(c.int32())
	r.Value = c.nullable(c.int32())
	if c.short || len(c.rest) > 0 {
		return Record{}, errUnfilledMessage()
	}
	return r, nil
}
