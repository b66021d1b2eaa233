package localog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/localog/batch"
	"github.com/tiercel/tiercel/localog/internal/files"
	"github.com/tiercel/tiercel/localog/internal/index"
)

// cut moves the bytes from start to end of a segment into a new one.
type cut struct{ segment, start, end, base int64 }

func (c cut) String() string {
	fields := fmt.Sprintf("%d %d %d %d", c.segment, c.start, c.end, c.base)
	return fmt.Sprintf("%s %08x", fields, crc32.Checksum([]byte(fields), castagnoli))
}

func (e *env) writeJournal(dir string, cuts []cut) error {
	lines := make([]string, len(cuts))
	for i, c := range cuts {
		lines[i] = c.String()
	}
	return e.pool.ReplaceFile(filepath.Join(dir, journalFile), kafkafile.FormatList(lines))
}

func (e *env) readJournal(dir string) ([]cut, error) {
	path := filepath.Join(dir, journalFile)
	text, err := e.pool.ReadFile(path, maxTextBytes)
	if err != nil {
		return nil, err
	}
	cuts, err := parseJournal(text)
	if err != nil {
		return nil, &CorruptError{Path: path, Reason: err.Error()}
	}
	return cuts, nil
}

func parseJournal(text []byte) ([]cut, error) {
	lines, err := kafkafile.ParseList(text)
	if len(lines) == 0 {
		return nil, cmp.Or(err, errors.New("it lists no cuts"))
	}
	cuts := make([]cut, len(lines))
	for i, line := range lines {
		c := &cuts[i]
		_, err := fmt.Fscan(strings.NewReader(line), &c.segment, &c.start, &c.end, &c.base)
		if err != nil || c.String() != line || c.segment < 0 || c.start <= 0 || c.end <= c.start || c.base <= c.segment {
			return nil, fmt.Errorf("line %.120q is not a cut", line)
		}
	}
	return cuts, nil
}

// split makes the cuts from the last to the first, so that the original can be truncated after each copy and only one
// piece needs free space. It can be repeated after a crash.
func (e *env) split(ctx context.Context, dir string, cuts []cut, progress func(done, total int64)) error {
	var done, total int64
	for _, c := range cuts {
		total += c.end - c.start
		for _, format := range index.Formats {
			if err := e.pool.Remove(segmentStem(dir, c.segment) + format.Suffix()); err != nil {
				return err
			}
		}
	}
	for _, c := range slices.Backward(cuts) {
		report := func(copied int64) error {
			if progress != nil {
				progress(done+copied, total)
			}
			return ctx.Err()
		}
		if err := e.makeCut(dir, c, report); err != nil {
			return err
		}
		done += c.end - c.start
	}
	return nil
}

func (e *env) makeCut(dir string, c cut, report func(copied int64) error) error {
	source, target := e.pool.File(segmentStem(dir, c.segment)+logSuffix), segmentStem(dir, c.base)+logSuffix
	defer source.Retire()
	info, err := e.fs.Stat(target)
	if errors.Is(err, fs.ErrNotExist) {
		err = e.copyPiece(source, target, c, report)
	} else if err == nil && info.Size() != c.end-c.start {
		err = changedSincePlan(target, info.Size())
	}
	if err != nil {
		return err
	}
	if err := e.pool.SyncDir(dir); err != nil {
		return err
	}
	if info, err = e.fs.Stat(source.Path()); err != nil {
		return err
	}
	switch size := info.Size(); {
	case size == c.end:
		err = source.Truncate(c.start)
	case size > c.start:
		err = changedSincePlan(source.Path(), size)
	default:
		err = source.Touch() // an earlier run may have been killed before its sync
	}
	return cmp.Or(err, source.Sync())
}

func changedSincePlan(path string, size int64) error {
	return &CorruptError{path, size, "its size has changed since the downgrade began"}
}

func (e *env) copyPiece(source *files.File, target string, c cut, report func(copied int64) error) error {
	piece := &pieceWriter{file: e.pool.NewFile(target + files.TempSuffix), report: report}
	var scanner batch.Scanner
	_, err := copyPooled(io.MultiWriter(&scanner, piece), io.NewSectionReader(source, c.start, c.end-c.start))
	if err == nil && scanner.Verified() != c.end-c.start {
		err = changedSincePlan(source.Path(), c.start+piece.size)
	}
	if err == nil {
		err = piece.file.Sync()
	}
	if err == nil {
		err = piece.file.Rename(target)
	}
	if err != nil {
		return errors.Join(inFile(err, source.Path(), c.start), piece.file.Remove())
	}
	piece.file.Retire()
	return nil
}

type pieceWriter struct {
	file   *files.File
	size   int64
	report func(copied int64) error
}

func (w *pieceWriter) Write(p []byte) (int, error) {
	if err := w.file.WriteAt(w.size, p); err != nil {
		return 0, err
	}
	w.size += int64(len(p))
	return len(p), w.report(w.size)
}
