package partitiondir

import (
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

var (
	partitionDir = regexp.MustCompile(`^(.+)-(\d+)(\.[0-9a-f]{32}-(delete|future|stray))?$`)
	logName      = regexp.MustCompile(`^(\d{20})\.log(\.deleted)?$`)
)

// FileName is the name of a segment's file.
func FileName(baseOffset int64, suffix string) string {
	return fmt.Sprintf("%020d.%s", baseOffset, suffix)
}

// BaseOffset returns the offset in the name of a .log file.
func BaseOffset(path string) (int64, bool) {
	match := logName.FindStringSubmatch(filepath.Base(path))
	if match == nil {
		return 0, false
	}
	offset, err := strconv.ParseInt(match[1], 10, 64)
	return offset, err == nil
}

// ReadDir returns the paths of a partition directory's .log files, oldest first.
func ReadDir(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	var paths []string
	for _, entry := range entries {
		if _, ok := BaseOffset(entry.Name()); ok && strings.HasSuffix(entry.Name(), ".log") {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	return paths, err
}

// identify fills in what the caller left out of the segment's id.
func (f *Files) identify() (err error) {
	if f.Metadata.RemoteLogSegmentId == nil {
		f.Metadata.RemoteLogSegmentId = &pb.RemoteLogSegmentId{}
	}
	id := f.Metadata.RemoteLogSegmentId
	if id.Topic == "" {
		if id.Topic, id.Partition, err = f.partitionFromDir(); err != nil {
			return err
		}
	}
	if id.TopicId == "" {
		if id.TopicId, err = f.topicID(id.Topic); err != nil {
			return err
		}
	}
	partition, err := ids.ParsePartition(id.Topic, id.TopicId, id.Partition)
	if err == nil && id.Id == "" {
		id.Id, err = f.stableID(partition)
	}
	return err
}

func (f *Files) partitionFromDir() (string, int32, error) {
	dir, err := filepath.Abs(f.beside("."))
	if err != nil {
		return "", 0, err
	}
	if match := partitionDir.FindStringSubmatch(filepath.Base(dir)); match != nil {
		if number, err := strconv.ParseInt(match[2], 10, 32); err == nil {
			return match[1], int32(number), nil
		}
	}
	return "", 0, errkind.Invalid.Errorf("the directory of %q is not named <topic>-<partition>, and no metadata names them", f.path)
}

// topicID reads partition.metadata. Without one, the id follows from the name.
func (f *Files) topicID(topic string) (string, error) {
	path := f.beside("partition.metadata")
	text, err := f.readSmall(path)
	if err != nil {
		return "", err
	}
	if len(text) == 0 {
		return ids.HashID([]byte("topic " + topic)).String(), nil
	}
	fields := strings.Fields(strings.ReplaceAll(strings.TrimPrefix(string(text), "\ufeff"), ":", " "))
	if len(fields) != 4 || fields[0] != "version" || fields[1] != "0" || fields[2] != "topic_id" {
		return "", errkind.Invalid.Errorf(`%q: want the lines "version: 0" and "topic_id: <id>"`, path)
	}
	id, err := ids.ParseID(fields[3])
	if err != nil {
		return "", fmt.Errorf("%q: %w", path, err)
	}
	return id.String(), nil
}

// stableID hashes the first header and the tail, which holds the last header
// unless its batch is unusually large. Finding that header itself would take a
// pass over the file. Two contents that get one id are still told apart, by
// their digests.
func (f *Files) stableID(p ids.Partition) (string, error) {
	size := f.Metadata.SegmentSizeInBytes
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
