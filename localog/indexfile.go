package localog

import (
	"fmt"
	"iter"
	"os"
	"path/filepath"
	"slices"

	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/localog/internal/index"
)

// IndexEntry is an entry of an offset index, whose Timestamp is -1, or of a time index, whose Position is -1.
type IndexEntry struct{ Offset, Position, Timestamp int64 }

// ReadIndex yields the entries of an .index, .timeindex, .index64 or
// .timeindex64 file as they are stored, with any zeros that Kafka preallocated.
// An error is yielded last. It takes no lock, and is meant for tools.
func ReadIndex(path string) iter.Seq2[IndexEntry, error] {
	return func(yield func(IndexEntry, error) bool) {
		if err := readIndex(path, yield); err != nil {
			yield(IndexEntry{}, err)
		}
	}
}

func readIndex(path string, yield func(IndexEntry, error) bool) error {
	base, suffix, _ := kafkafile.ParseName(filepath.Base(path))
	i := slices.IndexFunc(index.Formats[:], func(f index.Format) bool { return f.Suffix() == suffix })
	if i < 0 {
		return fmt.Errorf("%w: %s is not named as an index is: 20 digits, then .index, .timeindex, .index64 or .timeindex64", ErrInvalidArgument, path)
	}
	format := index.Formats[i]
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	count, whole, err := format.Count(file, info.Size())
	block := make([]index.Entry, 4096)
	for n := int64(0); n < count && err == nil; n += int64(len(block)) {
		block = block[:min(int64(len(block)), count-n)]
		if err = format.Read(file, base, n, block); err != nil {
			break
		}
		for _, e := range block {
			entry := IndexEntry{Offset: e.Key, Position: e.Value, Timestamp: -1}
			if format.Time {
				entry = IndexEntry{Offset: e.Value, Position: -1, Timestamp: e.Key}
			}
			if !yield(entry, nil) {
				return nil
			}
		}
	}
	switch {
	case needsScan(err):
		return &CorruptError{Path: path, Reason: err.Error()}
	case err == nil && !whole:
		return &CorruptError{path, info.Size() - info.Size()%format.EntrySize(), "the last entry is cut short"}
	}
	return err
}
