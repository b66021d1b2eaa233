package batch

import (
	"bytes"
	"hash/crc32"
)

// Empty returns a batch that covers one offset and holds no record, as Kafka's
// compaction leaves them. It has no timestamp and no producer.
func Empty(offset int64, leaderEpoch int32) []byte {
	b := be.AppendUint64(make([]byte, 0, HeaderSize), uint64(offset))
	b = be.AppendUint32(b, HeaderSize-lengthEnd)
	b = be.AppendUint32(b, uint32(leaderEpoch))
	b = append(b, 2, 0, 0, 0, 0, 0, 0)               // magic, CRC, attributes
	b = be.AppendUint32(b, 0)                        // last offset delta
	b = append(b, bytes.Repeat([]byte{0xff}, 30)...) // both timestamps, producer id, epoch and sequence: -1
	b = be.AppendUint32(b, 0)                        // record count
	be.PutUint32(b[magicPosition+1:], crc32.Checksum(b[crcStart:], castagnoli))
	return b
}
