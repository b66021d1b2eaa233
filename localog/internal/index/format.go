// Package index reads and writes a segment's offset and time indexes, in
// Kafka's format and in the 64-bit one.
//
// Entries are durable after Sync. They carry no checksum, so callers check each
// one that they use against the log. Floor and Add may run alongside anything;
// the other methods must not run alongside each other.
package index

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
)

// ErrDamaged means that a file is not a whole index of its format.
var ErrDamaged = errors.New("damaged index")

// Entry maps an offset to a position, or a timestamp to an offset. Offsets are absolute.
type Entry struct{ Key, Value int64 }

// Format is one of the four kinds of index file.
type Format struct {
	Time bool // timestamps to offsets, not offsets to positions
	Wide bool // 64-bit
}

// Formats lists them all.
var Formats = [...]Format{{}, {Time: true}, {Wide: true}, {Time: true, Wide: true}}

const version = 1

var be = binary.BigEndian

// Suffix returns the file name's extension.
func (f Format) Suffix() string {
	suffix := ".index"
	if f.Time {
		suffix = ".timeindex"
	}
	if f.Wide {
		suffix += "64"
	}
	return suffix
}

// EntrySize returns the bytes in an entry.
func (f Format) EntrySize() int64 {
	switch {
	case f.Wide:
		return 16
	case f.Time:
		return 12
	}
	return 8
}

func (f Format) header() []byte {
	if !f.Wide {
		return nil
	}
	magic := "TIERCOIX"
	if f.Time {
		magic = "TIERCTIX"
	}
	return be.AppendUint32(be.AppendUint32([]byte(magic), version), uint32(f.EntrySize()))
}

// position returns where entry n starts.
func (f Format) position(n int64) int64 {
	if f.Wide {
		n++ // the header is as long as an entry
	}
	return n * f.EntrySize()
}

// Count checks the header of a file of the given size. It returns the number of
// whole entries, and whether nothing follows them.
func (f Format) Count(r io.ReaderAt, size int64) (n int64, whole bool, err error) {
	want := f.header()
	got := make([]byte, len(want))
	if size < int64(len(want)) {
		return 0, false, fmt.Errorf("%w: no header", ErrDamaged)
	}
	if f.Wide {
		if _, err := r.ReadAt(got, 0); err != nil {
			return 0, false, err
		}
		if bytes.Equal(got[:8], want[:8]) && be.Uint32(got[8:]) > version {
			return 0, false, fmt.Errorf("%w: format version %d is newer than %d", ErrDamaged, be.Uint32(got[8:]), version)
		}
		if !bytes.Equal(got, want) {
			return 0, false, fmt.Errorf("%w: not the header of a %s file", ErrDamaged, f.Suffix())
		}
	}
	size -= int64(len(want))
	return size / f.EntrySize(), size%f.EntrySize() == 0, nil
}

// Read fills entries from a file, starting with entry number first.
func (f Format) Read(r io.ReaderAt, base, first int64, entries []Entry) error {
	size := f.EntrySize()
	raw := make([]byte, int64(len(entries))*size)
	if _, err := r.ReadAt(raw, f.position(first)); errors.Is(err, io.EOF) {
		return fmt.Errorf("%w: it ends before entry %d", ErrDamaged, first+int64(len(entries)))
	} else if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: it is gone", ErrDamaged)
	} else if err != nil {
		return err
	}
	for i := range entries {
		entries[i] = f.decode(raw[int64(i)*size:], base)
	}
	return nil
}

func (f Format) decode(b []byte, base int64) Entry {
	switch {
	case f.Wide && f.Time:
		return Entry{int64(be.Uint64(b)), base + int64(be.Uint64(b[8:]))}
	case f.Wide:
		return Entry{base + int64(be.Uint64(b)), int64(be.Uint64(b[8:]))}
	case f.Time:
		return Entry{int64(be.Uint64(b)), base + int64(int32(be.Uint32(b[8:])))}
	}
	return Entry{base + int64(int32(be.Uint32(b))), int64(int32(be.Uint32(b[4:])))}
}

func (f Format) encode(entries []Entry, base int64) ([]byte, error) {
	b := make([]byte, 0, int64(len(entries))*f.EntrySize())
	for _, e := range entries {
		switch {
		case f.Wide && f.Time:
			b = be.AppendUint64(be.AppendUint64(b, uint64(e.Key)), uint64(e.Value-base))
		case f.Wide:
			b = be.AppendUint64(be.AppendUint64(b, uint64(e.Key-base)), uint64(e.Value))
		case f.Time:
			b = be.AppendUint32(be.AppendUint64(b, uint64(e.Key)), uint32(e.Value-base))
		default:
			b = be.AppendUint32(be.AppendUint32(b, uint32(e.Key-base)), uint32(e.Value))
		}
		if f.decode(b[int64(len(b))-f.EntrySize():], base) != e {
			return nil, fmt.Errorf("%w: entry %v does not fit in a %s file", ErrDamaged, e, f.Suffix())
		}
	}
	return b, nil
}
