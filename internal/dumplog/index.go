package dumplog

import (
	"errors"
	"fmt"
	"io"
	"iter"
	"path/filepath"
	"strings"

	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
)

func stem(path string) string { return strings.TrimSuffix(path, filepath.Ext(path)) }

// entries yields an index's entries up to the zeros that Kafka preallocates.
func entries(path string) iter.Seq2[localog.IndexEntry, error] {
	return func(yield func(localog.IndexEntry, error) bool) {
		base, _ := baseOffset(path) // ReadIndex refuses a bad name
		for e, err := range localog.ReadIndex(path) {
			if err == nil && e.Offset == base && max(e.Position, e.Timestamp) == 0 && min(e.Position, e.Timestamp) == -1 || !yield(e, err) {
				return
			}
		}
	}
}

// eachEntry calls visit with each entry of an index, and with the segment's log file. With IndexSanityCheck it only
// checks the entries' order, and returns a count of -1.
func (d *dumper) eachEntry(path string, visit func(sizedFile, localog.IndexEntry) error) (count int64, err error) {
	if d.IndexSanityCheck {
		return -1, d.checkSanity(path)
	}
	log, err := openSized(stem(path) + kafkafile.Log)
	if err != nil {
		return 0, err
	}
	defer log.Close()
	for e, err := range entries(path) {
		if err == nil {
			err = visit(log, e)
		}
		if err = errors.Join(err, d.stopped()); err != nil {
			return 0, err
		}
		count++
	}
	return count, nil
}

func (d *dumper) checkSanity(path string) error {
	base, err := baseOffset(path)
	if err != nil {
		return err
	}
	previous := localog.IndexEntry{Offset: base, Position: -1, Timestamp: -1}
	for e, err := range entries(path) {
		if err != nil {
			return err
		}
		if e.Offset < previous.Offset || e.Position < previous.Position || e.Timestamp < previous.Timestamp {
			return fmt.Errorf("%s failed the sanity check: the entry for offset %d is out of order", path, e.Offset)
		}
		previous = e
	}
	d.printf("%s passed sanity check.", path)
	return nil
}

// noBatch reports whether err only says that no batch starts at a position.
func noBatch(err error) bool {
	return errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, batch.ErrCorrupt)
}

func (d *dumper) dumpOffsetIndex(path string) error {
	count, err := d.eachEntry(path, func(log sizedFile, e localog.IndexEntry) error {
		h, err := log.headerAt(e.Position)
		if noBatch(err) {
			h = batch.Header{BaseOffset: -1}
		} else if err != nil {
			return err
		}
		if h.LastOffset() != e.Offset {
			d.addFinding("Mismatches in :", path, "  Index offset: %d, log offset: %d", e.Offset, h.LastOffset())
		}
		if !d.VerifyIndexOnly {
			d.printf("offset: %d position: %d", e.Offset, e.Position)
		}
		return nil
	})
	if err == nil && count == 0 {
		d.printf("%s is empty.", path)
	}
	return err
}

func (d *dumper) dumpTimeIndex(path string) error {
	seeker := newSeeker(stem(path) + strings.Replace(filepath.Ext(path), "time", "", 1))
	defer func() { seeker.stop() }() // rewind replaces stop
	previous := int64(-1)
	_, err := d.eachEntry(path, func(log sizedFile, e localog.IndexEntry) error {
		h, err := seeker.find(log, e.Offset)
		if noBatch(err) {
			h = batch.Header{BaseOffset: -1}
		} else if err != nil {
			return err
		}
		if h.LastOffset() != e.Offset {
			d.addFinding("The following indexed offsets are not found in :", path, "Indexed offset: %d, found log offset: %d", e.Offset, h.LastOffset())
		} else if h.MaxTimestamp != e.Timestamp {
			d.addFinding("Found timestamp mismatch in :", path, "  Index timestamp: %d, log timestamp: %d", e.Timestamp, h.MaxTimestamp)
		}
		if e.Timestamp <= previous {
			d.addFinding("Found out of order timestamp in :", path, "  Index timestamp: %d, Previously indexed timestamp: %d", e.Timestamp, previous)
		}
		previous = e.Timestamp
		if !d.VerifyIndexOnly {
			d.printf("timestamp: %d offset: %d", e.Timestamp, e.Offset)
		}
		return nil
	})
	return err
}

// seeker finds batches by offset. For ascending offsets it reads the offset index once.
type seeker struct {
	path             string
	next             func() (localog.IndexEntry, error, bool)
	stop             func()
	ahead            localog.IndexEntry
	more             bool
	position, offset int64
}

func newSeeker(path string) *seeker {
	s := &seeker{path: path, stop: func() {}}
	s.rewind()
	return s
}

func (s *seeker) rewind() {
	s.stop()
	s.next, s.stop = iter.Pull2(entries(s.path))
	s.position = 0
	s.advance()
}

// advance treats an unreadable offset index as one that has ended: the search is then only slower.
func (s *seeker) advance() {
	e, err, ok := s.next()
	s.ahead, s.more = e, ok && err == nil
}

// find returns the first batch whose last offset is at least offset.
func (s *seeker) find(log sizedFile, offset int64) (batch.Header, error) {
	if offset < s.offset {
		s.rewind()
	}
	s.offset = offset
	for ; s.more && s.ahead.Offset <= offset; s.advance() {
		if h, err := log.headerAt(s.ahead.Position); err == nil && h.LastOffset() == s.ahead.Offset {
			s.position = max(s.position, s.ahead.Position)
		}
	}
	for {
		h, err := log.headerAt(s.position)
		if err != nil || h.LastOffset() >= offset {
			return h, err
		}
		s.position += h.Size
	}
}
