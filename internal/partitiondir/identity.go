package partitiondir

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"io"
	"path/filepath"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// identify fills in what the caller left out of the segment's id.
func (f *Files) identify() (err error) {
	if f.Metadata.RemoteLogSegmentId == nil {
		f.Metadata.RemoteLogSegmentId = &pb.RemoteLogSegmentId{}
	}
	id := f.Metadata.RemoteLogSegmentId
	if id.Topic == "" {
		p := PartitionOf(f.path)
		id.Topic, id.Partition = p.Topic, p.Number
		if id.Topic == "" {
			return errkind.Invalid.Errorf("the directory of %q is not named <topic>-<partition>, and no metadata names them", f.path)
		}
	}
	if id.TopicId == "" {
		id.TopicId, err = f.topicID(id.Topic)
		if err != nil {
			return err
		}
	}
	partition, err := ids.ParsePartition(id.Topic, id.TopicId, id.Partition)
	if err == nil && id.Id == "" {
		id.Id, err = f.stableID(partition)
	}
	return err
}

// PartitionOf returns the partition, without a topic id, that a file's directory is
// named for. It returns the zero partition if the name is not that of one.
func PartitionOf(path string) ids.Partition {
	dir, _ := filepath.Abs(filepath.Dir(path))
	topic, number, _, ok := kafkafile.ParseDirName(filepath.Base(dir))
	if !ok || ids.CheckTopic(topic) != nil {
		return ids.Partition{}
	}
	return ids.Partition{Topic: topic, Number: number}
}

// topicID reads partition.metadata. If there is none, the id is a hash of the topic's name.
func (f *Files) topicID(topic string) (string, error) {
	path := f.beside(kafkafile.PartitionMetadata)
	content, err := f.readSmall(path)
	if err != nil {
		return "", err
	}
	text, err := kafkafile.ParseTopicID(content)
	if err != nil {
		return "", errkind.Invalid.Errorf("%q: %w", path, err)
	}
	f.LacksTopicID = text == ""
	if f.LacksTopicID {
		return ids.HashID([]byte("topic " + topic)).String(), nil
	}
	id, err := ids.ParseID(text)
	if err != nil {
		return "", fmt.Errorf("%q: %w", path, err)
	}
	return id.String(), nil
}

// stableID returns a segment id that is the same each time. It hashes the first batch header and the end of
// the file, which holds the last header unless that batch is unusually large. Finding the last header
// itself would take a pass over the file. If two different files get one id, their digests still tell them
// apart.
func (f *Files) stableID(p ids.Partition) (string, error) {
	size := f.Metadata.SegmentSizeInBytes
	if size == 0 {
		start := f.Metadata.StartOffset
		end := cmp.Or(f.Metadata.EndOffset, f.nextOffset(start-1)-1)
		return ids.HashID(fmt.Appendf(nil, "empty segment %s %d %d %d", p.TopicID, p.Number, start, end)).String(), nil
	}
	buffer := segment.NewBuffer()
	defer buffer.Free()
	const tailBytes = 1<<20 + 4<<10
	head, tail := make([]byte, min(size, batch.HeaderSize)), buffer[:min(size, tailBytes)]
	if _, err := io.ReadFull(io.NewSectionReader(f.Log, 0, size), head); err != nil {
		return "", fmt.Errorf("reading %q: %w", f.path, err)
	}
	if _, err := io.ReadFull(io.NewSectionReader(f.Log, size-int64(len(tail)), size), tail); err != nil {
		return "", fmt.Errorf("reading %q: %w", f.path, err)
	}
	sum := crc32.Checksum(tail, crc32.MakeTable(crc32.Castagnoli))
	return ids.HashID(fmt.Appendf(nil, "segment %s %d %d %x %08x", p.TopicID, p.Number, size, head, sum)).String(), nil
}
