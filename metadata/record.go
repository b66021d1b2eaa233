package metadata

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"strconv"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// Partition names a partition of one incarnation of a topic. A hosted log and a broker's topic with the same name and
// id are different partitions, with separate summaries and lookups.
type Partition struct {
	Topic   string
	TopicID string
	Number  int32
	Hosted  bool
}

// Segment is a segment's Kafka metadata, with further facts from its manifest.
type Segment struct {
	Metadata *pb.RemoteLogSegmentMetadata
	// Hosted is true for a segment of a log that a sidecar hosts.
	Hosted bool
	// Compacted is true if some offsets in its range have no record.
	Compacted bool
	// ExactRange is true if the log's next segment is known to begin just after it.
	ExactRange bool
	// EndsEarly is true if no batch covers the last offsets of its range.
	EndsEarly bool
	// NoTransactions is true if it is known to hold no batch of a transaction.
	NoTransactions bool
	// TransactionOutline says, in the sidecar's own encoding, which transactions end in it and which it leaves open.
	TransactionOutline string
	MaxBatchBytes      int64
	// EpochBefore is the leader epoch before the segment's first, and EpochBeforeEnd is the offset at which it ended.
	// Both are 0 if that is unknown.
	EpochBefore    int32
	EpochBeforeEnd int64
}

const (
	idLength = 22

	// recordHeaderBytes are the flags, MaxBatchBytes, EpochBefore and its end.
	recordHeaderBytes = 1 + 8 + 4 + 8
	// outlineField stores TransactionOutline as a field that the message does not have, which earlier releases pass over.
	outlineField = 100_000
)

var (
	be         = binary.BigEndian
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

// seal appends to value a checksum of the key and the value, since bbolt has none for data. unseal verifies and removes
// it.
func seal(key, value []byte) []byte {
	return be.AppendUint32(value, crc32.Update(crc32.Checksum(key, castagnoli), castagnoli, value))
}

func unseal(key, sealed []byte) ([]byte, error) {
	end := len(sealed) - 4
	if end < 0 || be.Uint32(sealed[end:]) != crc32.Update(crc32.Checksum(key, castagnoli), castagnoli, sealed[:end]) {
		return nil, fmt.Errorf("%w: the record %.300q fails its checksum", ErrDamaged, key)
	}
	return sealed[:end], nil
}

// flags has the fields that are stored in a record's first byte, from its lowest bit on.
func (s *Segment) flags() [5]*bool {
	return [...]*bool{&s.Hosted, &s.Compacted, &s.ExactRange, &s.EndsEarly, &s.NoTransactions}
}

func encodeSegment(key []byte, s Segment) ([]byte, error) {
	value := make([]byte, 1, 256)
	for bit, flag := range s.flags() {
		if *flag {
			value[0] |= 1 << bit
		}
	}
	value = be.AppendUint64(value, uint64(s.MaxBatchBytes))
	value = be.AppendUint32(value, uint32(s.EpochBefore))
	value = be.AppendUint64(value, uint64(s.EpochBeforeEnd))
	value, err := proto.MarshalOptions{}.MarshalAppend(value, s.Metadata)
	if s.TransactionOutline != "" {
		value = protowire.AppendString(protowire.AppendTag(value, outlineField, protowire.BytesType), s.TransactionOutline)
	}
	return seal(key, value), err
}

func decodeSegment(key, sealed []byte) (Segment, error) {
	value, err := unseal(key, sealed)
	if err != nil {
		return Segment{}, err
	}
	s := Segment{Metadata: &pb.RemoteLogSegmentMetadata{}}
	if len(value) < recordHeaderBytes || proto.Unmarshal(value[recordHeaderBytes:], s.Metadata) != nil {
		return Segment{}, fmt.Errorf("%w: the record %.300q does not decode", ErrDamaged, key)
	}
	message := s.Metadata.ProtoReflect()
	if field, _, width := protowire.ConsumeTag(message.GetUnknown()); field == outlineField {
		s.TransactionOutline, _ = protowire.ConsumeString(message.GetUnknown()[width:])
		message.SetUnknown(nil)
	}
	for bit, flag := range s.flags() {
		*flag = value[0]&(1<<bit) != 0
	}
	s.MaxBatchBytes, s.EpochBefore, s.EpochBeforeEnd = int64(be.Uint64(value[1:])), int32(be.Uint32(value[9:])), int64(be.Uint64(value[13:]))
	return s, nil
}

func partitionOf(id *pb.RemoteLogSegmentId, hosted bool) Partition {
	return Partition{id.GetTopic(), id.GetTopicId(), id.GetPartition(), hosted}
}

// topicKey is a prefix of the keys of a topic's partitions; "" gives that of all.
func topicKey(topic string) []byte {
	if topic == "" {
		return nil
	}
	return append([]byte(topic), 0)
}

// listKey is the prefix of the keys of the partition's segments, hosted or not.
func (p Partition) listKey() []byte {
	return be.AppendUint32(append(topicKey(p.Topic), p.TopicID...), uint32(p.Number))
}

func (p Partition) key() []byte {
	if p.Hosted {
		return append(p.listKey(), 1)
	}
	return append(p.listKey(), 0)
}

// parsePartitionKey reads the partition with which key begins.
func parsePartitionKey(key []byte) Partition {
	topic, rest, _ := bytes.Cut(key, []byte{0})
	return Partition{string(topic), string(rest[:idLength]), int32(be.Uint32(rest[idLength:])), rest[idLength+4] == 1}
}

func segmentKey(p Partition, startOffset int64, id string) []byte {
	return append(be.AppendUint64(p.listKey(), uint64(startOffset)), id...)
}

func epochKey(p Partition, epoch int32) []byte { return be.AppendUint32(p.key(), uint32(epoch)) }

// dirKey is the segment's directory in the bucket, so that keys here sort in the order of a bucket listing.
func dirKey(id *pb.RemoteLogSegmentId) []byte {
	return []byte(id.GetTopic() + "/" + id.GetTopicId() + "/" + strconv.Itoa(int(id.GetPartition())) + "/" + id.GetId() + "/")
}

// past returns a key that sorts after every key that begins with prefix.
func past(prefix []byte) []byte { return append(bytes.Clone(prefix), 0xff) }
