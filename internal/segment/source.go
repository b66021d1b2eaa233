package segment

import (
	"errors"
	"io"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// Index is an index to be stored.
type Index struct {
	Type pb.IndexType
	Data *io.SectionReader
}

// Source is a segment to be uploaded.
type Source struct {
	// Name says where the log comes from, in errors.
	Name string
	// Metadata needs the id and the size. What it leaves at zero is worked out
	// from the log, and the rest is checked against it.
	Metadata *pb.RemoteLogSegmentMetadata
	Hosted   bool
	// Either File or Stream has the log.
	File   io.ReaderAt
	Stream io.Reader
	// Unchanged, if set, fails if the source has been modified. It is called once the log has been read,
	// and again before the segment is published.
	Unchanged func() error
	// BaseOffset is the offset in the file's name, if it has one.
	BaseOffset *int64
	Indexes    []Index
	// IndexesAt, if set, returns more indexes once the end offset is known.
	IndexesAt func(endOffset int64) ([]Index, error)
	// NextOffset, if set, returns the base offset of the segment after this one, or 0
	// if that is unknown. It is told the last offset that a batch covers.
	NextOffset func(lastOffset int64) int64
	// LeaderEpoch is used for an empty segment whose metadata and indexes name no epoch.
	LeaderEpoch int32

	// empty is true if File holds a placeholder for a log file with no bytes.
	empty bool
}

// Check refuses what is plainly wrong before anything is read or written.
func (s *Source) Check() (ids.SegmentID, error) {
	m := s.Metadata
	id, err := ids.ParseSegmentID(m.GetRemoteLogSegmentId())
	switch {
	case err != nil:
		return id, err
	case m.SegmentSizeInBytes < 0 || m.SegmentSizeInBytes > MaxBytes:
		return id, errkind.Invalid.Errorf("segment_size_in_bytes %d: want 0 to %d", m.SegmentSizeInBytes, MaxBytes)
	case len(m.CustomMetadata) > maxCustomMetadataBytes:
		return id, errkind.Invalid.Errorf("custom_metadata has %d bytes, and the limit is %d", len(m.CustomMetadata), maxCustomMetadataBytes)
	case m.StartOffset < 0 || m.EndOffset < 0 || m.EndOffset != 0 && m.EndOffset < m.StartOffset:
		return id, errkind.Invalid.Errorf("start_offset %d and end_offset %d: want 0 or more, in that order", m.StartOffset, m.EndOffset)
	}
	var total int64
	for i, index := range s.Indexes {
		if err := CheckIndexType(index.Type); err != nil {
			return id, err
		}
		if findIndex(s.Indexes[:i], index.Type) != nil {
			return id, errkind.Invalid.Errorf("indexes: %v is given twice", index.Type)
		}
		total += index.Data.Size()
		if total > MaxIndexesBytes {
			return id, errkind.Invalid.Errorf("indexes: the limit is %d bytes in all", MaxIndexesBytes)
		}
	}
	return id, nil
}

func findIndex(indexes []Index, kinds ...pb.IndexType) *io.SectionReader {
	if i := slices.IndexFunc(indexes, func(index Index) bool { return slices.Contains(kinds, index.Type) }); i >= 0 {
		return indexes[i].Data
	}
	return nil
}

// nextOffset returns 0 if the caller gave the end offset, or the next segment is unknown.
func (s *Source) nextOffset(lastOffset int64) int64 {
	if s.NextOffset == nil || s.Metadata.EndOffset != 0 {
		return 0
	}
	return s.NextOffset(lastOffset)
}

// placeholder returns the source to store for a log file with no bytes: one batch with no records, at the
// last offset of the segment's range.
func (s *Source) placeholder() (*Source, error) {
	if s.Stream != nil {
		if n, err := io.ReadFull(s.Stream, make([]byte, 1)); n > 0 {
			return nil, errkind.Invalid.Errorf("segment_size_in_bytes is 0, but %s has more", s.Name)
		} else if !errors.Is(err, io.EOF) {
			return nil, err
		}
	}
	m := proto.CloneOf(s.Metadata)
	switch next := s.nextOffset(m.StartOffset - 1); {
	case next > m.StartOffset:
		m.EndOffset = next - 1
	// An end_offset of 0 looks the same as a missing one. It is believed only if the caller also gave the
	// epochs.
	case m.EndOffset == 0 && (m.StartOffset > 0 || len(m.SegmentLeaderEpochs) == 0):
		return nil, errkind.Invalid.Errorf(
			"segment_size_in_bytes is 0, and nothing says which offsets %s covers: give its end_offset", s.Name)
	}
	m.SegmentSizeInBytes = batch.HeaderSize
	stored := *s
	stored.Metadata, stored.empty = m, true
	stored.File, stored.Stream = InMemory(batch.Empty(m.EndOffset, -1)), nil
	return &stored, nil
}
