package groups

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kbin"

	"github.com/tiercel/tiercel/internal/ids"
)

// Version is the version of the offsets file's format.
//
// The file is a header and then changes, oldest first. Integers are big-endian, times are in Unix milliseconds, and a
// text follows its length (2).
//
//	header     "TCGO", version (4), size in use (8), CRC32C of the changes (4), CRC32C of the header so far (4)
//	change     group id, kind (1); kind 0 drops the group, and kind 1 goes on with an update
//	update     protocol type, time since which it is empty or 0 (8), count (4), offsets, count (4), partitions removed
//	offset     partition, offset (8), leader epoch (4), metadata, commit time (8), expiry time or 0 (8)
//	partition  topic name, topic id (16), number (4)
//
// Bytes past the size in use belong to a write that did not finish.
const Version = 1

const (
	magic      = "TCGO"
	headerSize = 24

	dropKind, updateKind = 0, 1
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// header says how much of the file is in use, itself included.
type header struct {
	size     int64
	checksum uint32
}

func (h header) extended(changes []byte) header {
	return header{size: h.size + int64(len(changes)), checksum: crc32.Update(h.checksum, castagnoli, changes)}
}

func (h header) encode() []byte {
	b := kbin.AppendUint32([]byte(magic), Version)
	b = kbin.AppendInt64(b, h.size)
	b = kbin.AppendUint32(b, h.checksum)
	return kbin.AppendUint32(b, crc32.Checksum(b, castagnoli))
}

func encodeFile(changes []change) ([]byte, header) {
	content := appendChanges(make([]byte, headerSize), changes)
	h := header{size: headerSize}.extended(content[headerSize:])
	copy(content, h.encode())
	return content, h
}

func comparePartitions(a, b ids.Partition) int {
	return cmp.Or(cmp.Compare(a.Number, b.Number), cmp.Compare(a.Topic, b.Topic), bytes.Compare(a.TopicID[:], b.TopicID[:]))
}

func appendChanges(b []byte, changes []change) []byte {
	for _, c := range changes {
		b = kbin.AppendString(b, c.group)
		if c.drop {
			b = append(b, dropKind)
			continue
		}
		b = kbin.AppendString(append(b, updateKind), c.record.protocolType)
		b = kbin.AppendInt64(b, c.record.emptySince)
		b = kbin.AppendArrayLen(b, len(c.put))
		for _, partition := range slices.SortedFunc(maps.Keys(c.put), comparePartitions) {
			offset := c.put[partition]
			b = appendPartition(b, partition)
			b = kbin.AppendInt64(b, offset.Offset.Offset)
			b = kbin.AppendInt32(b, offset.LeaderEpoch)
			b = kbin.AppendString(b, offset.Metadata)
			b = kbin.AppendInt64(b, offset.committedAt)
			b = kbin.AppendInt64(b, offset.expiresAt)
		}
		b = kbin.AppendArrayLen(b, len(c.remove))
		for _, partition := range c.remove {
			b = appendPartition(b, partition)
		}
	}
	return b
}

func appendPartition(b []byte, p ids.Partition) []byte {
	return kbin.AppendInt32(kbin.AppendUuid(kbin.AppendString(b, p.Topic), p.TopicID), p.Number)
}

// decodeFile checks a whole file, and passes each of its changes to load.
func decodeFile(content []byte, load func(change)) error {
	const checksumStart = headerSize - 4
	if len(content) < headerSize || !bytes.HasPrefix(content, []byte(magic)) ||
		crc32.Checksum(content[:checksumStart], castagnoli) != binary.BigEndian.Uint32(content[checksumStart:]) {
		return fmt.Errorf("%w: its header is missing, or fails its checksum", ErrDamaged)
	}
	r := &kbin.Reader{Src: content[len(magic):]}
	version, h := r.Uint32(), header{size: r.Int64(), checksum: r.Uint32()}
	if version != Version {
		return fmt.Errorf("it has version %d, and this release reads version %d", version, Version)
	}
	if h.size < headerSize || h.size > int64(len(content)) {
		return fmt.Errorf("%w: it has %d of its %d bytes", ErrDamaged, len(content), h.size)
	}
	r.Src = content[headerSize:h.size]
	if crc32.Checksum(r.Src, castagnoli) != h.checksum {
		return fmt.Errorf("%w: its offsets fail their checksum", ErrDamaged)
	}
	for len(r.Src) > 0 {
		c, ok := readChange(r)
		if !ok {
			return fmt.Errorf("%w: a change cannot be decoded", ErrDamaged)
		}
		load(c)
	}
	return nil
}

func readChange(r *kbin.Reader) (c change, ok bool) {
	c.group = r.String()
	if kind := r.Int8(); kind != updateKind {
		c.drop = true
		return c, kind == dropKind && r.Ok()
	}
	c.record = groupRecord{protocolType: r.String(), emptySince: r.Int64()}
	c.put = map[ids.Partition]storedOffset{}
	for range r.ArrayLen() {
		partition := readPartition(r)
		c.put[partition] = storedOffset{
			Offset:      Offset{Offset: r.Int64(), LeaderEpoch: r.Int32(), Metadata: r.String()},
			committedAt: r.Int64(), expiresAt: r.Int64(),
		}
	}
	for range r.ArrayLen() {
		c.remove = append(c.remove, readPartition(r))
	}
	return c, r.Ok()
}

func readPartition(r *kbin.Reader) ids.Partition {
	return ids.Partition{Topic: r.String(), TopicID: r.Uuid(), Number: r.Int32()}
}
