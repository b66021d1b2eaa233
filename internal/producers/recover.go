package producers

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"slices"
	"time"

	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
)

// load rebuilds the table, unless there is one. The caller holds both locks. If it
// fails, unsaved has the snapshots of the segments that it did read.
func (l *Log) load() error {
	if l.table != nil {
		return nil
	}
	if err := l.list(); err != nil {
		return err
	}
	offsets := l.Offsets()
	l.table, l.tableEnd, l.unsaved = newTable(l.options.Census), offsets.End, nil
	from, err := l.readNewest(offsets)
	if err == nil {
		err = l.replay(from, offsets.End)
	}
	if err != nil {
		l.table.discard()
		l.table = nil
		return fmt.Errorf("the sequences of idempotent producers cannot be rebuilt: %w", err)
	}
	l.table.expire(time.Now().UnixMilli())
	return nil
}

// readNewest fills the table from the newest sound snapshot, and returns the offset from which to replay.
func (l *Log) readNewest(offsets localog.Offsets) (from int64, _ error) {
	if len(l.saved) == 0 {
		return offsets.End, nil
	}
	for _, offset := range slices.Backward(slices.Clone(l.saved)) {
		// With a gap after it, a snapshot would hold sequences that are out of date.
		if offset < offsets.LocalStart {
			break
		}
		content, err := os.ReadFile(l.path(offset))
		if err == nil {
			err = readSnapshot(content, l.table.restore)
		}
		if !errors.Is(err, kafkafile.ErrFormat) && !errors.Is(err, fs.ErrNotExist) {
			return offset, err
		}
		// The file stays until a newer one replaces it, as the sign that this log has producers.
		l.options.Logger.Warn("a producer snapshot is passed over", "path", l.path(offset), "error", err)
	}
	return offsets.LocalStart, nil
}

func readSnapshot(content []byte, visit func(kafkafile.ProducerState)) error {
	return kafkafile.ReadSnapshot(io.NewSectionReader(bytes.NewReader(content), 0, int64(len(content))),
		func(e kafkafile.ProducerState) error { visit(e); return nil })
}

func (l *Log) replay(offset, end int64) error {
	nowMs := time.Now().UnixMilli()
	for l.sealedEnd = offset; offset < end; l.noteSealed(offset) {
		batches, err := l.Read(offset, localog.ReadOptions{MaxBytes: math.MaxInt64, Uncommitted: true})
		if err != nil {
			return err
		}
		_, err = batches.WriteTo(&batch.Scanner{OnBatch: func(_ int64, h batch.Header) error {
			if isIdempotent(h) {
				l.table.note(h, nowMs)
			}
			return nil
		}})
		if err := errors.Join(err, batches.Close()); err != nil || batches.Size() == 0 {
			return err
		}
		offset = batches.NextOffset()
	}
	return nil
}
