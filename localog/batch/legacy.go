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
	if rest, ok := bytes.CutPrefix(wrapper.Value, []byte(lz4FrameStart+"\x1a")); ok && h.Magic == 0 && h.Codec() == LZ4 {
		wrapper.Value = append([]byte(lz4FrameStart+"\x82"), rest...)
	}
	inner, err := h.Codec().decompress(wrapper.Value)
	if err != nil {
		return err
	}
	// Magic 1 numbers its inner messages relatively, so the last one is needed first.
	var last int64
	if err := eachMessage(inner, func(r Record) bool { last = r.Offset; return true }); err != nil {
		return err
	}
	return eachMessage(inner, func(r Record) bool {
		if h.Magic == 1 && h.BaseOffset >= last {
			r.Offset += h.BaseOffset - last
		}
		if h.IsLogAppendTime() {
			r.Timestamp = h.MaxTimestamp
		}
		return yield(r, nil)
	})
}

func eachMessage(b []byte, visit func(Record) bool) error {
	for len(b) > 0 {
		h, err := Verify(b)
		if err != nil {
			return err
		}
		if h.Magic == 2 || h.Codec() != None {
			return corruptf("a compressed message holds something other than plain messages")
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
		return Record{}, corruptf("the key and value do not fill the message")
	}
	return r, nil
}
