package partitiondir

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/kafkafile"
)

const (
	swapLog = kafkafile.Log + kafkafile.Swap
	// listAttempts is how many times the directory is listed while a broker keeps renaming files.
	listAttempts = 20
)

// Segment is a segment that Kafka would load.
type Segment struct {
	Path       string
	BaseOffset int64
	// NextBaseOffset is the base offset of the next segment, or 0 for the newest.
	NextBaseOffset int64
	// swappedIndexes has the suffixes of its indexes that still end in ".swap".
	swappedIndexes []string
}

// List returns a directory's segments, oldest first. If a compaction was interrupted, it returns the
// segments that Kafka would have after finishing or undoing it.
func List(open Opener, dir string) ([]Segment, error) {
	// A listing can miss a file that is renamed meanwhile, so two must agree.
	var before []string
	for attempt := range listAttempts {
		names, err := readNames(open, dir)
		if err != nil {
			return nil, err
		}
		if attempt > 0 && slices.Equal(names, before) {
			if segments, err := resolveSwaps(open, dir, names); !errkind.NotFound.Has(err) {
				return segments, err
			}
		}
		before = names
	}
	return nil, errkind.Unavailable.Errorf("the files of %q change faster than they can be listed", dir)
}

// readNames returns the sorted names that decide which segments there are.
func readNames(open Opener, dir string) ([]string, error) {
	file, err := open(dir)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	names, err := file.Readdirnames(0)
	names = slices.DeleteFunc(names, func(name string) bool {
		return !slices.Contains([]string{kafkafile.Log, kafkafile.Swap, kafkafile.Cleaned}, filepath.Ext(name))
	})
	slices.Sort(names)
	return names, err
}

// resolveSwaps applies Kafka's recovery of a compaction to sorted names. A swap file replaces the segments that
// it covers, unless a .cleaned file at or before its offset shows that the compaction did not finish.
func resolveSwaps(open Opener, dir string, names []string) ([]Segment, error) {
	var segments []Segment
	swappedIndexes := map[int64][]string{}
	// Offsets from coveredFrom up to coveredUntil belong to swap files.
	unfinishedFrom, coveredFrom, coveredUntil := int64(math.MaxInt64), int64(math.MaxInt64), int64(0)
	for _, name := range slices.Backward(names) {
		if base, suffix, _ := kafkafile.ParseName(name); strings.HasSuffix(suffix, kafkafile.Cleaned) {
			unfinishedFrom = base
		}
	}
	for _, name := range names {
		base, suffix, ok := kafkafile.ParseName(name)
		path := filepath.Join(dir, name)
		switch unswapped, swapped := strings.CutSuffix(suffix, kafkafile.Swap); {
		case !ok:
			if _, err := strconv.ParseUint(strings.TrimSuffix(name, kafkafile.Log), 10, 63); err == nil {
				return nil, errkind.Invalid.Errorf("%q is not named as a segment: its offset needs 20 digits", path)
			}
		case swapped && base >= unfinishedFrom:
		case suffix == swapLog:
			next, err := swapEnd(open, path)
			if err != nil {
				return nil, err
			}
			coveredFrom, coveredUntil = min(coveredFrom, base), max(coveredUntil, next, base+1)
			segments = append(segments, Segment{Path: path, BaseOffset: base})
		case swapped:
			swappedIndexes[base] = append(swappedIndexes[base], unswapped)
		case suffix == kafkafile.Log:
			segments = append(segments, Segment{Path: path, BaseOffset: base})
		}
	}
	segments = slices.DeleteFunc(segments, func(s Segment) bool {
		return !strings.HasSuffix(s.Path, swapLog) && coveredFrom <= s.BaseOffset && s.BaseOffset < coveredUntil
	})
	for i := range segments {
		segments[i].swappedIndexes = swappedIndexes[segments[i].BaseOffset]
		if i > 0 {
			segments[i-1].NextBaseOffset = segments[i].BaseOffset
		}
	}
	return segments, nil
}

// swapEnd returns the offset after the last batch of a swap file, or 0.
func swapEnd(open Opener, path string) (int64, error) {
	file, info, err := openRegular(open, path)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	// Damage is reported when the segment is opened.
	found, err := walkBatches(file, 0, info.Size())
	return found.nextOffset, err
}

// LogStartOffset returns the offset below which the broker has deleted a directory's records, which
// its log directory notes. It returns 0 if there is no such note, or the note cannot be read.
func LogStartOffset(dir string) int64 {
	p := PartitionOf(filepath.Join(dir, kafkafile.PartitionMetadata))
	content, _ := os.ReadFile(filepath.Join(dir, "..", "log-start-offset-checkpoint"))
	entries, _ := kafkafile.ParseList(content)
	for _, entry := range entries {
		if text, ok := strings.CutPrefix(entry, fmt.Sprintf("%s %d ", p.Topic, p.Number)); ok {
			offset, _ := strconv.ParseInt(text, 10, 64)
			return offset
		}
	}
	return 0
}
