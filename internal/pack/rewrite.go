package pack

import (
	"encoding/binary"
	"hash/crc32"

	"github.com/tiercel/tiercel/localog/batch"
)

// The positions of fields in a batch of magic 2.
const (
	epochPosition      = 12
	crcPosition        = 17
	attributesPosition = 21 // The CRC covers everything from here on.
	producerPosition   = 43
)

// The bits of a batch's attributes.
const logAppendTime, transactional, control = 0x08, 0x10, 0x20

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func updateCRC(one []byte) {
	binary.BigEndian.PutUint32(one[crcPosition:], crc32.Checksum(one[attributesPosition:], castagnoli))
}

// UseCreateTime clears, in place, the flag by which a batch's records all take the time of its
// append. A broker does the same to a producer's batch. A damaged batch is left as it is.
func UseCreateTime(one []byte) {
	if h, err := batch.Verify(one); err == nil && h.Magic == 2 {
		one[attributesPosition+1] &^= logAppendTime
		updateCRC(one[:h.Size])
	}
}

// SetProducer changes the producer id of one whole batch of magic 2, which the caller has verified.
func SetProducer(one []byte, producerID int64) {
	binary.BigEndian.PutUint64(one[producerPosition:], uint64(producerID))
	updateCRC(one)
}

// AbortMarker returns the batch that aborts a producer's transaction, in leader epoch 0.
func AbortMarker(offset, producerID int64, producerEpoch int16, timestampMs int64) []byte {
	// The key is a version and the type of marker, and the value a version and the coordinator's epoch. All are 0.
	one := batch.Encode(nil, []batch.Record{{Timestamp: timestampMs, Key: make([]byte, 4), Value: make([]byte, 6)}})
	binary.BigEndian.PutUint64(one, uint64(offset))
	binary.BigEndian.PutUint32(one[epochPosition:], 0)
	binary.BigEndian.PutUint16(one[attributesPosition:], transactional|control)
	binary.BigEndian.PutUint16(one[producerPosition+8:], uint16(producerEpoch))
	SetProducer(one, producerID)
	return one
}
