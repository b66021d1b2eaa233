package producers

import (
	"bytes"
	"io"
	"time"

	"github.com/tiercel/tiercel/internal/durable"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/localog/batch"
)

// Replay makes the snapshot that follows batches which are in no local log.
type Replay struct {
	table *table
	nowMs int64
}

// NewReplay starts from a sound snapshot, or from none if it is nil.
func NewReplay(snapshot []byte, now time.Time) *Replay {
	r := &Replay{table: newTable(new(Census)), nowMs: now.UnixMilli()}
	_ = kafkafile.ReadSnapshot(io.NewSectionReader(bytes.NewReader(snapshot), 0, int64(len(snapshot))),
		func(e kafkafile.ProducerState) error { r.table.restore(e); return nil })
	return r
}

// Note takes the next batch.
func (r *Replay) Note(h batch.Header) {
	if isIdempotent(h) {
		r.table.note(h, r.nowMs)
	}
}

// Snapshot returns nil if there is no producer.
func (r *Replay) Snapshot() []byte {
	if len(r.table.byID) == 0 {
		return nil
	}
	return r.table.snapshot()
}

// Inherit gives a log that has no record yet the producers of the records before it.
func (l *Log) Inherit(snapshot []byte) error {
	return l.rewrite(func() error { return durable.WriteFile(l.path(l.Offsets().End), snapshot) })
}
