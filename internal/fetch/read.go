package fetch

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/localog"
)

const (
	// measuredSegments is the most segments that measure adds up, so that a log of tiny segments stays
	// cheap.
	measuredSegments = 64
	// rereads is how many times in a row a read is retried because its segment was removed meanwhile.
	rereads = 3
)

var errStoreIdle = errors.New("the store has sent nothing for too long")

// measure returns an upper bound on the bytes that read would send, and whether the log may have more than
// maxBytes. It uses only the disk and the metadata. It ignores their errors, because read will report them.
func (f *fetch) measure(p *part, maxBytes int64, atLeastOne bool) (bound int64, more bool) {
	var firstBatch int64
	offset := p.Offset
	for n := 0; offset < p.log.stable; n++ {
		if n == measuredSegments || bound >= maxBytes && n > 0 {
			return max(maxBytes, firstBatch), true
		}
		if offset < p.log.localStart {
			place, ok, err := f.Tier.Catalog.Seek(p.log.View, offset)
			if err != nil || !ok {
				// The segment's batch sizes are unknown, so its first batch may use up the whole request.
				if atLeastOne && n == 0 {
					return f.MaxBytes, true
				}
				return max(maxBytes, firstBatch), true
			}
			if atLeastOne && n == 0 {
				firstBatch = place.MaxBatchBytes
			}
			bound, offset = bound+place.Metadata.SegmentSizeInBytes, place.Until
			continue
		}
		r, err := p.log.hosted.Local.Read(offset, localog.ReadOptions{MaxBytes: maxBytes - bound, AtLeastOne: atLeastOne && n == 0})
		if err != nil {
			return max(maxBytes, firstBatch), true
		}
		_ = r.Close()
		if r.Size() == 0 {
			return max(bound, firstBatch), true
		}
		if n == 0 && r.Size() > maxBytes {
			firstBatch = r.Size()
		}
		bound, offset = bound+r.Size(), r.NextOffset()
	}
	return max(min(bound, maxBytes), firstBatch), bound > maxBytes
}

// read sends up to allowance bytes of a partition. With atLeastOne, it sends the first batch even if that
// is larger. A failure is stored in p.err.
func (f *fetch) read(ctx context.Context, p *part, allowance int64, atLeastOne bool) {
	// A silent store must not hold up the local partitions of the same request, so the read then ends with
	// what it has sent. The download continues, so that the next fetch finds it in the cache.
	if f.hasLocal && p.Offset < p.log.localStart {
		var cancel context.CancelCauseFunc
		ctx, cancel = context.WithCancelCause(ctx)
		defer cancel(nil)
		p.idle = time.AfterFunc(f.storeTimeout(), func() { cancel(errStoreIdle) })
		defer func() {
			p.idle.Stop()
			p.idle = nil
			if errors.Is(p.err, context.Canceled) && errors.Is(context.Cause(ctx), errStoreIdle) {
				p.err, p.wantsMore, p.stalled = nil, false, true
			}
		}()
	}
	p.err = errkind.Catch(func() error {
		for start, tries := p.sent, 0; p.Offset < p.log.stable; {
			t := &transfer{ctx: ctx, fetch: f, part: p}
			t.bytesLeft, t.atLeastOne = allowance-(p.sent-start), atLeastOne && p.sent == start
			sent := p.sent
			var more bool
			var err error
			switch {
			case t.bytesLeft <= 0 && !t.atLeastOne:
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
				err = f.reopenAfter(ctx, p, err)
				if err == nil {
					continue
				}
			}
			if errkind.NotFound.Has(err) {
				return errkind.Unavailable.Errorf("%w, though offset %d of %s was in it a moment ago", err, p.Offset, p.log.Partition)
			}
			if err != nil || !more {
				if err == nil && t.full && (p.wantsMore || p.MaxBytes >= f.MaxBytes) {
					f.capped.Store(true)
				}
				return err
			}
		}
		return nil
	})
}

// reopenAfter opens the log again after a read found data missing or damaged. It returns nil if the read
// should be retried, and otherwise the error to report.
func (f *fetch) reopenAfter(ctx context.Context, p *part, cause error) error {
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
