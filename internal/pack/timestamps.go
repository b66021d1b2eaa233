package pack

import (
	"encoding/binary"
	"hash/crc32"

	"github.com/tiercel/tiercel/localog/batch"
)

// UseCreateTime clears, in place, the flag by which a batch's records all take the time of its
// append. A broker does the same to a producer's batch. A damaged batch is left as it is.
func UseCreateTime(one []byte) {
	const crcPosition, crcCoversFrom, flagPosition, flag = 17, 21, 22, 0x08
	if h, err := batch.Verify(one); err == nil && h.Magic == 2 {
		one[flagPosition] &^= flag
		sum := crc32.Checksum(one[crcCoversFrom:h.Size], crc32.MakeTable(crc32.Castagnoli))
		binary.BigEndian.PutUint32(one[crcPosition:], sum)
	}
}
