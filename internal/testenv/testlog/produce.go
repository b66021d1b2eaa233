package testlog

import (
	"encoding/binary"
	"hash/crc32"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Sequenced returns a batch as an idempotent producer sends it.
func Sequenced(producerID int64, epoch int16, sequence int32, values ...[]byte) []byte {
	return edited(Batch(0, -1, FirstTimestamp, values...), func(b *kmsg.RecordBatch) {
		b.ProducerID, b.ProducerEpoch, b.FirstSequence = producerID, epoch, sequence
	})
}

// edited returns a changed batch with a sound length and CRC.
func edited(raw []byte, edit func(*kmsg.RecordBatch)) []byte {
	var b kmsg.RecordBatch
	if err := b.ReadFrom(raw); err != nil {
		panic(err)
	}
	edit(&b)
	b.Length = int32(49 + len(b.Records))
	raw = b.AppendTo(nil)
	binary.BigEndian.PutUint32(raw[17:], crc32.Checksum(raw[21:], crc32.MakeTable(crc32.Castagnoli)))
	return raw
}

// Produce returns a request with acks=all for one partition.
func Produce(topic string, partition int32, records []byte) *kmsg.ProduceRequest {
	return &kmsg.ProduceRequest{Version: 9, Acks: -1, TimeoutMillis: 60_000, Topics: []kmsg.ProduceRequestTopic{
		{Topic: topic, Partitions: []kmsg.ProduceRequestTopicPartition{{Partition: partition, Records: records}}},
	}}
}

// ProduceCase is a request, and what a Kafka broker answers.
type ProduceCase struct {
	Name    string
	Request *kmsg.ProduceRequest
	Err     error
	// BaseOffset is -1 with an error.
	BaseOffset int64
}

// ProduceCases are to be sent in order to an empty topic of one partition, with default settings.
func ProduceCases(topic string) (cases []ProduceCase) {
	v := []byte("value")
	good := Batch(0, -1, FirstTimestamp, v, v)
	add := func(name string, records []byte, err error, baseOffset int64) *kmsg.ProduceRequest {
		cases = append(cases, ProduceCase{name, Produce(topic, 0, records), err, baseOffset})
		return cases[len(cases)-1].Request
	}
	refused := func(name string, err error, edit func(*kmsg.RecordBatch)) *kmsg.ProduceRequest {
		return add(name, edited(good, edit), err, -1)
	}
	damaged := slices.Clone(good)
	damaged[len(damaged)-2] ^= 1

	add("a plain batch", good, nil, 0)
	add("a wrong CRC", damaged, kerr.CorruptMessage, -1)
	add("no batch", []byte{}, kerr.InvalidRecord, -1)
	add("half a batch", good[:len(good)-3], kerr.InvalidRecord, -1)
	add("two batches", slices.Concat(good, good), kerr.InvalidRecord, -1)
	add("a batch that is too large", Batch(0, -1, FirstTimestamp, make([]byte, 2<<20)), kerr.MessageTooLarge, -1)
	add("acks=2", good, kerr.InvalidRequiredAcks, -1).Acks = 2
	add("an unknown partition", good, kerr.UnknownTopicOrPartition, -1).Topics[0].Partitions[0].Partition = 1
	add("an unknown topic", good, kerr.UnknownTopicOrPartition, -1).Topics[0].Topic = "absent"
	refused("a base offset", kerr.InvalidRecord, func(b *kmsg.RecordBatch) { b.FirstOffset = 2 })
	refused("a wrong count", kerr.InvalidRecord, func(b *kmsg.RecordBatch) { b.NumRecords = 3 })
	refused("a missing record", kerr.InvalidRecord, func(b *kmsg.RecordBatch) { b.NumRecords, b.LastOffsetDelta = 3, 2 })
	refused("a control batch", kerr.InvalidRecord, func(b *kmsg.RecordBatch) { b.Attributes = 0x20 })
	refused("zstd too early", kerr.UnsupportedCompressionType, func(b *kmsg.RecordBatch) { b.Attributes = 4 }).Version = 6
	add("no sequence", Sequenced(1, 0, -1, v), kerr.InvalidRecord, -1)

	for i := range int32(6) {
		add("the next sequence", Sequenced(1, 0, 2*i, v, v), nil, 2+2*int64(i))
	}
	add("a repeat of the last batch", Sequenced(1, 0, 10, v, v), nil, 12)
	add("a repeat of the fifth last", Sequenced(1, 0, 2, v, v), nil, 4)
	add("a repeat of the sixth last", Sequenced(1, 0, 0, v, v), kerr.OutOfOrderSequenceNumber, -1)
	add("a part of the last batch", Sequenced(1, 0, 10, v), kerr.OutOfOrderSequenceNumber, -1)
	add("a gap", Sequenced(1, 0, 13, v), kerr.OutOfOrderSequenceNumber, -1)
	add("a new epoch that goes on", Sequenced(1, 1, 12, v), kerr.OutOfOrderSequenceNumber, -1)
	add("a new epoch from 0", Sequenced(1, 1, 0, v), nil, 14)
	add("an old epoch", Sequenced(1, 0, 12, v), kerr.InvalidProducerEpoch, -1)
	add("an unknown producer, wrapping", Sequenced(2, 0, 1<<31-2, v, v, v), nil, 15)
	add("a repeat of that", Sequenced(2, 0, 1<<31-2, v, v, v), nil, 15)
	add("the sequence after the wrap", Sequenced(2, 0, 1, v), nil, 18)
	add("LogAppendTime", edited(good, func(b *kmsg.RecordBatch) { b.Attributes = 0x08 }), nil, 19)
	return cases
}
