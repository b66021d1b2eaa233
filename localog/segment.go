package localog

import (
	"errors"
	"math"
	"math/rand/v2"
	"sync/atomic"

	"github.com/tiercel/tiercel/localog/batch"
	"github.com/tiercel/tiercel/localog/internal/files"
	"github.com/tiercel/tiercel/localog/internal/index"
)

// tip is the state at the end of a segment: all that is needed to continue appending. It is stored in the checkpoint.
type tip struct {
	Size         int64
	Next         int64 // the offset after the last batch
	LastPosition int64 // of the last batch
	LastCRC      uint32
	Unindexed    int64       // bytes since the last entry of the offset index
	Newest       index.Entry // the greatest timestamp, and the last offset of the first batch to have it
	Offsets      indexTip
	Times        indexTip
	FirstWriteMs int64 // by the wall clock
}

type indexTip struct {
	Count int64
	Last  index.Entry
}

func emptyTip(base int64) tip {
	none := index.Entry{Key: -1, Value: base}
	return tip{Next: base, Newest: none, Times: indexTip{Last: none}}
}

// advance moves the tip past the next batch.
func (t *tip) advance(h *batch.Header) {
	if h.MaxTimestamp > t.Newest.Key {
		t.Newest = index.Entry{Key: h.MaxTimestamp, Value: h.LastOffset()}
	}
	t.LastPosition, t.LastCRC = t.Size, h.CRC
	t.Size += h.Size
	t.Next = h.LastOffset() + 1
}

// contents is the part of a segment that changes as it grows. A copy is a reader's snapshot.
type contents struct {
	tip
	offsets, times *index.Index
}

// segment is one log file with its indexes. Once it is in a log, its fields
// change only under the log's mu.
type segment struct {
	contents
	base int64
	stem string
	file *files.File

	firstTimestamp int64 // the first batch's greatest
	openedMs       int64
	lastWriteMs    int64
	jitter         float64 // the fraction of segment.jitter.ms that applies to it

	unnamed    bool  // it has no durable ".log" name yet
	lastChange int64 // once sealed, the log's last change that went into it
	synced     bool  // it is sealed, and will survive a crash
	indexed    bool  // its indexes will survive a crash too
	readers    int

	truncated    atomic.Bool // it was truncated, so positions that readers hold are invalid
	indexDamaged atomic.Bool // an index is marked for rebuilding
}

func (l *Log) newSegment(base int64, file *files.File) *segment {
	s := &segment{base: base, stem: segmentStem(l.dir, base), file: file, openedMs: nowMs(), jitter: rand.Float64()}
	s.tip, s.lastWriteMs = emptyTip(base), s.openedMs
	return s
}

// resetIndexes makes the segment look empty, with new indexes.
func (s *segment) resetIndexes(pool *files.Pool, wide bool) {
	s.closeIndexes()
	s.tip = emptyTip(s.base)
	s.offsets = index.New(pool, s.stem, s.base, index.Format{Wide: wide})
	s.times = index.New(pool, s.stem, s.base, index.Format{Time: true, Wide: wide})
}

// track moves the tip past the next batch, and indexes that batch as Kafka would.
func (s *segment) track(h *batch.Header, indexInterval int64) {
	if s.Size == 0 {
		s.firstTimestamp = h.MaxTimestamp
	}
	s.advance(h)
	if s.Unindexed > indexInterval {
		s.Offsets = indexTip{s.Offsets.Count + 1, index.Entry{Key: h.LastOffset(), Value: s.LastPosition}}
		s.offsets.Add(s.Offsets.Last)
		s.indexNewest()
		s.Unindexed = 0
	}
	s.Unindexed += h.Size
}

func (s *segment) indexNewest() {
	if s.Newest.Key > s.Times.Last.Key {
		s.Times = indexTip{s.Times.Count + 1, s.Newest}
		s.times.Add(s.Newest)
	}
}

// finishIndexes adds the last time index entry and restarts the index interval, as Kafka does on a roll, a close and a
// recovery.
func (s *segment) finishIndexes() {
	s.indexNewest()
	s.Unindexed = 0
}

// fitsKafkaIndex reports whether the offset is close enough to the base for Kafka's 32-bit indexes.
func (s *segment) fitsKafkaIndex(offset int64) bool { return offset-s.base <= math.MaxInt32 }

func (c *contents) closeIndexes() {
	for _, x := range []*index.Index{c.offsets, c.times} {
		if x != nil {
			x.Close()
		}
	}
}

func (s *segment) close() {
	s.closeIndexes()
	s.file.Retire()
}

func (s *segment) closeIfIdle() {
	s.offsets.CloseIfIdle()
	s.times.CloseIfIdle()
	s.file.CloseIfIdle()
}

// fitIndexes durably converts the segment's indexes to 32 or 64 bits, whichever a log file of this size needs. The
// caller holds appendMu and maintainMu.
func (l *Log) fitIndexes(s *segment, size int64) error {
	if s.offsets.Wide == l.isWide(size) {
		return nil
	}
	offsets, err := s.offsets.Convert()
	if err != nil {
		return err
	}
	times, err := s.times.Convert()
	if err != nil {
		return errors.Join(err, offsets.Remove())
	}
	if err := l.pool.SyncDir(l.dir); err != nil {
		return errors.Join(err, offsets.Remove(), times.Remove())
	}
	l.mu.Lock()
	old := s.contents
	s.offsets, s.times = offsets, times
	l.mu.Unlock()
	old.closeIndexes()
	return errors.Join(l.pool.Remove(old.offsets.Path()), l.pool.Remove(old.times.Path()), l.pool.SyncDir(l.dir))
}

// isWide reports whether a segment of this size is too large for Kafka, and so needs 64-bit indexes.
func (e *env) isWide(size int64) bool { return size > e.limits.narrowBytes }
