// Package partitiondir reads a Kafka partition directory as a broker would at start-up. It finds the
// segments, opens their files, and fills in the metadata that a caller left out. It never writes, so a
// broker may be using the directory.
package partitiondir

import (
	"cmp"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/internal/segment"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// Files is a segment's open files. They stay readable if they are renamed or
// removed.
type Files struct {
	// Metadata has at least the id, the size and the start offset.
	Metadata *pb.RemoteLogSegmentMetadata
	Log      *os.File
	// Indexes does not include those that depend on the end offset; IndexesAt returns them.
	Indexes []segment.Index
	// LacksTopicID is true if the directory has no topic id, so that one was derived from the topic's name.
	LacksTopicID bool

	open       Opener
	path       string
	baseOffset *int64
	// listed is set if the caller has found the segment with List.
	listed *Segment
	// findsIndexes is true if the caller named no indexes, so that those beside the log are used.
	findsIndexes bool
	opened       []openFile
}

type openFile struct {
	*os.File
	path string
	was  fs.FileInfo
}

// Open opens the log at logPath. With no indexes given, it uses those beside the log. The metadata in given
// may be nil, or have any field left out.
func Open(open Opener, logPath string, given *pb.RemoteLogSegmentMetadata, indexes []*pb.SegmentIndex) (*Files, error) {
	f := &Files{Metadata: &pb.RemoteLogSegmentMetadata{}, open: open, path: logPath, findsIndexes: len(indexes) == 0}
	proto.Merge(f.Metadata, given)
	err := f.openLog()
	if err == nil {
		err = f.identify()
	}
	if err == nil {
		err = f.openIndexes(indexes)
	}
	if err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// Close closes every file.
func (f *Files) Close() {
	for _, file := range f.opened {
		_ = file.Close()
	}
}

// Source returns the files as something to upload.
func (f *Files) Source() *segment.Source {
	return &segment.Source{
		Name: strconv.Quote(f.path), Metadata: f.Metadata, File: f.Log, Unchanged: f.Unchanged,
		BaseOffset: f.baseOffset, Indexes: f.Indexes, IndexesAt: f.IndexesAt, NextOffset: f.nextOffset,
	}
}

// Unchanged fails if a file has been written to since it was opened.
func (f *Files) Unchanged() error {
	for _, file := range f.opened {
		now, err := file.Stat()
		if err != nil {
			return err
		}
		if now.Size() != file.was.Size() || !now.ModTime().Equal(file.was.ModTime()) {
			return errkind.Precondition.Errorf("%q changed while it was copied: only a finished segment can be", file.path)
		}
	}
	return nil
}

func (f *Files) add(path string) (*io.SectionReader, error) {
	file, info, err := openRegular(f.open, path)
	if err != nil {
		return nil, err
	}
	f.opened = append(f.opened, openFile{file, path, info})
	return io.NewSectionReader(file, 0, info.Size()), nil
}

func (f *Files) openLog() error {
	if f.path == "" {
		return errkind.Invalid.Errorf("log_path is missing")
	}
	log, err := f.add(f.path)
	if err != nil {
		return err
	}
	f.Log = f.opened[0].File
	adviseOnePass(f.Log)
	m := f.Metadata
	m.SegmentSizeInBytes = cmp.Or(m.SegmentSizeInBytes, log.Size())
	if m.SegmentSizeInBytes != log.Size() {
		return errkind.Invalid.Errorf("segment_size_in_bytes is %d, but %q has %d bytes", m.SegmentSizeInBytes, f.path, log.Size())
	}
	if log.Size() > segment.MaxBytes {
		return errkind.Invalid.Errorf("log_path: %q has %d bytes, and the limit is %d", f.path, log.Size(), segment.MaxBytes)
	}
	base, suffix, _ := kafkafile.ParseName(filepath.Base(f.path))
	if slices.Contains([]string{kafkafile.Log, kafkafile.Log + kafkafile.Deleted, swapLog}, suffix) {
		f.baseOffset = &base
		if m.StartOffset == 0 {
			m.StartOffset = base
		}
	}
	return nil
}

// beside returns the path of a file in the log's directory.
func (f *Files) beside(name string) string {
	dir, _ := filepath.Split(f.path)
	return dir + name
}

func (f *Files) openIndexes(given []*pb.SegmentIndex) error {
	if len(given) > len(segment.IndexNames) {
		return errkind.Invalid.Errorf("indexes: want at most %d, one of each type", len(segment.IndexNames))
	}
	for _, index := range given {
		data := segment.InMemory(index.GetData())
		switch source := index.GetSource().(type) {
		case nil:
			return errkind.Invalid.Errorf("indexes: %v has neither path nor data", index.GetType())
		case *pb.SegmentIndex_Path:
			var err error
			data, err = f.add(source.Path)
			if err != nil {
				return err
			}
		}
		f.Indexes = append(f.Indexes, segment.Index{Type: index.GetType(), Data: data})
	}
	if !f.findsIndexes {
		return nil
	}
	for _, index := range segmentIndexes {
		data, err := f.add(f.indexPath("." + segment.IndexNames[index.kind]))
		if errkind.NotFound.Has(err) {
			continue
		}
		if err == nil && index.entryBytes > 0 {
			data, err = withoutZeroEntries(data, index.entryBytes)
		}
		if err != nil {
			return err
		}
		f.Indexes = append(f.Indexes, segment.Index{Type: index.kind, Data: data})
	}
	return nil
}

// segmentIndexes are the indexes whose files share the log's base name. An entry size is given for those
// that Kafka preallocates.
var segmentIndexes = []struct {
	kind       pb.IndexType
	entryBytes int64
}{
	{pb.IndexType_INDEX_TYPE_OFFSET, 8}, {pb.IndexType_INDEX_TYPE_TIMESTAMP, 12}, {pb.IndexType_INDEX_TYPE_TRANSACTION, 0},
	{pb.IndexType_INDEX_TYPE_OFFSET_64, 0}, {pb.IndexType_INDEX_TYPE_TIMESTAMP_64, 0},
}

func (f *Files) indexPath(suffix string) string {
	stem, rest, _ := strings.Cut(filepath.Base(f.path), kafkafile.Log)
	// Kafka renames a swapped segment's files one by one, the log first.
	if f.listed != nil && slices.Contains(f.listed.swappedIndexes, suffix) {
		rest = kafkafile.Swap
	}
	return f.beside(stem + suffix + rest)
}

// nextOffset returns the base offset of the directory's next segment, or 0.
func (f *Files) nextOffset(lastOffset int64) int64 {
	if f.listed != nil {
		return f.listed.NextBaseOffset
	}
	if !f.findsIndexes || f.baseOffset == nil {
		return 0
	}
	// Without compaction, the next segment begins right after lastOffset. Trying that name saves listing
	// the directory.
	if lastOffset >= *f.baseOffset {
		if next, err := f.open(f.beside(kafkafile.Name(lastOffset+1, kafkafile.Log))); err == nil {
			_ = next.Close()
			return lastOffset + 1
		}
	}
	// The open files are enough for a copy, so the directory need not be there, or be readable.
	segments, _ := List(f.open, f.beside("."))
	for _, s := range segments {
		if filepath.Base(s.Path) == filepath.Base(f.path) {
			return s.NextBaseOffset
		}
	}
	return 0
}

// IndexesAt returns the indexes beside the log that depend on its end offset:
// the producer snapshot, and the leader epochs up to there. It returns none if
// the caller named the indexes.
func (f *Files) IndexesAt(endOffset int64) ([]segment.Index, error) {
	if !f.findsIndexes {
		return nil, nil
	}
	var found []segment.Index
	if data, err := f.add(f.beside(kafkafile.Name(endOffset+1, kafkafile.Snapshot))); err == nil {
		found = append(found, segment.Index{Type: pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT, Data: data})
	} else if !errkind.NotFound.Has(err) {
		return nil, err
	}
	path := f.beside(kafkafile.LeaderEpochs)
	text, err := f.readSmall(path)
	if err != nil || text == nil {
		return found, err
	}
	history, err := kafkafile.ParseEpochs(text)
	if err != nil {
		return nil, errkind.DataLoss.Errorf("%q is damaged: %w", path, err)
	}
	return append(found, segment.Index{Type: pb.IndexType_INDEX_TYPE_LEADER_EPOCH, Data: segment.InMemory(kafkafile.FormatEpochs(ids.History(history).Until(endOffset)))}), nil
}

// readSmall returns nil for a file that does not exist.
func (f *Files) readSmall(path string) ([]byte, error) {
	file, info, err := openRegular(f.open, path)
	if errkind.NotFound.Has(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	if info.Size() > segment.MaxCheckpointBytes {
		return nil, errkind.Invalid.Errorf("%q has %d bytes, and the limit is %d", path, info.Size(), segment.MaxCheckpointBytes)
	}
	return io.ReadAll(io.LimitReader(file, segment.MaxCheckpointBytes))
}
