package batch

// CheckRecords checks the records of b, a whole magic-2 batch with header h, as
// a broker does for a producer: they are well formed, and there is one at each
// offset. It returns their greatest timestamp, and does not check the CRC.
//
// It unpacks the records piece by piece and keeps none. It may wait for other
// calls, because the memory of the process's decoders is bounded.
func CheckRecords(h Header, b []byte) (maxTimestamp int64, err error) {
	if h.Magic != 2 || h.Size < HeaderSize || h.Size > int64(len(b)) {
		return 0, corruptf("not a whole batch of magic 2")
	}
	if int64(h.Count) != int64(h.LastOffsetDelta)+1 {
		return 0, corruptf("%d records cover %d offsets", h.Count, int64(h.LastOffsetDelta)+1)
	}
	err = h.Codec().scan(b[HeaderSize:h.Size], func(s *stream) error {
		maxTimestamp = -1
		for i := range int64(h.Count) {
			offset, timestamp, ok := s.record(&h)
			if !ok || offset != h.BaseOffset+i {
				return malformed(h, i)
			}
			maxTimestamp = max(maxTimestamp, timestamp)
		}
		return s.expectEnd()
	})
	if err != nil {
		return 0, err
	}
	return maxTimestamp, nil
}

// Search verifies the first batch in b, and finds its first record that is at or
// after both an offset and a time. It returns that record's offset and timestamp,
// or -1 twice if there is none. An error matches [ErrCorrupt] or [ErrTooLarge].
// It uses memory as [CheckRecords] does.
func Search(b []byte, fromOffset, fromTimestamp int64) (offset, timestamp int64, err error) {
	h, err := Verify(b)
	if err != nil {
		return -1, -1, err
	}
	offset, timestamp = -1, -1
	found := func(o, t int64) bool {
		if o >= fromOffset && t >= fromTimestamp {
			offset, timestamp = o, t
		}
		return offset >= 0
	}
	search := searchCurrent
	if h.Magic < 2 {
		search = searchLegacy
	}
	if err := search(h, b[headerSizes[h.Magic]:h.Size], found); err != nil {
		return -1, -1, err
	}
	return offset, timestamp, nil
}

func searchCurrent(h Header, body []byte, found func(offset, timestamp int64) bool) error {
	codec := h.Codec()
	if len(body) == 0 {
		codec = None // Compaction can leave a batch that names a codec and has no bytes at all.
	}
	return codec.scan(body, func(s *stream) error {
		for i := range int64(h.Count) {
			offset, timestamp, ok := s.record(&h)
			if !ok {
				return malformed(h, i)
			}
			if found(offset, timestamp) {
				return nil
			}
		}
		return s.expectEnd()
	})
}

func searchLegacy(h Header, body []byte, found func(offset, timestamp int64) bool) error {
	wrapper, err := parseMessage(h, body)
	if err != nil {
		return err
	}
	if h.Codec() == None {
		found(wrapper.Offset, wrapper.Timestamp)
		return nil
	}
	packed := packedMessages(h, wrapper)
	each := func(stop func(inner Header) bool) error {
		return h.Codec().scan(packed, func(s *stream) error {
			for len(s.peek(1)) > 0 {
				inner, err := s.message()
				if err != nil || stop(inner) {
					return err
				}
			}
			return nil
		})
	}
	var last int64
	if err := each(func(inner Header) bool { last = inner.BaseOffset; return false }); err != nil {
		return err
	}
	return each(func(inner Header) bool { return found(h.placeInner(inner.BaseOffset, inner.MaxTimestamp, last)) })
}

// UnpackedSize returns the bytes of the records of the first batch in b, once they are decompressed.
// It does not check the CRC, and uses memory as [CheckRecords] does.
func UnpackedSize(b []byte) (size int64, _ error) {
	h, err := ParseHeader(b)
	if err != nil || h.Size > int64(len(b)) {
		return 0, corruptf("not a whole batch")
	}
	packed := b[headerSizes[h.Magic]:h.Size]
	if h.Codec() == None || len(packed) == 0 {
		return int64(len(packed)), nil
	}
	if h.Magic < 2 {
		wrapper, err := parseMessage(h, packed)
		if err != nil {
			return 0, err
		}
		packed = packedMessages(h, wrapper)
	}
	err = h.Codec().scan(packed, func(s *stream) error {
		for n := int64(len(s.peek(1))); n > 0; n = int64(len(s.peek(1))) {
			size += n
			s.skip(n)
		}
		return nil
	})
	return size, err
}
