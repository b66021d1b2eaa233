package fetch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/tiercel/tiercel/internal/cache"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
)

const (
	// measuredSegments bounds the work of measuring a log of tiny segments.
	measuredSegments = 64
	// rereads is how often in a row a read starts over because a segment went meanwhile.
	rereads = 3
)

var errStoreIdle = errors.New("the store has sent nothing for too long")

// measure returns a bound on what read sends, and whether the log may have more
// than most. It asks the disk and the metadata, and leaves their failures for
// read to meet.
func (f *fetch) measure(p *part, most int64, exempt bool) (bound int64, more bool) {
	var firstBatch int64
	offset := p.Offset
	for n := 0; offset < p.log.stable; n++ {
		if n == measuredSegments || bound >= most && n > 0 {
			return max(most, firstBatch), true
		}
		if offset < p.log.localStart {
			place, ok, err := f.Tier.Catalog.Seek(p.log.View, offset)
			if err != nil || !ok {
				// Its batches are of unknown size, so the first may take everything.
				if exempt && n == 0 {
					return f.MaxBytes, true
				}
				return max(most, firstBatch), true
			}
			if exempt && n == 0 {
				firstBatch = place.MaxBatchBytes
			}
			bound, offset = bound+place.Metadata.SegmentSizeInBytes, place.Until
			continue
		}
		r, err := p.log.hosted.Local.Read(offset, localog.ReadOptions{MaxBytes: most - bound, AtLeastOne: exempt && n == 0})
		if err != nil {
			return max(most, firstBatch), true
		}
		_ = r.Close()
		if r.Size() == 0 {
			return max(bound, firstBatch), true
		}
		if n == 0 && r.Size() > most {
			firstBatch = r.Size()
		}
		bound, offset = bound+r.Size(), r.NextOffset()
	}
	return max(min(bound, most), firstBatch), bound > most
}

// read sends up to allowance bytes of a partition, or if it is exempt at least
// one batch. It leaves a failure in the partition.
func (f *fetch) read(ctx context.Context, p *part, allowance int64, exempt bool) {
	// Beside local partitions, a read that the store leaves waiting ends with what it
	// has. Its download goes on, for the next fetch.
	if f.hasLocal && p.Offset < p.log.localStart {
		var cancel context.CancelCauseFunc
		ctx, cancel = context.WithCancelCause(ctx)
		defer cancel(nil)
		p.idle = time.AfterFunc(f.storeTimeout(), func() { cancel(errStoreIdle) })
		defer func() {
			p.idle.Stop()
			p.idle = nil
			if errors.Is(p.err, context.Canceled) && errors.Is(context.Cause(ctx), errStoreIdle) {
				p.err, p.starved, p.stalled = nil, false, true
			}
		}()
	}
	p.err = errkind.Catch(func() error {
		for start, tries := p.sent, 0; p.Offset < p.log.stable; {
			t := &transfer{ctx: ctx, fetch: f, part: p, room: allowance - (p.sent - start), exempt: exempt && p.sent == start}
			sent := p.sent
			var more bool
			var err error
			switch {
			case t.room <= 0 && !t.exempt:
				t.full = true
			case p.Offset >= p.log.localStart:
				more, err = t.fromDisk()
			default:
				more, err = t.fromBucket()
			}
			gone := errors.Is(err, localog.ErrOutOfRange) || errkind.NotFound.Has(err) || errkind.DataLoss.Has(err)
			if p.sent > sent {
				tries = 0
			}
			if gone && p.sent == sent && tries < rereads {
				tries++
				if err = f.explain(ctx, p, err); err == nil {
					continue
				}
			}
			if errkind.NotFound.Has(err) {
				return errkind.Unavailable.Errorf("%w, though offset %d of %s was in it a moment ago", err, p.Offset, p.log.Partition)
			}
			if err != nil || !more {
				if err == nil && t.full && (p.starved || p.MaxBytes >= f.MaxBytes) {
					f.cut.Store(true)
				}
				return err
			}
		}
		return nil
	})
}

// explain returns nil if a read that found something gone is worth repeating.
func (f *fetch) explain(ctx context.Context, p *part, cause error) error {
	now, err := f.reopen(ctx, p.log)
	if err == nil && f.ReadCommitted {
		err = f.findStable(ctx, &now)
	}
	if err != nil {
		return cmp.Or(ctx.Err(), errors.Join(cause, err))
	}
	p.log = now
	if err := now.check(p.Offset); err != nil || !errkind.DataLoss.Has(cause) {
		return err
	}
	return cause
}

// transfer sends whole batches from one segment.
type transfer struct {
	*fetch
	*part
	ctx    context.Context
	room   int64
	exempt bool
	// full is set when the next batch does not fit the room.
	full bool
	// transactional is true if some batch of the next frame is part of a transaction.
	transactional bool
	// midBatch is true between the frames of one large batch.
	midBatch bool

	source        io.ReaderAt
	position, end int64
	// until is the first offset that is not to be read from this segment.
	until  int64
	remote bool
	// recheck reads a local range through the log, once. That tells a gap from a
	// damaged offset, and names the file and the position of any damage.
	recheck func() (sound int64, _ error)
}

// fromDisk and fromBucket report whether the read should go on to another segment.
func (t *transfer) fromDisk() (bool, error) {
	r, err := t.log.hosted.Local.Read(t.Offset, localog.ReadOptions{MaxBytes: t.room, AtLeastOne: t.exempt})
	if err != nil {
		return false, err
	}
	defer r.Close()
	// No batch is left, so the offsets up to the active segment are a gap.
	if r.Size() == 0 && t.exempt {
		segments := t.log.hosted.Local.Segments()
		if n := len(segments); n > 0 && segments[n-1].BaseOffset > t.Offset {
			t.Offset, t.answered = min(segments[n-1].BaseOffset, t.log.stable), false
			return false, nil
		}
	}
	// Appends since the log was opened may be in the range.
	t.log.End = max(t.log.End, r.NextOffset())
	if !t.ReadCommitted {
		t.log.stable = t.log.End
	}
	t.source, t.end, t.until, t.room, t.full = r, r.Size(), min(r.NextOffset(), t.log.stable), r.Size(), r.Size() == 0
	t.recheck = sync.OnceValues(func() (int64, error) { return r.WriteTo(io.Discard) })
	if err := t.pump(); errors.Is(err, batch.ErrCorrupt) || err == nil && t.position < t.end && t.until == r.NextOffset() {
		_, named := t.recheck()
		return false, cmp.Or(named, errkind.DataLoss.Errorf("%q is damaged at offset %d", t.log.hosted.Local.Dir(), t.Offset))
	} else if err != nil {
		return false, err
	}
	return r.Size() > 0 && t.position == t.end, nil
}

func (t *transfer) fromBucket() (bool, error) {
	ctx := t.ctx
	place, err := t.Tier.Catalog.Locate(ctx, t.log.View, t.Offset)
	if err != nil {
		return false, err
	}
	t.segment, place.Until = place.ID.ID, min(place.Until, t.log.stable)
	if place.Metadata.SegmentSizeInBytes == 0 {
		t.Offset, t.answered = place.Until, false
		return true, nil
	}
	if t.OneSegment && t.sent > 0 {
		return false, nil
	}
	// Another segment costs up to three requests, too many for the rest of a small fetch.
	if t.sent >= t.MinBytes && t.room < limit.MaxFrameBytes && place.Metadata.SegmentSizeInBytes > limit.MaxFrameBytes &&
		place.From == place.Metadata.StartOffset {
		return false, nil
	}
	stored, err := t.openPlace(ctx, place)
	if err != nil {
		return false, err
	}
	start, err := stored.Seek(ctx, segment.Offset(place.From))
	if err != nil {
		return false, err
	}
	// The batch starts in the chunk of its mark.
	cursor := stored.Log(ctx, start, (start/stored.ChunkBytes+1)*stored.ChunkBytes+t.room)
	position, first, err := skip(cursor, start, func(h batch.Header) bool { return h.LastOffset() >= place.From })
	if err != nil {
		return false, err
	}
	if first.Size == 0 || first.BaseOffset >= place.Until {
		t.Offset, t.answered = place.Until, false
		return true, nil
	}
	if t.exempt && first.Size > t.room {
		t.room = first.Size
		cursor.Expect(position + first.Size)
	}
	t.source, t.position, t.end, t.until, t.remote = cursor, position, stored.Size, place.Until, true
	if t.full = first.Size > t.room; !t.full {
		err = t.pump()
	}
	if err == nil && !t.full && t.Offset < place.Until {
		t.Offset, t.answered = place.Until, false
	}
	return !t.full, err
}

// openPlace corrects the record of a segment that turns out to be gone, or to have
// been copied anew, and then fails with errkind.NotFound, so that the caller starts again.
func (r *Reader) openPlace(ctx context.Context, place catalog.Place) (*cache.Segment, error) {
	stored, err := r.Tier.Open(ctx, place.ID)
	if m := place.Metadata; err == nil && m != nil && (m.EventTimestampMs != stored.EventTimestampMs ||
		m.StartOffset != stored.StartOffset || m.EndOffset != stored.EndOffset) {
		err = errkind.NotFound.Errorf("segment %s has been replaced", place.ID)
	}
	if errkind.NotFound.Has(err) {
		r.Tier.Recheck(ctx, place.ID)
	}
	return stored, err
}

// skip returns the first batch from position on that is wanted, or the end of
// the log and a zero header.
func skip(cursor *cache.Cursor, position int64, wanted func(batch.Header) bool) (int64, batch.Header, error) {
	var buffer [batch.HeaderSize]byte
	for position < cursor.Size() {
		head := buffer[:min(batch.HeaderSize, cursor.Size()-position)]
		if _, err := cursor.ReadAt(head, position); err != nil {
			return 0, batch.Header{}, err
		}
		h, err := batch.ParseHeader(head)
		if err != nil {
			return 0, h, errkind.DataLoss.Errorf("a remote segment has no batch at position %d: %w", position, err)
		}
		if wanted(h) {
			return position, h, nil
		}
		position += h.Size
	}
	return cursor.Size(), batch.Header{}, nil
}

// pump ends each frame at the end of a batch where it can, so that a failure
// later on leaves the client with whole batches.
func (t *transfer) pump() error {
	for t.position < t.end {
		want := min(t.end-t.position, t.room)
		if t.full = want == 0; t.full {
			return nil
		}
		frame := t.Budget.NewFrame(want)
		n, readErr := t.source.ReadAt(frame.Data, t.position)
		if n == len(frame.Data) {
			readErr = nil
		}
		from := t.Offset
		whole, next, err := t.wholeBatches(frame.Data[:n])
		if t.transactional {
			if failure := t.noteAborted(from, t.Offset); failure != nil {
				t.Offset, whole, err = from, 0, failure
			}
		}
		if whole == 0 {
			frame.Free()
		} else if err := t.deliver(frame, whole); err != nil {
			return err
		}
		switch {
		case err != nil:
			return err
		case next.Size > 0 && next.BaseOffset >= t.until:
			return nil
		case next.Size > t.room || int64(n) == want && t.position < t.end:
			t.full = true
			return nil
		case readErr != nil:
			return readErr
		case whole == 0:
			if err := t.pumpLarge(next); err != nil {
				return err
			}
		}
	}
	return nil
}

// wholeBatches returns how much of data to send, and the header that follows if
// data holds it. It moves the partition's offset past those batches.
func (t *transfer) wholeBatches(data []byte) (whole int64, next batch.Header, err error) {
	for t.transactional = false; ; {
		rest := data[whole:]
		h, err := batch.ParseHeader(rest)
		if errors.Is(err, io.ErrUnexpectedEOF) {
			return whole, batch.Header{}, nil
		}
		if at := t.position + whole; err == nil && !t.remote && at > 0 && h.BaseOffset != t.Offset {
			if sound, err := t.recheck(); err != nil && sound < at+h.Size {
				return whole, h, err
			}
		}
		if err != nil || h.Size > int64(len(rest)) || h.BaseOffset >= t.until {
			return whole, h, err
		}
		if h.LastOffset() < t.Offset {
			return whole, h, fmt.Errorf("%w: offset %d comes after %d", batch.ErrCorrupt, h.LastOffset(), t.Offset)
		}
		// Remote bytes were verified by the chunk.
		if !t.remote {
			if _, err := batch.Verify(rest); err != nil {
				return whole, h, err
			}
		}
		whole, t.Offset = whole+h.Size, h.LastOffset()+1
		t.transactional = t.transactional || h.IsTransactional()
	}
}

// pumpLarge sends a batch that is larger than a frame. If it is damaged, its
// last piece is held back.
func (t *transfer) pumpLarge(h batch.Header) error {
	if h.IsTransactional() {
		if err := t.noteAborted(t.Offset, h.LastOffset()+1); err != nil {
			return err
		}
	}
	var scanner batch.Scanner
	for left := h.Size; left > 0; {
		frame := t.Budget.NewFrame(left)
		n, err := t.source.ReadAt(frame.Data, t.position)
		if n == len(frame.Data) {
			_, err = scanner.Write(frame.Data)
		}
		if err != nil {
			frame.Free()
			return err
		}
		left -= int64(n)
		if t.midBatch = left > 0; !t.midBatch {
			t.Offset = h.LastOffset() + 1
		}
		if err := t.deliver(frame, int64(n)); err != nil {
			return err
		}
	}
	return nil
}

func (t *transfer) deliver(frame *limit.Frame, size int64) error {
	frame.Data = frame.Data[:size]
	t.position, t.room = t.position+size, t.room-size
	// Once part of a batch has been sent, the rest must follow.
	if t.idle != nil {
		t.idle.Stop()
		if !t.midBatch {
			defer t.idle.Reset(t.storeTimeout())
		}
	}
	return t.emit(t.part, frame, t.remote)
}
