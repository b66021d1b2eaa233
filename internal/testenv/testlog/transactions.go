package testlog

import (
	"encoding/binary"
	"hash/crc32"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// Transactional returns a batch of one record in a producer's transaction.
func Transactional(offset int64, epoch int32, producerID int64, value []byte) []byte {
	return ofProducer(offset, epoch, producerID, 0x10, kmsg.Record{Value: value})
}

// Marker returns the control batch that ends a producer's transaction.
func Marker(offset int64, epoch int32, producerID int64, commit bool) []byte {
	key := []byte{0, 0, 0, 0}
	if commit {
		key[3] = 1
	}
	return ofProducer(offset, epoch, producerID, 0x30, kmsg.Record{Key: key, Value: make([]byte, 6)})
}

func ofProducer(offset int64, epoch int32, producerID int64, attributes int16, record kmsg.Record) []byte {
	record.Length = int32(len(record.AppendTo(nil)) - 1)
	b := kmsg.RecordBatch{
		FirstOffset: offset, PartitionLeaderEpoch: epoch, Magic: 2, Attributes: attributes, ProducerID: producerID,
		FirstTimestamp: FirstTimestamp + 10*offset, MaxTimestamp: FirstTimestamp + 10*offset,
		NumRecords: 1, Records: record.AppendTo(nil),
	}
	b.Length = int32(49 + len(b.Records))
	raw := b.AppendTo(nil)
	binary.BigEndian.PutUint32(raw[17:], crc32.Checksum(raw[21:], crc32.MakeTable(crc32.Castagnoli)))
	return raw
}
