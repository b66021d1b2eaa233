package txn

import "encoding/binary"

// maxOutlineEntries keeps a segment's record small.
const maxOutlineEntries = 64

// Outline encodes the part of a summary that Advance needs at the start of its run: the number of ended producers,
// their ids, and then each open transaction's producer id and first offset. It is "" if that would be long.
func (s *Summary) Outline() string {
	if len(s.Ended)+len(s.Open) > maxOutlineEntries {
		return ""
	}
	outline := binary.AppendVarint(nil, int64(len(s.Ended)))
	for _, id := range s.Ended {
		outline = binary.AppendVarint(outline, id)
	}
	for _, o := range s.Open {
		outline = binary.AppendVarint(binary.AppendVarint(outline, o.ProducerID), o.FirstOffset)
	}
	return string(outline)
}

// ParseOutline returns a summary without its aborted transactions, or nil if there is no outline.
func ParseOutline(outline string) *Summary {
	var numbers []int64
	for rest := []byte(outline); len(rest) > 0; {
		n, width := binary.Varint(rest)
		if width <= 0 {
			return nil
		}
		numbers, rest = append(numbers, n), rest[width:]
	}
	if len(numbers) == 0 || numbers[0] < 0 || numbers[0] >= int64(len(numbers)) {
		return nil
	}
	s := &Summary{Ended: numbers[1 : 1+numbers[0]]}
	for open := numbers[1+numbers[0]:]; len(open) >= 2; open = open[2:] {
		s.Open = append(s.Open, Open{open[0], open[1]})
	}
	return s
}
