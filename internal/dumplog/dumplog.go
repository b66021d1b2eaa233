// Package dumplog prints a partition's files as Kafka's kafka-dump-log.sh does,
// with 64-bit sizes and indexes. It changes nothing and takes no lock.
package dumplog

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/tiercel/tiercel/internal/kafkafile"
)

// Options mirror the flags of Kafka's tool.
type Options struct {
	DeepIteration      bool
	PrintData          bool
	SkipRecordMetadata bool
	VerifyIndexOnly    bool
	IndexSanityCheck   bool
	// MaxBytes is how much of a log file is read; 0 means all.
	MaxBytes int64
	// Escape, if set, is applied to each line before it is printed.
	Escape func(string) string
}

// maxFindings bounds the lines that are kept under one heading.
const maxFindings = 1000

type dumper struct {
	Options
	ctx      context.Context
	out      *bufio.Writer
	errOut   io.Writer
	headings []string
	findings map[string]*findings
}

type findings struct {
	lines   []string
	dropped int64
}

// Dump prints the files to out. Disagreements between an index and its log go
// to errOut and are no error, as in Kafka. A file that cannot be read is an
// error, and does not stop the others.
func Dump(ctx context.Context, out, errOut io.Writer, paths []string, opts Options) error {
	d := &dumper{Options: opts, ctx: ctx, out: bufio.NewWriterSize(out, 64<<10), errOut: errOut, findings: map[string]*findings{}}
	var failures error
	for _, path := range paths {
		d.printf("Dumping %s", path)
		failures = errors.Join(failures, d.dump(path))
		if err := d.out.Flush(); err != nil {
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
	}
	for _, heading := range d.headings {
		d.warn(heading)
		for _, line := range d.findings[heading].lines {
			d.warn(line)
		}
		if n := d.findings[heading].dropped; n > 0 {
			d.warn(fmt.Sprintf("  and %d more", n))
		}
	}
	return failures
}

func (d *dumper) dump(path string) error {
	switch suffix := filepath.Ext(path); {
	case suffix == kafkafile.Log || strings.HasPrefix(suffix, ".after-"):
		return d.dumpLog(path)
	case suffix == kafkafile.OffsetIndex || suffix == ".index64":
		return d.dumpOffsetIndex(path)
	case suffix == kafkafile.TimeIndex || suffix == ".timeindex64":
		return d.dumpTimeIndex(path)
	case suffix == kafkafile.TxnIndex:
		return d.dumpTransactions(path)
	case suffix == kafkafile.Snapshot:
		return d.dumpSnapshot(path)
	}
	d.warn("Ignoring unknown file " + path)
	return nil
}

func (d *dumper) escaped(line string) string {
	if d.Escape != nil {
		return d.Escape(line)
	}
	return line
}

// printf leaves a write error in the buffer, for stopped and Flush to find.
func (d *dumper) printf(format string, args ...any) {
	fmt.Fprintln(d.out, d.escaped(fmt.Sprintf(format, args...)))
}

func (d *dumper) warn(line string) { fmt.Fprintln(d.errOut, d.escaped(line)) }

// stopped returns an error if the output has failed or the context has ended.
func (d *dumper) stopped() error {
	if _, err := d.out.Write(nil); err != nil {
		return err
	}
	return d.ctx.Err()
}

// addFinding keeps a line to be printed at the end, under a heading that ends in the file's name.
func (d *dumper) addFinding(heading, path, format string, args ...any) {
	if absolute, err := filepath.Abs(path); err == nil {
		path = absolute
	}
	heading += path
	f := d.findings[heading]
	if f == nil {
		f = &findings{}
		d.findings[heading], d.headings = f, append(d.headings, heading)
	}
	if len(f.lines) < maxFindings {
		f.lines = append(f.lines, fmt.Sprintf(format, args...))
	} else {
		f.dropped++
	}
}

func baseOffset(path string) (int64, error) {
	digits, _, _ := strings.Cut(filepath.Base(path), ".")
	base, err := strconv.ParseUint(digits, 10, 63)
	if err != nil {
		return 0, fmt.Errorf("%s is not named after its base offset, as 00000000000000000000%s is", path, filepath.Ext(path))
	}
	return int64(base), nil
}

// sizedFile is a regular file, with its size when it was opened.
type sizedFile struct {
	*os.File
	size int64
}

func openSized(path string) (sizedFile, error) {
	info, err := os.Stat(path)
	if err != nil {
		return sizedFile{}, err
	}
	if !info.Mode().IsRegular() {
		return sizedFile{}, fmt.Errorf("%s is not a regular file", path)
	}
	file, err := os.Open(path)
	return sizedFile{file, info.Size()}, err
}
