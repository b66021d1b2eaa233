package localog

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"slices"

	"github.com/tiercel/tiercel/localog/batch"
	"github.com/tiercel/tiercel/localog/internal/files"
)

// AppendOptions are the choices of one append.
type AppendOptions struct {
	// Buffered returns without waiting for a sync, unless the flush settings ask for one.
	Buffered bool
	// ExpectedBaseOffset, if set, is the offset at which the log must end.
	ExpectedBaseOffset *int64
	// AllowControl lets [Log.Append] take transaction markers, which no producer may send.
	AllowControl bool
	// TrustRecords makes [Log.Append] check CRCs and headers only, without
	// decompressing and parsing the records.
	TrustRecords bool
}

// Appended are the offsets that an append took.
type Appended struct{ BaseOffset, LastOffset int64 }

// Append adds one or more magic-2 batches as the leader: it gives them the next
// offsets and the current leader epoch, and corrects a wrong maximum timestamp.
// They all go into one segment.
//
// If it fails, none of them is in the log. The exception is [ErrOffline], after
// which reopening may find some.
func (l *Log) Append(batches []byte, opts AppendOptions) (Appended, error) {
	return finish(l.BeginAppend(batches, opts))
}

// Pending is an append that has been written, and may not be synced yet.
type Pending struct {
	Appended
	// SegmentBaseOffset is that of the segment which took it.
	SegmentBaseOffset int64

	log    *Log
	change int64
}

// BeginAppend is the first half of [Log.Append]. With it, one goroutine can write
// several appends in order, which then share a sync. The batches may be reused once
// it returns. Unless it fails, the caller must call [Pending.Wait].
func (l *Log) BeginAppend(batches []byte, opts AppendOptions) (Pending, error) {
	w, err := parseWrite(batches, true)
	if err == nil {
		err = w.checkProduced(l.Config(), opts)
	}
	if err != nil {
		return Pending{}, err
	}
	return l.append(w, opts)
}

// Wait returns once the append is as durable as it asked to be, and readers can see it.
func (p Pending) Wait() error {
	if p.change == 0 {
		return nil
	}
	return p.log.syncThrough(p.change)
}

func finish(p Pending, err error) (Appended, error) {
	if err == nil {
		err = p.Wait()
	}
	if err != nil {
		return Appended{}, err
	}
	return p.Appended, nil
}

// AppendAsFollower adds batches of any magic with the offsets and epochs that
// they have. Offsets must ascend from the end of the log, and may leave gaps.
// An epoch below that of an earlier record is [ErrInvalidArgument]: truncate first.
// Failure is as for [Log.Append].
func (l *Log) AppendAsFollower(batches []byte, opts AppendOptions) (Appended, error) {
	w, err := parseWrite(batches, false)
	if err != nil {
		return Appended{}, err
	}
	return finish(l.append(w, opts))
}

// write is an append in progress.
type write struct {
	data         []byte
	headers      []batch.Header
	leader       bool
	maxTimestamp int64
}

func (w *write) size() int64 { return int64(len(w.data)) }

func (w *write) offsets() Appended {
	return Appended{w.headers[0].BaseOffset, w.headers[len(w.headers)-1].LastOffset()}
}

func invalidBatch(position int64, reason any) error {
	if err, ok := reason.(error); ok {
		if corrupt, ok := errors.AsType[*batch.CorruptError](err); ok {
			reason = corrupt.Reason
		}
	}
	return fmt.Errorf("%w at byte %d: %v", ErrInvalidBatch, position, reason)
}

func parseWrite(data []byte, leader bool) (*write, error) {
	w := &write{data: data, leader: leader}
	if len(data) == 0 {
		return nil, invalidBatch(0, "there are no batches")
	}
	w.headers = make([]batch.Header, 0, countBatches(data))
	for position, next := int64(0), int64(0); position < w.size(); {
		h, err := batch.Verify(data[position:])
		if err != nil {
			return nil, invalidBatch(position, err)
		}
		if !leader && h.BaseOffset < next {
			return nil, invalidBatch(position, fmt.Sprintf("offset %d does not follow offset %d", h.BaseOffset, next-1))
		}
		w.headers = append(w.headers, h)
		position, next = position+h.Size, h.LastOffset()+1
	}
	return w, nil
}

// countBatches counts up to the first damaged header.
func countBatches(data []byte) (n int) {
	for ; ; n++ {
		h, err := batch.ParseHeader(data)
		if err != nil || h.Size > int64(len(data)) {
			return n
		}
		data = data[h.Size:]
	}
}

// checkProduced applies the rules for batches that come from a producer.
func (w *write) checkProduced(config Config, opts AppendOptions) error {
	var position int64
	for i, h := range w.headers {
		switch {
		case h.Size > config.MaxMessageBytes:
			return fmt.Errorf("%w: a batch has %d bytes, and max.message.bytes is %d", ErrTooLarge, h.Size, config.MaxMessageBytes)
		case h.Magic != 2:
			return invalidBatch(position, fmt.Sprintf("magic is %d, not 2", h.Magic))
		case h.IsControl() && !opts.AllowControl:
			return invalidBatch(position, "a producer may not send a control batch")
		case h.Codec() > batch.Zstd:
			return invalidBatch(position, fmt.Sprintf("unknown %v", h.Codec()))
		case int64(h.Count) != int64(h.LastOffsetDelta)+1:
			return invalidBatch(position, fmt.Sprintf("%d records cover %d offsets", h.Count, int64(h.LastOffsetDelta)+1))
		}
		if !opts.TrustRecords {
			maxTimestamp, err := batch.CheckRecords(h, w.data[position:])
			if errors.Is(err, batch.ErrTooLarge) {
				return fmt.Errorf("%w: %w", ErrTooLarge, err)
			} else if err != nil {
				return invalidBatch(position, err)
			}
			if maxTimestamp != h.MaxTimestamp {
				w.correctTimestamp(&w.headers[i], position, maxTimestamp)
			}
		}
		position += h.Size
	}
	return nil
}

// correctTimestamp sets the maximum timestamp for a producer that left it unset or
// wrong, because the time index depends on it. Only the parsed header changes.
func (w *write) correctTimestamp(h *batch.Header, position, maxTimestamp int64) {
	b := w.data[position : position+h.Size]
	h.MaxTimestamp = maxTimestamp
	stamp := appendStamp(nil, b, h)
	h.CRC = crc32.Update(crc32.Checksum(stamp[crcCoversFrom:], castagnoli), castagnoli, b[stampBytes:])
}

// The positions of fields in a batch of magic 2.
const (
	leaderEpochPosition  = 12
	crcPosition          = 17
	crcCoversFrom        = 21
	maxTimestampPosition = 35
	// stampBytes is the start of a batch, up to the last field that a leader may change.
	stampBytes = maxTimestampPosition + 8
)

// appendStamp appends the start of the batch b, with the fields that a leader sets taken from h.
func appendStamp(dst, b []byte, h *batch.Header) []byte {
	dst = append(dst, b[:stampBytes]...)
	stamp := dst[len(dst)-stampBytes:]
	binary.BigEndian.PutUint64(stamp, uint64(h.BaseOffset))
	binary.BigEndian.PutUint32(stamp[leaderEpochPosition:], uint32(h.LeaderEpoch))
	binary.BigEndian.PutUint32(stamp[crcPosition:], h.CRC)
	binary.BigEndian.PutUint64(stamp[maxTimestampPosition:], uint64(h.MaxTimestamp))
	return dst
}

// place gives the batches their offsets, or checks the ones they have.
func (w *write) place(end int64, epoch int32, opts AppendOptions) error {
	if opts.ExpectedBaseOffset != nil && *opts.ExpectedBaseOffset != end {
		return fmt.Errorf("%w: expected base offset %d, and the log ends at %d", ErrOffsetMismatch, *opts.ExpectedBaseOffset, end)
	}
	if first := w.headers[0].BaseOffset; !w.leader && first < end {
		return fmt.Errorf("%w: the batches start at %d, and the log ends at %d", ErrOffsetMismatch, first, end)
	}
	w.maxTimestamp = -1
	for i := range w.headers {
		h := &w.headers[i]
		w.maxTimestamp = max(w.maxTimestamp, h.MaxTimestamp)
		if !w.leader {
			continue
		}
		if end >= math.MaxInt64-int64(h.LastOffsetDelta) {
			return fmt.Errorf("%w: the log has run out of offsets", ErrOutOfRange)
		}
		h.BaseOffset, h.LeaderEpoch = end, epoch
		end = h.LastOffset() + 1
	}
	return nil
}

// writeTo writes the batches at a position. The fields that a leader sets go in
// buffers of their own, so that the caller's bytes are neither copied nor changed.
func (w *write) writeTo(file *files.File, position int64) error {
	if !w.leader {
		return file.WriteAt(position, w.data)
	}
	const batchesPerWrite = 512 // Each takes two buffers, and one system call takes 1,024.
	most := min(len(w.headers), batchesPerWrite)
	stamps, buffers := make([]byte, 0, most*stampBytes), make([][]byte, 0, 2*most)
	rest := w.data
	for headers := range slices.Chunk(w.headers, batchesPerWrite) {
		start := position + w.size() - int64(len(rest))
		stamps, buffers = stamps[:0], buffers[:0]
		for i := range headers {
			h := &headers[i]
			stamps = appendStamp(stamps, rest, h)
			buffers = append(buffers, stamps[len(stamps)-stampBytes:], rest[stampBytes:h.Size])
			rest = rest[h.Size:]
		}
		if err := file.WriteAt(start, buffers...); err != nil {
			return err
		}
	}
	return nil
}

func (l *Log) append(w *write, opts AppendOptions) (Pending, error) {
	for {
		l.appendMu.Lock()
		written, first, err := l.tryAppend(w, opts)
		l.appendMu.Unlock()
		if first == nil {
			return written, err
		}
		if err := first(); err != nil {
			return Pending{}, err
		}
	}
}

// tryAppend writes w, or returns what must happen first. The caller holds appendMu,
// and must release it before it calls first.
func (l *Log) tryAppend(w *write, opts AppendOptions) (_ Pending, first func() error, err error) {
	l.mu.Lock()
	s, config, epochs, err := l.active(), l.config, l.epochs, l.err
	mustCheckpoint, syncedOffset := l.outrunsRecovery(w.size()), l.syncedOffset
	l.mu.Unlock()
	if err != nil {
		return Pending{}, nil, err
	}
	if w.size() > config.SegmentBytes {
		return Pending{}, nil, fmt.Errorf("%w: it has %d bytes, and segment.bytes is %d", ErrTooLarge, w.size(), config.SegmentBytes)
	}
	if err := w.place(s.Next, currentEpoch(epochs), opts); err != nil {
		return Pending{}, nil, err
	}
	if err := checkEpochOrder(epochsBefore(epochs, s.Next), w.headers); err != nil {
		return Pending{}, nil, err
	}
	if mustCheckpoint {
		return Pending{}, func() error { return l.catchUp(w.size()) }, nil
	}
	if s, err = l.segmentFor(w, s, config); err != nil {
		return Pending{}, nil, err
	}

	synced := !opts.Buffered || config.FlushMs == 0 || w.offsets().LastOffset+1-syncedOffset >= config.FlushMessages
	if synced && l.isUnnamed(s) {
		// Giving the segment its final name can fail on a full disk, which must be known before the write.
		return Pending{}, l.Sync, nil
	}
	if err := l.fitActive(s, s.Size+w.size()); err != nil {
		return Pending{}, nil, err
	}
	if err := l.noteEpochs(epochs, w.headers); err != nil {
		return Pending{}, nil, err
	}
	if err := w.writeTo(s.file, s.Size); err != nil {
		return Pending{}, nil, l.undoWrite(s, err)
	}
	change, err := l.publish(s, w, synced)
	return Pending{w.offsets(), s.base, l, change}, nil, err
}

func (l *Log) isUnnamed(s *segment) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return s.unnamed
}

func (l *Log) fitActive(s *segment, size int64) error {
	if s.offsets.Wide == l.isWide(size) {
		return nil
	}
	return l.maintaining(func() error { return l.writeFailed(l.fitIndexes(s, size)) })
}

// undoWrite removes whatever part of a failed write reached the file.
func (l *Log) undoWrite(s *segment, cause error) error {
	if !isFull(cause) {
		return l.writeFailed(cause)
	}
	if err := s.file.Truncate(s.Size); err != nil {
		return l.goOffline(errors.Join(cause, err))
	}
	l.mu.Lock()
	l.changes++
	l.mu.Unlock()
	if err := l.Sync(); errors.Is(err, ErrOffline) {
		return err
	}
	return markFull(cause)
}

// publish accounts for a finished write. It returns the change that must be
// synced before readers see the write, or 0.
func (l *Log) publish(s *segment, w *write, synced bool) (change int64, err error) {
	now := nowMs()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err != nil {
		return 0, l.err
	}
	l.changes++
	if synced {
		l.unacknowledged = append(l.unacknowledged, pendingAppend{l.changes, s.Next})
	}
	if s.Size == 0 {
		s.FirstWriteMs = now
	}
	s.lastWriteMs = now
	for i := range w.headers {
		s.track(&w.headers[i], l.config.IndexIntervalBytes)
	}
	l.wrote(w.size())
	if n := len(l.unacknowledged); n > 0 {
		change = l.unacknowledged[n-1].change
	} else {
		l.notify()
	}
	if !synced {
		l.scheduleFlush()
	}
	return change, nil
}
