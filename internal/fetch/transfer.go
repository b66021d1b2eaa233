package fetch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/tiercel/tiercel/internal/cache"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
)

// transfer sends whole batches from one segment.
type transfer struct {
	*fetch
	*part
	ctx        context.Context
	bytesLeft  int64
	atLeastOne bool
	// full is true once the next batch is larger than bytesLeft.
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
	// replay is true if the reader is far from the log's end.
	replay bool
	// recheck has localog verify the range that is being read, at most once. That tells a real gap in the
	// offsets from a damaged offset, and its error names the file and the position of any damage.
	recheck func() (sound int64, _ error)
}

// fromDisk and fromBucket report whether the read should go on to another segment.
func (t *transfer) fromDisk() (bool, error) {
	r, err := t.log.hosted.Local.Read(t.Offset, localog.ReadOptions{MaxBytes: t.bytesLeft, AtLeastOne: t.atLeastOne})
	if err != nil {
		return false, err
	}
	defer r.Close()
	// There is no batch at or after the offset, so skip the gap up to the active segment.
	if r.Size() == 0 && t.atLeastOne {
		segments := t.log.hosted.Local.Segments()
		if n := len(segments); n > 0 && segments[n-1].BaseOffset > t.Offset {
			t.Offset, t.answered = min(segments[n-1].BaseOffset, t.log.stable), false
			return false, nil
		}
	}
	// The range may include records that were appended after the log was opened.
	t.log.End = max(t.log.End, min(r.NextOffset(), t.log.hosted.Offsets().HighWatermark))
	if !t.ReadCommitted {
		t.log.stable = t.log.End
	}
	t.source, t.end, t.until = r, r.Size(), min(r.NextOffset(), t.log.stable)
	t.bytesLeft, t.full = r.Size(), r.Size() == 0
	t.noteLag(r)
	t.recheck = sync.OnceValues(func() (int64, error) { return r.WriteTo(io.Discard) })
	if err := t.sendBatches(); errors.Is(err, batch.ErrCorrupt) || err == nil && t.position < t.end && t.until == r.NextOffset() {
		_, damage := t.recheck()
		return false, cmp.Or(damage, errkind.DataLoss.Errorf("%q is damaged at offset %d", t.log.hosted.Local.Dir(), t.Offset))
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
	// Opening another segment costs up to three requests, which is not worth it for the rest of a small
	// fetch.
	if t.sent >= t.MinBytes && t.bytesLeft < limit.MaxFrameBytes && place.Metadata.SegmentSizeInBytes > limit.MaxFrameBytes &&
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
	// The wanted batch begins in the same chunk as start, so expect to read that chunk and bytesLeft more.
	cursor := stored.Log(ctx, start, (start/stored.ChunkBytes+1)*stored.ChunkBytes+t.bytesLeft)
	position, first, err := skip(cursor, start, func(h batch.Header) bool { return h.LastOffset() >= place.From })
	if err != nil {
		return false, err
	}
	if first.Size == 0 || first.BaseOffset >= place.Until {
		t.Offset, t.answered = place.Until, false
		return true, nil
	}
	if t.atLeastOne && first.Size > t.bytesLeft {
		t.bytesLeft = first.Size
		cursor.Expect(position + first.Size)
	}
	t.source, t.position, t.end, t.until, t.remote = cursor, position, stored.Size, place.Until, true
	t.replay, t.full = true, first.Size > t.bytesLeft
	if !t.full {
		err = t.sendBatches()
	}
	if err == nil && !t.full && t.Offset < place.Until {
		t.Offset, t.answered = place.Until, false
	}
	return !t.full, err
}

// openPlace opens a place's segment. If the segment has been deleted or replaced by another copy, openPlace
// corrects the metadata and fails with errkind.NotFound, so that the caller looks the offset up again.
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

// skip returns the position and header of the first wanted batch at or after position. If there is none, it
// returns the end of the log and a zero header.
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

// sendBatches sends the source's batches in frames. It ends each frame at the end of a batch where it can,
// so that a later failure leaves the client with whole batches.
func (t *transfer) sendBatches() error {
	for t.position < t.end {
		want := min(t.end-t.position, t.bytesLeft)
		t.full = want == 0
		if t.full {
			return nil
		}
		frame := t.newFrame(want)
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
		case next.Size > t.bytesLeft || int64(n) == want && t.position < t.end:
			t.full = true
			return nil
		case readErr != nil:
			return readErr
		case whole == 0:
			if err := t.sendLargeBatch(next); err != nil {
				return err
			}
		}
	}
	return nil
}

// wholeBatches returns the length of the whole batches in data that are to be sent, and the next header if
// data holds it. It moves the partition's offset past those batches.
func (t *transfer) wholeBatches(data []byte) (whole int64, next batch.Header, err error) {
	t.transactional = false
	for {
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
		// Remote bytes have already been verified against their chunk's checksum.
		if !t.remote {
			if _, err := batch.Verify(rest); err != nil {
				return whole, h, err
			}
		}
		whole, t.Offset = whole+h.Size, h.LastOffset()+1
		t.transactional = t.transactional || h.IsTransactional()
	}
}

// sendLargeBatch sends a batch that is larger than a frame. If the batch is damaged, its last frame is not
// sent, so the client never has it whole.
func (t *transfer) sendLargeBatch(h batch.Header) error {
	if h.IsTransactional() {
		if err := t.noteAborted(t.Offset, h.LastOffset()+1); err != nil {
			return err
		}
	}
	var scanner batch.Scanner
	for left := h.Size; left > 0; {
		frame := t.newFrame(left)
		n, err := t.source.ReadAt(frame.Data, t.position)
		if n == len(frame.Data) {
			_, err = scanner.Write(frame.Data)
		}
		if err != nil {
			frame.Free()
			return err
		}
		left -= int64(n)
		t.midBatch = left > 0
		if !t.midBatch {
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
	t.position, t.bytesLeft = t.position+size, t.bytesLeft-size
	// The idle timeout is off in the middle of a batch, because the rest of it must follow.
	if t.idle != nil {
		t.idle.Stop()
		if !t.midBatch {
			defer t.idle.Reset(t.storeTimeout())
		}
	}
	return t.emit(t.part, frame, t.remote)
}
