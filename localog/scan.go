package localog

import (
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/tiercel/tiercel/localog/batch"
	"github.com/tiercel/tiercel/localog/internal/files"
)

const scanBufferBytes = 256 << 10

var scanBuffers = sync.Pool{New: func() any { return new([scanBufferBytes]byte) }}

func copyPooled(w io.Writer, r io.Reader) (int64, error) {
	buffer := scanBuffers.Get().(*[scanBufferBytes]byte)
	defer scanBuffers.Put(buffer)
	return io.CopyBuffer(struct{ io.Writer }{w}, r, buffer[:])
}

// scanFile calls visit for each sound batch from start to end, with its position. Damage is a [CorruptError].
func scanFile(file *files.File, start, end int64, visit func(int64, *batch.Header) error) (read int64, err error) {
	var (
		held         batch.Header // seen, and not yet verified
		heldPosition int64
		scanner      batch.Scanner
	)
	deliver := func() error {
		if held.Size == 0 || scanner.Verified() <= heldPosition {
			return nil
		}
		defer func() { held.Size = 0 }()
		return visit(start+heldPosition, &held)
	}
	scanner.OnBatch = func(position int64, h batch.Header) error {
		if err := deliver(); err != nil {
			return err
		}
		held, heldPosition = h, position
		return nil
	}
	read, err = copyPooled(&scanner, io.NewSectionReader(file, start, end-start))
	if err == nil {
		err = scanner.Close()
	}
	if err == nil && start+read < end {
		err = &CorruptError{file.Path(), start + read, "the file has been cut short"}
	}
	if visitErr := deliver(); visitErr != nil {
		err = visitErr
	}
	return read, inFile(err, file.Path(), start)
}

func verifyBatchAt(file *files.File, position, size int64) error {
	_, err := scanFile(file, position, position+size, func(int64, *batch.Header) error { return nil })
	return err
}

// scan verifies and indexes the batches from the segment's tip up to end. On damage, the tip stops just before it.
func (l *Log) scan(s *segment, end int64, admit func(*batch.Header) error) error {
	const rebuildSpillEntries = 64 << 10
	interval := l.Config().IndexIntervalBytes
	read, err := scanFile(s.file, s.Size, end, func(position int64, h *batch.Header) error {
		if h.BaseOffset < s.Next {
			return &CorruptError{s.file.Path(), position, fmt.Sprintf("offset %d is below %d, where the batch should start", h.BaseOffset, s.Next)}
		}
		if !s.offsets.Wide && !s.fitsKafkaIndex(h.LastOffset()) {
			return &CorruptError{s.file.Path(), position, fmt.Sprintf("offset %d is too far from the segment's base", h.LastOffset())}
		}
		if err := checkNotRaised(s.file, position, end, h, s.Next); err != nil {
			return err
		}
		if admit != nil {
			if err := admit(h); err != nil {
				return err
			}
		}
		s.track(h, interval)
		return errors.Join(s.offsets.Spill(rebuildSpillEntries), s.times.Spill(rebuildSpillEntries))
	})
	l.scanned.Add(read)
	return err
}

// hasBatchAfter reports whether a sound batch that could follow the segment's tip starts anywhere past it.
func (s *segment) hasBatchAfter(end int64) (bool, error) {
	const magicPosition = 16
	buffer := scanBuffers.Get().(*[scanBufferBytes]byte)
	defer scanBuffers.Put(buffer)
	for start := s.Size; start+batch.HeaderSize <= end; start += scanBufferBytes - batch.HeaderSize + 1 {
		window := buffer[:min(scanBufferBytes, end-start)]
		if _, err := s.file.ReadAt(window, start); err != nil {
			return false, err
		}
		for i := 0; i+batch.HeaderSize <= len(window); i++ {
			if window[i+magicPosition] != 2 {
				continue
			}
			position := start + int64(i)
			h, err := batch.ParseHeader(window[i:])
			if err != nil || h.BaseOffset < s.Next || h.BaseOffset-s.Next > 1<<40 || h.Size > end-position {
				continue
			}
			if err := verifyBatchAt(s.file, position, h.Size); !errors.Is(err, ErrCorrupt) {
				return err == nil, err
			}
		}
	}
	return false, nil
}
